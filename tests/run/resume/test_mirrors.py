import shlex
import shutil
import signal
import threading

import fsspec
import pytest

from hf_jepa.cli import main
from hf_jepa.training.checkpoints import files
from hf_jepa.training.checkpoints.mirrors import UrlMirror, mirrored_steps
from hf_jepa.training.loop import TrainingLoop
from tests import sabotage
from tests.helpers import assert_same_run, checkpoint_steps, run_command, tiny_flags, train_tiny
from tests.processes import train_in_process

SIX_STEPS = {"max_steps": 6, "save_steps": 2, "milestone_steps": 4}


@pytest.fixture(params=["memory", "file"])
def url(request, tmp_path):
    return f"{request.param}://{tmp_path}/mirror"


def test_a_run_goes_on_from_its_mirror_when_the_disk_is_gone(url, photos, unbroken, tmp_path, capsys):
    settings = SIX_STEPS | {"mirror_url": url, "save_total_limit": 1, "resume_from_checkpoint": "auto"}
    shutil.rmtree(train_tiny(photos, tmp_path / "run", settings))
    assert mirrored_steps(UrlMirror(url)) == [4, 6]
    fsspec.url_to_fs(url)[0].rm(f"{url}/checkpoint-6/checkpoint.json")  # as an upload that was cut off leaves it
    capsys.readouterr()
    assert_same_run(unbroken, train_tiny(photos, tmp_path / "run", settings))
    assert "checkpoint-4" in capsys.readouterr().out

    assert main(["train", "--resume_from_checkpoint", f"{url}/checkpoint-4", "--output_dir", str(tmp_path / "b")]) == 0
    assert_same_run(unbroken, tmp_path / "b")


def test_a_damaged_mirrored_checkpoint_is_passed_over(url, photos, unbroken, tmp_path, capsys):
    settings = SIX_STEPS | {"mirror_url": url, "resume_from_checkpoint": "auto"}
    train_tiny(photos, tmp_path / "first", settings)
    fsspec.url_to_fs(url)[0].pipe_file(f"{url}/checkpoint-6/weights.safetensors", b"rubbish")
    assert_same_run(unbroken, train_tiny(photos, tmp_path / "second", settings))
    assert f"{url}/checkpoint-6 is damaged" in capsys.readouterr().out


def test_another_runs_mirror_is_left_alone(url, photos, stopped, tmp_path, capsys):
    train_tiny(photos, tmp_path / "first", SIX_STEPS | {"mirror_url": url})
    assert main(["train", *tiny_flags(photos, tmp_path / "second", {"mirror_url": url})]) == 2
    assert main(["train", "--output_dir", str(stopped), "--resume_from_checkpoint", "auto", "--mirror_url", url]) == 2
    assert capsys.readouterr().err.count("another run's checkpoints") == 2
    assert checkpoint_steps(stopped) == [2, 4]


@pytest.mark.parametrize("bad", ["nonsense://bucket", "file:///dev/null/mirror"])
def test_an_unusable_mirror_is_refused_at_the_start(bad, photos, tmp_path, capsys):
    assert main(["train", *tiny_flags(photos, tmp_path / "run", {"mirror_url": bad})]) == 2
    assert bad in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_an_outage_of_the_mirror_is_a_warning_and_made_up_for(photos, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise ConnectionError("down")

    settings = SIX_STEPS | {"mirror_url": tmp_path / "mirror", "resume_from_checkpoint": "auto"}
    with monkeypatch.context() as patched:
        patched.setattr(UrlMirror, "upload", fail)
        train_tiny(photos, tmp_path / "run", settings)
    assert "could not mirror checkpoint-6" in capsys.readouterr().out
    train_tiny(photos, tmp_path / "run", settings)
    assert checkpoint_steps(tmp_path / "mirror") == [4, 6]


def test_the_output_folder_is_not_its_own_mirror(photos, tmp_path, capsys):
    assert main(["train", *tiny_flags(photos, tmp_path, {"mirror_url": f"file://{tmp_path}"})]) == 2
    assert "must not be the output_dir" in capsys.readouterr().err


def test_a_fork_leaves_the_originals_mirror_alone_and_a_rewind_does_not(photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", SIX_STEPS | {"mirror_url": tmp_path / "mirror", "save_total_limit": 0})
    from_4 = ["train", "--resume_from_checkpoint", str(run / "checkpoint-4"), "--max_steps", "7", "--save_steps", "0"]
    assert main([*from_4, "--output_dir", str(tmp_path / "fork")]) == 0
    assert checkpoint_steps(tmp_path / "mirror") == [2, 4, 6]
    assert files.run_id_of(tmp_path / "fork/checkpoint-7") != files.run_id_of(run / "checkpoint-4")
    assert main(from_4) == 0
    assert checkpoint_steps(tmp_path / "mirror") == [2, 4, 7]


def test_the_printed_command_survives_the_loss_of_the_disk(photos, unbroken, tmp_path):
    words = tiny_flags(photos, tmp_path / "run", SIX_STEPS | {"mirror_url": tmp_path / "mirror"})
    _, output = train_in_process(words, tmp_path / "log", sabotage.at_step, 3, sabotage.signal_group, signal.SIGTERM)
    shutil.rmtree(tmp_path / "run")
    code, output = train_in_process(shlex.split(output.splitlines()[-1])[2:], tmp_path / "log")
    assert code == 0 and "checkpoint-3" in output
    assert_same_run(unbroken, tmp_path / "run")


@pytest.mark.parametrize(("slow", "name", "save_steps"), [(files, "write", 4), (UrlMirror, "upload", 1)])
def test_training_goes_on_while_saving_is_stuck(slow, name, save_steps, photos, unbroken, tmp_path, monkeypatch):
    reached_the_end, update, original = threading.Event(), TrainingLoop._update, getattr(slow, name)

    def stuck(*arguments):
        assert reached_the_end.wait(60)
        original(*arguments)

    def update_and_tell(self, *arguments):
        update(self, *arguments)
        if self.progress.step == 6:
            reached_the_end.set()

    monkeypatch.setattr(slow, name, stuck)
    monkeypatch.setattr(TrainingLoop, "_update", update_and_tell)
    train_tiny(photos, tmp_path / "run", SIX_STEPS | {"save_steps": save_steps, "mirror_url": tmp_path / "mirror"})
    for place in ("run", "mirror"):
        saved = (folder / "checkpoint-4/weights.safetensors" for folder in (tmp_path / place, unbroken))
        assert len({path.read_bytes() for path in saved}) == 1
    assert checkpoint_steps(tmp_path / "mirror")[-1] == 6


def test_a_run_goes_on_from_the_hub(hub, photos, unbroken, tmp_path):
    settings = SIX_STEPS | {"push_to_hub": True, "hub_model_id": "org/model", "hub_strategy": "checkpoint"}
    settings |= {"save_total_limit": 1, "resume_from_checkpoint": "auto"}

    def train(folder):
        done = run_command("train", *tiny_flags(photos, folder, settings))
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "starting at step 0" in train(tmp_path / "first")
    stored = hub.repositories["org/model"].files
    assert {name.split("/")[0] for name in stored if "checkpoint-" in name} == {"checkpoint-4", "checkpoint-6"}
    assert not any(str(tmp_path.parent).encode() in content for content in stored.values())
    for name in [name for name in stored if not name.startswith("checkpoint-4")]:
        del stored[name]
    assert "checkpoint-4" in train(tmp_path / "second")
    assert_same_run(unbroken, tmp_path / "second")
    assert "model.safetensors" in stored
