"""What users stored with a release opens whole in every later one. Never write a released fixture again."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModel

from hf_jepa import Draws, Loss, Objective, Recipe, embed, embed_text, train
from hf_jepa.data.transforms import crop_boxes
from hf_jepa.training.checkpoints.files import FORMAT_VERSION
from tests.helpers import FIXTURES, assert_same_weights, losses, read_metrics, run_command
from tests.training.toy import Toy, toy_trainer

RUNS = [path.parent.relative_to(FIXTURES).as_posix() for path in sorted(FIXTURES.glob("format-*/*/recipe.yaml"))]


class Own(Objective):
    """As a user wrote it for the first release. Never change it."""

    def __init__(self, parts):
        super().__init__()
        self.encoder, self.augment, self.normalize = parts.encoder, parts.augment, parts.normalize

    def batch_builder(self):
        return lambda samples, draws: {"views": self.augment(samples, draws), "wanted": torch.tensor(draws.uniform(1))}

    def forward(self, batch, clock):
        features = self.encoder(self.normalize(batch["views"])).pooler_output
        return Loss((features - batch["wanted"].float()).square().mean(), {"share_done": clock.step / clock.max_steps})

    def exports(self):
        return {"": self.encoder}


OWN = {"custom": Own}


@torch.no_grad()
def outputs_of(folder):
    """A few numbers that pass through all of an export."""
    config = json.loads((folder / "config.json").read_text())
    objective, pixels = config["hf_jepa_objective"], (np.arange(4 * 32 * 32 * 3) * 37 % 251).astype(np.uint8)
    clip = pixels.reshape(4, 32, 32, 3)
    parts = [embed(folder, [clip if objective in ("vjepa", "contrastive") else clip[0, :28, :28]]).features]
    if objective == "contrastive":
        parts.append(embed_text(folder, "a cat moving left").features)
    if objective in ("slots", "prior"):
        model, noise = AutoModel.from_pretrained(folder), torch.Generator().manual_seed(0)
        images = torch.from_numpy(clip[:1, :28, :28]).permute(0, 3, 1, 2) / 255
        parts.append(model.encode(images) if objective == "slots" else model.generate([1], noise)[0, 0, 0])
    return np.concatenate([np.ravel(part) for part in parts])


@pytest.fixture(params=RUNS)
def stored(request, tmp_path, monkeypatch):
    """The fixture, with the working folder in a copy of all runs of its format."""
    stored = FIXTURES / request.param
    monkeypatch.chdir(shutil.copytree(stored.parent, tmp_path / "copy"))
    return stored


def test_todays_format_has_its_runs():
    assert f"format-{FORMAT_VERSION}/lejepa" in RUNS, "run `python -m tests.promises.write_runs`"


def test_the_export_computes_what_it_did(stored):
    expected = json.loads((stored.parent / "outputs.json").read_text())[stored.name]
    np.testing.assert_allclose(outputs_of(stored), expected, atol=1e-4)


def test_the_checkpoint_goes_on_as_it_did(stored, capsys):
    """So a key that is added later must, where a checkpoint lacks it, behave as before."""
    results = train(Recipe(resume_from_checkpoint=stored.name), objective=OWN.get(stored.name))
    output = capsys.readouterr().out
    assert "checkpoint-2" in output
    assert losses(Path(stored.name)) == pytest.approx(losses(stored), abs=1e-5)
    assert_same_weights(stored, Path(stored.name), 1e-4)
    assert results.keys() >= json.loads((stored / "results.json").read_text()).keys()
    for now, then in zip(*(read_metrics(each, "step") for each in (Path(stored.name), stored)), strict=True):
        assert now.keys() >= then.keys()


def test_the_recipe_repeats_the_run(stored):
    saved = yaml.safe_load((stored / "recipe.yaml").read_text()) | {"output_dir": "again"}
    train(Recipe(**saved), objective=OWN.get(stored.name))
    again = yaml.safe_load(Path("again/recipe.yaml").read_text())
    for key, value in saved.items():
        assert again[key].items() >= value.items() if isinstance(value, dict) else again[key] == value
    if saved["model"]["mixer"] != ["s5"]:  # Its first weights are truncated, which versions of torch do differently.
        assert losses(Path("again")) == pytest.approx(losses(stored), abs=1e-4)


def test_a_new_run_starts_from_the_checkpoints_weights(stored):
    done = run_command("convert", f"{stored.name}/checkpoint-2", "weights")
    if stored.name in ("slots", "prior"):
        assert done.returncode == 2 and "trains no encoder" in done.stderr and not Path("weights").exists()
        return
    assert done.returncode == 0, done.stderr
    saved = load_file(stored / "checkpoint-2/weights.safetensors")
    values = torch.cat([tensor.flatten().float() for tensor in saved.values()])
    assert all(torch.isin(tensor.float(), values).all() for tensor in matrices_in(Path("weights")))
    config = json.loads(Path("weights/config.json").read_text())
    start = ["--objective.name", config["hf_jepa_objective"]] if stored.name in ("vjepa", "contrastive") else []
    data = yaml.safe_load((stored / "recipe.yaml").read_text())["data"]["train"]
    words = ["--data.train", *np.ravel(data), "--data.knn_bank_size", 20, "--data.knn_query_size", 10, *start]
    done = run_command("train", "--model.init_from", "weights", *words, "--max_steps", 0, "--output_dir", "new")
    assert done.returncode == 0, done.stderr


def matrices_in(folder):
    """The trained ones: an export adds position tables, and may fold other layers together."""
    tensors = load_file(folder / "model.safetensors")
    matrices = [tensor for name, tensor in tensors.items() if tensor.ndim > 1 and re.search(r"\.\d\..*weight", name)]
    assert matrices
    return matrices


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("format-*/trainer")), ids=lambda path: path.parent.name)
def test_a_trainers_own_checkpoint_goes_on(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    toy_trainer(Toy(), folder, max_steps=4, learning_rate=0.1, resume_from_checkpoint="auto").train()
    assert losses(folder) == pytest.approx([2, 1.8, 1.6, 1.4])


def test_crops_are_drawn_as_they_were():
    """The stored runs take none."""
    assert crop_boxes([(100, 80)] * 2, (0.3, 1), Draws(0, 5, 2)).tolist() == [[22, 1, 60, 73], [22, 1, 62, 78]]
