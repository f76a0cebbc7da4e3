"""`hf-jepa search`."""

import shutil

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from hf_jepa import UsageError, embed, search
from hf_jepa.commands import search as command
from hf_jepa.evaluation.features import gallery
from tests.backbones.makers import save_parent
from tests.helpers import picture, run_command


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(gallery, "VALUES_AT_ONCE", 7 * 16)
    monkeypatch.setattr(command, "QUERIES_AT_ONCE", 3)


@pytest.mark.parametrize("suffix", [None, ".parquet", ".npy", ".safetensors", ".csv"])
def test_the_search_is_exact_in_images_and_in_every_file_of_features(suffix, finished_run, photos, tmp_path):
    everything, data = embed(finished_run, photos), photos
    if suffix:
        embed(finished_run, photos, data := tmp_path / f"features{suffix}")
    matches = search(finished_run, data, like=[photos / name for name in everything.ids[:4]], top=9)
    similarity = cosine_similarity(everything.features[:4], everything.features)
    assert [match.id for match in matches] == [everything.ids[row] for row in np.argsort(-similarity)[:, :9].ravel()]
    np.testing.assert_allclose([match.similarity for match in matches], -np.sort(-similarity)[:, :9].ravel(), atol=1e-5)
    assert matches[0].query == str(photos / "cat/0.png")


@pytest.mark.parametrize("top", [2, 100])
def test_near_duplicates_are_all_the_pairs_above_the_bar(top, finished_run, tmp_path):
    np.save(tmp_path / "a.npy", vectors := np.random.default_rng(0).normal(size=(40, 16)).astype("f2"))
    earlier = np.tril(cosine_similarity(vectors.astype("f4")), -1)
    expected = {
        (int(first), row)
        for row in range(40)
        for first in np.argsort(-earlier[row])[:top]
        if earlier[row, first] >= 0.3
    }
    matches = search(finished_run, tmp_path / "a.npy", top=top, min_similarity=0.3)
    assert sorted(match[:2] for match in matches) == sorted(expected) and len(expected) > 40
    assert matches == sorted(matches, key=lambda match: -match.similarity)


def test_a_copy_is_found_from_the_command_line(finished_run, photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "photos")
    shutil.copy(root / "cat/3.png", root / "=copy.png")
    run_command("search", finished_run, root, "--min_similarity", 1, "--out", tmp_path / "pairs.csv")
    assert (tmp_path / "pairs.csv").read_text().splitlines() == ["query,id,similarity", "'=copy.png,cat/3.png,1.000000"]
    done = run_command("search", finished_run, root, "--like", root / "dog/1.png", "--top", 1)
    assert done.stdout.splitlines()[-1].split()[1:] == ["dog/1.png", "1"]


def test_a_table_of_features_knows_how_it_was_made(finished_run, photos, tmp_path):
    embed(finished_run, photos, tmp_path / "a.parquet", pooling="last4", image_size=24)
    assert search(finished_run, tmp_path / "a.parquet", like=picture(0))[0][1:] == ("cat/0.png", pytest.approx(1))
    save_parent(tmp_path / "other", "ijepa")
    with pytest.raises(UsageError, match="was not made by"):
        search(tmp_path / "other", tmp_path / "a.parquet", like=picture(0))
    with pytest.raises(UsageError, match="another pooling"):
        search(finished_run, tmp_path / "a.parquet", like=picture(0), pooling="mean")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((3, 5)), "vectors of 5 values"),
        (np.ones((3, 2, 2, 16)), "one vector for each"),
        (np.full((3, 16), np.nan), "not finite"),
        (np.array([{}]), "Cannot read"),
    ],
)
def test_features_that_cannot_be_searched_are_refused(array, cause, finished_run, tmp_path):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UsageError, match=cause):
        search(finished_run, tmp_path / "a.npy", like=picture(0))


def test_a_damaged_query_is_not_skipped(finished_run, photos, tmp_path):
    (tmp_path / "a.png").write_bytes(b"junk")
    with pytest.raises(UsageError, match="cannot be read"):
        search(finished_run, photos, like=[photos / "cat/0.png", tmp_path / "a.png"])
