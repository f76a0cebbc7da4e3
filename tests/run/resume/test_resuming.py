import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_jepa.cli import main
from tests.helpers import (
    assert_same_run,
    checkpoint_steps,
    flags,
    losses,
    read_metrics,
    tiny_flags,
    train_tiny,
    write_pictures,
)

AUTO = {"resume_from_checkpoint": "auto"}


def resume(folder, settings=None):
    return main(["train", *flags({"output_dir": folder, **AUTO, **(settings or {})})])


def test_the_checkpoint_supplies_every_setting(stopped, unbroken, capsys):
    assert main(["train", "--resume_from_checkpoint", str(stopped)]) == 0
    assert "checkpoint-4" in capsys.readouterr().out
    assert_same_run(unbroken, stopped)


def test_auto_starts_at_step_0_and_says_so(photos, finished_run, tmp_path, capsys):
    assert_same_run(finished_run, train_tiny(photos, tmp_path / "new", AUTO))
    assert "starting at step 0" in capsys.readouterr().out


def test_the_same_command_resumes_when_the_plan_widened_a_setting(photos, tmp_path):
    for _ in range(2):
        train_tiny(photos, tmp_path, AUTO | {"data.image_mean": 0.5})


def test_a_dry_run_takes_the_checkpoints_settings(stopped, capsys):
    assert resume(stopped, {"dry_run": True}) == 0
    assert "20 images" in capsys.readouterr().out and checkpoint_steps(stopped) == [2, 4]


def test_an_edited_card_is_kept(stopped):
    (stopped / "README.md").write_text("my words")
    assert resume(stopped) == 0
    assert (stopped / "README.previous.md").read_text() == "my words"


def test_auto_finds_the_last_default_folder(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for settings in ({}, {}, AUTO):
        train_tiny(photos, None, settings)
    assert "Resuming from runs/ijepa-2/checkpoint-4" in capsys.readouterr().out


def test_an_earlier_checkpoint_sets_the_later_ones_aside(stopped, unbroken):
    assert resume(stopped, {"resume_from_checkpoint": stopped / "checkpoint-2"}) == 0
    assert_same_run(unbroken, stopped)
    assert (stopped / "checkpoint-4.unused-1/weights.safetensors").exists()


def test_a_model_without_checkpoints_is_not_trained_again(unbroken, tmp_path, capsys):
    shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-*"))
    assert resume(tmp_path / "run") == 2
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["checkpoint-5", "nothing"])
def test_a_missing_checkpoint_is_refused(missing, stopped, tmp_path, capsys):
    assert resume(tmp_path / "new", {"resume_from_checkpoint": stopped / missing}) == 2
    assert "there is no checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"learning_rate": 0.1},
        {"model.hidden_size": 32},
        {"objective.mask_ratio": 0.7},
        {"per_device_train_batch_size": 4},
        {"gradient_accumulation_steps": 3},
        {"max_steps": 5},
        {"max_minutes": 5},
    ],
    ids=str,
)
def test_a_harmful_change_is_refused_by_name(change, stopped, capsys):
    before = (stopped / "metrics.jsonl").read_bytes()
    assert resume(stopped, change) == 2
    assert next(iter(change)) in capsys.readouterr().err
    assert (stopped / "metrics.jsonl").read_bytes() == before


def test_data_may_move_but_not_change(stopped, unbroken, photos, tmp_path, capsys):
    moved = shutil.copytree(photos, tmp_path / "moved")
    write_pictures(moved, ["cat/new.png"])
    assert resume(stopped, {"data.train": moved}) == 2
    assert "data.train" in capsys.readouterr().err
    (moved / "cat/new.png").unlink()
    assert resume(stopped, {"data.train": moved, "dataloader_num_workers": 1, "gradient_checkpointing": True}) == 0
    assert_same_run(unbroken, stopped)


@pytest.mark.parametrize("longer", [{"max_steps": 10}, {"num_train_epochs": 4}])
def test_a_finished_run_can_be_made_longer(longer, stopped, unbroken):
    assert resume(stopped) == resume(stopped, longer) == resume(stopped, longer) == 0
    assert losses(stopped)[:6] == losses(unbroken)
    assert [line["step"] for line in read_metrics(stopped)] == list(range(1, 11))
    assert [line["step"] for line in read_metrics(stopped, "knn")] == [0, 6, 10]
    assert json.loads((stopped / "results.json").read_text())["steps"] == 10


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["weights.safetensors", "optimizer.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(file, damage, stopped, unbroken, capsys):
    damage(stopped / "checkpoint-4" / file)
    assert resume(stopped) == 0
    output = capsys.readouterr().out
    assert "checkpoint-4 is damaged" in output and file in output and "checkpoint-2" in output
    assert_same_run(unbroken, stopped)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_restart(stopped, capsys):
    for path in stopped.glob("checkpoint-*/weights.safetensors"):
        flip_a_bit(path)
    assert resume(stopped) == 2
    assert "No checkpoint" in capsys.readouterr().err


def test_a_newer_format_asks_for_an_upgrade(stopped, capsys):
    (stopped / "checkpoint-4/checkpoint.json").write_text('{"format_version": 2}')
    assert resume(stopped) == 2
    assert "Upgrade hf_jepa" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"save_steps": 1}, [6, 7]),
        ({"save_steps": 1, "save_total_limit": 1, "milestone_steps": 3}, [3, 6, 7]),
        ({"save_steps": 0}, [7]),
        ({"save_steps": 0, "save_minutes": 1e-12, "save_total_limit": 3}, [5, 6, 7]),
    ],
)
def test_rotation(settings, kept, photos, tmp_path):
    assert checkpoint_steps(train_tiny(photos, tmp_path, {"max_steps": 7, **settings})) == kept


def test_trackers_see_every_step_once(photos, tmp_path, monkeypatch):
    from accelerate import Accelerator

    class Remote:
        name = "wandb"
        steps = []
        store_init_configuration = finish = staticmethod(lambda *_: None)

        def log(self, values, step):
            self.steps += [step] * ("loss" in values)

    start, ids = Accelerator.init_trackers, set()

    def start_with_remote(self, project, init_kwargs):
        start(self, project, init_kwargs=init_kwargs)
        ids.add(init_kwargs["wandb"]["id"])
        self.trackers.append(Remote())

    monkeypatch.setattr(Accelerator, "init_trackers", start_with_remote)
    assert main(["train", *tiny_flags(photos, tmp_path, {"save_steps": 2, "report_to": "tensorboard"})]) == 0
    shutil.rmtree(tmp_path / "checkpoint-4")
    assert resume(tmp_path, {"max_steps": 6}) == 0
    board = EventAccumulator(str(tmp_path / "hf_jepa"), purge_orphaned_data=False).Reload()
    assert Remote.steps == [event.step for event in board.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert len(ids) == 1
