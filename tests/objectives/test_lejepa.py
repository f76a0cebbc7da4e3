import json

import pytest
import torch
from safetensors.torch import load_file

from hf_jepa import Recipe, UsageError, train
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.transforms import Augmentation, finished
from hf_jepa.objectives.lejepa.objective import invariance_loss
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.helpers import TINY, assert_same_weights, objective_of, read_metrics, train_tiny

LEJEPA = {"objective.name": "lejepa"}
UNNAMED = {"objective.name": None}


def saved(run):
    return Recipe.from_layers(read_recipe_file(run / "recipe.yaml"))


@pytest.fixture(scope="module")
def default_run(photos, tmp_path_factory):
    return train_tiny(photos, tmp_path_factory.mktemp("default"), UNNAMED)


def test_invariance_is_measured_from_the_centre_of_the_global_views():
    assert invariance_loss(torch.randn(1, 5, 3).expand(4, 5, 3), 2) == 0
    assert invariance_loss(torch.tensor([0.0, 2.0]).view(2, 1, 1), 2) == 1
    assert invariance_loss(torch.tensor([0.0, 2.0, 5.0]).view(3, 1, 1), 2) == 6


@pytest.mark.parametrize(("name", "first_term"), [("lejepa", "invariance"), ("ijepa", "prediction")])
def test_the_loss_mixes_its_two_terms(photos, tmp_path, name, first_term):
    run = train_tiny(photos, tmp_path, {"objective.name": name, "objective.sigreg_weight": 0.25})
    lines = read_metrics(run)
    assert [line["loss"] for line in lines] == pytest.approx([0.75 * x[first_term] + 0.25 * x["sigreg"] for x in lines])
    assert len(lines) == 4


def test_each_view_has_its_own_crop_and_patches(default_run):
    recipe = saved(default_run)
    recipe.objective.num_local_views, recipe.objective.patch_dropout = 3, 0.25
    build = objective_of(recipe).batch_builder()
    image = torch.randint(256, (3, 20, 24), dtype=torch.uint8, generator=torch.manual_seed(0))
    batch = build([Sample(image)] * 5, Draws(0, 0, 5))
    tensors = [finished(batch["global"]), finished(batch["local"]), batch["kept"]]
    assert [tuple(tensor.shape) for tensor in tensors] == [(10, 12, 3, 4, 4), (15, 3, 8, 8), (10, 12)]
    assert all(len(tensor.unique(dim=0)) == len(tensor) for tensor in tensors)
    assert (batch["kept"].sort().values.diff() > 0).all()


@pytest.mark.parametrize("blur", [False, True])
def test_the_kept_patches_are_those_of_the_whole_view(default_run, blur):
    recipe = saved(default_run)
    options = {"patch_dropout": 0.5, "horizontal_flip": True, "solarize": True, "gaussian_blur": blur}
    settings = recipe.objective = recipe.objective.model_copy(update=options)
    objective = objective_of(recipe)
    images = list(torch.randint(256, (20, 3, 20, 24), dtype=torch.uint8, generator=torch.manual_seed(0)))
    batch, draws = objective.batch_builder()(list(map(Sample, images)), Draws(0, 0, 20)), Draws(0, 0, 20)
    whole = torch.cat([Augmentation(16, settings)(images, draws) for _ in range(2)])
    ours, expected = (objective.encoder(each / 255, batch["kept"]) for each in (finished(batch["global"]), whole))
    assert torch.equal(ours.last_hidden_state, expected.last_hidden_state)
    for (shown, seen, _), view in zip(objective.masked_views(batch), whole[:20], strict=True):
        pixels = torch.kron(seen, torch.ones(4, 4)).bool()
        assert pixels.sum() == 128 and torch.equal(shown[:, pixels], view[:, pixels])


def test_it_is_the_default_and_says_so(default_run):
    config = json.loads((default_run / "config.json").read_text())
    assert (saved(default_run).objective.name, config["architectures"]) == ("lejepa", ["IJepaModel"])
    assert "# LeJEPA image encoder" in (default_run / "README.md").read_text()


def test_a_setting_that_only_ijepa_has_selects_it():
    assert Recipe.from_layers({"objective.mask_ratio": 0.6}).objective.name == "ijepa"
    with pytest.raises(UsageError, match="another objective"):
        Recipe.from_layers({"objective.mask_ratio": 0.6, "objective.num_local_views": 2})


def test_an_unnamed_objective_follows_the_parent(default_run, finished_run, photos, tmp_path):
    for parent, name in ((default_run, "lejepa"), (finished_run, "ijepa")):
        child = train_tiny(photos, tmp_path / name, UNNAMED | {"model.init_from": parent, "max_steps": 0})
        assert saved(child).objective.name == name
        assert_same_weights(parent, child)


def test_a_parent_s_predictor_is_named_as_left_out(finished_run, photos, tmp_path, capsys):
    train_tiny(photos, tmp_path, LEJEPA | {"model.init_from": finished_run})
    assert "with a new projector; left out: its predictor" in capsys.readouterr().out


def test_labels_play_no_part(photos, tmp_path):
    flat = tmp_path / "flat"
    flat.mkdir()
    for photo in photos.glob("*/*.png"):
        (flat / f"{photo.parent.name}-{photo.name}").write_bytes(photo.read_bytes())
    settings = LEJEPA | {"model.whiten_features": True}
    unlabelled = train_tiny(flat, tmp_path / "without", settings)
    assert not read_metrics(unlabelled, "knn")
    assert_same_weights(unlabelled, train_tiny(photos, tmp_path / "with", settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.num_global_views": 1}, "needs two"),
        ({"objective.sigreg_weight": 0}, "collapses"),
        ({"objective.local_size": 6}, "multiple of model.patch_size 4"),
        ({"objective.local_size": 20}, "up to model.image_size 16"),
        ({"objective.solarize": True, "data.high_precision": True}, "8-bit RGB"),
    ],
)
def test_mistakes_are_refused(photos, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        train(Recipe.from_layers(TINY, LEJEPA, settings, {"data.train": photos, "output_dir": tmp_path}))


def weights_at(run, step):
    return load_file(run / f"checkpoint-{step}" / "weights.safetensors")


@pytest.mark.parametrize("name", ["lejepa", "ijepa"])
def test_every_step_has_new_directions(photos, tmp_path, name):
    run = train_tiny(photos, tmp_path, {"objective.name": name, "objective.sigreg_weight": 0.1, "milestone_steps": 1})
    assert len(torch.stack([weights_at(run, step)["sigreg.directions"] for step in range(1, 5)]).unique(dim=0)) == 4


def test_the_projector_has_its_own_learning_rate(photos, tmp_path):
    settings = LEJEPA | {"objective.head_learning_rate_factor": 1e-6, "milestone_steps": 1}
    first, last = (weights_at(run, step) for run in [train_tiny(photos, tmp_path, settings)] for step in (1, 4))
    moved = {name for name in first if name.endswith("weight") and (first[name] - last[name]).abs().max() > 1e-5}
    assert {name.partition(".")[0] for name in moved} == {"encoder"}


def test_a_parent_s_whitening_does_not_hide_its_health(photos, tmp_path):
    settings = LEJEPA | {"model.whiten_features": True}
    parent = train_tiny(photos, tmp_path / "parent", settings)
    child = train_tiny(photos, tmp_path / "child", settings | {"model.init_from": parent})
    before, after = (read_metrics(run, "effective_rank")[at] for run, at in ((parent, -1), (child, 0)))
    assert after["effective_rank"] == pytest.approx(before["effective_rank"], rel=0.05)


def test_a_whitened_encoder_comes_without_the_predictor_that_no_longer_fits(photos, tmp_path):
    assert not (train_tiny(photos, tmp_path, {"model.whiten_features": True}) / "predictor").exists()


def test_a_tiny_batch_gets_a_warning(photos, tmp_path, capsys):
    train_tiny(photos, tmp_path, LEJEPA | {"per_device_train_batch_size": 2, "max_steps": 0})
    assert "2 may be too few" in capsys.readouterr().out
