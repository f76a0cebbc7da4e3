"""Fine-tuning on tags and on numbers."""

import json

import numpy as np
import pytest
from sklearn import metrics
from transformers import pipeline

from hf_jepa import predict
from tests.backbones.makers import STOCK
from tests.helpers import assert_same_weights, run_command, tiny_flags, train_tiny
from tests.labelled import write_parts

LEARNING = {"objective.name": "classify", "max_steps": 80, "optim": "adamw", "learning_rate": 0.01, "logging_steps": 40}


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder, table = write_parts(tmp_path_factory.mktemp("parts"))
    return folder, table, [line.split(",") for line in table.read_text().splitlines()[1:]]


def test_tags_are_learned_and_exported_as_multi_label(parts, tmp_path):
    folder, table, rows = parts
    run = train_tiny(table, tmp_path / "run", LEARNING | {"data.label_column": "tags", "data.holdout": 0.25})
    results, classify = json.loads((run / "results.json").read_text()), pipeline("image-classification", model=str(run))
    assert results["mean_average_precision"] > 0.95 and "mAP is" in results["verdict"]
    assert classify.model.config.problem_type == "multi_label_classification"
    assert all(each["score"] > 0.5 for each in classify(str(folder / "3.png")))
    assert predict(run, table).labels == [sorted(row[2].split(";")) if row[2] != "[]" else [] for row in rows]


@pytest.mark.parametrize("backbone", [{}, STOCK["resnet"]], ids=["vit", "resnet"])
def test_a_number_is_learned_and_exported_in_its_own_unit(backbone, parts, tmp_path):
    folder, table, rows = parts
    settings = LEARNING | backbone | {"data.label_column": "weight", "data.holdout": 0.25, "save_steps": 40}
    run = train_tiny(table, tmp_path / "run", settings)
    results, classify = json.loads((run / "results.json").read_text()), pipeline("image-classification", model=str(run))
    found = predict(run, table, tmp_path / "out.csv").labels
    assert results["r2"] > 0.7 and metrics.r2_score([float(row[3]) for row in rows], found) > 0.7
    assert classify.model.config.problem_type == "regression"
    np.testing.assert_allclose(classify(str(folder / "0.png"))[0]["score"], found[0], atol=0.01)
    fork = train_tiny(table, tmp_path / "fork", settings | {"resume_from_checkpoint": run / "checkpoint-40"})
    assert_same_weights(run, fork)


def test_one_class_by_a_sigmoid_is_still_predicted_as_one(photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", {"objective.name": "classify", "objective.label_loss": "sigmoid"})
    assert set(predict(run, photos).labels) <= {"cat", "dog"}


def test_a_method_that_needs_classes_refuses_them(parts, slots_run, tmp_path):
    settings = {"objective.name": "prior", "objective.tokenizer": slots_run, "data.label_column": "weight"}
    done = run_command("train", *tiny_flags(parts[1], tmp_path / "run", settings))
    assert done.returncode == 2 and "needs classes" in done.stderr
