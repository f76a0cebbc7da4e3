import math

import pytest
import torch
from torch import distributed, multiprocessing
from torch.nn import functional as F

from hf_jepa.objectives.contrastive.objective import contrastive_loss

MODES = [(local, with_grad) for local in (True, False) for with_grad in (True, False)]


@pytest.mark.parametrize(("local", "with_grad"), MODES)
def test_known_values(local, with_grad):
    loss, accuracy = contrastive_loss(torch.eye(2), torch.eye(2), torch.ones(1), local, with_grad)
    assert (float(loss), float(accuracy)) == (pytest.approx(0.313262, abs=1e-6), 1)
    alike = F.normalize(torch.ones(5, 3))
    assert float(contrastive_loss(alike, alike, torch.tensor([14.0]), local, with_grad)[0]) == pytest.approx(
        math.log(5)
    )


def loss_and_gradients(rows, *mode):
    inputs = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    towers, scale = torch.eye(4).repeat(2, 1, 1).requires_grad_(), torch.tensor([3.0], requires_grad=True)
    loss, _ = contrastive_loss(*F.normalize(inputs[:, rows] @ towers, dim=-1), scale, *mode)
    return [loss.detach(), *torch.autograd.grad(loss, (towers, scale))]


def one_of_two(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save({mode: loss_and_gradients(slice(3 * rank, 3 * rank + 3), *mode) for mode in MODES}, folder / str(rank))
    distributed.destroy_process_group()


def test_two_processes_against_one(tmp_path):
    multiprocessing.start_processes(one_of_two, (tmp_path,), 2, start_method="forkserver")
    ranks = [torch.load(tmp_path / str(rank)) for rank in range(2)]
    means = {mode: [sum(each) / 2 for each in zip(*(rank[mode] for rank in ranks), strict=True)] for mode in MODES}
    loss, towers, scale = loss_and_gradients(slice(None))

    torch.testing.assert_close(means[True, True], [loss, towers, scale])
    torch.testing.assert_close(means[False, True], [loss, towers, scale])
    torch.testing.assert_close(means[False, False], [loss, towers / 2, scale])
    torch.testing.assert_close(means[True, False][::2], [loss, scale])
    assert not any(torch.allclose(means[True, False][1], each, atol=1e-3) for each in (towers, towers / 2))
