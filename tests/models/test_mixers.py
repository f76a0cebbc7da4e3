import math

import pytest
import torch
from torch import nn

from hf_jepa import JepaEncoder, JepaEncoderConfig, JepaPredictor, JepaPredictorConfig
from hf_jepa.models import mttt
from hf_jepa.models.mixer import Arrangement, split_heads, take_tokens
from hf_jepa.models.s5 import StateSpace
from hf_jepa.models.scan_orders import scan_ranks

SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
MTTT_LINEAR = {"mttt_inner_model": "linear"} | dict.fromkeys(
    ("mttt_inner_bias", "mttt_decoder_norm", "mttt_learned_start"), False
)
PLAIN = Arrangement()


def encoder(*mixers, **options):
    torch.manual_seed(0)
    return JepaEncoder(JepaEncoderConfig(**SMALL | {"image_size": 16, "patch_size": 4} | options, mixer=mixers))


def mixer(kind, **options):
    """In float64, with no tensor left at a value that would hide a mistake."""
    layer = encoder(kind, **options).layers[0].attention.double()
    for parameter in layer.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return layer


def tokens(count=12, batch=3):
    return torch.randn(batch, count, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def gather_in_order(count):
    return Arrangement(order=torch.arange(count)[None])


def test_the_impulse_response():
    layer = StateSpace(1, 1)
    values = {"log_decay": [math.log(0.5)], "frequency": [0.0], "log_step": [math.log(0.1)], "skip": [0.0]}
    values |= {"input_matrix": [[1.0], [0.0]], "output_matrix": [[1.0, 0.0]]}
    layer.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    response = layer(torch.tensor([1.0, 0, 0]).view(1, 3, 1)).flatten().tolist()
    assert response == pytest.approx([0.097541, 0.092784, 0.088259], abs=1e-6)


def plain_loop(layer, inputs):
    pole = torch.complex(-layer.log_decay.exp(), layer.frequency)
    a = (pole * layer.log_step.exp()).exp()
    b = ((a - 1) / pole)[:, None] * torch.complex(layer.input_matrix[::2], layer.input_matrix[1::2])
    c = torch.complex(layer.output_matrix[:, ::2], layer.output_matrix[:, 1::2])
    assert (a.abs() < 1).all()
    state, outputs = 0, []
    for token in inputs.unbind(1):
        state = a * state + token.to(b.dtype) @ b.T
        outputs.append((state @ c.T).real + layer.skip * token)
    return torch.stack(outputs, dim=1)


@pytest.mark.parametrize("count", [1, 16, 17, 64, 300])
def test_the_scan_and_its_gradients_are_those_of_a_plain_loop(count):
    layer, inputs = mixer("s5").scans[0], tokens(count)
    fast, slow = layer(inputs), plain_loop(layer, inputs)
    torch.testing.assert_close(fast, slow, atol=1e-10, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [*layer.parameters()]) for y in (fast, slow)))


def test_the_scan_stays_in_fp32_under_autocast():
    layer, inputs = mixer("s5").scans[0].float(), tokens(40).float()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = layer(inputs)
    assert torch.equal(under_autocast, layer(inputs))


@pytest.mark.parametrize("count", [25, 100])
def test_attention_has_the_same_gradients_under_autocast(count):
    layer, gradients = mixer("attention").float(), []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            output = layer(tokens(count).float(), PLAIN)[0]
        gradients += torch.autograd.grad(output.float().square().sum(), layer.qkv_proj.weight)
    assert output.dtype == torch.bfloat16
    assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


def test_the_first_values_of_s5():
    layer = encoder("s5", hidden_size=256).layers[0].attention.scans[0]
    assert layer.log_decay.exp().tolist() == pytest.approx([n + 0.5 for n in range(64)])
    assert layer.frequency.tolist() == pytest.approx([n * math.pi for n in range(64)])
    assert 0.001 <= layer.log_step.exp().min() < layer.log_step.exp().max() <= 0.1
    variances = [matrix.var().item() for matrix in (layer.input_matrix, layer.output_matrix)]
    assert variances == pytest.approx([1 / 64, 1 / 256], rel=0.03)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_one_direction_is_causal(bidirectional):
    layer, inputs = mixer("s5", s5_bidirectional=bidirectional), tokens(40)
    changed = torch.cat([inputs[:, :20], -inputs[:, 20:]], dim=1)
    first, second = (layer(each, gather_in_order(40)).tokens[:, :20] for each in (inputs, changed))
    assert torch.allclose(first, second) != bidirectional


def test_fusion_starts_as_the_identity_and_then_adds_neighbours():
    fusion = encoder("s5", s5_fusion=True).layers[0].attention.fusion.double()
    inputs, cells = tokens(3), torch.tensor([[9, 5, 1]])  # one column of a 4x4 grid, from the third row up
    arrangement = Arrangement(cells=cells, grid=(1, 4, 4))
    assert torch.equal(fusion(inputs, arrangement), inputs)
    fusion.kernels.data[:, 1, 0, 1] = 1  # two rows up
    wanted = inputs.clone()
    wanted[:, 0] += inputs[:, 2]
    torch.testing.assert_close(fusion(inputs, arrangement), wanted)


def test_patterns():
    assert JepaEncoderConfig(mixer=["s5"], mixer_pattern="3:1", num_hidden_layers=6).layer_mixers == [
        *("s5", "s5", "s5", "attention", "s5", "s5")
    ]
    assert JepaEncoderConfig(mixer=["mttt", "linear"], num_hidden_layers=3).layer_mixers == ["mttt", "linear", "mttt"]


def scan_order(side, order, frames=1):
    return scan_ranks(torch.arange(frames * side**2), (frames, side, side), order).argsort().tolist()


def test_scan_orders():
    assert scan_order(3, "zigzag") == [0, 1, 2, 5, 4, 3, 6, 7, 8]
    assert scan_order(2, "hilbert", frames=2) == [0, 2, 3, 1, 4, 6, 7, 5]
    assert scan_order(3, "hilbert") == [0, 1, 4, 3, 6, 7, 8, 5, 2]
    assert scan_order(4, "hilbert") == [0, 1, 5, 4, 8, 12, 13, 9, 10, 14, 15, 11, 7, 6, 2, 3]


@pytest.mark.parametrize("order", ["zigzag", "hilbert"])
def test_a_scan_moves_from_neighbour_to_neighbour(order):
    places = torch.tensor([divmod(cell, 16) for cell in scan_order(16, order)])
    assert (places.diff(dim=0).abs().sum(dim=1) == 1).all()


def test_features_come_back_in_grid_order_and_follow_the_scan():
    model, images = encoder("s5", scan_order="hilbert", s5_bidirectional=False), torch.randn(1, 3, 16, 16)
    changed = images.clone()
    changed[..., 12:, :4] += 1  # cell 12
    moved = (model(images).last_hidden_state != model(changed).last_hidden_state).any(dim=-1)[0]
    order = scan_order(4, "hilbert")
    assert moved.nonzero().flatten().tolist() == sorted(order[order.index(12) :])


@pytest.mark.parametrize("kind", ["attention", "s5", "linear", "mttt"])
def test_a_cell_s_features_do_not_depend_on_how_the_kept_cells_are_listed(kind):
    model, images = encoder(kind, scan_order="zigzag", s5_fusion=True).double(), torch.randn(2, 3, 16, 16)
    keep = torch.rand(2, 16).argsort()
    torch.testing.assert_close(model(images, keep).last_hidden_state, take_tokens(model(images)[0], keep))


def test_attention_ignores_the_scan_order():
    images = torch.randn(2, 3, 16, 16)
    assert torch.equal(*(encoder("attention", scan_order=order)(images)[0] for order in ("raster", "hilbert")))


def test_the_predictor_scans_its_context_and_then_its_targets():
    config = JepaPredictorConfig(
        **SMALL, encoder_hidden_size=16, grid_size=4, mixer=["s5"], scan_order="hilbert", s5_bidirectional=False
    )
    predictor, context, cells = JepaPredictor(config).double(), tokens(2, 1), torch.tensor([[2, 3]])  # the scan's end
    both, first, second = (predictor(context, cells, torch.tensor([[own]]))[0, 0] for own in ([4, 5], [5], [4]))
    torch.testing.assert_close(both[1], first[0])  # Hilbert's curve passes 5 before 4.
    assert not torch.allclose(both[0], second[0], atol=1e-9, rtol=0)
    assert not torch.allclose(predictor(-context, cells, torch.tensor([[[5]]]))[0, 0], first, atol=1e-9, rtol=0)


@pytest.mark.parametrize(("feature_map", "normalizer"), [("elu", True), ("elu", False), ("identity", False)])
def test_linear_attention_is_its_quadratic_form(feature_map, normalizer):
    layer, inputs = mixer("linear", linear_feature_map=feature_map, linear_normalizer=normalizer), tokens()
    query, key, value = split_heads(layer.qkv_proj(inputs), 3, 2)
    if feature_map == "elu":
        query, key = nn.functional.elu(query) + 1, nn.functional.elu(key) + 1
    weights = query @ key.mT
    weights = weights / (weights.sum(dim=-1, keepdim=True) if normalizer else 12 * 8)
    torch.testing.assert_close(layer(inputs, PLAIN).tokens, layer.o_proj((weights @ value).transpose(1, 2).flatten(2)))


def test_mttt_linear_is_identity_linear_attention():
    trained, linear = (
        mixer("mttt", **MTTT_LINEAR),
        mixer("linear", linear_feature_map="identity", linear_normalizer=False),
    )
    linear.qkv_proj.weight.data = torch.cat([trained.qk_proj.weight, trained.decoder_weight])
    linear.qkv_proj.bias.data = torch.cat([trained.qk_proj.bias, -trained.decoder_weight @ trained.decoder_bias])
    linear.o_proj = trained.o_proj
    torch.testing.assert_close(trained(tokens(), PLAIN).tokens, linear(tokens(), PLAIN).tokens, atol=1e-10, rtol=0)


@pytest.mark.parametrize("inner_model", ["mlp", "linear"])
@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_written_out_gradient_is_autograd_s(inner_model, norm, mode):
    layer, inputs = mixer("mttt", mttt_inner_model=inner_model, mttt_decoder_norm=norm), tokens(batch=1)
    keys, start = split_heads(layer.qk_proj(inputs), 2, 2)[1], [first() for first in layer.start]
    decoded = mttt.apply_inner(start, keys) @ layer.decoder_weight.view(2, 8, 16) + layer.decoder_bias
    if norm:
        decoded = nn.functional.layer_norm(decoded, (16,), eps=1e-6) * layer.norm_weight.view(2, 1, 16)
        decoded = decoded + layer.norm_bias.view(2, 1, 16)
    loss = (decoded - inputs).square().sum() / (2 * 12 * 8)
    wanted = torch.autograd.grad(loss, [tensor for inner in start for tensor in inner])
    with mode():
        errors, gradients = layer.inner_gradients(start, keys, inputs[:, None])
    torch.testing.assert_close([tensor for inner in gradients for tensor in inner], wanted, atol=1e-12, rtol=0)
    assert layer.inner_loss(errors).item() == pytest.approx(loss.item())


def test_training_differentiates_through_the_inner_steps():
    layer, inputs = mixer("mttt", mttt_steps=2), tokens(4, 1).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: layer(x, PLAIN).tokens, inputs, fast_mode=True)
    layer(inputs, PLAIN).tokens.square().sum().backward()
    assert layer.qk_proj.weight.grad[16:].abs().min() > 0 and layer.decoder_weight.grad.abs().min() > 0


def test_full_batch_mttt_is_equivariant_and_keeps_samples_apart():
    layer, inputs, shuffle = mixer("mttt", mttt_steps=2), tokens(), torch.randperm(12)
    whole = layer(inputs, PLAIN).tokens
    torch.testing.assert_close(layer(inputs[:1, shuffle], PLAIN).tokens, whole[:1, shuffle])
    torch.testing.assert_close(*(mixer("mttt", mttt_sgd=sgd)(inputs, PLAIN).tokens for sgd in (False, True)))


@pytest.mark.parametrize("rate", [0.0, 1.0])
def test_without_an_inner_step_mttt_is_token_wise(rate):
    layer, inputs = mixer("mttt", mttt_learning_rate=rate), tokens()
    assert torch.allclose(layer(inputs[:, :5], PLAIN).tokens, layer(inputs, PLAIN).tokens[:, :5]) == (rate == 0)


def test_small_inner_steps_lower_the_inner_loss():
    losses = mixer("mttt", mttt_steps=3, mttt_learning_rate=0.01)(tokens(), Arrangement(wants_inner_losses=True))[1]
    assert losses.shape == (3, 4) and (losses.diff() < 0).all()


@pytest.mark.parametrize("training", [True, False])
def test_inner_sgd_gives_each_head_every_token_once(training):
    layer = mixer("mttt", mttt_steps=4, mttt_sgd=True).train(training)
    numbers = torch.arange(14.0).view(1, 1, 14, 1)
    first, second = (layer._inner_batches(numbers.expand(1, 2, 14, 1), numbers) for _ in range(2))
    assert [keys.shape[2] for keys, _ in first] == [4, 4, 3, 3] and all(torch.equal(*part) for part in first)
    seen = torch.cat([keys for keys, _ in first], dim=2).view(2, 14)
    assert (seen.sort().values == numbers.flatten()).all() and not torch.equal(seen[0], seen[1])
    assert torch.equal(first[0][0], second[0][0]) != training


def test_parameter_counts():
    def count(kind):
        with torch.device("meta"):
            layer = encoder(kind, hidden_size=384, num_attention_heads=6).layers[0].attention
        return sum(parameter.numel() for parameter in layer.parameters())

    assert (count("mttt"), count("attention")) == (794_496, 591_360)


def test_the_first_values_of_mttt():
    layer = encoder("mttt", hidden_size=256).layers[0].attention
    variances = [weight.var().item() for weight in (layer.qk_proj.weight, layer.decoder_weight, layer.o_proj.weight)]
    assert variances == pytest.approx([1 / 256] * 3, rel=0.03)
    assert layer.start[0].weight.var().item() == pytest.approx(2 / (128 + 512), rel=0.03)
    frozen = encoder("mttt", **MTTT_LINEAR).layers[0].attention.start
    assert not [*frozen.parameters()] and not frozen[0].weight.any()


@pytest.mark.parametrize("kind", ["s5", "linear", "mttt"])
def test_work_grows_linearly_with_the_tokens(kind):
    from torch.utils.flop_counter import FlopCounterMode

    def work(count):
        with FlopCounterMode(display=False) as counter:
            mixer(kind)(tokens(count, 1), gather_in_order(count))
        return counter.get_total_flops()

    assert work(4096) / work(256) == pytest.approx(16, rel=0.02)


@pytest.mark.parametrize("option", ["hidden_dropout_prob", "drop_path_rate"])
def test_dropout_acts_only_in_training(option):
    model, images = encoder("attention", **{option: 0.5}), torch.randn(1, 3, 16, 16).expand(32, -1, -1, -1)
    assert torch.equal(model.eval()(images)[0], encoder("attention")(images)[0])
    distinct = len(model.train()(images).pooler_output.round(decimals=4).unique(dim=0))
    assert distinct == (4 if option == "drop_path_rate" else 32)  # The first block is always kept.
