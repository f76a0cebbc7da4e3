"""`hf-jepa predict`, and the classifiers that it saves."""

import csv
import json
import re

import numpy as np
import pytest
from transformers import AutoModelForImageClassification, pipeline

from hf_jepa import UsageError, embed, predict
from tests.backbones.makers import save_convnet, save_parent, save_timm
from tests.helpers import run_command, write_pictures
from tests.labelled import write_parts


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_short_table_labels_a_flat_folder(finished_run, tmp_path):
    folder, _ = write_parts(tmp_path)
    (folder / "labels.csv").write_text(
        "file,label\n" + "".join(f"{n}.png,{('good', '=rusty')[n % 2]}\n" for n in range(20))
    )
    words = ["--train", folder, "--out", folder / "out.csv", "--json", tmp_path / "expected.json"]
    for _ in range(2):  # The second time, the first predictions lie among the pictures.
        done = run_command("predict", finished_run, folder, *words)
        rows = rows_of(folder / "out.csv")
        assert {row["id"]: row["label"] for row in rows} == {f"{n}.png": ("good", "'=rusty")[n % 2] for n in range(48)}
        assert all(0.5 < float(row["confidence"]) <= 1 for row in rows)
        assert re.search(r"on 20 labelled samples( in 1\d groups)?, expect accuracy 100\.0%", done.stdout)
    assert json.loads((tmp_path / "expected.json").read_text())["chance"] == 0.5


def test_labels_that_say_nothing_get_no_good_score_and_no_confidence(finished_run, tmp_path, capsys):
    noise = write_pictures(tmp_path / "noise", [f"{'ab'[n % 2]}/{n}.png" for n in range(80)])
    found = predict(finished_run, noise, train=noise)
    assert found.expected["interval"][0] < 0.5 and found.confidences.mean() < 0.65
    assert "not clearly better" in capsys.readouterr().out


def save(kind, folder, finished_run):
    if kind == "ours":
        return finished_run
    save_timm(folder) if kind == "timm" else (save_convnet if kind in ("resnet", "convnext") else save_parent)(
        folder, kind
    )
    return folder


@pytest.mark.parametrize("kind", ["ours", "dinov2", "vit", "resnet", "convnext", "timm", "clip", "dinov3_vit"])
def test_a_saved_classifier_gives_the_same_answers(kind, parts, finished_run, tmp_path):
    (folder, table), model, saved = parts, save(kind, tmp_path / "model", finished_run), tmp_path / "saved"
    found = predict(model, folder, train=table, label_column="kind", save=saved)
    again = predict(saved, folder)
    assert again.labels == found.labels
    np.testing.assert_allclose(again.confidences, found.confidences, atol=0.01)
    if kind not in ("clip", "dinov3_vit"):  # They have no stock classifier that fits.
        assert not json.loads((saved / "config.json").read_text()).get("auto_map")
    best = pipeline("image-classification", model=str(saved))(str(folder / found.ids[1]))[0]
    assert (best["label"], best["score"]) == (found.labels[1], pytest.approx(found.confidences[1], abs=0.02))


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_saving_does_not_change_the_answers(pooling, parts, tmp_path):
    save_parent(tmp_path / "model", "dinov2")
    given = {"train": parts[1], "label_column": "weight", "pooling": pooling, "image_size": 24}
    plain = predict(tmp_path / "model", parts[0], **given)
    assert predict(tmp_path / "model", parts[0], **given, save=tmp_path / "saved").labels == plain.labels
    np.testing.assert_allclose(predict(tmp_path / "saved", parts[0]).labels, plain.labels, atol=0.05)


@pytest.mark.parametrize(
    ("column", "problem", "header"),
    [
        ("tags", "multi_label_classification", ["id", "label", "confidence"]),
        ("weight", "regression", ["id", "prediction"]),
    ],
)
def test_tags_and_numbers(column, problem, header, parts, finished_run, tmp_path):
    (_, table), out = parts, tmp_path / "out.csv"
    found = predict(finished_run, table, out, train=table, label_column=column, save=tmp_path / "saved")
    assert found.expected[found.expected["metric"]] > 0.9 and list(rows_of(out)[0]) == header
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "saved").config.problem_type == problem
    if column == "tags":
        assert [row["label"] for row in rows_of(out)[:4]] == ["[]", "red", "green", "green;red"]
    # It can be the encoder of a classifier with another type of label.
    predict(tmp_path / "saved", table, train=table, label_column="kind", save=tmp_path / "again")
    assert set(predict(tmp_path / "again", table).labels) == {"good", "rusty"}


def test_videos_are_predicted(video_run, videos):
    assert set(predict(video_run, videos, train=videos).labels) <= {"left", "right"}


def test_mistakes_are_refused_before_the_work(parts, finished_run, tmp_path):
    folder, table = parts
    for options, cause in [
        ({}, "no classifier"),
        ({"train": folder}, "have no labels"),
        ({"train": table, "out": table}, "would be lost"),
        ({"train": table, "save": folder}, "is taken"),
        ({"train": table, "label_column": "kind", "pooling": "last4", "save": tmp_path / "new"}, "cannot read"),
    ]:
        with pytest.raises(UsageError, match=cause):
            predict(finished_run, folder, **options)


def test_embed_writes_csv(finished_run, photos, tmp_path):
    embed(finished_run, photos, tmp_path / "a.csv")
    rows, expected = rows_of(tmp_path / "a.csv"), embed(finished_run, photos)
    assert [(row["id"], row["label"]) for row in rows] == list(zip(expected.ids, expected.labels, strict=True))
    np.testing.assert_array_equal(np.float32([list(row.values())[2:] for row in rows]), expected.features)
