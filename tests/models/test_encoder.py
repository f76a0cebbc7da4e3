import pytest
import torch
from transformers import IJepaConfig, IJepaForImageClassification, IJepaModel

from hf_jepa import JepaEncoder, JepaEncoderConfig, JepaPredictor, JepaPredictorConfig

BODY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
SHAPE = {**BODY, "image_size": 16, "patch_size": 4}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_stock_checkpoint_gives_the_stock_features_at_any_size(tmp_path):
    stock = IJepaModel(IJepaConfig(**SHAPE, initializer_range=0.3))
    stock.save_pretrained(tmp_path)
    ours, report = JepaEncoder.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    for pixels in (torch.randn(2, 3, 16, 16), torch.randn(2, 3, 24, 32)):
        expected = stock(pixels, output_hidden_states=True, interpolate_pos_encoding=True)
        output = ours(pixels, output_hidden_states=True)
        torch.testing.assert_close(output.last_hidden_state, expected.last_hidden_state)
        torch.testing.assert_close(output.hidden_states, expected.hidden_states, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.pooler_output, expected.last_hidden_state.mean(1))
    assert ours(pixels).hidden_states is None


def test_the_body_of_a_stock_classifier_loads(tmp_path):
    IJepaForImageClassification(IJepaConfig(**SHAPE)).save_pretrained(tmp_path)
    assert not JepaEncoder.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]


def test_a_stock_model_that_we_cannot_represent_is_refused(tmp_path):
    IJepaModel(IJepaConfig(**SHAPE, hidden_act="relu")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="hidden_act"):
        JepaEncoder.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "make", [lambda: JepaEncoder(JepaEncoderConfig(**SHAPE)), lambda: JepaPredictor(JepaPredictorConfig(**BODY))]
)
def test_saving_and_loading_keeps_every_tensor(make, tmp_path):
    model = make()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_kept_patches_carry_their_own_positions():
    encoder, pixels = JepaEncoder(JepaEncoderConfig(**SHAPE)), torch.randn(1, 3, 16, 16)
    order = torch.randperm(16)
    shuffled = encoder(pixels, keep=order[None]).last_hidden_state
    torch.testing.assert_close(shuffled, encoder(pixels).last_hidden_state[:, order])


def test_the_predictor_keeps_blocks_apart():
    predictor = JepaPredictor(JepaPredictorConfig(**BODY, encoder_hidden_size=8, grid_size=4))
    context, kept, targets = torch.randn(1, 3, 8), torch.tensor([[0, 1, 2]]), torch.tensor([[[4, 5], [10, 11]]])
    torch.testing.assert_close(predictor(context, kept, targets)[:, :1], predictor(context, kept, targets[:, :1]))
