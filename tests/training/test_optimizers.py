import pytest
import torch
from torch import nn

from hf_jepa.training.objective import ParameterGroup
from hf_jepa.training.optim.optimizer import Lamb, build_optimizer, set_rates
from hf_jepa.training.optim.schedules import Rates
from hf_jepa.training.settings import TrainingSettings


def test_lamb_takes_adamw_s_direction_and_a_share_of_the_weights_size():
    torch.manual_seed(0)
    weight = nn.Parameter(torch.randn(4, 3))
    twin = nn.Parameter(weight.detach().clone())
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.2}
    lamb, adamw = Lamb([weight], **options), torch.optim.AdamW([twin], **options)
    for _ in range(3):
        before = weight.detach().clone()
        twin.data.copy_(before)
        twin.grad = torch.randn(4, 3)
        weight.grad = twin.grad.clone()
        lamb.step()
        adamw.step()
        direction = (twin - before) / (twin - before).norm()
        torch.testing.assert_close(weight - before, 0.1 * before.norm() * direction)


def test_lamb_grows_weights_that_start_at_zero():
    weight = nn.Parameter(torch.zeros(3))
    lamb = Lamb([weight], weight_decay=0)
    for rate in (1e-6, 0.1, 0.1):  # as in a warm-up
        weight.grad, lamb.param_groups[0]["lr"] = torch.ones(3), rate
        lamb.step()
    assert weight.tolist() == pytest.approx([-0.002] * 3, rel=1e-4)


@pytest.mark.parametrize(("optim", "wanted"), [("adam", 1.9), ("adamw", 1.998)])
def test_adam_adds_the_decay_to_the_gradient(optim, wanted):
    weight = nn.Parameter(torch.full((1, 1), 2.0))
    optimizer = build_optimizer([ParameterGroup([weight])], TrainingSettings(optim=optim), torch.device("cpu"))
    set_rates(optimizer, [1.0], Rates(0.1, 0.01, 1.0))
    weight.grad = torch.zeros(1, 1)
    optimizer.step()
    assert weight.item() == pytest.approx(wanted)
