import pytest

from hf_jepa.training.optim.schedules import rates_at
from hf_jepa.training.settings import TrainingSettings


def learning_rates(**settings):
    settings = TrainingSettings(max_steps=10, learning_rate=1, **settings)
    return [rates_at(step, settings).learning_rate for step in range(1, 11)]


def test_warm_up_then_constant_then_cool_down():
    expected = pytest.approx([0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0])
    assert learning_rates(lr_scheduler_type="constant", warmup_steps=2, cooldown_steps=4) == expected
    assert learning_rates(lr_scheduler_type="constant", warmup_steps=0.2, cooldown_steps=0.4) == expected


def test_linear_decay():
    assert learning_rates(lr_scheduler_type="linear", warmup_steps=0) == pytest.approx(
        [n / 10 for n in range(9, -1, -1)]
    )


def test_a_warm_up_longer_than_the_run_never_peaks():
    assert learning_rates(warmup_steps=20)[-1] == 0.5


def test_ipe_scale_gives_the_last_values_of_the_published_v_jepa_run():
    settings = TrainingSettings(
        max_steps=90_000,
        warmup_steps=12_000,
        learning_rate=6.25e-4,
        final_learning_rate=1e-6,
        weight_decay=0.04,
        final_weight_decay=0.4,
        ema_momentum=0.998,
        ipe_scale=1.25,
    )
    rates = rates_at(90_000, settings)
    assert rates.learning_rate == pytest.approx(7.5e-5, abs=1e-7)
    assert (rates.weight_decay, rates.ema_momentum) == pytest.approx((0.3656, 0.9996), abs=5e-5)


@pytest.mark.parametrize("ramp", [0.2, 20])
def test_the_momentum_ramp_can_end_before_the_run(ramp):
    settings = TrainingSettings(max_steps=100, ema_momentum=0.9, final_ema_momentum=0.98, ema_ramp_steps=ramp)
    assert [rates_at(step, settings).ema_momentum for step in (1, 11, 21, 100)] == pytest.approx(
        [0.9, 0.94, 0.98, 0.98]
    )
