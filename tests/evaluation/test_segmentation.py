"""The segmentation probe, in `eval` and during a run."""

import json
import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch.nn import functional as F

from hf_jepa import UsageError, evaluate
from hf_jepa.evaluation.dense import segmentation
from hf_jepa.evaluation.dense.segmentation import class_shares, iou_scores, overlaps, upsampled_classes
from tests.backbones.makers import STOCK, adapting, save_convnet, save_parent, save_timm
from tests.helpers import picture, read_metrics, repeatable_log, run_command, tiny_flags, train_tiny
from tests.labelled import write_scenes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


def test_iou_is_scikit_learns_over_all_pixels():
    random = np.random.default_rng(0)
    masks = [random.integers(-1, top, (size, 9)) for size, top in ((4, 2), (30, 3), (11, 3))]
    predicted = [
        np.where(random.random(mask.shape) < 0.6, mask.clip(0), random.integers(0, 4, mask.shape)) for mask in masks
    ]
    scores, _ = iou_scores(np.array([overlaps(*each, 5) for each in zip(predicted, masks, strict=True)]), "abcde")
    truth, guess = (np.concatenate(each)[np.concatenate(masks) >= 0] for each in (masks, predicted))
    assert scores["segment_miou"] == pytest.approx(jaccard_score(truth, guess, average="macro"))
    assert [scores[f"segment_iou_{name}"] for name in "abcd"] == pytest.approx(
        jaccard_score(truth, guess, average=None)
    )
    assert "segment_iou_e" not in scores


def test_a_patch_gets_the_shares_of_its_own_pixels():
    mask = np.array([[0, 0, 1, -1], [0, 1, 1, -1]])
    np.testing.assert_array_equal(class_shares(mask, 1, 2, 2), [[0.75, 0.25], [0, 0.5]])


def test_logits_are_resized_the_same_in_parts(monkeypatch):
    logits = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(segmentation, "MAX_LOGITS", 2 * 9 * 14)
    expected = F.interpolate(logits.movedim(-1, 0)[None], (9, 14), mode="bilinear")[0].argmax(0)
    np.testing.assert_array_equal(upsampled_classes(logits, (9, 14)), expected)


def test_eval_scores_the_model_beside_its_baselines(scenes, finished_run, tmp_path):
    save_parent(tmp_path / "other", "dinov2")
    places = ["--train", scenes / "train", "--test", scenes / "test", "--baselines", tmp_path / "other"]
    done = run_command("eval", finished_run, *places, "--probes", "segment", "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert "Skipped" not in done.stdout and "left out" not in done.stdout
    assert "The masks are grey images" in done.stdout and list(scores["segment"]["iou"]) == ["0", "1", "2"]
    assert scores["segment"]["miou"] > 0.8 and scores["baselines"]["pixels"]["segment"]["miou"] > 0.9
    assert 0 < scores["baselines"]["models"][str(tmp_path / "other")]["segment"]["miou"] < 1
    assert scores["baselines"]["untrained"]["segment"]["miou"] > 0.8  # Any projection keeps these colours apart.


def test_copies_of_training_images_are_left_out_and_counted(scenes, finished_run, tmp_path):
    leaky = shutil.copytree(scenes, tmp_path / "leaky")
    for folder in ("images", "masks"):
        for number in range(3):
            shutil.copy(leaky / f"train/{folder}/{number}.png", leaky / f"test/{folder}/again{number}.png")
    clean, scores = evaluate(finished_run, scenes), evaluate(finished_run, leaky)
    assert scores["segment"]["miou"] == clean["segment"]["miou"] and not clean["warnings"]
    assert (scores["segment"]["test_images"], scores["segment"]["repeated_test_images"]) == (8, 3)
    assert "3 of the 11 test images are copies" in scores["warnings"][0]


def test_the_cap_on_fitted_images_does_not_shrink_the_held_out_fifth(finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(segmentation, "MAX_FITTED_IMAGES", 4)
    scores = evaluate(finished_run, write_scenes(tmp_path, 15) / "train")["segment"]
    assert (scores["train_images"], scores["test_images"]) == (4, 3)


def test_every_layout_gives_the_same_score(scenes, finished_run, tmp_path):
    archive = shutil.make_archive(tmp_path / "scenes", "zip", scenes)
    expected = evaluate(finished_run, scenes / "train", scenes / "test", probes=["segment"])["segment"]
    assert evaluate(finished_run, archive)["segment"] == evaluate(finished_run, scenes)["segment"] == expected
    assert (
        evaluate(finished_run, scenes / "train/images", scenes / "test/images", probes=["segment"])["segment"]
        == expected
    )
    assert evaluate(finished_run, scenes / "train")["segment"]["test_images"] == 2


@pytest.mark.parametrize("kind", ["vit", "clip", "siglip", "dinov3_vit", "vit_mae", "resnet", "timm", "timm_vit", "s5"])
def test_any_encoder_is_probed(kind, scenes, photos, tmp_path):
    model = tmp_path / "model"
    if kind in ("timm_vit", "s5"):
        train_tiny(photos, model, {"objective.name": "lejepa", "max_steps": 0} | STOCK.get(kind, {"model.mixer": "s5"}))
    else:
        save_timm(model) if kind == "timm" else (save_convnet if kind == "resnet" else save_parent)(model, kind)
    assert evaluate(model, scenes)["segment"]["miou"] > 0.2


def test_images_without_masks_are_refused(photos, finished_run):
    with pytest.raises(UsageError, match="training images have no masks"):
        evaluate(finished_run, photos, probes=["segment"])


def test_a_run_is_scored_on_its_masks_and_resumes_alike(scenes, tmp_path):
    save_parent(tmp_path / "parent", "dinov2")
    settings = adapting(tmp_path / "parent", {"save_steps": 2, "eval_steps": 2})
    run = train_tiny(scenes, tmp_path / "run", settings)
    results = json.loads((run / "results.json").read_text())
    assert results["segment"]["miou"] == read_metrics(run, "segment_miou")[-1]["segment_miou"]
    assert all("segment" in results["baselines"][name] for name in ("start", "untrained", "pixels"))
    assert "mean IoU is" in results["verdict"] and "| Mean " in (run / "README.md").read_text()
    assert (run / "report.html").read_text().count("<figcaption>predicted") == segmentation.SHOWN
    fork = train_tiny(scenes, tmp_path / "fork", settings | {"resume_from_checkpoint": run / "checkpoint-2"})
    assert repeatable_log(fork)[-1] == repeatable_log(run)[-1]


def test_bad_masks_do_not_stop_pretraining(tmp_path):
    root = write_scenes(tmp_path / "scenes")
    picture(0, 16, 24).convert("1").save(root / "train/masks/0.png")
    done = run_command("train", *tiny_flags(root, tmp_path / "run"))
    assert done.returncode == 0 and "The masks are not scored" in done.stdout


@pytest.mark.parametrize(
    ("settings", "warns"), [({}, True), ({"data.native_crop": True}, False), ({"model.image_size": 32}, False)]
)
def test_pretraining_warns_when_it_shrinks_the_images_far(settings, warns, tmp_path):
    (tmp_path / "large").mkdir()
    for seed in range(8):
        picture(seed, 96, 80).save(tmp_path / f"large/{seed}.png")
    done = run_command("train", *tiny_flags(tmp_path / "large", tmp_path / "run", settings | {"max_steps": 1}))
    assert (done.returncode, "details under 5 px vanish" in done.stdout) == (0, warns)
