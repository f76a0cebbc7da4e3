from dataclasses import replace

import pytest
import torch

from hf_jepa import Recipe, UsageError
from hf_jepa.common.machine import Machine
from hf_jepa.data.survey import Survey
from hf_jepa.data.targets import Targets
from hf_jepa.objectives import OBJECTIVES
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from tests.helpers import ROOT, objective_of

LAPTOP = Machine("cpu", "CPU", cores=4, memory=8 * 10**9)
SMALL_GPU = Machine("cuda", "old card", cores=8, memory=6 * 10**9)
CLUSTER = Machine("cuda", "new card", cores=16, memory=80 * 10**9, processes=4, fast_bf16=True)


IJEPA = {"objective.name": "ijepa"}


def planned(machine=LAPTOP, images=5000, side=28, affordable_steps=None, layers=(), **surveyed):
    recipe, survey = Recipe.from_layers(*layers), Survey(images, side, [0.5] * 3, [0.25] * 3, **surveyed)
    recipe = plan.resolve(recipe, RunFacts(machine, survey))
    plan.resolve_length(recipe, survey, machine, affordable_steps)
    return recipe


@pytest.mark.parametrize("machine", [LAPTOP, SMALL_GPU, CLUSTER])
@pytest.mark.parametrize("side", [1, 3, 28, 31, 97, 150, 3000])
@pytest.mark.parametrize("images", [1, 50, 10**6])
@pytest.mark.parametrize("objective", [{}, IJEPA])
def test_every_plan_is_complete_and_valid(machine, side, images, objective):
    recipe = planned(machine, images, side, layers=[{"output_dir": "run"}, objective])
    recipe.data.fill(num_channels=3, high_precision=False, holdout=0.0)  # settled by opening the data
    assert "'auto'" not in repr(recipe.model_dump())
    assert Recipe.model_validate(recipe.model_dump()).model_dump() == recipe.model_dump()
    assert recipe.per_device_train_batch_size <= images


def test_the_plan_follows_the_machine():
    laptop, small, cluster = (planned(machine, 10**6, 500, layers=[IJEPA]) for machine in (LAPTOP, SMALL_GPU, CLUSTER))
    assert [recipe.mixed_precision for recipe in (laptop, small, cluster)] == ["no", "fp16", "bf16"]
    assert [recipe.model.image_size for recipe in (laptop, small, cluster)] == [64, 224, 224]
    assert small.gradient_accumulation_steps > 1
    assert plan.global_batch(small, SMALL_GPU) == plan.global_batch(cluster, CLUSTER) == 256


def test_a_cpu_trains_in_bf16_only_what_gains_from_it():
    def precision(architecture):
        layer = {"model.architecture": architecture, "model.size": "small", "per_device_train_batch_size": 8}
        return planned(replace(LAPTOP, fast_bf16=True), side=64, layers=[layer]).mixed_precision

    assert [precision(name) for name in ("jepa", "resnet", "convnext")] == ["bf16", "bf16", "no"]


def test_a_loss_that_compares_samples_is_not_accumulated():
    for layer in ({}, IJEPA | {"objective.sigreg_weight": 0.1}):
        recipe = planned(SMALL_GPU, 10**6, 500, layers=[layer])
        assert recipe.gradient_accumulation_steps == 1 and recipe.per_device_train_batch_size < 256


def test_the_default_encoder_deepens_with_the_budget():
    lengths = [{}, {"max_minutes": 2}, {"max_minutes": 60}, {"max_steps": 10**5}, {"num_train_epochs": 1000}]
    lengths.append({"max_steps": 10**5, "max_minutes": 2})
    assert [planned(layers=[length]).model.num_hidden_layers for length in lengths] == [3, 3, 4, 4, 4, 3]


def test_features_are_whitened_only_with_enough_images_and_steps():
    assert planned().model.whiten_features
    assert not planned(images=100).model.whiten_features
    assert not planned(layers=[{"max_steps": 10}]).model.whiten_features
    assert planned(layers=[IJEPA]).model.whiten_features
    assert not planned(layers=[IJEPA, {"objective.two_views": False}]).model.whiten_features


def test_given_settings_stand_and_the_rest_fit_around_them():
    assert planned(layers=[{"model.patch_size": 5}]).model.image_size == 30
    assert planned(layers=[{"model.image_size": 30}]).model.patch_size == 5
    assert planned(layers=[{"model.hidden_size": 40}]).model.num_attention_heads == 1
    assert planned(CLUSTER, layers=[{"fp16": False}]).mixed_precision == "bf16"
    assert planned(SMALL_GPU, layers=[{"fp16": False}]).mixed_precision == "no"
    assert {planned(machine, layers=[{"bf16": False}]).mixed_precision for machine in (SMALL_GPU, CLUSTER)} == {"no"}
    assert planned(layers=[{"model.image_size": "auto"}]).model.image_size == 28


def test_the_launchers_settings_are_taken_but_not_its_single_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert planned().num_threads == 1
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "3")
    recipe = planned()
    assert (recipe.num_threads, recipe.bf16, recipe.gradient_accumulation_steps) == (4, True, 3)


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("accelerate launch --mixed_precision no train.py", "no"),
        ("python /bin/accelerate launch --multi_gpu --mixed-precision=no -m hf_jepa train", "no"),
        ("accelerate launch --config_file ddp.yaml train.py", "bf16"),
        ("accelerate launch train.py --mixed_precision no", "bf16"),
        ("", "no"),  # The user has set the variable.
    ],
)
def test_no_mixed_precision_counts_only_if_the_user_asked(launcher, expected, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr("hf_jepa.common.machine.launcher_command", lambda: launcher.split() or None)
    assert planned(CLUSTER).mixed_precision == expected
    assert planned(CLUSTER, layers=[{"fp16": True}]).mixed_precision == "fp16"


def test_an_apple_gpu_gets_workers_only_for_large_images():
    mac = Machine("mps", "MPS", cores=10, memory=16 * 10**9)
    assert [planned(mac, side=side).dataloader_num_workers for side in (28, 3000)] == [0, 8]


def test_lengths():
    epochs = {"num_train_epochs": 2, "per_device_train_batch_size": 100}
    assert planned(layers=[epochs]).max_steps == 100
    assert planned(layers=[epochs | {"max_steps": 7}]).max_steps == 7
    assert planned(layers=[{"max_steps": 7}, epochs]).max_steps == 100
    assert planned(layers=[epochs | {"max_minutes": 1}], affordable_steps=500).max_steps == 100
    assert planned(layers=[epochs, {"max_minutes": 1}], affordable_steps=500).max_steps == 500


def test_an_unresolved_recipe_is_written_with_its_autos():
    model = Recipe.model_validate(Recipe(seed=3).model_dump()).model
    assert type(model).model_fields.keys() - model.model_fields_set == model.auto_keys() >= {"size", "patch_size"}


def test_a_run_s_length_counts_the_batch_that_was_given():
    lengths = [
        {"max_steps": steps, "per_device_train_batch_size": size} for steps, size in ((20_000, 8), (15_000, 256))
    ]
    assert [planned(layers=[length]).model.size for length in lengths] == ["nano", "micro"]


def test_a_short_run_on_a_cpu_gets_three_thin_layers_unless_the_recipe_has_a_shape():
    def chosen(*layers):
        recipe = planned(layers=layers)
        model = recipe.model
        return model.num_hidden_layers, model.intermediate_size, recipe.lr_scheduler_type, recipe.learning_rate

    assert chosen() == (3, 192, "linear", 0.01)
    assert chosen({"lr_scheduler_type": "cosine", "optim": "adamw"}) == (3, 192, "cosine", 0.001)
    assert chosen({"model.size": "nano"}) == chosen({"model.num_hidden_layers": 2}) == (2, 384, "cosine", 0.008)


def test_flat_images_keep_most_of_their_colour_unless_the_recipe_sets_the_jitter():
    def chosen(share, *layers):
        objective = planned(layers=layers, contrast_share=share).objective
        return objective.color_distortion, objective.grayscale_probability

    assert (chosen(0.7), chosen(0.3)) == ((0.5, 0.2), (0.2, 0))
    assert chosen(0.3, {"objective.color_distortion": 0.2}) == (0.2, 0.2)
    assert chosen(0.3, {"data.high_precision": True})[0] == 0


def test_large_patches_and_short_streams_are_not_whitened():
    large = {"model.image_size": 64, "model.patch_size": 32}
    assert planned().model.whiten_patches and not planned(layers=[large]).model.whiten_patches
    with pytest.raises(UsageError, match="up to 2,048 values"):
        planned(layers=[large | {"model.whiten_patches": True}])
    for num_available in (20, 6000):
        recipe = planned(images=None, num_available=num_available)
        assert recipe.model.whiten_features == (num_available == 6000)


@pytest.mark.parametrize("name", ["classify", "lejepa"])
def test_the_recipes_can_be_planned(name):
    recipes = [planned(CLUSTER, 10**6, 400, layers=[read_recipe_file(path)]) for path in ROOT.glob(f"recipes/{name}/*")]
    assert {recipe.objective.name for recipe in recipes} == {name}


def test_mttt_s_patch_benchmark_has_the_published_size():
    recipe = planned(CLUSTER, 10**6, 400, layers=[read_recipe_file(ROOT / "recipes/classify/mttt_patches.yaml")])
    with torch.device("meta"):
        objective = objective_of(recipe, targets=Targets("multiclass", [str(number) for number in range(1000)]))
    assert sum(parameter.numel() for parameter in objective.parameters()) == pytest.approx(24.6e6, abs=0.05e6)


@pytest.mark.parametrize("name", ["lejepa", "ijepa", "classify", "slots"])
def test_resolving_leaves_the_given_recipe_alone_and_keeps_nothing_but_keys(name):
    given = Recipe.from_layers({"objective.name": name})
    before = given.flat()
    recipe = plan.resolve(given, facts := RunFacts(LAPTOP, Survey(5000, 28, [0.5] * 3, [0.25] * 3)))
    plan.resolve_length(recipe, facts.survey, LAPTOP)
    assert given.flat() == before and recipe.flat()["model.hidden_size"] != "auto"
    assert not any(settings.__private_attributes__ for settings in OBJECTIVES.values())
