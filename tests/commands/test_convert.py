import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from hf_jepa import JepaPredictor
from hf_jepa.cli import main
from tests.backbones.makers import starting_from
from tests.helpers import FIXTURES, train_tiny

# The names and shapes that the official code has
SHAPES = json.loads((FIXTURES / "ijepa_trajectory.json").read_text())["tensors"]
HEADS = ["--model.num_attention_heads", "2"]


def state(network, prefix):
    shapes = dict(SHAPES[network])
    if network == "encoder":
        shapes["pos_embed"] = (1, 64, 32)
    else:
        shapes["predictor_pos_embed"] = (1, 64, shapes["mask_token"][-1])
    return {prefix + name: 0.3 * torch.randn(*shape) for name, shape in shapes.items()}


def checkpoint(prefix="module."):
    torch.manual_seed(0)
    networks = {key: state(key.removeprefix("target_"), prefix) for key in ("encoder", "target_encoder", "predictor")}
    return networks | {"opt": {"state": {}}, "scaler": None, "epoch": 3, "loss": np.float64(0.1), "lr": 1e-3}


def convert(stored, tmp_path, *flags):
    torch.save(stored, tmp_path / "jepa.pth.tar")
    return main(["convert", str(tmp_path / "jepa.pth.tar"), str(tmp_path / "out"), *flags])


def plain_encoder(tensors, images):
    """From torch's own layers, so that it shares no name table with the converter."""
    functional = torch.nn.functional
    patches = functional.conv2d(images, tensors["patch_embed.proj.weight"], tensors["patch_embed.proj.bias"], stride=4)
    tokens = patches.flatten(2).mT + tensors["pos_embed"]
    parts = {"self_attn.in_proj_": "attn.qkv.", "self_attn.out_proj": "attn.proj", "linear": "mlp.fc", "norm": "norm"}
    for number in range(2):
        layer = torch.nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
        for name, parameter in layer.named_parameters():
            part = next(part for part in parts if name.startswith(part))
            parameter.data = tensors[f"blocks.{number}.{name.replace(part, parts[part])}"]
        tokens = layer(tokens)
    return functional.layer_norm(tokens, (32,), tensors["norm.weight"], tensors["norm.bias"], 1e-6)


@pytest.mark.parametrize(
    ("flags", "key", "prefix"), [([], "target_encoder", "module."), (["--encoder", "student"], "encoder", "")]
)
def test_the_stock_model_gives_the_checkpoints_features(flags, key, prefix, tmp_path):
    assert convert(checkpoint(prefix), tmp_path, *HEADS, *flags) == 0
    model, report = AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    stored, images = checkpoint(""), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model(images).last_hidden_state, plain_encoder(stored[key], images), atol=1e-4, rtol=0)
    predictor = JepaPredictor.from_pretrained(tmp_path / "out/predictor")
    assert torch.equal(predictor.output_projection.weight, stored["predictor"]["predictor_proj.weight"])


def test_training_goes_on_from_it(photos, tmp_path):
    assert convert(checkpoint(), tmp_path, *HEADS, "--hub_license", "cc-by-nc-4.0") == 0
    run = train_tiny(photos, tmp_path / "run", starting_from(tmp_path / "out"))
    torch.testing.assert_close(
        *(load_file(folder / "predictor/model.safetensors") for folder in (run, tmp_path / "out"))
    )
    assert "license: cc-by-nc-4.0" in (run / "README.md").read_text()


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(tmp_path, capsys):
    assert convert(checkpoint() | {"args": MakesAFolder(tmp_path / "ran")}, tmp_path, *HEADS) == 2
    assert "could run code" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (lambda stored: None, [], "--model.num_attention_heads"),
        (lambda stored: stored.pop("target_encoder"), HEADS, "--encoder student"),
        (lambda stored: stored.update(target_encoder=torch.ones(3)), HEADS, "not a dictionary of tensors"),
        (lambda stored: stored["predictor"].pop("module.mask_token"), HEADS, "Missing (1): mask_token"),
        (lambda stored: stored["target_encoder"].update(cls_token=torch.ones(1)), HEADS, "Unused (1): cls_token"),
    ],
)
def test_refusals_write_nothing(spoil, flags, message, tmp_path, capsys):
    spoil(stored := checkpoint())
    assert convert(stored, tmp_path, *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_width_of_our_own_sizes_does_not_tell_the_heads(tmp_path, capsys):
    assert convert({"target_encoder": {"patch_embed.proj.weight": torch.zeros(96, 3, 4, 4)}}, tmp_path) == 2
    assert "A width of 96 does not tell the number of heads" in capsys.readouterr().err
