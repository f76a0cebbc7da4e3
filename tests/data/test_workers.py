"""Loader workers on machines with little shared memory, and where they are spawned."""

import re
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from hf_jepa import UsageError
from hf_jepa.data.workers import _warn_once, load_in_workers
from tests import sabotage
from tests.helpers import (
    ROOT,
    TINY,
    TINY_PRIOR,
    assert_same_run,
    checkpoint_steps,
    losses,
    run_command,
    run_python,
    tiny_flags,
    train_tiny,
)
from tests.processes import read_until, started, train_in_process

ROWS = [torch.full((100_000,), number) for number in range(6)]  # Each is more than a pipe holds.
LARGE_BATCHES = {"model.image_size": 64, "model.patch_size": 16, "per_device_train_batch_size": 256}  # of 3 MB
LARGEST_FILE = 2_000_000  # which also limits shared memory


@pytest.fixture(autouse=True)
def nothing_said_yet():
    _warn_once.cache_clear()


def fail(error):
    def failing(*arguments, **options):
        raise error

    return failing


def assert_loads_the_rows():
    loaded = list(load_in_workers(ROWS, 2))
    torch.testing.assert_close(loaded, ROWS)
    return loaded


def test_shared_memory_is_used_if_there_is_room(monkeypatch, capsys):
    monkeypatch.setattr("hf_jepa.data.workers._free_shared_memory", lambda: 10**9)
    assert all(row.is_shared() for row in assert_loads_the_rows()) and not capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /dev/shm.")
def test_a_small_dev_shm_is_left_alone(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    assert not any(row.is_shared() for row in assert_loads_the_rows())
    assert capsys.readouterr().out.count("--shm-size") == 1


def test_shared_memory_may_run_out_unannounced(monkeypatch, capsys):
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", fail(RuntimeError("No space left on device")))
    assert_loads_the_rows()
    assert "--shm-size" in capsys.readouterr().out


def test_no_room_even_for_a_lock(monkeypatch, capsys):
    monkeypatch.setattr("multiprocessing.synchronize.SemLock.__init__", fail(OSError(28, "No space left on device")))
    assert_loads_the_rows()
    assert re.search(r"without workers.*No space left.*--shm-size", capsys.readouterr().out)


def test_a_batch_that_cannot_be_sent_raises_and_does_not_hang():
    with pytest.raises(Exception, match="pickle"):
        list(load_in_workers([lambda: None], 1))


def test_an_absurd_number_of_workers_is_refused():
    with pytest.raises(UsageError, match="Lower --num_workers"):
        next(load_in_workers(ROWS, 10**7))


def test_a_run_with_little_shared_memory_is_the_same_run(photos, tmp_path):
    words = tiny_flags(photos, tmp_path / "short", LARGE_BATCHES | {"dataloader_num_workers": 2})
    code, output = train_in_process(words, tmp_path / "log", sabotage.fill_disk, LARGEST_FILE)
    assert code == 0 and output.count("--shm-size") == 1 and "Traceback" not in output
    assert_same_run(train_tiny(photos, tmp_path / "plain", LARGE_BATCHES), tmp_path / "short")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_run_with_little_shared_memory_ends_with_its_workers(number, photos, tmp_path):
    words = tiny_flags(photos, tmp_path, LARGE_BATCHES | {"dataloader_num_workers": 2, "max_steps": 10**6})
    limited = ["bash", "-c", f'ulimit -f {LARGEST_FILE // 1024}; exec "$@"', "limited"]
    with started([*limited, sys.executable, "-m", "hf_jepa", "train", *words]) as run:
        read_until(run, "--shm-size")
        assert len(psutil.Process(run.pid).children()) == 2
        run.send_signal(number)
        run.communicate(timeout=120)  # It returns once the workers too have closed their output.
    if number == signal.SIGTERM:
        assert run.returncode == 128 + number and checkpoint_steps(tmp_path)


def test_the_latent_cache_is_filled_with_little_shared_memory(photos, slots_run, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_jepa.data.workers._free_shared_memory", lambda: 0)
    monkeypatch.setattr("hf_jepa.training.loop.TrainingLoop.train", fail(KeyboardInterrupt()))
    settings = TINY_PRIOR | {"objective.tokenizer": slots_run, "objective.latent_cache": tmp_path / "cache"}
    run_words = tiny_flags(photos, tmp_path / "run", settings | {"dataloader_num_workers": 1})
    assert "--shm-size" in run_command("train", *run_words).stdout and list(tmp_path.glob("cache/*.npy"))


def run_spawning(script, folder, method="spawn"):
    """Run `script` as on macOS."""
    choice = f"import multiprocessing\nmultiprocessing.set_start_method({method!r}, force=True)\n"
    (folder / "script.py").write_text(choice + script)
    done = run_python("script.py", cwd=folder, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return done


def test_the_example_in_the_docs_spawns_workers(photos, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())[1]
    assert "max_steps=100" in example
    done = run_spawning(example.replace("max_steps=100", f"**{TINY}, dataloader_num_workers=1"), tmp_path)
    assert done.stdout.endswith("(20, 16)\n") and "without workers" not in done.stdout


def test_a_script_without_the_guard_finishes_and_is_told_of_it(photos, finished_run, tmp_path):
    settings = TINY | {"data.train": str(photos), "output_dir": "run", "dataloader_num_workers": 1}
    done = run_spawning(f"from hf_jepa import Recipe, train\ntrain(Recipe(**{settings}))", tmp_path)
    assert 'if __name__ == "__main__"' in done.stdout and "Another run" not in done.stdout + done.stderr
    assert losses(tmp_path / "run") == losses(finished_run)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("class Data: ...\nif __name__ == '__main__':\n    print(obstacle_to_workers(Data()))", "None"),
        ("if __name__ == '__main__':\n    class Data: ...\n    print(obstacle_to_workers(Data()))", "above that line"),
        ("if __name__ == '__main__':\n    print(obstacle_to_workers(lambda: None))", "cannot be pickled"),
        ("exit_if_rerunning_the_script()\nprint(obstacle_to_workers([]))", "run your script again"),
    ],
    ids=["sound", "hidden class", "lambda", "no guard"],
)
def test_what_would_stop_a_spawned_worker_is_found(body, expected, method, tmp_path):
    imports = "from hf_jepa.common.spawning import exit_if_rerunning_the_script, obstacle_to_workers\n"
    assert expected in run_spawning(imports + body, tmp_path, method).stdout
