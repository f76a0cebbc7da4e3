import pytest
import torch
from torch.nn import functional as F

from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.survey import Survey
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from hf_jepa.training.objective import Clock
from hf_jepa.training.optim.schedules import rates_at
from tests.helpers import ROOT, TINY, objective_of

RECIPES = ROOT / "recipes/vjepa"


def resolved(*layers, seconds=10.0, frame_rate=30.0):
    recipe = Recipe.from_layers(*layers, {"objective.name": "vjepa"})
    recipe.data.expect("video", "the test")
    survey = Survey(1000, 32, [0.5] * 3, [0.25] * 3, seconds, frame_rate)
    return plan.resolve(recipe, RunFacts(Machine("cpu", "CPU", 2, 10**10), survey))


def build(*layers):
    recipe = resolved(*layers)
    return objective_of(recipe)


def batch_for(objective):
    torch.manual_seed(0)
    clips = torch.randint(256, (3, 8, 3, 18, 18), dtype=torch.uint8)
    return objective.batch_builder()([Sample(clip) for clip in clips], Draws(0, 0, 3))


def test_the_loss_is_l1_with_groups_weighing_equally():
    objective = build(TINY, {"objective.masks": "blocks", "objective.group_scales": ["0.05", "0.7"]})
    batch = batch_for(objective)
    pixels = objective.normalize(batch["images"])
    wanted = F.layer_norm(objective.target_encoder(pixels).last_hidden_state, (16,))
    errors = [
        (
            objective.predictor(objective.encoder(pixels, keep=context).last_hidden_state, context, targets)[:, 0]
            - wanted[torch.arange(3)[:, None], targets[:, 0]]
        ).abs()
        for context, targets in zip(batch["contexts"], batch["targets"], strict=True)
    ]
    assert errors[0].numel() != errors[1].numel()
    torch.testing.assert_close(objective(batch, Clock(1, 1)).value, (errors[0].mean() + errors[1].mean()) / 2)


@pytest.mark.parametrize(("per_group", "trained"), [(False, [True, False, False]), (True, [True, True, False])])
def test_which_mask_tokens_learn(per_group, trained):
    tokens = {"objective.mask_token_per_group": per_group, "objective.num_mask_tokens": 3}
    objective = build(TINY, {"objective.masks": "blocks"}, tokens)
    assert not objective.predictor.mask_tokens.any()
    objective(batch_for(objective), Clock(1, 1)).value.backward()
    assert objective.predictor.mask_tokens.grad.flatten(1).any(dim=1).tolist() == trained


def test_all_frames_of_a_clip_get_one_view():
    options = {"crop_scale": [0.3, 1], "horizontal_flip": True, "color_distortion": 1, "gaussian_blur": True}
    objective = build(TINY, {f"objective.{key}": value for key, value in options.items()})
    still = torch.randint(256, (1, 3, 30, 40), dtype=torch.uint8).expand(8, -1, -1, -1)
    views = objective.batch_builder()([Sample(still)] * 8, Draws(0, 0, 8))["images"]
    assert (views == views[:, :1]).all() and len(views.unique(dim=0)) == 8


@pytest.mark.parametrize(
    ("seconds", "frame_rate", "frames", "rate"), [(10, 30, 8, 4), (1, 30, 8, 8), (0.2, 25, 4, 20), (60, 1, 8, 1)]
)
def test_clips_are_chosen_to_fit_the_videos(seconds, frame_rate, frames, rate):
    recipe = resolved(seconds=seconds, frame_rate=frame_rate)
    assert (recipe.model.num_frames, recipe.data.frame_rate) == (frames, rate)


def test_the_first_recipe_ends_on_the_published_values():
    rates = rates_at(90_000, resolved(read_recipe_file(RECIPES / "vitl16_v1.yaml")))
    assert [rates.ema_momentum, rates.weight_decay] == pytest.approx([0.9996, 0.3656], abs=1e-4)
    assert rates.learning_rate == pytest.approx(7.50e-5, abs=1e-7)


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_builds(path):
    with torch.device("meta"):
        assert "V-JEPA" in build(read_recipe_file(path)).describe()
