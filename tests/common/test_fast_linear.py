import copy

import pytest
import torch
from torch import nn

from hf_jepa.common import fast_linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")


@pytest.fixture
def calls(monkeypatch):
    made, product = [], fast_linear.onednn_product
    monkeypatch.setenv("HF_JEPA_ONEDNN", "1")
    monkeypatch.setattr(fast_linear, "onednn_product", lambda *arguments: made.append(1) or product(*arguments))
    return made


def twins():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 384), nn.SiLU(inplace=True), nn.Linear(384, 256, bias=False))
    fast_linear.use_fast_linears(fast := copy.deepcopy(plain))
    return plain, fast


@pytest.mark.parametrize(("rows", "products"), [(2, 0), (64, 4), (512, 6)])
@pytest.mark.parametrize("reduce", [lambda output: output.square().mean(), torch.mean])  # The second broadcasts.
def test_outputs_and_gradients_are_torchs(rows, products, reduce, calls):
    results, models = [], twins()
    inputs = torch.randn(256, 2, rows, requires_grad=True)
    for model in models:
        output = model(inputs.permute(1, 2, 0))
        results.append([output, *torch.autograd.grad(1000 * reduce(output), [inputs, *model.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(calls) == products


def test_autocast_and_the_switch_leave_the_work_to_torch(calls, monkeypatch):
    with torch.autocast("cpu"):
        assert twins()[1](torch.randn(512, 256)).dtype == torch.bfloat16
    monkeypatch.setenv("HF_JEPA_ONEDNN", "0")
    twins()[1](torch.randn(512, 256))
    assert not calls
