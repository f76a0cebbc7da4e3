"""A verdict claims only what the sample shows, and scoring costs what the job can afford."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

from hf_jepa import Recipe, UsageError, evaluate, train
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.evaluation.comparison import Standing, compare, sign_test
from hf_jepa.evaluation.evaluator import Measurement, Results
from hf_jepa.evaluation.features.eval_subset import EvalSubset
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.metrics import Accuracy
from hf_jepa.evaluation.probes.knn import KnnProbe
from hf_jepa.evaluation.probes.verdict import decline_warnings, probe_verdict
from hf_jepa.run.budget import StepTiming
from tests.helpers import TINY, run_command, table_of, train_tiny, write_pictures


def hits(right, queries=1000, start=0):
    return np.roll(np.arange(queries) < right, start)


def standing(ours, theirs, is_paired=True):
    return compare(ours.mean(), theirs.mean(), ours, theirs if is_paired else None).standing


def tinted(count, classes=2, tint=60):
    """Noise, with more red in one class than in the next."""
    noise = np.random.default_rng(0).integers(0, 128, (count, 16, 16, 3))
    noise[..., 0] += (np.arange(count) % classes * tint % 128)[:, None, None]
    return [(image.astype(np.uint8), number % classes) for number, image in enumerate(noise)]


def run(folder, dataset, **more):
    return train(Recipe.from_layers(TINY, {"output_dir": folder}, more), dataset=dataset)


@pytest.mark.parametrize(("wins", "losses"), [(0, 1), (6, 0), (12, 25), (5, 5), (50_300, 49_700)])
def test_the_sign_test_agrees_with_scipy(wins, losses):
    assert sign_test(wins, losses) == pytest.approx(binomtest(wins, wins + losses).pvalue)


def test_pairing_decides_what_two_accuracies_cannot():
    assert standing(hits(810), hits(800)) is Standing.ABOVE  # right wherever the other is
    assert standing(hits(810), hits(800, start=100)) is Standing.LEVEL
    assert standing(hits(810), hits(800), is_paired=False) is Standing.LEVEL
    assert standing(hits(700), hits(800), is_paired=False) is Standing.BELOW
    assert standing(hits(800), hits(800)) is Standing.LEVEL


def test_few_queries_are_neither_above_nor_level():
    assert standing(hits(10, 10), hits(0, 10)) is Standing.UNKNOWN
    assert standing(hits(30, 40), hits(26, 40)) is Standing.UNKNOWN
    assert standing(hits(53, 60), hits(18, 60)) is Standing.ABOVE


def test_equally_good_features_are_seldom_told_apart_by_leave_one_out():
    random, labels, claims = np.random.default_rng(0), np.arange(60) % 2, 0
    for _ in range(600):
        a, b = (
            KnnProbe().cross_predict(LabelledFeatures.of(random.normal(size=(60, 96)), labels)) == labels for _ in "ab"
        )
        claims += compare(a.mean(), b.mean(), a, b, True).standing in (Standing.ABOVE, Standing.BELOW)
    assert claims < 0.05 * 600


def judged(knn, linear=800):
    first = {"knn": hits(800), "linear": hits(800)}
    latest = {"knn": hits(knn, start=100), "linear": hits(linear, start=100)}
    measured = {
        subject: Measurement({name: each.mean() for name, each in own.items()}, per_query=own)
        for subject, own in {"encoder": latest, "untrained": first, "pixels": first}.items()
    }
    return Results([], measured, step=1)


def test_only_a_fall_beyond_chance_is_a_regression():
    assert not decline_warnings(judged(790), Accuracy())
    assert "fallen from 80.0% at step 0" in decline_warnings(judged(700), Accuracy())[0]
    words = [probe_verdict(judged(knn), Accuracy()).partition(":")[0] for knn in (700, 810, 900)]
    assert words == ["Getting worse", "No clear gain", "Learning"]
    assert not decline_warnings(judged(700, linear=900), Accuracy())
    assert probe_verdict(judged(700, linear=900), Accuracy()).startswith("Mixed so far")


@pytest.mark.parametrize("seed", range(3))
def test_ten_pictures_of_noise_prove_nothing(seed, tmp_path):
    results = run(tmp_path, tinted(10, tint=0), seed=seed)
    assert results["verdict"].startswith("Too few labels to tell") and results["test_images"] == 10
    assert "and raw pixels get" in results["verdict"]


def test_sixty_labels_are_sixty_queries_in_a_run_and_in_eval(tmp_path):
    results = run(tmp_path, data := tinted(60, classes=3, tint=6))
    scores = evaluate(tmp_path, data)
    assert results["test_images"] == scores["test_images"] == 60 and 0.34 < results["knn"] == scores["knn"]
    assert results["baselines"]["pixels"]["knn"] == scores["baselines"]["pixels"]["knn"]
    assert "leave-one-out" in results["protocols"]["knn"] and "5-fold" in scores["protocols"]["linear"]
    assert set(scores["comparisons"]) == {"untrained", "pixels"}


def test_a_run_and_eval_warn_alike_of_a_class_that_cannot_be_predicted(tmp_path):
    data = tinted(21)
    data[-1] = data[-1][0], 2
    warning = "1 classes have only one sample or group, and so always count as misses."
    assert warning in run(tmp_path, data)["warnings"] and warning in evaluate(tmp_path, data)["warnings"]


def test_eval_says_when_it_cannot_tell(finished_run, photos):
    done = run_command("eval", finished_run, "--train", photos, "--probes", "knn")
    assert "20 samples, each scored against the others" in done.stdout
    assert "knn: too few labels to tell it from the untrained encoder" in done.stdout


@pytest.mark.parametrize("name", ["labelled", "test"])
def test_labels_that_only_the_evaluation_data_has_are_used(name, tmp_path):
    flat = write_pictures(tmp_path / "flat", [f"{number}.png" for number in range(9)])
    labelled = write_pictures(tmp_path / name, [f"{number % 2}/{number}.png" for number in range(12)])
    out = train_tiny(flat, tmp_path / "run", {"data.eval": labelled})
    assert json.loads((out / "results.json").read_text())["test_images"] == 12
    assert (out / "best").exists() == (name != "test")


def test_a_resumed_run_is_paired_with_its_step_0(tmp_path, monkeypatch):
    seen, against_first = [], Results.against_first
    monkeypatch.setattr(
        Results,
        "against_first",
        lambda self, name: seen.append(self.measured["untrained"].per_query) or against_first(self, name),
    )
    whole = run(tmp_path / "whole", data := tinted(40, tint=4), save_steps=2)
    at_step_0 = seen[0]["knn"].tolist()
    seen.clear()
    resumed = run(tmp_path / "resumed", data, resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
    assert seen[0]["knn"].tolist() == at_step_0 and len(at_step_0) == 40 and resumed["verdict"] == whole["verdict"]


def test_a_small_bank_takes_whole_classes():
    images = table_of(np.zeros((3000, 2, 2), np.uint8), np.arange(3000) % 1000)
    whole, small = (
        EvalSubset(images, None, ImageReader(DataSettings(knn_bank_size=size), 2), 8) for size in (5000, 300)
    )
    assert len(whole.items) == 3000 and "classes" not in whole.describe()
    assert list(Counter(small.split.labels).values()) == [3] * 100 and "100 of the 1,000 classes" in small.describe()


def test_a_short_budget_scores_on_fewer_classes_and_records_it(tmp_path, monkeypatch):
    monkeypatch.setattr(StepTiming, "measure", lambda *_: StepTiming(1, 1))
    monkeypatch.setattr(StepTiming, "affordable_steps", lambda *_: 1)
    results = run(tmp_path, tinted(3000, classes=1000), max_minutes=0.25)
    assert "of the 1,000 classes" in results["protocols"]["knn"] and results["train_images"] < 400
    assert "knn_bank_size: 312" in (tmp_path / "recipe.yaml").read_text()


def test_features_that_are_not_finite_at_step_0_do_not_blame_the_learning_rate(tmp_path):
    with pytest.raises(UsageError, match=r"before any training.*data.image_std") as raised:
        run(tmp_path, tinted(8), **{"model.patch_initializer_range": 1e38})
    assert "learning_rate" not in str(raised.value)
