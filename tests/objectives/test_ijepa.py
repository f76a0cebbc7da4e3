import math

import pytest
import torch

from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.survey import Survey
from hf_jepa.models.standardizer import TargetStandardizer
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from hf_jepa.training.objective import Clock
from tests.helpers import ROOT, TINY, losses, objective_of, train_tiny

CPU = Machine("cpu", "CPU", cores=2, memory=16 * 10**9)


def build(*layers):
    recipe = Recipe.from_layers(*layers)
    recipe = plan.resolve(recipe, RunFacts(CPU, Survey(1000, 32, [0.5] * 3, [0.25] * 3)))
    torch.manual_seed(0)
    return objective_of(recipe)


def batch_of(objective):
    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return objective.batch_builder()([Sample(image) for image in images], Draws(0, 0, 4))


@pytest.mark.parametrize("masks", ["random", "blocks", "rectangles"])
def test_predictions_cannot_see_the_targets(masks):
    objective = build(TINY, {"objective.masks": masks})
    batch = batch_of(objective)
    pixels = objective.normalize(batch["images"])
    hidden = torch.zeros(4, 16).scatter(1, batch["targets"].flatten(1), 1).view(4, 1, 4, 4)
    hidden = hidden.repeat_interleave(4, 2).repeat_interleave(4, 3)

    def predict(pixels):
        [task] = objective.tasks(batch)
        return objective.predict(objective.encoder(pixels, keep=task.context).last_hidden_state, task)

    assert torch.equal(predict(pixels), predict(pixels + hidden))
    assert not torch.equal(predict(pixels), predict(pixels + 1 - hidden))


@pytest.mark.parametrize(("loss", "expected"), [("smooth_l1", 0.5), ("l1", 0.8), ("l2", 1.0)])
def test_losses_of_a_silent_predictor_are_moments_of_the_normalised_targets(loss, expected):
    objective = build(TINY, {"objective.loss": loss, "objective.standardize_targets": False})
    torch.nn.init.zeros_(objective.predictor.output_projection.weight)
    assert objective(batch_of(objective), Clock(1, 1)).value.item() == pytest.approx(expected, abs=0.09)


def test_several_contexts_give_the_mean_of_their_losses():
    objective = build(TINY, {"objective.num_contexts": 2})
    batch = batch_of(objective)
    alone = [objective({**batch, "context": batch["context"][:, [i]]}, Clock(1, 1)).value for i in range(2)]
    assert alone[0] != alone[1]
    torch.testing.assert_close(objective(batch, Clock(1, 1)).value, sum(alone) / 2)


@pytest.mark.parametrize(
    "option",
    [
        {"masks": "blocks"},
        {"masks": "rectangles"},
        {"masks": "reference"},
        {"context_ratio": 0.1},
        {"allow_overlap": True},
        {"crop_scale": "0.3 1"},
        {"horizontal_flip": True},
        {"color_distortion": 0.5},
        {"gaussian_blur": True},
    ],
    ids=str,
)
def test_each_option_trains_and_changes_the_run(option, photos, finished_run, tmp_path):
    changed = losses(train_tiny(photos, tmp_path, {f"objective.{key}": value for key, value in option.items()}))
    assert all(map(math.isfinite, changed))
    assert changed != losses(finished_run)


@pytest.mark.parametrize("batch_size", [1, 64])
def test_the_standardizer_removes_what_position_explains(batch_size):
    random = torch.Generator().manual_seed(0)
    position = 5 * torch.randn(4, 8, generator=random)
    standardizer = TargetStandardizer(4, 8)
    for step in range(1, 100):
        standardizer.update(standardizer(position + 0.1 * torch.randn(batch_size, 4, 8, generator=random))[1], step)
    standardised, _ = standardizer(position + 0.1 * torch.randn(500, 4, 8, generator=random))
    assert standardised.mean(0).abs().mean() < 0.3
    assert standardised.std(0).mean() == pytest.approx(1, abs=0.2)


def test_the_huge_recipe_has_the_published_size():
    with torch.device("meta"):
        objective = build(read_recipe_file(ROOT / "recipes/ijepa/vith14.yaml"))
    # The released checkpoint counts its fixed position table as a parameter.
    assert sum(tensor.numel() for tensor in objective.encoder.state_dict().values()) == 630_762_240
    assert objective.encoder.device.type == "meta"


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/ijepa/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_builds(path):
    with torch.device("meta"):
        assert "I-JEPA" in build(read_recipe_file(path)).describe()
