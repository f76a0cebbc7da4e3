import pickle

import pytest
import torch
from safetensors.torch import load_file

from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.video.reading import reader_for
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import plan
from hf_jepa.run.inputs import open_inputs, open_run_data
from hf_jepa.training.loop import TrainingLoop
from hf_jepa.training.objective import Clock
from tests.helpers import ROOT, read_metrics


@pytest.fixture
def built(unbroken):
    recipe = Recipe.from_layers(read_recipe_file(unbroken / "recipe.yaml"))
    data = open_run_data(recipe, None, None, None)
    facts = open_inputs(recipe, data, Machine("cpu", "CPU", 1, 10**10), None).facts
    recipe = plan.resolve(recipe, facts)
    images = data.train
    reader = reader_for(recipe.data, recipe.model.image_size, recipe.model.num_frames)
    samples = [Sample(reader.read(item), item.label, item.captions) for item in map(images.item, range(4))]
    return recipe.build(facts).objective, samples


def test_the_batch_builder_pickles_and_draws_only_from_what_it_is_handed(built):
    objective, samples = built
    build = objective.batch_builder()
    torch.testing.assert_close(
        build(samples, Draws(0, 0, 4)), pickle.loads(pickle.dumps(build))(samples, Draws(0, 0, 4))
    )


def test_a_pass_reaches_every_trained_parameter_and_changes_no_state(built):
    objective, samples = built
    before = {name: tensor.clone() for name, tensor in objective.state_dict().items()}
    objective(objective.batch_builder()(samples, Draws(0, 0, 4)), Clock(1, 1)).value.backward()
    torch.testing.assert_close(objective.state_dict(), before, atol=0, rtol=0)
    trained = [parameter for group in objective.parameter_groups() for parameter in group.parameters]
    assert sorted(map(id, trained)) == sorted(id(p) for p in objective.parameters() if p.grad is not None)


def test_a_non_finite_step_changes_nothing(case, tmp_path, monkeypatch):
    accumulate = TrainingLoop._accumulate_gradients

    def spoil_the_third(self, batches, clock):
        result = accumulate(self, batches, clock)
        if clock.step == 3:
            next(p for p in self.objective.parameters() if p.grad is not None).grad.view(-1)[0] = torch.inf
        return result

    monkeypatch.setattr(TrainingLoop, "_accumulate_gradients", spoil_the_third)
    run = case.train(tmp_path, {"milestone_steps": 1})
    for file in ("weights.safetensors", "optimizer.safetensors"):
        before, after = (load_file(run / f"checkpoint-{step}" / file) for step in (2, 3))
        torch.testing.assert_close(before, after, atol=0, rtol=0)
    assert read_metrics(run)[-1]["skipped_steps"] == 1


def test_there_is_a_sample_recipe(case):
    name = case.settings["objective.name"]
    assert Recipe.from_layers(read_recipe_file(ROOT / "recipes" / name / "sample.yaml")).objective.name == name
