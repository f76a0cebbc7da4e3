"""`hf-jepa select`, and the way from its table to a classifier."""

import csv
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from hf_jepa import UsageError, embed, predict, select
from hf_jepa.evaluation.features.representatives import representatives
from tests.helpers import run_command
from tests.labelled import COLOURS

KINDS = ["red"] * 30 + ["green"] * 6 + ["blue"] * 4


def pixels(number):
    noisy = np.random.default_rng(number).normal(COLOURS[KINDS[number]], 8, (16, 16, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def kind_of(id):
    return KINDS[int(Path(str(id)).stem)]


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "data/parts").mkdir(parents=True)
    for number in range(len(KINDS)):
        pixels(number).save(tmp_path / f"data/parts/{number:03}.png")
    return tmp_path / "data/parts"


def filled_in(table):
    ids = [row["id"] for row in csv.DictReader(table.read_text().splitlines())]
    table.write_text("id,label\n" + "".join(f"{id},{kind_of(id)}\n" for id in ids))
    return table


def test_rare_kinds_are_chosen_and_the_most_typical_comes_first(parts, finished_run, tmp_path):
    assert run_command("select", finished_run, parts, "--count", 3, "--out", tmp_path / "a.csv").returncode == 0
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert header == ["id", "label"]
    assert [(kind_of(id), label) for id, label in rows] == [("red", ""), ("green", ""), ("blue", "")]
    assert select(finished_run, parts, count=3) == [id for id, _ in rows]


@pytest.mark.parametrize("place", ["data", "data/parts", "elsewhere"])
@pytest.mark.parametrize("form", ["folder", "features", "parquet", "zip"])
def test_the_filled_table_goes_straight_to_predict(form, place, parts, finished_run, tmp_path):
    data, table = parts, tmp_path / place / "labels.csv"
    if form == "features":
        embed(finished_run, parts, data := tmp_path / "features.npy")
    elif form == "zip":
        data = shutil.make_archive(tmp_path / "parts", "zip", parts)
    elif form == "parquet":
        rows = datasets.Dataset.from_dict({"image": [pixels(number) for number in range(len(KINDS))]})
        rows.to_parquet(data := tmp_path / "rows.parquet")
        for file in parts.iterdir():  # Their names are those of the rows, but they are other pictures.
            pixels(0).save(file)
    select(finished_run, data, table, count=9)
    found = predict(finished_run, data, train=filled_in(table))
    assert found.labels == list(map(kind_of, found.ids)) and found.expected["train_images"] == 9


def test_a_table_is_not_taken_for_other_pictures_of_the_same_names(parts, finished_run, tmp_path):
    select(finished_run, parts, table := tmp_path / "data/labels.csv", count=9)
    shutil.copytree(parts, tmp_path / "new")
    with pytest.raises(UsageError, match=r"could be .*--data\.root"):
        predict(finished_run, tmp_path / "new", train=filled_in(table))
    assert predict(finished_run, tmp_path / "new", train=table, root=str(parts)).expected["train_images"] == 9


def test_a_few_namesakes_near_the_table_do_not_matter(parts, finished_run, tmp_path):
    chosen = select(finished_run, parts, table := tmp_path / "labels.csv", count=9)
    (tmp_path / "old").mkdir()
    for id in chosen[:4]:
        pixels(39).save(tmp_path / "old" / id)
    found = predict(finished_run, parts, train=filled_in(table))
    assert found.labels == KINDS


def test_the_next_ones_cover_what_the_labels_leave_out_and_both_tables_are_used(parts, finished_run, tmp_path):
    (tmp_path / "labels-1.csv").write_text("id,label\n000.png,red\n001.png,red\n030.png,green\n")
    [first] = select(finished_run, parts, count=1, train=tmp_path / "labels-1.csv")
    rest = select(finished_run, parts, tmp_path / "labels-2.csv", count=37, train=tmp_path / "labels-1.csv")
    assert kind_of(first) == "blue" and len({*rest, "000.png", "001.png", "030.png"}) == 40
    filled_in(tmp_path / "labels-2.csv")
    assert predict(finished_run, parts, train=tmp_path / "labels-*.csv").expected["train_images"] == 40


def test_a_table_among_the_pictures_counts_as_the_labels_so_far(parts, finished_run):
    first = select(finished_run, parts, table := parts / "labels.csv", count=5)
    assert select(finished_run, parts, count=5) == first
    filled_in(table)
    assert set(select(finished_run, parts, count=35)).isdisjoint(first)


def test_no_copy_is_chosen_beside_its_original(parts, finished_run):
    for file in sorted(parts.iterdir())[:10]:
        shutil.copy(file, parts / f"{file.stem} copy.png")
    assert len({id[:3] for id in select(finished_run, parts, count=40)}) == 40
    with pytest.raises(UsageError, match="only 40 readable samples are no copies"):
        select(finished_run, parts, count=41)


def test_only_training_samples_are_offered(parts, finished_run, tmp_path, capsys):
    shutil.copytree(parts, tmp_path / "set/train")
    shutil.copytree(parts, tmp_path / "set/test")
    assert all(id.startswith("train/") for id in select(finished_run, tmp_path / "set", count=20))
    assert "not from test" in capsys.readouterr().out


def test_a_filled_table_is_never_replaced(parts, finished_run, tmp_path):
    select(finished_run, parts, table := tmp_path / "a.csv", count=3)
    select(finished_run, parts, table, count=4)
    for text in (filled_in(table).read_text(), "id;label\n1.png;a\n", "id,label,note\n1.png,,look again\n"):
        table.write_text(text)
        with pytest.raises(UsageError, match="would be lost"):
            select(finished_run, parts, table)
        assert table.read_text() == text


def test_mistakes_are_refused(parts, finished_run, tmp_path):
    select(finished_run, parts, empty := tmp_path / "a.csv", count=3)
    for options, cause in [({"count": 0}, "from 1 to"), ({"count": 41}, "only 40"), ({"train": empty}, "no labels")]:
        with pytest.raises(UsageError, match=cause):
            select(finished_run, parts, **options)


def test_spans_keep_their_times(videos, finished_run, tmp_path):
    embed(finished_run, videos, features := tmp_path / "windows.parquet", window_step=0.3, num_frames=2)
    select(finished_run, features, table := tmp_path / "a.csv", count=6)
    header, *rows = csv.reader(table.read_text().splitlines())
    assert header == ["id", "start", "end", "label"] and len(rows) == 6
    table.write_text("id,start,end,label\n" + "".join(f"{','.join(row)}{'ab'[n % 2]}\n" for n, row in enumerate(rows)))
    found = predict(finished_run, features, train=table)
    assert found.expected["train_images"] == 6 and found.spans.shape == (len(found.ids), 2)


def test_each_cluster_gets_the_sample_nearest_its_centre():
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(8, 32, generator=random)
    points = torch.cat([centres, (centres + 0.2 * torch.randn(50, 8, 32, generator=random)).flatten(0, 1)])
    assert sorted(representatives(points, 8, points[:0])) == list(range(8))
    assert sorted(representatives(points, 3, centres[:5])) == [5, 6, 7]
