import pytest
import torch

from hf_jepa.training.objective import ParameterGroup
from tests.helpers import read_metrics
from tests.training.toy import Toy, toy_trainer


@pytest.mark.parametrize("bf16", [False, True])
def test_the_average_moves_once_per_step_in_fp32(bf16, tmp_path):
    toy = Toy()
    torch.nn.init.constant_(toy.model.weight, 1.1)
    momentum = {"ema_momentum": 0.999, "final_ema_momentum": 0.999}
    toy_trainer(
        toy, tmp_path, max_steps=100, learning_rate=0, gradient_accumulation_steps=2, bf16=bf16, **momentum
    ).train()
    assert toy.dtype_seen == (torch.bfloat16 if bf16 else torch.float32)
    assert toy.average.weight.dtype == torch.float32
    assert toy.average.weight.item() == pytest.approx(1.00952, abs=1e-5)


def test_biases_get_no_weight_decay(tmp_path):
    toy = Toy(lambda output, step: 0 * output)
    toy_trainer(toy, tmp_path, learning_rate=0.5, weight_decay=0.2).train()
    assert (toy.model.weight.item(), toy.model.bias.item()) == pytest.approx((0.9, 1))


def test_clipping_scales_the_gradient_and_the_log_shows_it_unclipped(tmp_path):
    trainer = toy_trainer(toy := Toy(), tmp_path, max_grad_norm=0.5, adam_beta1=0)
    trainer.train()
    assert trainer.optimizer.state[toy.model.weight]["exp_avg"].item() == pytest.approx(0.5 / 2**0.5, abs=1e-5)
    assert read_metrics(tmp_path)[0]["grad_norm"] == pytest.approx(2**0.5)


def test_a_group_can_start_frozen(tmp_path):
    toy = Toy()
    late = ParameterGroup([toy.model.weight], lambda clock: float(clock.step > 2))
    toy.parameter_groups = lambda: [late, ParameterGroup([toy.model.bias])]
    toy_trainer(toy, tmp_path, max_steps=3, learning_rate=0.1).train()
    assert (toy.model.weight.item(), toy.model.bias.item()) == pytest.approx((0.9, 0.7))


def test_a_logged_loss_is_the_mean_since_the_line_before(tmp_path):
    toy_trainer(Toy(lambda output, step: 0 * output + step), tmp_path, max_steps=5, logging_steps=3).train()
    assert [(line["step"], line["loss"]) for line in read_metrics(tmp_path)] == [(3, 2), (5, 4.5)]


def test_loss_scaling_skips_overflows_and_unscales_the_gradient(tmp_path):
    """fp16 needs a GPU, so the scaler and the half-precision product are put in by hand."""
    toy = Toy(lambda output, step: (output.half() * 4).float())
    trainer = toy_trainer(toy, tmp_path, max_steps=4, learning_rate=0.1)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
    trainer.optimizer = type(trainer.optimizer)(trainer.optimizer.optimizer, scaler=trainer.accelerator.scaler)
    trainer.train()
    [line] = read_metrics(tmp_path)
    assert (line["step"], line["skipped_steps"], line["grad_norm"]) == pytest.approx((4, 3, 4 * 2**0.5))
    assert toy.model.weight.item() == pytest.approx(0.9)
