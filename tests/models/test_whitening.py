import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from hf_jepa import JepaEncoder, JepaEncoderConfig, Recipe
from hf_jepa.models.whitening import patch_whitener, unscaled_features, unwhitened, with_white_features
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.helpers import objective_of, read_metrics, train_tiny

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def correlations(features):
    return (features.T.corrcoef() - torch.eye(features.shape[1])).abs()


@pytest.fixture(params=[{}, {"class_token": True, "layer_scale": True}], ids=["jepa", "dinov2"])
def encoder(request):
    torch.manual_seed(0)
    encoder = JepaEncoder(JepaEncoderConfig(image_size=8, patch_size=4, **SHAPE, **request.param)).requires_grad_(False)
    for weight in encoder.parameters():  # so that no gain is one and no bias zero
        weight += 0.2 * torch.randn_like(weight)
    return encoder


def test_whitened_patches_are_uncorrelated_and_as_strong_as_before():
    torch.manual_seed(0)
    patches = torch.randn(5000, 6) + 2 * torch.randn(5000, 1)
    white = patches @ patch_whitener(patches)
    assert correlations(patches).max() > 0.7 and correlations(white).max() < 0.05
    assert float(white.square().mean() / patches.square().mean()) == pytest.approx(1, rel=1e-3)


def test_features_become_centred_and_no_direction_dominates(encoder):
    images = torch.randn(400, 3, 8, 8) + 3 * torch.randn(400, 1, 1, 1)
    before = encoder(images).pooler_output
    after = with_white_features(encoder, unscaled_features(encoder, images))(images).pooler_output
    assert after.mean(0).abs().max() < 1e-4
    spectra = [torch.linalg.eigvalsh(features.T.cov()).flip(0) for features in (before, after)]
    assert spectra[0][0] > 10 * spectra[0][10]
    assert spectra[1][0] < 1.5 and spectra[1][10] > 0.5
    assert torch.equal(encoder(images).pooler_output, before)


def test_whitening_is_an_affine_map_of_every_token_of_any_image(encoder):
    white = with_white_features(encoder, unscaled_features(encoder, torch.randn(100, 3, 8, 8)))
    images = torch.randn(100, 3, 12, 12)
    before = encoder(images).last_hidden_state
    torch.testing.assert_close(unwhitened(white, white(images).last_hidden_state), before, atol=1e-4, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_images_that_are_all_alike_give_finite_weights(encoder, count):
    white = with_white_features(encoder, unscaled_features(encoder, torch.zeros(count, 3, 8, 8)))
    assert white(torch.randn(2, 3, 8, 8)).pooler_output.isfinite().all()
    assert patch_whitener(torch.zeros(count, 12)).isfinite().all()


@pytest.mark.parametrize("name", ["lejepa", "ijepa"])
def test_the_stock_export_has_the_patch_whitening_in_its_weights(photos, tmp_path, name):
    run = train_tiny(photos, tmp_path, {"objective.name": name, "model.whiten_patches": True})
    recipe = Recipe.from_layers(read_recipe_file(run / "recipe.yaml"))
    objective = objective_of(recipe)
    objective.load_state_dict(load_file(run / "checkpoint-4" / "weights.safetensors"))
    trained, images = objective.exports()[""], torch.randn(3, 3, 16, 16)
    assert not torch.equal(trained.embeddings.whitener, torch.eye(48))
    assert torch.equal(trained.embeddings.whitener, objective.encoder.embeddings.whitener)
    torch.testing.assert_close(
        AutoModel.from_pretrained(run)(images).last_hidden_state, trained(images).last_hidden_state
    )


def test_whitening_features_changes_the_export_but_not_training_or_health(photos, tmp_path):
    plain, white = (
        train_tiny(photos, tmp_path / str(on), {"objective.name": "lejepa", "model.whiten_features": on})
        for on in (False, True)
    )
    assert [line["loss"] for line in read_metrics(plain)] == [line["loss"] for line in read_metrics(white)]
    assert (plain / "model.safetensors").read_bytes() != (white / "model.safetensors").read_bytes()
    health = [json.loads((run / "results.json").read_text())["health"] for run in (plain, white)]
    for key in ("feature_std", "effective_rank", "top_two_share", "feature_covariance"):
        assert health[1][key] == pytest.approx(health[0][key], rel=1e-3)
