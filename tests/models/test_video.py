import pytest
import torch
from transformers import VJEPA2Config, VJEPA2Model

from hf_jepa import JepaVideoEncoder, JepaVideoEncoderConfig, JepaVideoPredictor, JepaVideoPredictorConfig
from hf_jepa.backbones.settings import ModelSettings
from hf_jepa.models.positions import coordinates_of, rotation_3d, rotation_in_time, sincos_table_3d
from hf_jepa.pretrained.parent import Parent
from tests.backbones.makers import scrambled

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12, "patch_size": 4}
VARIANTS = [
    {"positions": "rope"},
    {"positions": "paired_rope"},
    {"positions": "sincos"},
    {"positions": "image", "factorized": True, "tubelet_size": 1},
]


def networks(**options):
    values = {**SHAPE, "intermediate_size": 48, "num_frames": 4, **options}
    predictor = JepaVideoPredictor(JepaVideoPredictorConfig(**values, encoder_hidden_size=32))
    return scrambled(JepaVideoEncoder(JepaVideoEncoderConfig(**values))), scrambled(predictor)


def tubes(places, steps):
    return (torch.arange(steps)[:, None] * 9 + torch.tensor(places)).flatten().expand(2, -1)


def test_token_counts_and_order():
    assert [ModelSettings(image_size=side, num_frames=16, tubelet_size=2).cells for side in (224, 256)] == [1568, 2048]
    assert coordinates_of(torch.tensor(437), (8, 14, 14)).tolist() == [2, 3, 3]


def test_the_3d_table_has_342_channels_an_axis():
    table = sincos_table_3d((2, 3, 4), 1024)[0].view(2, 3, 4, -1)
    moved = [(table[cell] != table[0, 0, 0]).nonzero().flatten() for cell in ((1, 0, 0), (0, 1, 0), (0, 0, 1))]
    assert [int(channels[0]) for channels in moved] == [0, 342, 684]
    assert table.shape[-1] == 1024 and all(channels[-1] - channels[0] < 342 for channels in moved)
    angles = 2 * 10000 ** (-2 * torch.arange(171) / 342)
    torch.testing.assert_close(table[1, 2, 3, 342:684], torch.cat([angles.sin(), angles.cos()]))


@pytest.mark.parametrize(("head_width", "per_axis"), [(64, 20), (32, 10)])
def test_channels_that_turn(head_width, per_axis):
    turning = rotation_3d(torch.tensor([[[0, 1, 0]]]), head_width, paired=True).sin.flatten().nonzero().flatten()
    assert turning.tolist() == list(range(per_axis, 2 * per_axis))


@pytest.mark.parametrize(("paired", "second"), [(True, 0.8415), (False, 0.0100)])
def test_the_two_rotary_layouts(paired, second):
    turned = rotation_3d(torch.tensor([[[1, 0, 0]]]), 12, paired).apply(torch.eye(12)[0]).flatten()
    assert turned[:4].tolist() == pytest.approx([0.5403, second, 0, 0], abs=1e-4)


def test_only_the_paired_layout_ignores_a_shift():
    torch.manual_seed(0)
    heads, coordinates = torch.randn(1, 1, 5, 16), torch.randint(8, (1, 5, 3))

    def logits(shift, paired):
        turned = rotation_3d(coordinates + shift, 16, paired).apply(heads)
        return turned @ turned.mT

    torch.testing.assert_close(logits(0, True), logits(3, True), atol=1e-4, rtol=0)
    assert not torch.allclose(logits(0, False), logits(3, False), atol=0.1)


def test_time_pairs_a_channel_with_the_one_half_a_head_on():
    turned = rotation_in_time(2, 4, torch.device("cpu")).apply(torch.eye(4)[0].expand(2, 4))
    assert turned[0, 0, 1].tolist() == pytest.approx([0.5403, 0, 0.8415, 0], abs=1e-4)


@pytest.mark.parametrize("options", VARIANTS)
def test_predictions_come_from_the_context_alone_and_follow_the_targets(options):
    encoder, predictor = networks(**options)
    steps = encoder.config.grid[0]
    clips, context = torch.randn(2, 4, 3, 12, 12), tubes([0, 1, 2, 4], steps)

    def predict(clips, *blocks):
        targets = torch.stack([tubes(places, steps) for places in blocks], dim=1)
        return predictor(encoder(clips, keep=context).last_hidden_state, context, targets).unflatten(2, (steps, -1))

    predicted = predict(clips, [6, 7, 8], [3, 5, 6])
    other_targets, other_context = clips.clone(), clips.clone()
    other_targets[..., 8:, :] = other_context[..., :4, :4] = 0
    assert torch.equal(predict(other_targets, [6, 7, 8], [3, 5, 6]), predicted)
    assert not torch.allclose(predict(other_context, [6, 7, 8], [3, 5, 6]), predicted, atol=1e-2)
    torch.testing.assert_close(predict(clips, [8, 6, 7])[:, 0], predicted[:, 0, :, [2, 0, 1]], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", VARIANTS)
def test_keeping_every_tubelet_changes_nothing(options):
    encoder, _ = networks(**options)
    clips, every = torch.randn(2, 4, 3, 12, 12), tubes(range(9), encoder.config.grid[0])
    torch.testing.assert_close(
        encoder(clips, every).last_hidden_state, encoder(clips).last_hidden_state, atol=1e-4, rtol=0
    )


def test_factorised_features_know_time_only_from_what_moves():
    encoder, _ = networks(**VARIANTS[-1])
    assert len(encoder.layers) == 4
    clips = torch.randn(1, 4, 3, 12, 12)
    still = encoder(clips[:, :1].expand(-1, 4, -1, -1, -1)).last_hidden_state.view(4, 9, -1)
    torch.testing.assert_close(still, still[:1].expand(4, -1, -1))
    forwards, backwards = (encoder(each).last_hidden_state.view(4, 9, -1) for each in (clips, clips.flip(1)))
    assert not torch.allclose(forwards, backwards.flip(0), atol=1e-2)


def test_deeper_blocks_start_smaller_and_load_unchanged(tmp_path):
    torch.manual_seed(0)
    encoder = JepaVideoEncoder(JepaVideoEncoderConfig(**SHAPE, scale_init_by_depth=True))
    assert [block.mlp.fc2.weight.std().item() for block in encoder.layers] == pytest.approx([0.01414, 0.01], rel=0.02)
    encoder.save_pretrained(tmp_path)
    torch.testing.assert_close(JepaVideoEncoder.from_pretrained(tmp_path).state_dict(), encoder.state_dict())


@pytest.mark.parametrize("frames", [1, 4, 5])
def test_encoder_and_predictor_match_the_stock_model(frames, tmp_path):
    shape = {key: value for key, value in SHAPE.items() if key != "image_size"}
    config = VJEPA2Config(**shape, crop_size=12, frames_per_clip=4, pred_hidden_size=24, pred_num_attention_heads=2)
    stock = scrambled(VJEPA2Model(config))
    stock.save_pretrained(tmp_path)
    clips, context, targets = torch.randn(2, frames, 3, 12, 12), tubes([7, 0, 3], 1), tubes([8, 2], 1)
    expected = stock(clips, context_mask=[context], target_mask=[targets])

    parent = Parent.open(str(tmp_path))
    for encoder in (parent.encoder, JepaVideoEncoder.from_pretrained(tmp_path)):
        torch.testing.assert_close(encoder(clips).last_hidden_state, expected.last_hidden_state, atol=1e-4, rtol=0)
    predicted = parent.predictor(expected.masked_hidden_state, context, targets[:, None], mask_token=1)
    torch.testing.assert_close(predicted[:, 0], expected.predictor_output.last_hidden_state, atol=1e-4, rtol=0)
