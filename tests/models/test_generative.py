from functools import partial

import pytest
import torch

from hf_jepa import JepaEncoderConfig, JepaPredictorConfig, JepaSlotPrior
from hf_jepa.data.rng import Draws
from hf_jepa.models.flow import euler_sample, flow_loss, guided, stochastic_sample
from hf_jepa.models.slot_prior import JepaSlotPriorConfig, guidance_of_slots, swiglu_width
from hf_jepa.models.slot_tokenizer import JepaSlotTokenizerConfig
from tests.backbones.makers import IMAGES, scrambled

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_slots": 5, "sampling_steps": 3}


def new_prior(**changes):
    torch.manual_seed(0)
    predictor = JepaPredictorConfig(**IMAGES, encoder_hidden_size=16, grid_size=4)
    parts = {"encoder_config": JepaEncoderConfig(**IMAGES), "predictor_config": predictor}
    tokenizer = JepaSlotTokenizerConfig(**SHAPE, **parts, decoded_size=8, decoder_patch_size=4)
    config = JepaSlotPriorConfig(**SHAPE | changes, tokenizer_config=tokenizer, head_hidden_size=8, num_labels=3)
    return JepaSlotPrior(config).eval()


@pytest.fixture
def prior():
    return scrambled(new_prior())


def seeded():
    return torch.Generator().manual_seed(0)


def test_slots_are_standardised_and_see_no_later_query(prior):
    tokenizer, pixels = prior.tokenizer, torch.randn(2, 3, 16, 16)
    slots = tokenizer.encode(pixels)
    torch.testing.assert_close(slots.mean(-1), torch.zeros(2, 5))
    torch.testing.assert_close(slots.square().sum(-1), torch.full((2, 5), 15.0))
    tokenizer.coder.queries.data[0, 2] += torch.randn(16)
    assert (tokenizer.encode(pixels) != slots).any(dim=(0, 2)).tolist() == [False, False, True, True, True]


def test_slots_after_the_prefix_are_ignored_and_get_no_gradient(prior):
    coder, slots = prior.tokenizer.coder, torch.randn(2, 5, 16, requires_grad=True)
    velocity = partial(coder.decoder, coder.with_nulls(slots, torch.tensor([2, 0]).view(-1, 1, 1)))
    flow_loss(velocity, torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.rand(2)).backward()
    assert slots.grad.any(dim=2).tolist() == [[True, True, False, False, False], [False] * 5]
    decode = prior.tokenizer.decode
    assert torch.equal(decode(slots[:, :2], generator=seeded()), decode(coder.with_nulls(slots, 2), generator=seeded()))
    torch.testing.assert_close(decode(slots, guidance=0, generator=seeded()), decode(slots[:, :0], generator=seeded()))


def test_a_filled_block_owes_nothing_to_its_own_pixels(prior):
    is_hidden, pixels = torch.arange(16) < 4, torch.randn(1, 3, 16, 16)
    inside, outside = pixels.clone(), pixels.clone()
    inside[..., :4, :], outside[..., 4:8, :] = 0, 0
    slots = [prior.tokenizer.encode_predicted(each, is_hidden) for each in (pixels, inside, outside)]
    assert torch.equal(slots[0], slots[1]) and not torch.allclose(slots[0], slots[2])


def test_conditions_are_causal_and_the_cache_changes_nothing(prior):
    labels, slots, cache = torch.tensor([0, 3]), torch.randn(2, 4, 16), []
    whole = prior.transformer(labels, slots)
    stepwise = [prior.transformer(labels, slots[:, :count], cache) for count in (0, 1, 3, 4)]
    torch.testing.assert_close(torch.cat(stepwise, dim=1), whole)
    slots[:, 2] += 1
    assert (prior.transformer(labels, slots) != whole).any(dim=(0, 2)).tolist() == [False, False, False, True, True]
    drawn = [prior.sample_slots([0, 2], seeded(), guidance=3, use_cache=each) for each in (True, False)]
    torch.testing.assert_close(*drawn, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("conditioning", ["concat", "adaln"])
def test_the_first_loss(conditioning):
    head, slots = new_prior(head_conditioning=conditioning).transformer.head, torch.randn(20_000, 16)
    slots = (slots - slots.mean(-1, keepdim=True)) / slots.std(-1, keepdim=True)
    assert not head(slots, slots, torch.rand(len(slots))).any()
    loss = flow_loss(partial(head, slots), slots, torch.randn_like(slots), torch.rand(len(slots)))
    assert loss.item() == pytest.approx(1.9375, abs=0.02)


def test_published_sizes_and_schedules():
    linear = guidance_of_slots(6, "linear", 32)
    assert (swiglu_width(1024), linear[0], linear[-1], guidance_of_slots(6, "constant", 2)) == (
        2816,
        1.15625,
        6,
        [6, 6],
    )
    pushed = guided(lambda points, times: torch.tensor([[3.0], [1.0]]), 2.5)
    assert pushed(torch.zeros(1, 1), torch.zeros(1)).item() == 6


def test_options_of_sampling(prior):
    def drawn(labels=(0,), **options):
        return prior.sample_slots(list(labels), seeded(), **options)

    assert torch.equal(drawn(num_slots=2), drawn()[:, :2])
    assert not any(torch.allclose(drawn(), other) for other in (drawn([1]), drawn(temperature=0), drawn(guidance=2)))
    torch.testing.assert_close(drawn(guidance=0, guidance_schedule="constant"), drawn([3]), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="from 1 to 5"):
        drawn(num_slots=6)
    with pytest.raises(ValueError, match="from 0 to 2, or 3 for no class"):
        drawn([-1])
    with pytest.raises(ValueError, match="guidance must be 1"):
        new_prior(label_dropout=0.0).generate([0], guidance=2)


def test_half_precision(prior):
    pixels = torch.randn(1, 3, 16, 16)
    slots, half = prior.tokenizer.encode(pixels), prior.bfloat16()
    torch.testing.assert_close(half.tokenizer.encode(pixels), slots, atol=0.15, rtol=0)
    assert half.generate([0], guidance=2).isfinite().all()


def test_samplers_on_a_known_distribution():
    def exact(points, times, mean=2.0, variance=0.25):
        return mean + (times * variance - (1 - times)) * (points - times * mean) / (
            times**2 * variance + (1 - times) ** 2
        )

    noise = torch.randn(50_000, generator=seeded())
    warm, cold = (stochastic_sample(exact, noise, 250, each, torch.Generator().manual_seed(1)) for each in (1, 0))
    plain = euler_sample(exact, noise, 250)
    found = [float(value) for samples in (warm, cold, plain) for value in (samples.mean(), samples.std())]
    assert found == pytest.approx([2, 0.49, 2, 0.15, 2, 0.5], abs=0.012)


def test_noise_is_normal_and_belongs_to_a_sample():
    whole = Draws(0, 0, 4).normal(20_000)
    assert (whole.mean(), whole.std(), (whole**4).mean()) == pytest.approx((0, 1, 3), abs=0.06)
    assert (Draws(0, 2, 2).normal(20_000) == whole[2:]).all()
