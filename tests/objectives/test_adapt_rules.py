"""The plans that adapting makes, for a parent of DINOv2-small's shape on described machines."""

from dataclasses import replace

import pytest

from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.survey import Survey
from hf_jepa.evaluation.parent_trial import ParentTrial, Spread
from hf_jepa.objectives.adapt.rules import view_gb
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.run import plan

LAPTOP, CARD = Machine("cpu", "CPU", 2, 16 * 10**9), Machine("cuda", "GPU", 8, 24 * 10**9)
SPEEDS = {"cpu": 30_000, "cuda": 5_000_000}
PARENT = {"model.init_from": "parent", "model.size": "small", "model.patch_size": 14, "model.architecture": "dinov2"}
PARENT |= {"model.num_hidden_layers": 12, "model.hidden_size": 384, "objective.name": "adapt"}
BUNCHED, SPREAD = Spread(-2.0, 20), Spread(-3.5, 80)


def planned(images, side, settings=None, machine=LAPTOP, spread=BUNCHED):
    recipe = Recipe.from_layers(PARENT, settings or {})
    recipe.data.fill(num_channels=3, high_precision=False, holdout=0.0)
    survey = Survey(images, side, [0.5] * 3, [0.2] * 3, num_available=1000)
    return plan.resolve(recipe, RunFacts(machine, survey, trial=ParentTrial(spread, SPEEDS[machine.device], 224, 3)))


def seconds_for_views(recipe):
    model, objective = recipe.model, recipe.objective
    return objective.num_images * objective.num_views * (model.cells + 1) * 12 / SPEEDS["cpu"]


@pytest.mark.parametrize("minutes", [2, 10, 60, 600])
@pytest.mark.parametrize(("images", "side"), [(20, 32), (200, 1000), (9000, 64), (10**6, 500)])
def test_the_fixed_views_fit_the_time_and_the_cap(images, side, minutes):
    recipe = planned(images, side, {"max_minutes": minutes})
    objective = recipe.objective
    assert 0 < objective.num_images <= images and seconds_for_views(recipe) < 0.45 * 60 * minutes
    assert objective.num_images * objective.num_views * view_gb(recipe.model, 3) <= objective.cache_gb == 4
    assert 112 <= recipe.model.image_size <= 224 and recipe.model.trainable_layers == 6


def test_small_pictures_are_enlarged_only_as_far_as_the_parent_needs():
    assert [planned(9000, side, {"max_minutes": 600}).model.image_size for side in (28, 190, 4000)] == [168, 196, 224]
    assert planned(9000, 28, {"max_minutes": 3}).model.image_size == 112


def test_large_images_are_averaged_with_the_parent_unless_the_recipe_chose_its_own_anchor():
    assert [planned(9000, side).objective.parent_share for side in (64, 167, 168, 4000)] == [0, 0, 0.7, 0.7]
    assert planned(9000, 500, {"objective.anchor_weight": 0.5}).objective.parent_share == 0
    on_patches = planned(9000, 500, {"objective.pooling": "mean"}).objective
    assert (on_patches.anchor_weight, on_patches.parent_share) == (0, 0)


def test_more_time_buys_images_and_resolution_and_few_images_get_more_views():
    short, long = (planned(9000, 500, {"max_minutes": minutes}) for minutes in (10, 60))
    assert short.model.image_size < long.model.image_size and short.objective.num_images < long.objective.num_images
    assert planned(200, 64, {"max_minutes": 10}).objective.num_views > short.objective.num_views


def test_with_no_length_a_cpu_gets_a_time_limit_and_a_gpu_none():
    assert planned(10**6, 500).max_minutes == 20 and planned(10**6, 500, machine=CARD).max_minutes is None
    assert planned(10**6, 500, {"max_steps": 10**5}).max_minutes is None


def test_a_length_in_steps_gives_a_plan_that_no_timing_decides(monkeypatch):
    first = planned(9000, 500, {"max_steps": 500})
    monkeypatch.setitem(SPEEDS, "cpu", 10)
    assert planned(9000, 500, {"max_steps": 500}) == first


def test_new_views_are_drawn_for_a_stream_a_mixture_and_more_than_a_gpu_can_cache():
    mixture = {"data.train": ["a", "b"], "data.weights": [1, 2]}
    runs = planned(None, 64), planned(9000, 64, mixture), planned(10**6, 500, machine=CARD)
    assert [run.objective.num_images for run in runs] == [0, 0, 0]
    assert planned(2000, 500, machine=CARD).objective.num_images == 2000


def test_the_targets_of_a_stream_are_fitted_within_the_time():
    recipe = planned(None, 64, {"max_minutes": 3})
    recipe.objective.num_images = recipe.objective.num_fitted_images
    assert 0.3 * 180 < seconds_for_views(recipe) < 0.45 * 180


def test_a_view_is_used_as_often_on_a_gpu_as_on_a_cpu():
    for machine, batch in ((LAPTOP, 64), (CARD, 256)):
        recipe = planned(1000, 64, {"max_minutes": 600}, machine)
        assert recipe.max_steps * batch / (1000 * recipe.objective.num_views) == pytest.approx(30, abs=0.1)


def test_spread_features_are_left_alone_unless_training_is_asked_for():
    alone = planned(9000, 32, {"max_minutes": 10}, spread=SPREAD)
    assert (alone.max_steps, alone.model.image_size) == (0, 224)
    for asked in ({"max_steps": 50}, {"model.trainable_layers": 2}, {"num_train_epochs": 1}):
        assert planned(9000, 32, asked, spread=SPREAD).max_steps > 0


def test_a_cpu_with_bf16_uses_it_for_a_wide_parent_unless_told_not_to():
    modern = replace(LAPTOP, fast_bf16=True)
    assert not planned(9000, 64).bf16 and not planned(9000, 64, {"bf16": False}, modern).bf16
    for settings in ({}, {"max_steps": 500}, {"objective.name": "lejepa", "max_minutes": 10}):
        assert planned(9000, 64, settings, modern).bf16
