import json

import numpy as np
import pytest
from PIL import Image

from hf_jepa import evaluate
from hf_jepa.cli import main
from hf_jepa.evaluation.features import stored_features
from hf_jepa.evaluation.probes import attentive
from tests.data.makers import FILES, OTHERS, encoded, under, write_files, write_tar
from tests.helpers import picture, train_tiny
from tests.processes import DDP, launch_forked


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Two classes that a slight tint tells apart."""
    files = {}
    for number in range(80):
        pixels = np.array(picture(number, 16, 16)) * 0.8 + np.array([[8, 0, 0], [0, 0, 8]])[number % 2]
        files[f"{'train' if number < 40 else 'test'}/{number % 2}/{number}.png"] = encoded(
            Image.fromarray(pixels.astype(np.uint8))
        )
    return write_files(tmp_path_factory.mktemp("tinted"), files)


def test_scores_come_with_baselines_intervals_and_protocols(tinted, tmp_path, capsys):
    run = train_tiny(tinted, tmp_path / "run", {"learning_rate": 0.05, "ema_momentum": 0.5})
    words = ["eval", run, "--train", tinted / "train", "--test", tinted / "test", "--json", tmp_path / "scores.json"]
    assert main([*map(str, words), "--shots", "10%", "1"]) == 0
    scores, online = (json.loads(path.read_text()) for path in (tmp_path / "scores.json", run / "results.json"))
    assert scores["knn"] == online["knn"]
    for name in ("untrained", "pixels"):
        assert scores["baselines"][name]["knn"] == online["baselines"][name]["knn"]
        low, high = scores["intervals"]["baselines"][name]["linear"]
        assert low <= scores["baselines"][name]["linear"] <= high
    assert set(scores["protocols"]) == {"knn", "linear"}
    assert {name: each["train_images"] for name, each in scores["low_shot"].items()} == {"10%": 4, "1": 2}
    assert "| Raw pixels" in capsys.readouterr().out


def test_test_labels_have_no_part_in_fitting(finished_run, tinted, tmp_path):
    swapped = {f"{1 - int(path.parent.name)}/{path.name}": path.read_bytes() for path in tinted.glob("test/*/*")}
    right, wrong = (evaluate(finished_run, tinted, test) for test in (None, write_files(tmp_path, swapped)))
    assert right["linear"] + wrong["linear"] == right["knn"] + wrong["knn"] == pytest.approx(1)


def test_two_processes_and_streams_give_the_same_scores(finished_run, tinted, tmp_path):
    expected = evaluate(finished_run, tinted)
    words = ["eval", finished_run, "--train", tinted, "--batch_size", 7, "--json", tmp_path / "a.json"]
    launch_forked(DDP, words, tmp_path, "hf_jepa")
    assert json.loads((tmp_path / "a.json").read_text()) == expected
    shards = [
        write_tar(
            tmp_path / f"{split}.tar",
            {
                path.relative_to(tinted / split).as_posix(): path.read_bytes()
                for path in sorted(tinted.glob(f"{split}/*/*"))
            },
        )
        for split in ("train", "test")
    ]
    assert evaluate(finished_run, *shards, streaming=True) == expected


def test_the_attentive_probe_is_the_same_cached_or_streamed(stock_models, tinted, monkeypatch):
    monkeypatch.setattr(attentive, "MIN_STEPS", 4)
    monkeypatch.setattr(attentive, "EPOCHS", 2)
    cached = evaluate(stock_models / "dinov2", tinted, probes=["attentive"], batch_size=16)
    monkeypatch.setattr(stored_features, "MAX_CACHED_TOKEN_VALUES", 0)
    assert evaluate(stock_models / "dinov2", tinted, probes=["attentive"], batch_size=16) == cached
    assert set(cached["baselines"]["pixels"]) == {"attentive"}


def test_scoring_on_the_training_images_gets_a_warning(finished_run, photos, tmp_path, capsys):
    scores = evaluate(finished_run, photos, photos, probes=["knn"], shots="15")
    assert (scores["repeated_test_images"], scores["image_size"], list(scores["low_shot"])) == (20, 16, ["15"])
    train_tiny(photos, tmp_path, {"data.eval": photos})
    assert capsys.readouterr().out.count("the scores include them and are too high") == 2


def test_a_holdout_serves_as_the_test_set(finished_run, photos):
    scores = evaluate(finished_run, photos, holdout=0.25, probes=["knn"])
    assert (scores["train_images"], scores["test_images"]) == (15, 5)


@pytest.mark.parametrize(
    ("files", "words", "message"),
    [
        ({f"{number % 2}/{number}.png": b"" for number in range(1001)}, [], "Give --test, or --data.holdout"),
        (FILES, ["--shots", "1"], "shots need test images"),
        ({"train/a.png": b"", "test/a.png": b""}, [], "have no labels"),
        (under("train", FILES) | {"test/bird/0.png": b""}, [], "share no class"),
        (under("train", FILES) | under("test", OTHERS), ["--shots", "0.1"], "such as 10%"),
    ],
)
def test_mistakes(files, words, message, finished_run, tmp_path, capsys):
    assert main(["eval", str(finished_run), "--train", str(write_files(tmp_path, files)), *words]) == 2
    assert message in capsys.readouterr().err
