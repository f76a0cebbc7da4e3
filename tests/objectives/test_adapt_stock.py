"""Adapting a ResNet, a ConvNeXt or a timm model."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hf_jepa import embed, evaluate
from hf_jepa.evaluation import parent_trial
from tests.backbones.makers import STOCK, adapting, save_convnet, save_timm
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    losses,
    picture,
    run_command,
    tiny_flags,
    train_tiny,
    write_stripes,
)
from tests.processes import DDP, FSDP2, launch_forked

TRAINS = {"model.trainable_layers": 1, "objective.num_images": 12, "objective.num_views": 3, "adam_epsilon": 1e-4}


@pytest.fixture(scope="module", params=["resnet", "convnext", "timm", "timm_vit"])
def parent(request, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent") / request.param
    if request.param == "timm_vit":
        return train_tiny(photos, folder, STOCK["timm_vit"] | {"objective.name": "distill", **_teacher(folder)})
    save_timm(folder) if request.param == "timm" else save_convnet(folder, request.param)
    return folder


def _teacher(beside):
    save_convnet(folder := beside.with_name("teacher"), "resnet")
    return {"objective.teacher": folder}


def test_only_the_last_block_changes_with_or_without_the_cache(parent, photos, tmp_path):
    cached = train_tiny(photos, tmp_path / "cached", adapting(parent, TRAINS))
    uncached = train_tiny(photos, tmp_path / "uncached", adapting(parent, TRAINS | {"objective.cache_gb": 0}))
    assert losses(cached) == pytest.approx(losses(uncached), abs=1e-4)
    assert_same_weights(cached, uncached, 1e-4)

    start = train_tiny(photos, tmp_path / "start", adapting(parent, {"max_steps": 0}))
    before, after = (load_file(folder / "model.safetensors") for folder in (start, cached))
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    last = {"timm": ("layer4.",), "timm_vit": ("blocks.5.", "norm.")}.get(parent.name, ("encoder.stages.1.",))
    assert changed and all(name.startswith(last) for name in changed), changed


def test_a_resume_needs_no_parent(parent, photos, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    whole = train_tiny(photos, tmp_path / "whole", adapting(copy, TRAINS | {"save_steps": 2}))
    shutil.rmtree(copy)
    resumed = adapting(None, {"resume_from_checkpoint": whole / "checkpoint-2"})
    assert_same_run(whole, train_tiny(photos, tmp_path / "resumed", resumed))


@pytest.mark.parametrize(("launch", "script"), [(DDP, ()), (FSDP2, ("tests/fsdp2_on_cpu.py",))])
def test_two_processes_equal_one(launch, script, photos, tmp_path):
    save_convnet(tmp_path / "parent", "resnet")
    settings = adapting(tmp_path / "parent", TRAINS | {"learning_rate": 1e-5})
    one = train_tiny(photos, tmp_path / "one", settings)
    halves = tiny_flags(photos, tmp_path / "two", settings | {"per_device_train_batch_size": 4})
    launch_forked(launch, halves, tmp_path, *script)
    assert losses(tmp_path / "two") == pytest.approx(losses(one), abs=1e-3)


def test_a_model_that_scores_below_its_parent_is_not_exported(tmp_path):
    save_convnet(parent := tmp_path / "parent", "resnet")
    data = write_stripes(tmp_path / "data")
    harm = {"objective.keep_parent_if_better": None, "model.image_size": 8, "objective.crop_scale": "0.01 0.02"}
    out = train_tiny(
        data,
        tmp_path / "out",
        adapting(parent, harm | {"learning_rate": 10, "max_steps": 10, "objective.parent_weight": 0}),
    )
    results = json.loads((out / "results.json").read_text())
    assert results["is_the_parent"] and results["baselines"]["adapted"]["knn"] < results["knn"]
    assert evaluate(out, data, probes=["knn"], baselines=[])["knn"] == results["knn"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"objective.patch_dropout": 0.5}, "adapted on whole views"), ({"model.trainable_layers": 0}, "nothing to learn")],
)
def test_refusals(settings, message, photos, tmp_path):
    save_convnet(tmp_path / "parent", "resnet")
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", adapting(tmp_path / "parent", settings)))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_images_that_the_parent_knows_well_are_left_alone(parent, tmp_path, monkeypatch):
    photos = tmp_path / "photos"
    photos.mkdir()
    for number in range(8):  # They are no smaller than the parent's input, so it keeps its crop.
        picture(number, 240, 224).save(photos / f"{number}.png")
    monkeypatch.setattr(parent_trial, "MOST_SAFE_DIRECTIONS", 0)
    out = train_tiny(photos, tmp_path / "out", adapting(parent, {"max_steps": None}))
    assert json.loads((out / "results.json").read_text())["verdict"].startswith("Not adapted")
    ours, theirs = (embed(model, photos, pooling="mean").features for model in (out, parent))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
