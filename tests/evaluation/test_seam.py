"""A run and `hf-jepa eval` score through the same evaluators, and a new probe is one class and one row."""

import json

import numpy as np
import pytest

from hf_jepa import evaluate
from hf_jepa.evaluation.probes import PROBES, knn
from hf_jepa.evaluation.probes.evaluator import Probes
from hf_jepa.evaluation.probes.probe import Probe
from hf_jepa.evaluation.text.evaluator import TextScores
from hf_jepa.evaluation.text.table import NAMES
from tests.helpers import run_command, train_tiny, write_pictures
from tests.objectives.contrastive.makers import contrastive, write_table

LEARNING = {"learning_rate": 0.05, "ema_momentum": 0.5, "model.image_size": 20}  # the pictures' own size


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """Noise, on which two methods that differ at all get different scores."""
    names = [f"{split}/{label}/{number}.png" for split in ("train", "test") for label in "abc" for number in range(30)]
    return write_pictures(tmp_path_factory.mktemp("splits"), names)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *parts, **more: (calls.append(None), original(*parts, **more))[1])
    return calls


def test_a_run_and_eval_agree_on_the_probes(splits, tmp_path, monkeypatch):
    calls = count_calls(monkeypatch, Probes, "score")
    run = json.loads((train_tiny(splits, tmp_path, LEARNING) / "results.json").read_text())
    in_the_run = len(calls)
    command = evaluate(tmp_path, splits)

    assert 0 < in_the_run < len(calls)
    assert run["baselines"]["untrained"] != {probe: run[probe] for probe in ("knn", "linear")}
    for key in (
        "knn",
        "linear",
        "baselines",
        "intervals",
        "comparisons",
        "train_images",
        "test_images",
        "repeated_test_images",
        "image_size",
    ):
        assert run[key] == command[key]


def test_a_run_and_eval_agree_on_retrieval_and_zero_shot(splits, text_model, tmp_path, monkeypatch):
    tables = {}
    for split in ("train", "test"):
        words = {"a": "cat", "b": "dog", "c": "noise"}
        rows = [
            [path, f"{words[path.parent.name]} {path.stem}", words[path.parent.name]]
            for path in sorted(splits.glob(f"{split}/*/*"))
        ]
        tables[split] = write_table(tmp_path / f"{split}.csv", [["path", "text", "label"], *rows])
    calls = count_calls(monkeypatch, TextScores, "measure")
    folder = train_tiny(
        tables["train"],
        tmp_path / "run",
        contrastive(text_model, {"data.eval": tables["test"], "model.initializer_range": 0.2}),
    )
    run, in_the_run = json.loads((folder / "results.json").read_text()), len(calls)
    command = evaluate(folder, test=tables["test"])

    assert 0 < in_the_run < len(calls)
    assert run["text_protocols"] == command["text_protocols"]
    scores = [name for name in NAMES if name in run]
    assert {"map", "ndcg", "zero_shot"} < set(scores)
    assert [run[name] for name in scores] == pytest.approx([command[name] for name in scores], abs=1e-4)


class FirstClass(Probe):
    def protocol(self):
        return "always the first class"

    def predict(self, train, test):
        return np.zeros(len(test))


def test_a_new_probe_gets_a_flag_baselines_and_a_column(finished_run, splits, tmp_path, monkeypatch):
    monkeypatch.setattr(knn, "FirstClass", FirstClass, raising=False)  # in place of a file of its own
    monkeypatch.setitem(PROBES, "first", "knn:FirstClass")
    done = run_command("eval", finished_run, "--train", splits, "--probes", "first", "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["first"] == scores["baselines"]["pixels"]["first"] == pytest.approx(1 / 3)
    assert "| first " in done.stdout and "first: always the first class; pooling: mean" in done.stdout
