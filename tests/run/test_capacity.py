from dataclasses import replace

import pytest

from hf_jepa import Recipe, UsageError
from hf_jepa.common.machine import Machine
from hf_jepa.data.survey import Survey
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from tests.helpers import ROOT, run_command, tiny_flags
from tests.training.toy import Toy, toy_trainer

LAPTOP = Machine("cpu", "CPU", cores=4, memory=16 * 10**9, all_memory=16 * 10**9)
NODE = Machine("cuda", "card", 8, 80 * 10**9, processes=8, fast_bf16=True, neighbours=8, all_memory=200 * 10**9)
IMAGES = Survey(10**6, 256, [0.5] * 3, [0.25] * 3, seconds=10, frame_rate=30, num_available=10**6)


def resolve(settings, machine=LAPTOP):
    recipe = Recipe.from_layers(settings)
    recipe.data.expect(recipe.objective.media or "image", "")
    plan.resolve(recipe, RunFacts(machine, IMAGES))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.image_size", 10**7),
        ("per_device_train_batch_size", 10**11),
        ("gradient_accumulation_steps", 10**8),
        ("dataloader_num_workers", 10**7),
        ("num_threads", 10**7),
    ],
)
def test_a_run_refuses_an_absurd_size_and_writes_nothing(key, value, photos, tmp_path):
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", {key: value}))
    assert done.returncode == 2 and f"{key} {value:,} is too" in done.stderr and f"Lower --{key}" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("objective", "key", "value"),
    [
        ("lejepa", "model.image_size", 10_000),
        ("lejepa", "model.image_size", 100_000),
        ("ijepa", "model.image_size", 10**15),
        ("lejepa", "per_device_train_batch_size", 10**6),
        ("lejepa", "per_device_train_batch_size", 10**8),
        ("lejepa", "model.hidden_size", 16_384),
        ("lejepa", "model.hidden_size", 10**15),
        ("lejepa", "model.num_hidden_layers", 100_000),
        ("lejepa", "model.num_hidden_layers", 10**15),
        ("lejepa", "model.intermediate_size", 10**8),
        ("lejepa", "objective.projector_hidden_size", 10**6),
        ("lejepa", "objective.projector_output_size", 10**8),
        ("ijepa", "objective.num_targets", 10**10),
        ("ijepa", "objective.predictor_hidden_size", 10**6),
        ("ijepa", "objective.predictor_num_hidden_layers", 10**6),
        ("slots", "objective.hidden_size", 10**6),
    ],
)
def test_the_key_at_fault_is_named(objective, key, value):
    with pytest.raises(UsageError, match=rf"{key} {value:,} is too large .* it has 16 GB\. Lower --{key}\."):
        resolve({"objective.name": objective, key: value})


def test_too_many_frames_are_named():
    clips = {"objective.name": "vjepa", "model.image_size": 224, "per_device_train_batch_size": 64}
    with pytest.raises(UsageError, match=r"model\.num_frames 4,096 is too large"):
        resolve(clips | {"model.num_frames": 4096})


def test_a_trainer_alone_refuses_a_step_that_would_never_end(tmp_path):
    with pytest.raises(UsageError, match="Lower --gradient_accumulation_steps"):
        toy_trainer(Toy(), tmp_path, max_steps=1, gradient_accumulation_steps=10**8)


@pytest.mark.parametrize("name", ["ijepa/vith14", "lejepa/vitl14", "vjepa/vitg16_v2", "vjepa/vitl16_v1"])
def test_the_full_size_recipes_are_accepted_on_a_node(name):
    resolve(read_recipe_file(ROOT / f"recipes/{name}.yaml"), NODE)


def test_a_model_that_fits_only_when_sharded_is_accepted():
    large = {"model.hidden_size": 8192, "model.num_hidden_layers": 48, "per_device_train_batch_size": 1}
    resolve(large, NODE)
    with pytest.raises(UsageError, match=r"model\.hidden_size"):
        resolve(large, replace(NODE, processes=1))
