"""Finding wrong labels with `eval --out`, and duplicates with `search --groups`."""

import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from hf_jepa import UsageError, evaluate, search
from tests.helpers import picture, run_command, train_tiny
from tests.labelled import write_parts

WRONG = {"parts/3.png": "good,green,1019", "parts/8.png": "rusty,red,1060"}


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def table(tmp_path):
    _, table = write_parts(tmp_path)
    lines = [line.partition(",") for line in table.read_text().splitlines()]
    table.write_text("\n".join(f"{file},{WRONG.get(file, rest)}" for file, _, rest in lines))
    return table


@pytest.mark.parametrize("holdout", [0.0, 0.5])
def test_wrong_classes_come_first_with_the_right_ones(holdout, table, finished_run, tmp_path):
    flags = ["--data.label_column", "kind", "--data.holdout", holdout, "--out", tmp_path / "doubts.csv"]
    done = run_command("eval", finished_run, "--train", table, *flags)
    rows = rows_of(tmp_path / "doubts.csv")
    assert {(row["id"], row["label"], row["prediction"]) for row in rows[:2]} == {
        ("parts/3.png", "good", "rusty"),
        ("parts/8.png", "rusty", "good"),
    }
    doubts = [float(row["doubt"]) for row in rows]
    assert len(rows) == 48 and doubts == sorted(doubts, reverse=True) and doubts[1] > 0.5 > doubts[2]
    assert "parts/3.png is labelled good, and looks like rusty" in done.stdout


def test_wrong_tags_and_numbers_come_first(table, finished_run, tmp_path):
    evaluate(finished_run, table, label_column="tags", out=tmp_path / "tags.csv")
    worst = {(row["label"], row["prediction"]) for row in rows_of(tmp_path / "tags.csv")[:2]}
    assert worst == {("green", "green;red"), ("red", "[]")}
    evaluate(finished_run, table, label_column="weight", out=tmp_path / "numbers.csv")
    first = rows_of(tmp_path / "numbers.csv")[0]
    assert (first["id"], first["label"]) == ("parts/8.png", "1060") and float(first["prediction"]) < 1025


def test_a_wrong_label_is_not_vouched_for_by_its_copies(table, finished_run, tmp_path):
    for name in "abc":
        shutil.copy(tmp_path / "parts/3.png", tmp_path / f"parts/3{name}.png")
        table.write_text(f"{table.read_text()}\nparts/3{name}.png,good")
    evaluate(finished_run, table, label_column="kind", out=tmp_path / "doubts.csv")
    assert [row["prediction"] for row in rows_of(tmp_path / "doubts.csv") if row["id"][6:8] in ("3.", "3a")] == [
        "rusty"
    ] * 2


def test_the_report_of_a_run_shows_them(table, tmp_path):
    page = (train_tiny(table, tmp_path / "run", {"data.label_column": "kind"}) / "report.html").read_text()
    shown = page.partition("Doubtful labels")[2]
    assert "good, or rusty?" in shown and "parts/3.png" in shown


def test_a_group_keeps_its_largest_picture_however_few_pairs_are_listed(finished_run, tmp_path):
    (tmp_path / "data").mkdir()
    for name, seed in [("a1", 0), ("a2", 0), ("a3", 0), ("a4", 0), ("b", 1), ("b copy", 1), ("c", 2)]:
        picture(seed, 2, 2).resize((32, 32), Image.Resampling.NEAREST).save(tmp_path / f"data/{name}.png")
    picture(0, 2, 2).resize((64, 64), Image.Resampling.NEAREST).save(tmp_path / "data/a3.png")
    search(finished_run, tmp_path / "data", groups=tmp_path / "groups.csv", top=1, min_similarity=0.999)
    groups = {row["id"]: (row["group"], row["keep"]) for row in rows_of(tmp_path / "groups.csv")}
    assert groups == {
        "a3.png": ("1", "1"),
        **dict.fromkeys(("a1.png", "a2.png", "a4.png"), ("1", "0")),
        "b.png": ("2", "1"),
        "b copy.png": ("2", "0"),
    }


def test_a_chain_of_similar_samples_is_no_group(finished_run, tmp_path):
    angles = np.arange(6) * 0.15
    np.save(tmp_path / "a.npy", np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32))
    search(finished_run, tmp_path / "a.npy", groups=tmp_path / "groups.csv")
    assert [row["id"] for row in rows_of(tmp_path / "groups.csv") if row["keep"] == "1"] == ["0", "2", "4"]


def test_mistakes_are_refused(table, finished_run, tmp_path):
    with pytest.raises(UsageError, match="also an input"):
        evaluate(finished_run, table, label_column="kind", out=table)
    with pytest.raises(UsageError, match="needs labelled samples"):
        evaluate(finished_run, table, probes=["segment"], out=tmp_path / "a.csv")
    with pytest.raises(UsageError, match="for near-duplicates"):
        search(finished_run, table, like=table, groups=tmp_path / "a.csv")
