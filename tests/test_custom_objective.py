"""Methods of the user's own: through `train`, and through a `Trainer` alone."""

import ast
import json
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModel

import hf_jepa
from examples.custom_objective import VicReg
from hf_jepa import Recipe, UsageError, embed, train
from tests.helpers import ROOT, TINY, assert_same_run, losses, read_metrics, run_command, run_script
from tests.training.toy import Toy, toy_trainer

SETTINGS = {key: value for key, value in TINY.items() if key != "objective.name"} | {"save_steps": 2}


def run(data, out, more=None, objective=VicReg):
    train(Recipe(**SETTINGS | {"data.train": data, "output_dir": out} | (more or {})), objective=objective)
    return out


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return run(photos, tmp_path_factory.mktemp("custom"))


def test_the_example_uses_the_public_interface_alone(photos, tmp_path):
    tree = ast.parse((ROOT / "examples/custom_objective.py").read_text())
    [ours] = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "hf_jepa" in node.module]
    assert ours.module == "hf_jepa" and {name.name for name in ours.names} <= set(hf_jepa.__all__)
    assert "VicReg" in run_script("examples/custom_objective.py", photos, tmp_path, 2)
    assert type(AutoModel.from_pretrained(tmp_path)).__name__ == "IJepaModel"


def test_it_is_logged_scored_and_described_as_the_authors_own(unbroken):
    assert read_metrics(unbroken)[-1]["redundancy"] > 0
    assert "pixels" in json.loads((unbroken / "results.json").read_text())["baselines"]
    card = (unbroken / "README.md").read_text()
    assert "the author's own" in card and "without labels" not in card


def test_it_resumes_exactly_with_loader_workers(unbroken, photos, tmp_path):
    resumed = {"resume_from_checkpoint": unbroken / "checkpoint-2", "dataloader_num_workers": 2}
    assert_same_run(unbroken, run(photos, tmp_path, resumed))


def test_the_settings_of_views_reach_it(unbroken, photos, tmp_path):
    assert losses(run(photos, tmp_path, {"objective.color_distortion": 1})) != losses(unbroken)


def test_it_starts_from_a_parent(finished_run, photos, tmp_path):
    child = run(photos, tmp_path, {"model.init_from": finished_run, "max_steps": 0})
    torch.testing.assert_close(embed(child, photos).features, embed(finished_run, photos).features)


def test_it_takes_videos(videos, tmp_path):
    assert type(AutoModel.from_pretrained(run(videos, tmp_path))).__name__ == "VJEPA2Model"


def test_a_resume_needs_the_same_objective(unbroken, finished_run, photos, tmp_path):
    done = run_command("train", "--resume_from_checkpoint", unbroken, "--output_dir", tmp_path)
    assert done.returncode == 2 and "Pass it again" in done.stderr
    with pytest.raises(UsageError, match=r"other networks, as projector\."):
        run(photos, tmp_path, {"resume_from_checkpoint": unbroken}, partial(changed, projector=nn.Linear(16, 4)))
    with pytest.raises(UsageError, match=r"objective\.name was ijepa"):
        run(photos, tmp_path, {"resume_from_checkpoint": finished_run})


def changed(parts, **attributes):
    objective = VicReg(parts)
    for name, value in attributes.items():
        setattr(objective, name, value)
    return objective


@pytest.mark.parametrize(
    ("settings", "objective", "message"),
    [
        ({"objective.name": "ijepa"}, VicReg, "objective.name is for a built-in method"),
        ({"objective.sigreg_weight": 0.1}, VicReg, "objective.sigreg_weight is for a built-in method"),
        ({}, Toy(), "Pass its class"),
        ({}, "vicreg", "Pass its class"),
        ({}, lambda parts: parts.encoder, "made a JepaEncoder"),
        ({}, lambda parts: Toy(), "must hold the encoder"),
        ({}, lambda parts: changed(parts, exports=lambda: {"": parts.encoder, "a": nn.ReLU()}), "no PreTrainedModel"),
    ],
)
def test_mistakes_are_refused_before_training(settings, objective, message, photos, tmp_path):
    with pytest.raises(UsageError, match=message):
        run(photos, tmp_path / "run", settings, objective)
    assert not (tmp_path / "run").exists()


def test_a_trainer_alone_resumes_and_overwrites_nothing(tmp_path):
    toy_trainer(Toy(), tmp_path, max_steps=2, learning_rate=0.1).train()
    with pytest.raises(UsageError, match="already holds a run"):
        toy_trainer(Toy(), tmp_path)
    toy_trainer(toy := Toy(), tmp_path, max_steps=3, learning_rate=0.1, resume_from_checkpoint="auto").train()
    assert losses(tmp_path) == pytest.approx([2, 1.8, 1.6]) and toy.model.weight.item() == pytest.approx(0.7)


@pytest.mark.parametrize("settings", [{"max_minutes": 1}, {"resume_from_checkpoint": "elsewhere"}, {"dry_run": True}])
def test_a_trainer_alone_refuses_what_it_would_ignore(settings, tmp_path):
    with pytest.raises(UsageError, match=f"would ignore this {next(iter(settings))}"):
        toy_trainer(Toy(), tmp_path, **settings)
