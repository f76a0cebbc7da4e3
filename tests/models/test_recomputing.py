import weakref

import pytest
import torch

from hf_jepa import JepaEncoderConfig
from hf_jepa.common import fast_linear
from hf_jepa.models.transformer import Mlp
from hf_jepa.training.objective import recompute_large_activations


@pytest.mark.parametrize("kind", ["fp32", "bf16", "onednn"])
def test_a_large_activation_is_freed_and_the_gradients_stay_the_same(kind, monkeypatch):
    monkeypatch.setattr(fast_linear, "SMALLEST_PRODUCT", 0)
    monkeypatch.setenv("HF_JEPA_ONEDNN", str(int(kind == "onednn")))
    torch.manual_seed(0)
    mlp = Mlp(JepaEncoderConfig(hidden_size=8, intermediate_size=32, num_attention_heads=2))
    fast_linear.use_fast_linears(mlp)
    tokens, storages = torch.randn(2, 5, 8), []
    mlp.fc2.register_forward_pre_hook(lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage())))

    def kept_and_gradients():
        with torch.autocast("cpu", enabled=kind == "bf16"):
            loss = mlp(tokens).square().sum()
        return storages[-1]() is not None, torch.autograd.grad(loss, list(mlp.parameters()))

    was_kept, expected = kept_and_gradients()
    recompute_large_activations(mlp, most_kept_values=0)
    is_kept, gradients = kept_and_gradients()
    assert was_kept and not is_kept
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
