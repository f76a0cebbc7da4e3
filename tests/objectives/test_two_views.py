"""I-JEPA's default for small data."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from hf_jepa import Recipe, UsageError
from hf_jepa.common.machine import Machine
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.survey import Survey
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.objectives.jepa.two_views import TargetWhitener
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from hf_jepa.training.objective import Clock
from tests.helpers import ROOT, objective_of, run_command, train_tiny

CPU, GPU = Machine("cpu", "CPU", 2, 16 * 10**9), Machine("cuda", "GPU", 8, 80 * 10**9)
TWO_VIEWS = {"objective.two_views": True}


def planned(settings=None, machine=CPU, images=20_000):
    recipe = Recipe.from_layers({"objective.name": "ijepa"}, settings or {})
    return plan.resolve(recipe, RunFacts(machine, Survey(images, 32, [0.5] * 3, [0.25] * 3)))


@pytest.mark.parametrize("machine", [CPU, GPU])
def test_small_data_gets_two_views_with_muon_and_whitening(machine):
    recipe = planned(machine=machine)
    assert recipe.objective.two_views and recipe.objective.masks == "scattered" and recipe.model.grid_size == 8
    assert recipe.optim == "muon" and recipe.model.whiten_patches and recipe.model.whiten_features


def test_the_option_of_its_masks_keeps_two_views():
    objective = planned({"objective.context_ratio": 0.4}).objective
    assert objective.two_views and objective.masks == "scattered"
    assert [planned({"max_minutes": each}).objective.context_ratio for each in (10, 60)] == [0.25, 0.375]


def test_writing_out_what_the_default_uses_changes_nothing():
    written = {"objective.masks": "scattered", "objective.sigreg_weight": 0, "objective.standardize_targets": False}
    assert planned(written).flat() == planned().flat()


def test_the_grid_is_judged_at_the_size_that_is_trained_on():
    recipe = Recipe.from_layers({"objective.name": "ijepa", "model.patch_size": 16})
    assert not plan.resolve(recipe, RunFacts(CPU, Survey(1000, 200, [0.5] * 3, [0.25] * 3))).objective.two_views


def test_large_data_and_recipes_that_choose_otherwise_keep_one_view():
    others = [{"objective.masks": "blocks"}, {"objective.mask_ratio": 0.6}, {"model.patch_size": 8}]
    recipes = [planned(machine=GPU, images=10**6), *map(planned, others)]
    recipes += [planned(read_recipe_file(path), GPU) for path in ROOT.glob("recipes/ijepa/*.yaml")]
    for recipe in recipes:
        assert not (recipe.objective.two_views or recipe.model.whiten_features or recipe.objective.masks == "scattered")


@pytest.mark.parametrize(
    "other", [{"objective.masks": "reference"}, {"objective.sigreg_weight": 0.1}, {"objective.context_ratio": 0.8}]
)
def test_what_two_views_would_ignore_is_refused(other):
    with pytest.raises(UsageError, match=r"two_views|context_ratio"):
        planned(TWO_VIEWS | other)


def test_each_summary_is_predicted_from_the_other_view_of_its_own_image():
    objective = objective_of(planned())
    images = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.manual_seed(0))
    batch = objective.batch_builder()(list(map(Sample, images)), Draws(0, 0, 3))
    context, targets = batch["context"][:, 0], batch["targets"][:, 0]
    assert context.shape == targets.shape == (6, 16)
    assert not any(np.intersect1d(*cells).size for cells in zip(context, targets, strict=True))

    seen = {}
    objective.summary_head.register_forward_hook(lambda _, inputs, output: seen.update(predicted=output))
    objective.whitener.register_forward_hook(lambda _, inputs, output: seen.update(summaries=output[0]))
    loss = objective(batch, Clock(1, 1))
    expected = (seen["predicted"] - seen["summaries"][[3, 4, 5, 0, 1, 2]]).square().mean()
    torch.testing.assert_close(loss.metrics["summary"], expected)
    torch.testing.assert_close(loss.value, expected + loss.metrics["prediction"])


def test_whitened_targets_are_centred_and_no_direction_dominates():
    noise = torch.randn(4000, 4, generator=torch.manual_seed(0))
    rows, whitener = 5 + noise * torch.tensor([3.0, 1, 1, 1]) + 2 * noise[:, :1], TargetWhitener(4)
    whitener.update(whitener(rows)[1], step=1)
    white, _ = whitener(rows)
    before, after = (torch.linalg.eigvalsh(each.T.cov()) for each in (rows, white))
    assert white.mean(0).abs().max() < 1e-3 and white.var(0).mean() == pytest.approx(1, abs=0.01)
    assert before[-1] / before[1] > 30 and after[-1] / after[1] < 2.5


def test_targets_that_are_all_alike_stay_finite():
    rows, whitener = torch.randn(1, 768, generator=torch.manual_seed(0)).expand(8, -1), TargetWhitener(768)
    whitener.update(whitener(rows)[1], step=1)
    assert whitener(rows + 0.01)[0].isfinite().all()


@pytest.mark.parametrize("is_whitened", [False, True])
def test_an_export_is_a_stock_model_and_goes_on_with_two_views(is_whitened, photos, tmp_path):
    run = train_tiny(photos, tmp_path / "0", TWO_VIEWS | {"model.whiten_features": is_whitened})
    assert type(AutoModel.from_pretrained(run)).__name__ == "IJepaModel"
    assert "two views" in (run / "README.md").read_text() and "whole image" not in (run / "README.md").read_text()
    assert run_command("convert", run / "checkpoint-4", tmp_path / "converted").returncode == 0
    for number, parent in enumerate([tmp_path / "converted", run, tmp_path / "2"], start=1):
        later = train_tiny(photos, tmp_path / str(number), {"objective.name": None, "model.init_from": parent})
        assert Recipe.from_layers(read_recipe_file(later / "recipe.yaml")).objective.two_views
