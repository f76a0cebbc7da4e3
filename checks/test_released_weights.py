"""Against real weights and real clips. `make check-released` runs this; it downloads 1.4 GB."""

import json
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModel, AutoVideoProcessor

from hf_jepa import JepaVideoPredictor, Recipe, embed, train
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Item
from hf_jepa.data.video.reading import ClipReader
from hf_jepa.objectives.jepa.grown_blocks import BlockGroup, GrownBlocks
from hf_jepa.pretrained.parent import Parent
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.training.objective import Clock
from tests.helpers import objective_of

VJEPA2, DINOV2 = "facebook/vjepa2-vitl-fpc64-256", "facebook/dinov2-small"
# Where Debian's python3-imageio and opencv-doc put them
CLIP_FOLDERS = "/usr/lib/python3/dist-packages/imageio/resources/images:/usr/share/doc/opencv-doc/examples/data"
SHORT_RUN = {
    "objective.name": "vjepa",
    "model.init_from": VJEPA2,
    "model.num_frames": 4,
    "per_device_train_batch_size": 1,
    "data.knn_bank_size": 2,
    "logging_steps": 1,
    "eval_steps": 0,
    "save_steps": 0,
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folders = os.environ.get("CLIP_FOLDERS", CLIP_FOLDERS).split(os.pathsep)
    found = [path for folder in folders for suffix in ("mp4", "avi") for path in Path(folder).glob(f"*.{suffix}")]
    assert found, "Run `apt-get install python3-imageio opencv-doc`, or set CLIP_FOLDERS."
    root = tmp_path_factory.mktemp("clips")
    for path in found:
        (root / path.name).symlink_to(path)
    return root


def run(clips, out, settings):
    train(Recipe.from_layers({"data.train": clips, "output_dir": out}, settings))
    return out


def read(path, frames):
    reader = ClipReader(DataSettings(media="video", frame_rate=4), 256, frames)
    return reader.read(Item(path.name, None, lambda: path))


def relative_error(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


@torch.no_grad()
def test_encoder_and_predictor_match_transformers(clips):
    clip = read(min(clips.glob("*.mp4")), 16)
    pixels = AutoVideoProcessor.from_pretrained(VJEPA2)(clip, return_tensors="pt").pixel_values_videos
    masks = GrownBlocks(BlockGroup((8, 16, 16), 8, (0.15, 0.15), (1, 1), (0.75, 1.5)))(Draws(0, 0, 1))
    context, targets = (torch.from_numpy(cells[:, 0]) for cells in masks)
    stock = AutoModel.from_pretrained(VJEPA2)(pixels, context_mask=[context], target_mask=[targets])

    ours = Parent.open(VJEPA2)
    features = ours.encoder(pixels).last_hidden_state
    predicted = ours.predictor(features[:, context[0]], context, targets[:, None], mask_token=1)[:, 0]
    errors = [
        relative_error(features, stock.last_hidden_state),
        relative_error(predicted, stock.predictor_output.last_hidden_state),
    ]
    print(f"\nRelative error of the encoder and of the predictor: {errors}")
    assert max(errors) < 1e-4


def test_zero_steps_export_the_same_weights(clips, tmp_path):
    out = run(clips, tmp_path, SHORT_RUN | {"max_steps": 0})
    released = load_file(hf_hub_download(VJEPA2, "model.safetensors"))
    torch.testing.assert_close(load_file(out / "model.safetensors"), released, atol=0, rtol=0)
    card = ModelCard.load(out / "README.md").data
    assert (card.base_model, card.license) == (VJEPA2, "mit")


def test_training_starts_well_below_a_random_predictor(clips, tmp_path):
    out = run(clips, tmp_path, SHORT_RUN | {"max_steps": 3})
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if "loss" in line]

    recipe = Recipe.from_layers(read_recipe_file(out / "recipe.yaml"))
    objective = objective_of(recipe, parent=Parent.open(VJEPA2))
    samples = [Sample(read(path, 4)) for path in sorted(clips.iterdir())]
    batch = objective.batch_builder()(samples, Draws(0, 0, len(samples)))
    with torch.no_grad():
        released = float(objective(batch, Clock(1, 1)).value)
        objective.predictor = JepaVideoPredictor(objective.predictor.config)
        random = float(objective(batch, Clock(1, 1)).value)
    print(f"\nLosses of the run: {losses}. On one batch of all clips: released {released}, random predictor {random}")
    assert len(losses) == 3 and max(losses[0], released) < 0.85 * random


@pytest.mark.parametrize("start", [{}, {"model.init_from": DINOV2, "model.image_size": 56, "model.num_frames": 4}])
def test_real_clips_train_and_embed(start, clips, tmp_path):
    out = run(clips, tmp_path, {"objective.name": "vjepa", "max_steps": 10} | start)
    assert json.loads((out / "results.json").read_text())["unreadable_images"] == 0
    names = sorted(path.name for path in clips.iterdir())
    assert embed(out, clips).ids == names
    windows = embed(out, clips, window_step=2)
    assert set(windows.ids) == set(names) and len(windows.ids) > 2 * len(names)


@torch.no_grad()
def test_dinov2_keeps_its_features(tmp_path):
    settings = {"model.init_from": DINOV2, "max_steps": 0, "data.knn_bank_size": 10, "data.knn_query_size": 5}
    out = run("sample:fashion-mnist", tmp_path, settings)
    pixels = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    stock = AutoModel.from_pretrained(DINOV2)(pixels).last_hidden_state
    assert relative_error(AutoModel.from_pretrained(out)(pixels).last_hidden_state, stock) < 1e-4
    assert relative_error(Parent.open(DINOV2).encoder(pixels).last_hidden_state, stock[:, 1:]) < 1e-4
