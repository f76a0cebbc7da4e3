"""Half precision is used where it pays and keeps the features, and given up where it does not."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
import yaml
from torch.nn import functional as F

from hf_jepa import Recipe, UsageError, anomalies, embed, train
from hf_jepa.common import fast_attention
from hf_jepa.common.machine import Machine
from tests.helpers import TINY, run_command
from tests.labelled import write_scenes


def pretend(monkeypatch, **facts):
    machine = replace(Machine.detect(torch.device("cpu"), 1), **facts)
    monkeypatch.setattr(Machine, "detect", lambda *_: machine)


def saved_settings(run):
    return yaml.safe_load((run / "recipe.yaml").read_text())


@contextmanager
def types_of_products():
    types = set()

    def note(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear) and output.ndim == 3:
            types.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield types


def save_encoder(folder, width=256, change=lambda model: None):
    torch.manual_seed(0)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4, "mlp_ratio": 1}
    model = transformers.Dinov2Model(transformers.Dinov2Config(hidden_size=width, **shape))
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size=16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("wide"))


@pytest.mark.parametrize(("has_bf16", "width", "uses"), [(True, 256, True), (True, 64, False), (False, 256, False)])
def test_commands_and_runs_follow_one_rule(has_bf16, width, uses, photos, tmp_path, monkeypatch):
    pretend(monkeypatch, fast_bf16=has_bf16)
    model = save_encoder(tmp_path / "model", width)
    with types_of_products() as types:
        features = embed(model, photos).features
    exact = embed(model, photos, bf16=False).features
    assert (torch.bfloat16 in types) == uses == (features != exact).any()
    assert F.cosine_similarity(torch.from_numpy(features), torch.from_numpy(exact)).min() > 0.999
    settings = {"model.hidden_size": width, "data.train": photos, "max_steps": 0, "output_dir": tmp_path / "run"}
    train(Recipe.from_layers(TINY, settings))
    assert saved_settings(tmp_path / "run")["bf16"] is uses


@pytest.mark.parametrize("command", ["embed", "eval", "predict", "search", "select", "anomalies", "segment", "show"])
def test_every_command_has_the_flag_for_fp32(command, wide, photos, tmp_path, monkeypatch):
    pretend(monkeypatch, fast_bf16=True)
    scenes = write_scenes(tmp_path / "scenes", 5)
    for exact in (False, True):
        out = tmp_path / f"out{exact}"
        words = {
            "embed": [photos, "--out", out.with_suffix(".npy")],
            "eval": ["--train", photos, "--baselines", wide, "--probes", "knn"],
            "predict": [photos, "--train", photos],
            "search": [photos],
            "select": [photos, "--count", 2],
            "anomalies": [scenes / "test/images", "--good", scenes / "train/images"],
            "segment": ["--train", scenes / "train", "--save", out],
            "show": [next(photos.rglob("*.png")), "--out", out.with_suffix(".png")],
        }[command]
        with types_of_products() as types:
            done = run_command(command, wide, *words, *(["--bf16", "false"] if exact else []))
        assert done.returncode == 0, done.stderr
        assert (torch.bfloat16 in types) != exact


def test_a_model_that_half_precision_would_change_runs_in_fp32(photos, tmp_path, monkeypatch):
    def cancel_large_values(model):
        block = next(module for module in model.modules() if hasattr(module, "mlp"))
        block.mlp.fc2.bias.normal_(std=1000)
        model.embeddings.patch_embeddings.projection.bias.copy_(-block.mlp.fc2.bias)

    pretend(monkeypatch, fast_bf16=True)
    model = save_encoder(tmp_path, change=cancel_large_values)
    automatic, exact, forced = (embed(model, photos, bf16=choice).features for choice in (None, False, True))
    assert np.array_equal(automatic, exact)
    assert F.cosine_similarity(torch.from_numpy(forced), torch.from_numpy(exact)).max() < 0.999


def overflow(model):
    next(weight for name, weight in model.named_parameters() if name.endswith("fc2.bias"))[0] = 1e5


def test_a_command_on_a_card_without_bf16_survives_an_overflow(photos, tmp_path, monkeypatch):
    model = save_encoder(tmp_path, 16, overflow)
    pretend(monkeypatch, device="cuda", fast_bf16=False)
    with types_of_products() as types:
        features = embed(model, photos, num_workers=0).features
    assert torch.float16 in types and np.array_equal(features, embed(model, photos, num_workers=0, bf16=False).features)


@pytest.fixture
def old_card(monkeypatch):
    """The CPU's fp16 autocast stands in for a card's, since Accelerate would refuse it."""
    from hf_jepa.training import devices, loop

    def build_accelerator(settings):
        accelerator = devices.build_accelerator(settings.model_copy(update={"fp16": False}))
        accelerator.autocast = lambda: settings.autocast(accelerator.device)
        return accelerator

    pretend(monkeypatch, device="cuda", fast_bf16=False)
    monkeypatch.setattr(loop, "build_accelerator", build_accelerator)


@pytest.mark.parametrize("overflows", [True, False])
@pytest.mark.parametrize("name", ["adapt", "classify", "distill"])
def test_a_run_on_such_a_card_falls_back_to_fp32(name, overflows, old_card, photos, tmp_path, capsys):
    model = save_encoder(tmp_path / "model", 16, overflow) if overflows else save_encoder(tmp_path / "model", 16)
    settings = {"objective.name": name, "data.train": photos, "max_steps": 2, "dataloader_num_workers": 0}
    settings |= {"objective.teacher": model, "model.size": "nano"} if name == "distill" else {"model.init_from": model}
    results = train(Recipe.from_layers(settings, {"output_dir": tmp_path / "run"}))
    assert results["skipped_steps"] == 0 and saved_settings(tmp_path / "run")["fp16"] is not overflows
    assert ("overflows in fp16" in capsys.readouterr().out) == overflows
    if overflows:
        with pytest.raises(UsageError, match="--fp16 false"):
            train(Recipe.from_layers(settings, {"output_dir": tmp_path / "asked", "fp16": True}))


def test_anomalies_are_encoded_in_batches(wide, tmp_path):
    scenes, sizes = write_scenes(tmp_path, 10), []

    def note(module, inputs, output):
        if isinstance(module, transformers.Dinov2Model):
            sizes.append(len(output.last_hidden_state))

    with torch.nn.modules.module.register_module_forward_hook(note):
        anomalies(wide, scenes / "test/images", good=scenes / "train/images")
    assert sizes.count(10) == 2


@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"is_causal": True}, {"attn_mask": torch.eye(70).bool()}])
def test_attention_by_products_is_attention_also_when_keys_share_much(options, monkeypatch):
    monkeypatch.setenv("HF_JEPA_ONEDNN", "1")
    monkeypatch.setattr(fast_attention, "SCORES_AT_ONCE", 20_000)
    torch.manual_seed(0)
    inputs = torch.randn(3, 5, 2, 70, 16)
    inputs[1] += 20
    low = inputs.bfloat16().requires_grad_()
    exact = low.detach().float().requires_grad_()
    found, expected = fast_attention.attend_on_cpu(*low, **options), F.scaled_dot_product_attention(*exact, **options)
    assert (found - expected).norm() < 0.01 * expected.norm()
    if not options:
        found.float().square().sum().backward()
        expected.square().sum().backward()
        assert (low.grad - exact.grad).norm() < 0.03 * exact.grad.norm()


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bf16 on this processor")
def test_weights_that_are_converted_once_give_the_features_of_autocast(wide, photos, monkeypatch):
    found = []
    for use_onednn in "01":
        monkeypatch.setenv("HF_JEPA_ONEDNN", use_onednn)
        with torch.profiler.profile() as profile:
            found.append(torch.from_numpy(embed(wide, photos, bf16=True, batch_size=4).features))
        names = [event.name for event in profile.events()]
        assert names.count("mkldnn::_reorder_linear_weight") == (6 if use_onednn == "1" else 0)
    assert F.cosine_similarity(*found).min() > 0.9999


def test_a_users_own_attend_is_left_alone():
    layer = torch.nn.Module()
    layer.attend = softmax = torch.nn.Softmax(-1)
    fast_attention.use_fast_attention(layer)
    assert layer.attend is softmax
