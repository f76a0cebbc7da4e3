"""Exports in transformers 4.57, without hf_jepa. `make check-transformers4` runs this."""

import json
import os
import subprocess
import sys

import pytest
import torch

from examples.custom_objective import VicReg
from hf_jepa import Recipe, train
from tests.helpers import TINY, train_tiny

LOAD = """
import json, sys
sys.modules["hf_jepa"] = None
import numpy as np, torch, transformers
from PIL import Image

name, file, wanted = sys.argv[1:]
image, is_video, is_classifier = Image.open(file), "VJEPA2" in wanted, "For" in wanted
auto_class = getattr(transformers, "AutoModel" + "".join(wanted.partition("For")[1:]))
model, report = auto_class.from_pretrained(name, output_loading_info=True, trust_remote_code=wanted.startswith("Jepa"))
assert type(model).__name__ == wanted and not any(report.values()), report
if is_video:
    inputs = transformers.AutoVideoProcessor.from_pretrained(name)(np.stack([image] * 4), return_tensors="pt")
else:
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
[pixels] = inputs.values()
found = {"pixels": pixels.tolist(), "output": model(torch.arange(pixels.numel()).sin().view_as(pixels))[0].tolist()}
if is_classifier and not is_video:
    found["pipeline"] = [guess["score"] for guess in transformers.pipeline("image-classification", model=name)(image)]
if wanted == "IJepaModel":
    embed = transformers.pipeline("image-feature-extraction", model=name, trust_remote_code=True)
    found["pipeline"] = embed(image, pool=True)
print(json.dumps([transformers.__version__, found]))
"""
CLASSIFY = {"objective.name": "classify"}
STILLS = {"data.media": "video", "data.frame_folders": False, "model.num_frames": 4}
STILLS |= {"model.num_attention_heads": 1}  # Its V-JEPA 2 fails on heads of under 12 channels.


def load(python, folder, photos, wanted):
    words = [python, "-c", LOAD, folder, photos / "cat/0.png", wanted]
    env = os.environ | {"HF_HOME": str(folder / "hf-home"), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"objective.name": "lejepa", "model.whiten_features": True}, "IJepaModel"),
        ({}, "IJepaModel"),
        ({"model.architecture": "vit"}, "ViTModel"),
        ({"model.architecture": "dinov2"}, "Dinov2Model"),
        (STILLS | {"objective.name": "vjepa"}, "VJEPA2Model"),
        (CLASSIFY, "IJepaForImageClassification"),
        (CLASSIFY | {"model.architecture": "vit"}, "ViTForImageClassification"),
        (CLASSIFY | {"model.architecture": "dinov2"}, "Dinov2ForImageClassification"),
        (CLASSIFY | STILLS, "VJEPA2ForVideoClassification"),
    ],
)
def test_stock_exports_compute_the_same(settings, wanted, photos, tmp_path):
    folder, found = train_tiny(photos, tmp_path, settings | {"learning_rate": 0.05}), {}
    for python in (os.environ["OLD_PYTHON"], sys.executable):
        done = load(python, folder, photos, wanted)
        assert done.returncode == 0, done.stderr
        version, values = json.loads(done.stdout)
        found[version[0]] = {name: torch.tensor(each) for name, each in values.items()}
    old, new = found["4"], found["5"]
    torch.testing.assert_close(old["output"], new["output"], atol=1e-4, rtol=0)
    torch.testing.assert_close(old, new, atol=0.05, rtol=0)  # It resizes with Pillow, which rounds otherwise.


def test_a_video_export_with_no_predictor_runs(photos, tmp_path):
    settings = {key: value for key, value in (TINY | STILLS).items() if key != "objective.name"}
    train(Recipe(**settings | {"data.train": photos, "output_dir": tmp_path}), objective=VicReg)
    done = load(os.environ["OLD_PYTHON"], tmp_path, photos, "VJEPA2Model")
    assert done.returncode == 0, done.stderr


def test_our_own_types_say_what_they_need(photos, tmp_path):
    done = load(os.environ["OLD_PYTHON"], train_tiny(photos, tmp_path, {"model.mixer": "s5"}), photos, "JepaEncoder")
    assert done.returncode != 0 and "transformers>=5.27" in done.stderr, done.stderr
