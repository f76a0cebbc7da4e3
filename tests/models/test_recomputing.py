import weakref

import pytest
import torch

from hf_jepa import JepaEncoder, JepaEncoderConfig
from hf_jepa.common import fast_linear
from hf_jepa.training.objective import recompute_cheap_activations
from tests.training.toy import Toy, toy_trainer

SIZES = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("kind", "mixer"),
    [
        ("bf16", "attention"),
        ("onednn", "attention"),
        *(("fp32", each) for each in ("attention", "s5", "linear", "mttt")),
    ],
)
def test_cheap_activations_are_freed_and_the_gradients_stay_the_same(kind, mixer, monkeypatch):
    monkeypatch.setattr(fast_linear, "SMALLEST_PRODUCT", 0)
    monkeypatch.setenv("HF_JEPA_ONEDNN", str(int(kind == "onednn")))
    torch.manual_seed(0)
    encoder = JepaEncoder(JepaEncoderConfig(**SIZES, num_hidden_layers=1, mixer=[mixer]))
    fast_linear.use_fast_linears(encoder)
    [block], images, storages = encoder.layers, torch.randn(2, 3, 8, 8), {}
    for layer in (block.attention, block.mlp, block.mlp.fc2):
        layer.register_forward_pre_hook(
            lambda layer, inputs: storages.update({layer: weakref.ref(inputs[0].untyped_storage())})
        )

    def kept_and_gradients():
        with torch.autocast("cpu", enabled=kind == "bf16"):
            loss = encoder(images).last_hidden_state[..., 0].square().sum()
        kept = [storage() is not None for storage in storages.values()]
        return kept, torch.autograd.grad(loss, list(encoder.parameters()))

    were_kept, expected = kept_and_gradients()
    recompute_cheap_activations(encoder, narrowest=8)
    are_kept, gradients = kept_and_gradients()
    assert were_kept[-1] and (all(were_kept) or kind == "bf16")  # Autocast keeps a copy of a norm's output instead.
    assert not any(are_kept)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("settings", "expected"), [({}, 256), ({"gradient_checkpointing": True}, None)])
def test_a_cpu_run_recomputes_them_unless_it_recomputes_everything(settings, expected, tmp_path):
    objective = Toy()
    objective.encoder = JepaEncoder(JepaEncoderConfig(**SIZES)).requires_grad_(False)
    toy_trainer(objective, tmp_path, **settings)
    assert objective.encoder.layers[0].narrowest_to_recompute == expected
