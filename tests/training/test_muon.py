import pytest
import torch
from torch import nn

from hf_jepa.training.optim import muon
from hf_jepa.training.optim.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_singular_values_are_evened_out_and_directions_kept(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    result = orthogonalized(left * torch.logspace(0, -2, 8) @ right)
    singular = left.mT @ result @ right.mT
    diagonal = singular.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25
    torch.testing.assert_close(singular, diagonal.diag_embed(), atol=1e-3, rtol=0)


def test_matrices_follow_torch_s_muon_and_the_rest_its_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((12, 6), (12, 6), (6, 12), (1, 1, 6), (6,))]
    ours, theirs = ([nn.Parameter(tensor.clone()) for tensor in start] for _ in range(2))
    rates = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = [
        Muon([{"params": ours[:4], "decays": True}, {"params": ours[4:], "decays": False}], **rates),
        torch.optim.Muon(theirs[:3], momentum=0.9, adjust_lr_fn="match_rms_adamw", **rates),
        torch.optim.AdamW(theirs[3:], **rates),
    ]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()  # Theirs iterates in bf16.


@pytest.mark.parametrize("smallest", [-1, -4, -12])
def test_a_long_matrix_gets_the_result_of_the_plain_iteration(smallest, monkeypatch):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, 96, 384), full_matrices=False)
    matrices = left * torch.logspace(0, smallest, 96) @ right
    result = orthogonalized(matrices)
    monkeypatch.setattr(muon, "LONG_ASPECT", 99)
    expected = orthogonalized(matrices.double())
    assert (result - expected).norm() < 3e-3 * expected.norm()
