"""Scores hold on new data, whatever copies the given pictures have."""

import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.calibration import LAYOUTS, try_set, write_model
from hf_jepa import anomalies, evaluate, predict
from hf_jepa.data.copies import find_copies
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.metrics import METRICS
from hf_jepa.evaluation.probes.linear import fit_linear
from hf_jepa.hub.privacy import without_local_names
from tests.helpers import train_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def write(root, pictures):
    for name, pixels in pictures.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name)
    return root


def scenes(count, seed=0):
    return np.random.default_rng(seed).normal(128, 40, (count, 16, 16, 3))


def test_the_interval_and_the_threshold_hold_for_new_scenes(model):
    covered, error, false_alarms = np.mean([try_set(model, LAYOUTS[seed % 5], seed) for seed in range(10)], axis=0)
    assert covered >= 0.9 and abs(error) < 0.05 and 0.02 < false_alarms < 0.08


@pytest.mark.parametrize("change", [lambda x: x + 0.01 * x[::-1], lambda x: x[..., ::-1], lambda x: 0.5 * x])
def test_noisy_mirrored_and_darker_copies_are_found(change):
    originals = np.random.default_rng(0).random((20, 3, 8, 8), dtype=np.float32)
    found = find_copies(np.concatenate([originals, change(originals)]), np.zeros(40, dtype=int)).sets
    assert {frozenset(rows) for rows in found} == {frozenset([row, row + 20]) for row in range(20)}


@pytest.mark.parametrize("kinds", [1, 3])
def test_a_tight_class_is_no_group(kinds):
    random, rows = np.random.default_rng(0), np.arange(80)
    pictures = random.random((2 * kinds, 3, 8, 8))[rows // 40 * kinds + rows % kinds]
    assert find_copies(random.normal(pictures, 0.01).astype(np.float32), rows // 40).sets == []


def test_test_images_that_leak_are_left_out_and_counted_everywhere(model, tmp_path, capsys):
    pictures = {f"train/{'ab'[row % 2]}/{row}.png": each for row, each in enumerate(scenes(40))}
    tested = [*scenes(40)[:6] + 2, *scenes(14, seed=1)]
    data = write(
        tmp_path / "data", pictures | {f"test/{'ab'[row % 2]}/{row}.png": each for row, each in enumerate(tested)}
    )
    run = json.loads((train_tiny(data, tmp_path / "run") / "results.json").read_text())
    for results in (run, evaluate(model, data)):
        assert (results["repeated_test_images"], results["test_images"]) == (6, 14)
        assert results["warnings"][-1].startswith("6 of the 20 test images are copies")
    for text in (
        capsys.readouterr().out,
        *((tmp_path / "run" / name).read_text() for name in ("README.md", "report.html")),
    ):
        assert "6 of the 20 test images are copies" in text and "Recall of each class" in text


def test_an_interval_counts_groups():
    labels = np.arange(400) % 2
    alone, grouped = (
        METRICS["multiclass"].scores("a", labels, labels, groups) for groups in (None, np.arange(400) // 40)
    )
    assert alone == {"a": 1} and grouped["a_low"] == pytest.approx(0.7225, abs=1e-4)  # that of 10 samples


def test_recall_shows_a_rare_class_that_is_missed(model, tmp_path):
    data = write(tmp_path, {f"{'good' if row % 8 else 'bad'}/{row}.png": each for row, each in enumerate(scenes(48))})
    results = evaluate(model, data)
    assert list(results["recall"]["knn"].items()) == [("bad", 0), ("good", 1)]
    assert without_local_names(results)["recall"]["knn"] == {"class 1": 0, "class 2": 1}
    assert predict(model, data, train=data).expected["recall"]["linear"]["bad"] < 0.5


def test_the_order_of_two_models_decides_nothing_and_predict_takes_the_same_form(model, tmp_path):
    part, random = scenes(1)[0], np.random.default_rng(0)
    pictures = {f"{'ab'[row % 2]}/{row}.png": random.normal(part + 4 * (row % 2), 8) for row in range(40)}
    data, twin = write(tmp_path / "data", pictures), write_model(tmp_path / "twin")
    results = evaluate(model, data, baselines=[twin])
    theirs = results["baselines"]["models"][str(twin)]
    assert all(results[key] == theirs[key] for key in ("knn", "linear", "methods"))
    expected = predict(model, data, train=data).expected
    assert (expected["pooling"], expected["accuracy"]) == (results["methods"]["linear"]["pooling"], results["linear"])


def test_the_test_labels_do_not_choose_a_models_form(model, tmp_path):
    twin, forms = write_model(tmp_path / "twin"), []
    train = [(each.astype(np.uint8), row % 2) for row, each in enumerate(scenes(40))]
    for shift in range(2):
        test = [(each.astype(np.uint8), (row + shift) % 2) for row, each in enumerate(scenes(40, seed=1))]
        forms.append(evaluate(model, train, test, baselines=[twin])["baselines"]["models"][str(twin)]["methods"])
    assert forms[0] == forms[1]


def test_pooled_folds_do_not_lower_mean_average_precision():
    random, metric, gaps = np.random.default_rng(0), METRICS["multilabel"], []
    for _ in range(20):
        tags = random.random((50, 4)) < [0.1, 0.2, 0.3, 0.5]
        fit = fit_linear(LabelledFeatures.of(random.normal(size=(50, 8)).astype(np.float32), tags))
        gaps.append(metric.score(fit.predictions, tags) - metric.chance(tags))
    assert np.mean(gaps) > -0.02


def shots(scene, count, seed):
    return np.random.default_rng(seed).normal(scene, 3, (count, *scene.shape))


def test_a_fixed_view_is_not_held_out_from_the_threshold(model, tmp_path):
    views = scenes(6)
    good = write(
        tmp_path,
        {
            f"cam{view}_{number}.png": each
            for view in range(6)
            for number, each in enumerate(shots(views[view], 12, view))
        },
    )
    faulty = views.copy()
    faulty[:, 4:8, 4:8] += 60
    new = [each.clip(0, 255).astype(np.uint8) for each in (*faulty, *(shots(view, 1, 9)[0] for view in views))]
    found = anomalies(model, new, good=good, image_size=16)
    assert sorted(found.ids[:6]) == list(range(6)) and 6 <= found.results["anomalies"] <= 7


def test_classes_that_share_their_views_are_scored_on_those(model, tmp_path):
    marks = np.random.default_rng(1).normal(0, 10, (3, 1, 1, 3))
    pictures = {
        f"{label}/{view}_{number}.png": each
        for label in range(3)
        for view, scene in enumerate(scenes(3))
        for number, each in enumerate(shots(scene + marks[label], 12, 3 * label + view))
    }
    assert evaluate(model, write(tmp_path, pictures))["baselines"]["pixels"]["linear"] == 1


def test_a_few_scenes_under_any_names_are_groups_and_a_warning_says_so(model, tmp_path):
    names = np.random.default_rng(0).permutation(48).reshape(8, 6)
    pictures = {
        f"{row % 2}/{name}.png": each
        for row, scene in enumerate(scenes(8))
        for name, each in zip(names[row], shots(scene, 6, row), strict=True)
    }
    results = evaluate(model, write(tmp_path, pictures))
    assert results["test_groups"] == 8 and "show only 8 scenes" in results["warnings"][0]


def test_numbered_folders_of_unrelated_pictures_are_no_clips(model, tmp_path):
    pictures = {f"{'ab'[row % 2]}/{row % 8:02}/{row}.png": each for row, each in enumerate(scenes(64))}
    assert evaluate(model, write(tmp_path, pictures))["test_groups"] == 64


def test_copies_do_not_weaken_the_penalty_of_a_regression():
    random = np.random.default_rng(0)
    features, groups = random.normal(size=(1040, 64)).astype(np.float32), np.arange(200) // 5
    values = features[:, :1] + random.normal(0, 3, (1040, 1))
    copied = LabelledFeatures.of(features[groups], values[groups], groups=groups)
    outputs = fit_linear(copied).model.outputs(LabelledFeatures.of(features[40:], values[40:]))
    assert METRICS["regression"].score(outputs.numpy(), values[40:]) > -0.15
