"""Users' pictures do not stay in the temporary folder, however a run ends."""

import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.helpers import train_tiny
from tests.processes import started

OWNER = """
import time
from hf_jepa.common.scratch import scratch_folder

with scratch_folder() as folder:
    (folder / "picture.npy").touch()
    print(folder, flush=True)
    time.sleep(300)
"""


@pytest.fixture
def owner(tmp_path, monkeypatch):
    """A live process, the one that waits for it to die, and its folder."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with started([sys.executable, "-c", OWNER], {"TMPDIR": str(tmp_path)}) as process:
        folder = Path(process.stdout.readline().strip())
        yield process, psutil.Process(process.pid).children()[0], folder


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # In a container, nothing may collect it.
    except psutil.NoSuchProcess:
        return True


def test_a_killed_process_leaves_nothing(owner):
    process, janitor, folder = owner
    process.kill()
    while not has_ended(janitor):
        psutil.wait_procs([janitor], timeout=0.05)
    assert not folder.exists()


def test_the_next_run_clears_up_after_a_power_cut_and_spares_what_is_in_use(owner, photos, tmp_path):
    process, janitor, folder = owner
    train_tiny(photos, tmp_path / "first")
    assert (folder / "picture.npy").exists()
    janitor.kill()
    process.kill()
    process.wait()
    train_tiny(photos, tmp_path / "second")
    assert not folder.exists()
