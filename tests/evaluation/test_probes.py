import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneOut, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hf_jepa.data.sources.samples import SAMPLE_FILE
from hf_jepa.evaluation.features import labelled_features
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures, stratified_mask
from hf_jepa.evaluation.metrics import wilson_interval
from hf_jepa.evaluation.probes import linear, linear_models
from hf_jepa.evaluation.probes.attentive import attentive_predict
from hf_jepa.evaluation.probes.knn import KnnProbe, knn_predict
from hf_jepa.evaluation.probes.linear import LinearClassifier, fit_linear


@pytest.fixture(scope="module")
def fashion():
    """Real images, reduced to 7x7."""
    with np.load(SAMPLE_FILE) as arrays:
        return [
            (
                arrays[f"{split}_images"][:2000].reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49) / 255 - 0.4,
                arrays[f"{split}_labels"][:2000].astype(int),
            )
            for split in ("train", "test")
        ]


@pytest.mark.parametrize("chunk", [13, 8192])
def test_knn_agrees_with_scikit_learn(chunk, fashion, monkeypatch):
    monkeypatch.setattr(labelled_features, "CHUNK_ROWS", chunk)
    train, test = fashion
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert (
        knn_predict(LabelledFeatures.of(*train), LabelledFeatures.of(*test)).tolist()
        == theirs.fit(*train).predict(test[0]).tolist()
    )


def test_queries_whose_neighbours_all_have_a_tag_tie_exactly(fashion):
    train, test = (LabelledFeatures.of(features, np.eye(10, dtype=bool)[labels]) for features, labels in fashion)
    votes = knn_predict(train, test)
    assert set(votes[votes > 1 - 1e-9]) == {1.0}
    assert set(votes[votes < 1e-9]) == {0.0}


@pytest.mark.parametrize(("scale", "streamed"), [(1, False), (100, False), (1, True)])
def test_the_linear_probe_agrees_with_scikit_learn_at_any_scale(scale, streamed, fashion, monkeypatch):
    if streamed:
        monkeypatch.setattr(labelled_features, "CHUNK_ROWS", 700)
        monkeypatch.setattr(linear_models, "MAX_CACHED_VALUES", 0)
    train, test = (LabelledFeatures.of(features * scale, labels) for features, labels in fashion)
    strength = fit_linear(train).strength
    assert strength == fit_linear(LabelledFeatures.of(*fashion[0])).strength
    ours = accuracy(LinearClassifier(train).fit(strength), test)
    for c, tolerance in ((strength, 0.003), (1.0, 0.01)):
        theirs = make_pipeline(StandardScaler(), LogisticRegression(C=c, max_iter=2000)).fit(*fashion[0])
        assert ours == pytest.approx(theirs.score(*fashion[1]), abs=tolerance)


def accuracy(model, rows):
    return (model.outputs(rows).argmax(1).numpy() == rows.labels).mean()


def test_leave_one_out_agrees_with_scikit_learn(fashion):
    features, labels = (part[:100] for part in fashion[0])
    theirs = KNeighborsClassifier(
        100 // 10 // 2, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07)
    )
    expected = cross_val_predict(theirs, features, labels, cv=LeaveOneOut())
    assert KnnProbe().cross_predict(LabelledFeatures.of(features, labels)).tolist() == expected.tolist()


@pytest.mark.parametrize("samples", [40, 200])  # fewer than the features, and more
def test_the_folds_of_a_run_agree_with_scikit_learn(samples, fashion):
    features, labels = StandardScaler().fit_transform(fashion[0][0][:samples]), fashion[0][1][:samples] % 4
    fit = fit_linear(rows := LabelledFeatures.of(features, labels))
    theirs = LogisticRegression(C=fit.strength, max_iter=2000)
    expected = cross_val_predict(theirs, features, labels, cv=PredefinedSplit(rows.folds()))
    ours = linear.LinearProbe().cross_predict(rows)
    assert (ours == expected).mean() >= 0.97 and (ours == labels).mean() < 0.9


def test_constant_features_score_chance():
    constant = LabelledFeatures.of(np.full((100, 4), 0.3), np.arange(100) % 4)
    assert accuracy(fit_linear(constant).model, constant) == 0.25


def test_the_attentive_probe_finds_what_the_mean_hides():
    labels = np.arange(400) % 2
    random = torch.Generator().manual_seed(0)
    tokens = torch.randn(400, 64, 8, generator=random) * 0.3
    tokens[..., 1] += torch.randint(2, (400, 64), generator=random) * 2 - 1
    tokens[:, 0, 0] += 3  # marks the one token whose sign is the answer
    tokens[:, 0, 1] = torch.tensor(labels) * 2 - 1

    def batches(first):
        return lambda order: ((tokens[first + part], part) for part in np.array_split(order, -(-len(order) // 32)))

    means = LabelledFeatures.of(tokens.mean(1).numpy(), labels)
    assert accuracy(LinearClassifier(means.take(np.arange(300))).fit(1), means.take(np.arange(300, 400))) < 0.65
    assert (
        attentive_predict(batches(0), labels[:300], np.arange(300) >= 240, batches(300), 100, 32) == labels[300:]
    ).mean() > 0.95


@pytest.mark.parametrize(("amount", "expected"), [(0.01, [2, 1, 1]), (0.1, [20, 5, 1]), (5, [5, 5, 3])])
def test_low_shot_takes_from_every_class(amount, expected):
    labels = np.repeat([0, 1, 2], [200, 50, 3])
    assert np.bincount(labels[stratified_mask(labels, amount)]).tolist() == expected


@pytest.mark.parametrize(("hits", "images"), [(0, 5), (760, 1000), (20, 20)])
def test_intervals_agree_with_scipy(hits, images):
    assert wilson_interval(hits / images, images) == pytest.approx(
        binomtest(hits, images).proportion_ci(method="wilson"), abs=1e-4
    )
