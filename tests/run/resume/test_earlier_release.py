"""Runs that began under a release which read their data, or scored them, in another way."""

import json
import shutil

import pytest

from hf_jepa import Recipe, UsageError, train
from hf_jepa.run import record
from tests.helpers import train_tiny, write_pictures


@pytest.fixture
def earlier(tmp_path, monkeypatch):
    """A flat folder, and a run on it whose record is of version 1."""
    data = write_pictures(tmp_path / "data", [f"{number}.png" for number in range(12)])
    with monkeypatch.context() as patch:
        patch.setattr(record, "DATA_VERSION", 1)
        train_tiny(data, tmp_path / "run", {"save_steps": 2})
    # To this release, that is the same as a table which the earlier one did not read.
    (data / "labels.csv").write_text(
        "path,label\n" + "".join(f"{number}.png,{'ab'[number % 2]}\n" for number in range(12))
    )
    return tmp_path / "run"


def test_it_goes_on_with_a_warning_and_no_score_that_lacks_a_step_0(earlier, capsys):
    train(Recipe(resume_from_checkpoint=earlier / "checkpoint-2", max_steps=6))
    assert "does not read as it did" in capsys.readouterr().out
    results = train(Recipe(resume_from_checkpoint=earlier, max_steps=8))
    assert "does not read as it did" not in capsys.readouterr().out
    assert results["steps"] == 8 and "knn" not in json.loads((earlier / "results.json").read_text())


def test_other_data_in_another_place_is_still_refused(earlier, tmp_path):
    moved = shutil.copytree(tmp_path / "data", tmp_path / "other")
    with pytest.raises(UsageError, match="does not hold the files"):
        train(Recipe(resume_from_checkpoint=earlier, data={"train": moved}))
