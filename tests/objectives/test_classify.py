import json
import math
import shutil

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import AutoModelForImageClassification, pipeline

from hf_jepa import Clock, Recipe, UsageError, embed, train
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.targets import Targets
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.helpers import TINY, objective_of, picture, read_metrics, train_tiny, write_pictures

CLASSIFY = {"objective.name": "classify"}


def results(run):
    return json.loads((run / "results.json").read_text())


def run_recipe(data, out, settings, **given):
    return train(Recipe.from_layers(TINY, CLASSIFY, {"data.train": data, "output_dir": out}, settings), **given)


@pytest.fixture(scope="module")
def shades(tmp_path_factory):
    root = tmp_path_factory.mktemp("shades")
    for number in range(120):
        channel = number % 3
        pixels = np.array(picture(number)) // 2
        pixels[..., channel] += 60
        (folder := root / ("red", "green", "blue <b>")[channel]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def trained(shades, tmp_path_factory):
    return train_tiny(shades, tmp_path_factory.mktemp("classifier"), CLASSIFY | {"max_steps": 40})


@pytest.fixture
def build(trained):
    def built(**settings):
        changes = {f"objective.{key}": value for key, value in settings.items()}
        recipe = Recipe.from_layers(read_recipe_file(trained / "recipe.yaml"), changes)
        torch.manual_seed(0)
        return objective_of(recipe, targets=Targets("multiclass", ["a", "b", "c"]))

    return built


def test_it_learns_and_is_scored_on_a_holdout_of_its_own(trained):
    scores = results(trained)
    assert (scores["accuracy"], scores["test_images"], scores["warnings"]) == (1.0, 12, [])
    assert scores["verdict"].startswith("Learning: accuracy is 100.0%")
    first, last = read_metrics(trained, "validation_loss")
    assert first["validation_loss"] == pytest.approx(math.log(3)) and last["validation_loss"] < 0.8
    assert "Validation loss" in (trained / "report.html").read_text()


def test_the_stock_pipeline_names_the_labels(trained, shades):
    classify = pipeline("image-classification", model=trained)
    assert type(classify.model).__name__ == "IJepaForImageClassification"
    assert [classify(str(next(folder.iterdir())))[0]["label"] for folder in sorted(shades.iterdir())] == [
        *("blue <b>", "green", "red")
    ]
    card = (trained / "README.md").read_text()
    assert "pipeline_tag: image-classification" in card and "without labels" not in card


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_the_loss_with_mixup_and_smoothing(build, loss):
    objective = build(label_loss=loss, label_smoothing=0.3, mixup_alpha=1)
    objective.model.classifier.weight.data.normal_()
    objective.mixup.share.fill_(0.25)
    images, labels = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8), torch.tensor([0, 2, 1, 1])
    pixels, targets = objective.normalize(images), 0.7 * F.one_hot(labels) + 0.1
    pixels, targets = (0.75 * rows + 0.25 * rows[[3, 0, 1, 2]] for rows in (pixels, targets))
    logits = objective.model(pixels).logits
    logs = targets * logits.log_softmax(1)
    if loss == "sigmoid":
        logs = targets * F.logsigmoid(logits) + (1 - targets) * F.logsigmoid(-logits)
    batch = {"images": images, "labels": labels, "has_label": labels >= 0}
    torch.testing.assert_close(objective(batch, Clock(1, 1)).value, -logs.sum() / 4)


def test_mixup_draws_a_new_share_for_every_step(build):
    objective, shares = build(mixup_alpha=0.2), []
    for step in range(1, 401):
        objective.after_step({}, Clock(step, 400))
        shares.append(objective.mixup.share.item())
    assert max(shares) <= 0.5 and len(set(shares)) > 300
    assert np.mean(shares) == pytest.approx(0.1, abs=0.02)  # of min(x, 1 - x) under Beta(0.2, 0.2)


def test_the_head_starts_at_its_bias(build):
    logits = build(head_bias=-2, pre_logits=True).model(torch.randn(2, 3, 16, 16)).logits
    assert (logits == -2).all()


def test_layer_decay(build):
    objective = build(layer_decay=0.5, head_learning_rate_factor=3)
    groups = objective.parameter_groups()
    factor = {id(weight): group.factor_at(Clock(1, 1)) for group in groups for weight in group.parameters}
    parts = ["classifier", *(f"ijepa.{part}" for part in ("layernorm", "layers.1", "layers.0", "embeddings"))]
    found = [{factor[id(weight)] for weight in objective.model.get_submodule(part).parameters()} for part in parts]
    assert found == [{3}, {1}, {0.5}, {0.25}, {0.125}]


def test_randaugment_varies_by_position_and_spares_the_global_generator(build):
    builder = build(randaugment_ops=2, crop_scale=[1, 1]).batch_builder()
    samples, before = [Sample(torch.randint(256, (3, 16, 16), dtype=torch.uint8), "b")] * 8, torch.get_rng_state()
    batch = builder(samples, Draws(0, 0, 8))
    assert torch.equal(torch.get_rng_state(), before) and len(batch["images"].unique(dim=0)) > 5
    assert torch.equal(builder(samples[:3], Draws(0, 5, 3))["images"], batch["images"][5:])


def test_the_average_is_what_is_exported(shades, tmp_path):
    run = train_tiny(shades, tmp_path, CLASSIFY | {"objective.ema": True})
    exported, kept = load_file(run / "model.safetensors"), load_file(run / "checkpoint-4" / "weights.safetensors")
    same = [
        torch.equal(exported["classifier.weight"], kept[f"{name}.classifier.weight"]) for name in ("average", "model")
    ]
    assert same == [True, False]


def test_fine_tuning_starts_from_the_parent_s_features(finished_run, trained, shades, tmp_path, capsys):
    for number, parent in enumerate([finished_run, trained]):
        settings = CLASSIFY | {"model.init_from": parent, "max_steps": 0, "objective.ema": True}
        child = train_tiny(shades, tmp_path / str(number), settings)
        np.testing.assert_allclose(embed(child, shades).features, embed(parent, shades).features, atol=1e-6)
        assert "with a new head" in capsys.readouterr().out


def test_samples_with_no_label_are_counted_and_left_out(tmp_path, capsys):
    table = datasets.Dataset.from_dict({"image": list(map(picture, range(30))), "label": ["a", "b", None] * 10})
    run_recipe("unused", tmp_path, {}, dataset=table)
    plan = capsys.readouterr().out
    assert "18 images" in plan and "samples with no label: 10" in plan


def test_scores_on_training_samples_come_with_a_warning(shades, tmp_path):
    assert "trained on" in run_recipe(shades, tmp_path, {"data.holdout": 0})["warnings"][0]


def test_a_test_split_with_no_labels_is_not_scored_on(shades, tmp_path):
    shutil.copytree(shades, tmp_path / "data" / "train")
    shutil.copytree(shades / "red", tmp_path / "data" / "test")
    assert run_recipe(tmp_path / "data", tmp_path / "out", {})["warnings"] == []
    with pytest.raises(UsageError, match="evaluation images have no labels"):
        run_recipe(shades, tmp_path / "other", {"data.eval": tmp_path / "data" / "test"})


def test_naming_the_largest_class_is_not_learning(tmp_path):
    counts = {"train/a": 2, "train/b": 30, "val/a": 1, "val/b": 38, "val/c": 1}
    write_pictures(tmp_path / "data", [f"{name}/{n}.png" for name, count in counts.items() for n in range(count)])
    scores = run_recipe(tmp_path / "data", tmp_path / "out", {})
    assert scores["verdict"].startswith("No better than always naming one class: accuracy is 95.0%")
    assert any("2.5% of the held-out samples" in warning for warning in scores["warnings"])


def test_an_untrained_head_is_never_the_best(shades, tmp_path):
    run_recipe(shades, tmp_path, {"learning_rate": 0})
    assert results(tmp_path / "best")["steps"] == 4


def test_videos_are_found_beside_a_stray_image(videos, tmp_path):
    picture(0).save(shutil.copytree(videos, tmp_path / "data") / "cover.png")
    run_recipe(tmp_path / "data", tmp_path / "out", {"max_steps": 0})
    assert "video classifier" in (tmp_path / "out" / "README.md").read_text()


def test_a_stream_s_classes(tmp_path):
    def stream(**features):
        table = datasets.Dataset.from_dict({"image": list(map(picture, range(24))), "label": [0, 1] * 11 + [2, 2]})
        return (table.cast_column("label", features["label"]) if features else table).to_iterable_dataset()

    small = {"data.knn_bank_size": 8, "data.knn_query_size": 2}
    with pytest.raises(UsageError, match="a class, '2', that was not among its first"):
        run_recipe("unused", tmp_path / "late", small, dataset=stream())
    run_recipe("unused", tmp_path / "given", small | {"objective.labels": [2, 1, 0]}, dataset=stream())
    run_recipe("unused", tmp_path / "declared", small, dataset=stream(label=datasets.ClassLabel(names=[*"xyz"])))
    labels = [json.loads((tmp_path / name / "config.json").read_text())["id2label"] for name in ("given", "declared")]
    assert ["".join(each.values()) for each in labels] == ["210", "xyz"]


def test_sigmoid_exports_are_read_with_a_sigmoid(shades, tmp_path):
    run = train_tiny(shades, tmp_path, CLASSIFY | {"objective.label_loss": "sigmoid", "max_steps": 0})
    assert [guess["score"] for guess in pipeline("image-classification", model=run)(picture(0))] == [0.5] * 3


def test_one_pixel_patches_with_learned_positions(shades, tmp_path):
    settings = {"model.image_size": 8, "model.patch_size": 1, "model.learned_positions": True, "milestone_steps": 1}
    run = train_tiny(shades, tmp_path, CLASSIFY | settings)
    table = AutoModelForImageClassification.from_pretrained(run).ijepa.embeddings.position_embeddings
    first = load_file(run / "checkpoint-1" / "weights.safetensors")["model.ijepa.embeddings.position_embeddings"]
    assert table.shape == (1, 64, 16) and not torch.equal(table, first)
    assert first.std().item() == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.labels": ["red", "green"]}, "lacks 1 of the data's classes"),
        ({"objective.labels": ["red", "red"]}, "twice"),
        ({"objective.randaugment_magnitude": 9}, "no effect"),
        ({"objective.randaugment_ops": 1, "data.high_precision": True}, "8-bit RGB"),
        ({"model.whiten_features": True}, "what the head reads"),
    ],
)
def test_mistakes_are_refused(shades, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        run_recipe(shades, tmp_path, settings)


def test_data_with_too_few_classes_is_refused(shades, tmp_path):
    with pytest.raises(UsageError, match="has no labels"):
        run_recipe(shutil.copytree(shades / "red", tmp_path / "flat"), tmp_path / "out", {})
    table = datasets.Dataset.from_dict({"image": list(map(picture, range(4))), "label": ["a"] * 4})
    with pytest.raises(UsageError, match="only one class"):
        run_recipe("unused", tmp_path / "out", {}, dataset=table)
