"""Runs of both stages, their exports and the commands that take them."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel

from hf_jepa import Recipe, embed, generate, train
from hf_jepa.cli import main
from hf_jepa.commands.generate import folder_name
from hf_jepa.commands.show import GAP, TILE
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.training.loop import TrainingLoop
from tests.helpers import TINY, TINY_PRIOR, TINY_SLOTS, assert_same_run, run_command, run_python, tiny_flags, train_tiny
from tests.processes import DDP, launch_forked

PLAIN_LOAD = """
import sys, torch
from transformers import AutoModel
prior = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
assert "hf_jepa" not in sys.modules
print(prior.generate([0, 1], torch.Generator().manual_seed(0)).tolist())
"""


@pytest.fixture(scope="module")
def prior_run(photos, slots_run, tmp_path_factory):
    settings = TINY_PRIOR | {"objective.tokenizer": slots_run, "learning_rate": 0.1}
    return train_tiny(photos, tmp_path_factory.mktemp("prior"), settings)


def pictures_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.png")}


def test_both_stages_learn_and_say_so(tmp_path):
    random = np.random.default_rng(0)
    colours = {"red": (220, 30, 30), "blue": (30, 30, 220)}
    images = [
        (np.broadcast_to(np.uint8(colour + random.integers(-30, 30, 3)), (16, 16, 3)), name)
        for name, colour in list(colours.items()) * 40
    ]
    shared = TINY | {"max_steps": 150, "per_device_train_batch_size": 16, "learning_rate": 0.02, "logging_steps": 50}
    own = {"objective.encoder_steps": 2, "objective.decoded_size": 4, "objective.decoder_patch_size": 2}
    slots = train(Recipe.from_layers(shared, TINY_SLOTS, own, {"output_dir": tmp_path / "slots"}), dataset=images)
    assert slots["reconstruction_error"] < slots["baselines"]["mean_image"]["reconstruction_error"] / 4
    own = {"objective.tokenizer": tmp_path / "slots", "objective.eval_samples": 40, "objective.sampling_steps": 10}
    prior = train(Recipe.from_layers(shared, TINY_PRIOR, own, {"output_dir": tmp_path / "prior"}), dataset=images)
    assert prior["class_accuracy"] > 0.9 > prior["baselines"]["untrained"]["class_accuracy"]
    assert slots["verdict"].startswith("Learning") and prior["verdict"].startswith("Learning")
    for run, gallery in (("slots", "Reconstructions"), ("prior", "Samples")):
        assert f"<h2>{gallery}</h2>" in (tmp_path / run / "report.html").read_text()


def test_frozen_parts_stay_as_they_were(finished_run, slots_run, prior_run, photos):
    features = [embed(run, photos).features for run in (finished_run, slots_run, prior_run)]
    np.testing.assert_array_equal(features[1:], [features[0]] * 2)
    tokenizer, prior = (AutoModel.from_pretrained(run) for run in (slots_run, prior_run))
    torch.testing.assert_close(prior.tokenizer.state_dict(), tokenizer.state_dict(), atol=0, rtol=0)


def test_an_interrupted_first_encoder_goes_on(photos, tmp_path, monkeypatch, capsys):
    settings, take_steps = TINY_SLOTS | {"objective.encoder_steps": 3}, TrainingLoop._take_steps
    unbroken = train_tiny(photos, tmp_path / "unbroken", settings)
    with monkeypatch.context() as patch:
        patch.setattr(
            TrainingLoop, "_take_steps", lambda *given: (signal.raise_signal(signal.SIGTERM), take_steps(*given))[1]
        )
        assert main(["train", *tiny_flags(photos, tmp_path / "run", settings)]) == 128 + signal.SIGTERM
    assert f"--output_dir {tmp_path / 'run'} --resume_from_checkpoint auto" in capsys.readouterr().out
    assert main(["train", *tiny_flags(photos, tmp_path / "run", settings)]) == 2
    assert "run already holds a run" in capsys.readouterr().err
    assert_same_run(unbroken, train_tiny(photos, tmp_path / "run", settings | {"resume_from_checkpoint": "auto"}))
    assert "encoder/checkpoint-1" in capsys.readouterr().out


def test_a_resume_needs_no_tokenizer(photos, slots_run, tmp_path):
    settings = TINY_PRIOR | {"objective.tokenizer": shutil.copytree(slots_run, tmp_path / "slots"), "save_steps": 2}
    unbroken = train_tiny(photos, tmp_path / "unbroken", settings)
    shutil.rmtree(tmp_path / "slots")
    settings |= {"resume_from_checkpoint": unbroken / "checkpoint-2"}
    assert_same_run(unbroken, train_tiny(photos, tmp_path / "resumed", settings))


def test_a_pushed_prior_generates_without_hf_jepa(prior_run, slots_run, hub, tmp_path):
    assert run_command("push", prior_run, "org/model").returncode == 0
    for name, content in hub.repositories["org/model"].files.items():
        assert str(slots_run.parent.parent).encode() not in content
        (tmp_path / name).write_bytes(content)
    done = run_python("-c", PLAIN_LOAD, tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    prior, report = AutoModel.from_pretrained(prior_run, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(
        torch.tensor(json.loads(done.stdout)), prior.generate([0, 1], torch.Generator().manual_seed(0))
    )
    prior.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "again").state_dict(), prior.state_dict())


def test_generating_and_scoring_on_one_process_or_two(prior_run, slots_run, photos, tmp_path):
    options = {"batch_size": 4, "seed": 3, "feature_network": slots_run}
    scores = generate(prior_run, tmp_path / "one", 5, real=photos, save_statistics=tmp_path / "real.npz", **options)
    assert scores.keys() == {"images", "frechet_distance"} and scores["frechet_distance"] > 0
    wanted = {f"{folder}/{number:05}.png" for folder in ("0-cat", "1-dog") for number in range(5)}
    assert pictures_in(tmp_path / "one").keys() == wanted and len(set(pictures_in(tmp_path / "one").values())) == 10

    options |= {"out": tmp_path / "two", "per_class": 5, "real": tmp_path / "real.npz", "json": tmp_path / "s.json"}
    words = [str(word) for key, value in options.items() for word in (f"--{key}", value)]
    launch_forked(DDP, ["generate", prior_run, *words], tmp_path, "hf_jepa")
    assert pictures_in(tmp_path / "two") == pictures_in(tmp_path / "one")
    assert json.loads((tmp_path / "s.json").read_text()) == pytest.approx(scores)


def test_scores_during_training_over_a_classifier(photos, slots_run, tmp_path):
    classifier = train_tiny(photos, tmp_path / "classifier", {"objective.name": "classify", "learning_rate": 0.1})
    settings = {"objective.tokenizer": slots_run, "objective.feature_network": classifier, "base_learning_rate": 0.032}
    run = train_tiny(photos, tmp_path / "run", TINY_PRIOR | settings)
    results = json.loads((run / "results.json").read_text())
    assert results["frechet_distance"] > 0 and 1 < results["classifier_score"] < 2 and "fid" not in results
    assert read_recipe_file(run / "recipe.yaml")["learning_rate"] == "0.001"


@pytest.mark.parametrize(("name", "wanted"), [("T-shirt/top", "T-shirt-top"), ("../..", "class"), ("猫 a:b", "猫-a-b")])
def test_names_are_safe_as_folders(name, wanted):
    assert folder_name(7, name) == f"7-{wanted}"


def test_show_draws_reconstructions_and_a_filled_block(slots_run, prior_run, photos, tmp_path):
    for run in (slots_run, prior_run):
        assert main(["show", str(run), str(photos / "cat" / "0.png"), "--out", str(tmp_path / "a.png")]) == 0
        tiles = np.split(np.array(Image.open(tmp_path / "a.png"))[-TILE - GAP : -GAP, GAP:], 7, axis=1)
        image, filled = tiles[0][:, :TILE], tiles[-1][:, :TILE]
        differs = (image != filled).any(axis=2)
        assert differs[TILE // 4 : -TILE // 4, TILE // 4 : -TILE // 4].all() and differs.mean() == 0.25


def test_pictures_that_are_not_finite_are_an_error(prior_run, tmp_path, capsys):
    assert main(["generate", str(prior_run), "--out", str(tmp_path), "--guidance", "1e38"]) == 1
    assert "not finite" in capsys.readouterr().err and not pictures_in(tmp_path)


def test_refusals(finished_run, slots_run, prior_run, photos, tmp_path, capsys):
    def training(settings):
        return ["train", *tiny_flags(photos, tmp_path / "run", settings)]

    prior, out = TINY_PRIOR | {"objective.tokenizer": slots_run}, ["--out", tmp_path / "out"]
    generate(prior_run, tmp_path / "taken", 1)
    for words, message in (
        (training(TINY_SLOTS | {"objective.decoder_patch_size": 5}), "must be a multiple"),
        (training(prior | {"objective.tokenizer": finished_run}), "no export of --objective.name slots"),
        (training(prior | {"objective.num_slots": 5}), "has only 4"),
        (training(prior | {"model.init_from": finished_run}), "Leave model.init_from out"),
        (training(prior | {"model.image_size": 8}), "are the tokenizer's"),
        (training(prior | {"objective.latent_cache": photos / "cache"}), "is inside"),
        (["generate", slots_run, *out], "prior has trained"),
        (["generate", prior_run, *out, "--per_class", 10**6], "at most 1,000,000"),
        (["generate", prior_run, *out, "--num_slots", 5], "from 1 to 4"),
        (["generate", prior_run, *out, "--temperature", "nan"], "from 0 up"),
        (["generate", prior_run, *out, "--feature_network", "inception"], "Give --real too"),
        (["generate", prior_run, "--out", tmp_path / "taken"], "already holds images"),
    ):
        assert main(list(map(str, words))) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists() and not (tmp_path / "out").exists()
