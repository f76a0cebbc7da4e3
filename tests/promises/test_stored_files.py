"""Features and classifiers that a release wrote give the same answers in every later one."""

import json

import pytest
from transformers import pipeline

from hf_jepa import UsageError, predict, search
from tests.helpers import FIXTURES

FORMATS = (".parquet", ".csv", ".npy", ".safetensors")
RELEASES = [path.parent for path in sorted(FIXTURES.glob("format-*/answers.json"))]
QUERY = "photos/a/4.png"

pytestmark = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def matches(folder, suffix):
    found = search(folder / "parent", folder / f"features/photos{suffix}", like=folder / QUERY, top=12)
    return {match.id: match.similarity for match in found}


def predictions(folder):
    found = predict(folder / "classifier", folder / "photos")
    return {
        f"{id} is {label}": float(confidence)
        for id, label, confidence in zip(found.ids, found.labels, found.confidences, strict=True)
    }


def answers_in(folder):
    return {suffix: matches(folder, suffix) for suffix in FORMATS} | {"classifier": predictions(folder)}


def recorded(folder, name):
    return pytest.approx(json.loads((folder / "answers.json").read_text())[name], abs=1e-4)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_file_of_features_is_searched_as_it_was(folder, suffix):
    assert matches(folder, suffix) == recorded(folder, suffix)


def test_a_parquet_file_still_knows_its_model(folder):
    with pytest.raises(UsageError, match="was not made by"):
        search(folder / "distill", folder / "features/photos.parquet", like=folder / QUERY)


def test_a_saved_classifier_predicts_as_it_did(folder):
    assert predictions(folder) == recorded(folder, "classifier")


def test_a_saved_classifier_works_in_the_stock_pipeline(folder):
    [best] = pipeline("image-classification", model=str(folder / "classifier"))(str(folder / QUERY), top_k=1)
    assert best["score"] == pytest.approx(predictions(folder)[f"a/4.png is {best['label']}"], abs=1e-4)
