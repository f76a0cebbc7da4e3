"""`hf-jepa export --format backbone`."""

import re

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoBackbone, AutoConfig, AutoModel

from hf_jepa import UsageError, export
from tests.backbones.makers import save_convnet, save_parent, save_timm
from tests.helpers import run_command, run_script, train_tiny
from tests.labelled import write_scenes

VITS = ["ijepa", "vit", "dinov2", "dinov2_with_registers", "dinov3_vit", "siglip_vision_model"]


@pytest.mark.parametrize("kind", ["ours", *VITS, "resnet", "convnext", "timm"])
def test_the_cards_code_gives_the_encoders_own_features(kind, finished_run, tmp_path):
    model = finished_run if kind == "ours" else tmp_path / "model"
    if kind != "ours":
        original = save_timm(model) if kind == "timm" else (save_parent if kind in VITS else save_convnet)(model, kind)
    out = tmp_path / "backbone"
    assert run_command("export", model, out, "--format", "backbone").returncode == 0
    [code] = re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)
    pixels = torch.randn(2, 3, *[64 if kind == "timm" else 16] * 2, generator=torch.Generator().manual_seed(0))
    exec(code.replace("path/to/this/folder", str(out)), names := {"pixel_values": pixels})

    found = names["maps"][-1]
    states = original.forward_features(pixels) if kind == "timm" else AutoModel.from_pretrained(model)(pixels)[0]
    expected = states.movedim(1, -1) if states.ndim == 4 else states[:, -16:].unflatten(1, (4, 4))
    expected = F.layer_norm(expected, [16], eps=1e-6) if kind == "convnext" else expected
    torch.testing.assert_close(found.movedim(1, -1), expected, atol=1e-4, rtol=1e-4)
    assert [each.shape[1] for each in names["maps"]] == names["backbone"].channels and len(names["maps"]) > 1
    if kind != "timm":
        assert type(AutoBackbone.from_config(AutoConfig.from_pretrained(out))) is type(names["backbone"])


def test_what_no_stock_backbone_can_hold_is_refused(photos, tmp_path):
    save_parent(tmp_path / "clip", "clip")
    for model in (tmp_path / "clip", train_tiny(photos, tmp_path / "s5", {"model.mixer": "s5", "max_steps": 0})):
        with pytest.raises(UsageError, match="No backbone of transformers"):
            export(model, tmp_path / "out", format="backbone")
    assert not list(tmp_path.glob("*out"))


def test_the_example_trains_a_segmenter_on_it(finished_run, tmp_path):
    export(finished_run, tmp_path / "backbone", format="backbone")
    scenes = write_scenes(tmp_path / "scenes")
    printed = run_script("examples/train_segmenter.py", tmp_path / "backbone", scenes, tmp_path / "out", "--steps", 60)
    assert float(re.findall(r"Mean IoU: ([\d.]+)%", printed)[0]) > 70 and (tmp_path / "out/model.safetensors").exists()
