"""`hf-jepa anomalies`."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from hf_jepa import UsageError, anomalies
from hf_jepa.evaluation.dense import anomalies as method
from tests.helpers import run_command
from tests.labelled import write_tiles


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles") / "tiles")


def test_faults_are_found_and_shown_even_at_the_edge(tiles, finished_run, tmp_path):
    outputs = ["--out", tmp_path / "a.csv", "--maps", tmp_path / "maps", "--json", tmp_path / "a.json"]
    done = run_command("anomalies", finished_run, tiles / "test", "--good", tiles / "train/good", *outputs)
    rows, results = (
        list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines())),
        json.loads((tmp_path / "a.json").read_text()),
    )
    assert [(row["id"][:4], row["is_anomaly"]) for row in rows[:6]] == [("spot", "1")] * 6 and len(rows) == 12
    assert results["image_auroc"] == 1 and results["pixel_auroc"] > 0.95 and "6 of 6 faulty" in done.stdout
    assert set(results["baselines"]) == {"untrained", "pixels"}
    redness = np.diff(np.array(Image.open(tmp_path / "maps/spot/000.png.png"), dtype=int)[..., 1::-1])[..., 0]
    assert redness.shape == (16, 48) and redness[2:4, 42:].mean() > 50 > abs(redness[:, :16].mean())


def test_the_whole_layout_and_its_archive_need_no_good_flag(tiles, finished_run, tmp_path):
    expected = anomalies(finished_run, tiles / "test", good=tiles / "train/good").results
    archive = shutil.make_archive(tmp_path / "tiles", "zip", tiles.parent, tiles.name)
    assert anomalies(finished_run, tiles).results == anomalies(finished_run, archive).results == expected


def test_a_good_image_is_never_compared_with_itself(tiles, finished_run, tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text(
        "file,label\n" + "".join(f"{file},{file.parent.name == 'good' and 'fine'}\n" for file in tiles.glob("t*/*/*"))
    )
    with pytest.raises(UsageError, match=r"several classes.*--good_label"):
        anomalies(finished_run, table, good=table)
    found = anomalies(finished_run, table, good=table, good_label="fine", maps=tmp_path / "maps")
    assert found.scores.min() > 0.25 * found.threshold and found.results["anomalies"] == 6
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 32


def test_a_table_of_faults_is_not_taken_for_good(tiles, finished_run, tmp_path):
    (tmp_path / "a.csv").write_text("file,label\n" + "".join(f"{file},spot\n" for file in tiles.glob("test/spot/*")))
    for label in (None, "ok"):
        with pytest.raises(UsageError, match="--good_label"):
            anomalies(finished_run, tiles / "test", good=tmp_path / "a.csv", good_label=label)


def test_the_threshold_lets_a_twentieth_of_new_good_images_through():
    grids, bank = torch.randn(1100, 3, 3, 8, generator=torch.Generator().manual_seed(0)), method.PatchBank(100)
    for number, grid in enumerate(grids[:100]):
        bank.add(grid, bytes([number]), number)
    detector = bank.detector()
    scores = np.array([method.image_score(detector.distances(grid)) for grid in grids[100:]])
    assert 0.01 < (scores > detector.threshold).mean() < 0.11


def test_a_full_bank_keeps_rare_patches(monkeypatch):
    monkeypatch.setattr(method, "MAX_PATCHES", 8)
    common, bank = torch.tensor([1.0, 0]).repeat(10, 10, 1), method.PatchBank(2)
    rare = common.clone()
    rare[5, 5] = torch.tensor([0, 1.0])
    bank.add(common, b"a", 0)
    bank.add(rare, b"b", 1)
    assert len(bank.patches) == 8 and bank.distances(rare).max() == 0


def test_both_aurocs_are_scikit_learns():
    random, detection = np.random.default_rng(0), method.Detection()
    masks = random.random((12, 4, 4)) < 0.2 * (np.arange(12) % 2)[:, None, None]
    grids = torch.from_numpy(random.integers(0, 8, masks.shape) + masks).float() / 10
    for number, (grid, mask) in enumerate(zip(grids, masks, strict=True)):
        detection.add(grid, bool(number % 2), mask.astype(int))
    heat = torch.stack([method.heat_map(grid, (4, 4)) for grid in grids])
    assert detection.results() == {
        "image_auroc": pytest.approx(roc_auc_score(np.arange(12) % 2, grids.amax((1, 2)))),
        "pixel_auroc": pytest.approx(roc_auc_score(masks.ravel(), heat.ravel()), abs=1e-3),
    }


def test_mistakes_are_refused(tiles, finished_run, video_run):
    for model, options, cause in [
        (video_run, {"media": "image"}, "takes videos"),
        (finished_run, {}, "--good"),
        (finished_run, {"good": tiles / "train/good/000.png"}, "At least two"),
        (finished_run, {"good": tiles / "train", "maps": tiles / "test/maps"}, "taken for data"),
    ]:
        with pytest.raises(UsageError, match=cause):
            anomalies(model, tiles / "test", **options)


def test_a_table_beside_the_folder_labels_it_however_good_is_spelt(tiles, finished_run, tmp_path):
    (tmp_path / "all").mkdir()
    rows = ["file,label"]
    for number, file in enumerate(sorted(tiles.glob("test/*/*"))):
        shutil.copy(file, tmp_path / f"all/{number}.png")
        rows.append(f"all/{number}.png,{file.parent.name.title() if number % 2 else file.parent.name}")
    (tmp_path / "a.csv").write_text("\n".join(rows))
    results = anomalies(finished_run, tmp_path / "all", good=tmp_path / "a.csv").results
    assert (results["good_images"], results["image_auroc"]) == (6, 1)
