"""Resuming a run that was killed before its first checkpoint."""

import pytest

from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.training.loop import TrainingLoop
from tests.helpers import (
    TINY_SLOTS,
    assert_same_run,
    checkpoint_steps,
    run_command,
    tiny_flags,
    train_tiny,
    write_pictures,
)

AUTO = ["--resume_from_checkpoint", "auto"]


@pytest.fixture
def killed(photos, tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    def start(settings=None):
        with monkeypatch.context() as patch:
            patch.setattr(TrainingLoop, "_update", die)
            assert run_command("train", *tiny_flags(photos, tmp_path / "run", settings)).returncode == 130
        assert not list(tmp_path.rglob("checkpoint-*"))
        return tmp_path / "run"

    return start


def test_the_bare_command_goes_on_with_the_folders_recipe(killed, finished_run):
    before = ((folder := killed()) / "recipe.yaml").read_text()
    assert run_command("train", "--output_dir", folder, *AUTO).returncode == 0
    assert (folder / "recipe.yaml").read_text() == before
    assert_same_run(finished_run, folder)


def test_so_it_does_while_a_parent_is_pretrained(killed, photos, tmp_path):
    folder = killed(settings := TINY_SLOTS | {"objective.encoder_steps": 2})
    done = run_command("train", "--output_dir", folder, *AUTO)
    assert done.returncode == 0, done.stderr
    saved = read_recipe_file(folder / "recipe.yaml")
    assert (saved["objective.name"], saved["data.train"]) == ("slots", str(photos))
    assert checkpoint_steps(folder / "encoder")[-1] == 2
    assert_same_run(train_tiny(photos, tmp_path / "unbroken", settings), folder)


def test_one_changed_setting_is_refused(killed):
    done = run_command("train", "--output_dir", killed(), "--seed", 5, *AUTO)
    assert done.returncode == 2 and "seed was 0, and is now 5" in done.stderr


def test_a_whole_new_command_starts_afresh_and_keeps_the_old_recipe(killed, photos):
    before = ((folder := killed()) / "recipe.yaml").read_text()
    train_tiny(photos, folder, {"seed": 5, "resume_from_checkpoint": "auto"})
    assert (folder / "recipe.previous.yaml").read_text() == before
    assert read_recipe_file(folder / "recipe.yaml")["seed"] == "5"


def test_other_data_does_not_inherit_the_old_datas_statistics(killed, tmp_path):
    before = read_recipe_file((folder := killed()) / "recipe.yaml")
    train_tiny(write_pictures(tmp_path / "other", ["a.png", "b.png"]), folder, {"resume_from_checkpoint": "auto"})
    assert read_recipe_file(folder / "recipe.previous.yaml") == before
    assert read_recipe_file(folder / "recipe.yaml")["data.image_mean"] != before["data.image_mean"]
