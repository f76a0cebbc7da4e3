"""The scores and probes for tags and numbers, against scikit-learn."""

import itertools
import json

import numpy as np
import pytest
from sklearn import linear_model, metrics, multiclass, preprocessing

from hf_jepa import evaluate
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.metrics import METRICS
from hf_jepa.evaluation.probes.linear import fit_linear
from hf_jepa.evaluation.probes.linear_models import LinearClassifier
from tests.backbones.makers import adapting, save_parent
from tests.helpers import run_command, train_tiny
from tests.labelled import write_parts

RANDOM = np.random.default_rng(0)
FLAGS, SCORES = RANDOM.random((200, 4)) < 0.3, RANDOM.integers(0, 9, (200, 4)).astype(float)  # with many ties


def test_mean_average_precision_is_scikit_learns():
    scores = METRICS["multilabel"].scores("map", SCORES + 3 * FLAGS, FLAGS)
    assert scores["map"] == pytest.approx(metrics.average_precision_score(FLAGS, SCORES + 3 * FLAGS))
    assert 0.02 < scores["map_high"] - scores["map"] < 0.1


def test_a_tag_that_no_query_has_is_left_out():
    flags = FLAGS & [True, True, True, False]
    expected = metrics.average_precision_score(flags[:, :3], SCORES[:, :3])
    assert METRICS["multilabel"].score(SCORES, flags) == pytest.approx(expected)


def test_the_chance_of_tags_is_the_mean_over_all_rankings():
    flags, metric = np.array([[True], [False], [True], [False], [False]]), METRICS["multilabel"]
    scores = [metric.score(np.array(order)[:, None], flags) for order in itertools.permutations(range(5))]
    assert metric.chance(flags) == pytest.approx(np.mean(scores))


def test_r2_and_the_error_are_scikit_learns():
    truth, guess = SCORES[:, :1], SCORES[:, :1] + SCORES[:, 1:2] / 4
    scores = METRICS["regression"].scores("r2", guess, truth)
    assert (scores["r2"], scores["r2_mae"]) == pytest.approx(
        (metrics.r2_score(truth, guess), metrics.mean_absolute_error(truth, guess))
    )


@pytest.mark.parametrize("width", [10, 120])
def test_ridge_is_as_good_as_scikit_learns_search(width):
    random = np.random.default_rng(1)
    features = (
        random.normal(size=(280, 5)) @ random.normal(size=(5, width)) + random.normal(size=(280, width))
    ).astype("f4")
    values = 5000 + features[:, :8].sum(1, keepdims=True) + 2 * random.normal(size=(280, 1))
    rows = LabelledFeatures.of(features, values)
    ours = fit_linear(rows.take(np.arange(80))).model.outputs(rows.take(np.arange(80, 280)))
    scaled = preprocessing.StandardScaler().fit(features[:80]).transform(features)
    theirs = linear_model.RidgeCV(np.logspace(-2, 5, 30)).fit(scaled[:80], values[:80]).score(scaled[80:], values[80:])
    assert metrics.r2_score(values[80:], ours) == pytest.approx(theirs, abs=0.02) and theirs > 0.5


def test_the_classifier_of_tags_is_a_logistic_regression_for_each():
    features = preprocessing.scale(SCORES + 3 * FLAGS).astype("f4")
    rows = LabelledFeatures.of(features, FLAGS)
    theirs = multiclass.OneVsRestClassifier(linear_model.LogisticRegression(C=0.1)).fit(features, FLAGS)
    np.testing.assert_allclose(
        LinearClassifier(rows).fit(0.1).outputs(rows), theirs.decision_function(features), atol=0.02
    )


@pytest.mark.parametrize(("column", "heading"), [("tags", "linear mAP"), ("weight", "linear MAE")])
def test_eval_scores_them_beside_every_baseline(column, heading, finished_run, tmp_path):
    _, table = write_parts(tmp_path)
    save_parent(tmp_path / "other", "dinov2")
    flags = ["--data.label_column", column, "--baselines", tmp_path / "other", "--json", tmp_path / "scores.json"]
    done = run_command("eval", finished_run, "--train", table, *flags)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert heading in done.stdout and "accuracy" not in done.stdout
    assert scores["baselines"]["pixels"]["linear"] > 0.95
    low, high = scores["intervals"]["knn"]
    assert low - 1e-4 <= scores["knn"] <= high + 1e-4
    few = evaluate(finished_run, table, label_column=column, holdout=0.25, shots="50%")["low_shot"]["50%"]
    assert few["train_images"] == 18


@pytest.mark.parametrize(("column", "words"), [("tags", "kNN mAP"), ("weight", "kNN R²")])
def test_a_run_is_scored_and_guarded_by_them(column, words, tmp_path):
    _, table = write_parts(tmp_path)
    save_parent(tmp_path / "parent", "dinov2")
    settings = {"data.label_column": column, "objective.keep_parent_if_better": True, "learning_rate": 5.0}
    run = train_tiny(table, tmp_path / "run", adapting(tmp_path / "parent", settings))
    results = json.loads((run / "results.json").read_text())
    assert results["is_the_parent"] and words in results["verdict"]
    assert words in (run / "report.html").read_text() and "metric_type: accuracy" not in (run / "README.md").read_text()
    low, high = results["intervals"]["knn"]
    assert low - 1e-4 <= results["knn"] <= high + 1e-4
