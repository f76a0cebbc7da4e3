"""What users stored with a release opens whole in every later one. Never write a released fixture again."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModel

from hf_jepa import Recipe, embed, embed_text
from hf_jepa.data.cache import CachedReader
from hf_jepa.data.image_set import Item
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.recipe import by_dotted_key
from hf_jepa.recipe_file import read_recipe_file
from hf_jepa.training.checkpoints.files import FORMAT_VERSION
from tests.helpers import FIXTURES, assert_same_weights, losses, run_command

RUNS = [path.parent.relative_to(FIXTURES).as_posix() for path in sorted(FIXTURES.glob("format-*/*/recipe.yaml"))]


@torch.no_grad()
def outputs_of(folder):
    """A few numbers that pass through all of an export."""
    config = json.loads((folder / "config.json").read_text())
    objective, pixels = config["hf_jepa_objective"], (np.arange(4 * 32 * 32 * 3) * 37 % 251).astype(np.uint8)
    clip = pixels.reshape(4, 32, 32, 3)
    parts = [embed(folder, [clip if objective in ("vjepa", "contrastive") else clip[0, :8, :8]]).features]
    if objective == "contrastive":
        parts.append(embed_text(folder, "a cat moving left").features)
    if objective in ("slots", "prior"):
        model, noise = AutoModel.from_pretrained(folder), torch.Generator().manual_seed(0)
        images = torch.from_numpy(clip[:1, :8, :8]).permute(0, 3, 1, 2) / 255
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


def test_the_checkpoint_goes_on_as_it_did(stored, tmp_path):
    """So a key that is added later must, where a checkpoint lacks it, behave as before."""
    done = run_command("train", "--resume_from_checkpoint", stored.name)
    assert done.returncode == 0 and "checkpoint-2" in done.stdout, done.stderr
    assert losses(tmp_path / "copy" / stored.name) == pytest.approx(losses(stored), abs=1e-5)
    assert_same_weights(stored, tmp_path / "copy" / stored.name, 1e-4)


def test_the_recipe_keeps_its_meaning(stored, tmp_path):
    saved = by_dotted_key(yaml.safe_load((stored / "recipe.yaml").read_text()))
    assert Recipe.from_layers(read_recipe_file(stored / "recipe.yaml")).flat().items() >= saved.items()
    done = run_command("train", "--config", stored / "recipe.yaml", "--output_dir", "again")
    assert done.returncode == 0, done.stderr
    assert len(losses(tmp_path / "copy/again")) == len(losses(stored))


def test_an_image_cache_is_still_found(tmp_path):
    np.save(source := io.BytesIO(), np.zeros((2, 2, 3), np.uint8))
    (entry := tmp_path / "50/ece782772d05ebeef9d1e6e0bb6235.npy").parent.mkdir()
    np.save(entry, np.full((2, 2, 3), 7, np.uint8))
    reader = CachedReader.open(ImageReader(DataSettings(shrink_to=128)), tmp_path)
    assert (reader.read(Item(0, None, source.getvalue)) == 7).all()
