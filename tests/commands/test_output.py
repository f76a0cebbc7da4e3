"""A command's output is whole or absent, and its text stays text."""

import csv
import errno
import os
import signal
import tempfile

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from hf_jepa import UsageError, embed
from hf_jepa.evaluation.features import feature_files
from hf_jepa.evaluation.features.feature_files import index_path
from tests.data.makers import encoded
from tests.helpers import picture, run_command, run_python

TERMINATED = """
import os, signal, sys
import numpy as np
from hf_jepa import embed

class Pictures:
    def __len__(self):
        return 8

    def __getitem__(self, row):
        if row == 7 and (written := os.listdir(sys.argv[2])):
            print(len(written), file=sys.stderr, flush=True)
            signal.raise_signal(signal.SIGTERM)
        return np.full((16, 16, 3), row, np.uint8)

embed(sys.argv[1], Pictures(), f"{sys.argv[2]}/features.npy", batch_size=2)
"""


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".parquet"])
def test_two_writers_of_one_file_leave_one_whole_file(suffix, finished_run, tmp_path):
    path, pictures = tmp_path / "both" / f"features{suffix}", [picture(number) for number in range(6)]
    path.parent.mkdir()

    class Interrupting:
        def __len__(self):
            return len(pictures)

        def __getitem__(self, row):
            if row == 5 and any(path.parent.iterdir()):
                embed(finished_run, [picture(9)], path)
            return pictures[row]

    embed(finished_run, Interrupting(), path, batch_size=2)
    embed(finished_run, pictures, tmp_path / path.name, batch_size=2)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {
        file.name: file.read_bytes() for file in tmp_path.glob("features*")
    }


def test_sigterm_leaves_no_partial_file(finished_run, tmp_path):
    done = run_python("-c", TERMINATED, finished_run, tmp_path)
    assert (done.returncode, done.stderr[-2:], list(tmp_path.iterdir())) == (-signal.SIGTERM, "1\n", [])


def test_a_formula_stays_text_and_can_be_read_back(finished_run, tmp_path):
    labels = ["=1+1", "+cmd", "-a", "@sum", "'quoted", "-1", "plain", "a=b"]
    embed(finished_run, [(picture(0), label) for label in labels], path := tmp_path / "features.npy")
    with index_path(path).open(newline="") as file:
        cells = [row["label"] for row in csv.DictReader(file)]
    assert cells == ["'=1+1", "'+cmd", "'-a", "'@sum", "''quoted", "-1", "plain", "a=b"]
    assert [cell.removeprefix("'") for cell in cells] == labels


@pytest.mark.parametrize("command", ["embed", "eval"])
def test_a_full_disk_is_named(command, finished_run, photos, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(feature_files.ArrayFile, "append", full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    words = [photos, "--out", tmp_path / "features.npy"] if command == "embed" else ["--train", photos]
    done = run_command(command, finished_run, *words)
    assert done.returncode == 1 and f"The disk is full: writing to {tmp_path}" in done.stderr
    assert ("TMPDIR" in done.stderr) == (command == "eval") and not list(tmp_path.iterdir())


class NotedStream(IterableDataset):
    def __init__(self, log, as_bytes):
        self.log, self.as_bytes = log, as_bytes

    def __iter__(self):
        for number in range(40):
            with self.log.open("a") as file:
                file.write(f"{number}\n")
            yield encoded(picture(number)) if self.as_bytes else picture(number), number % 2


@pytest.mark.parametrize("as_bytes", [True, False])
def test_workers_do_not_each_read_a_stream(as_bytes, finished_run, tmp_path):
    alone, shared = (
        embed(finished_run, NotedStream(tmp_path / str(workers), as_bytes), batch_size=4, num_workers=workers)
        for workers in (0, 2)
    )
    assert (tmp_path / "2").read_text().split().count("39") == 1
    assert shared.ids == alone.ids and np.array_equal(shared.features, alone.features)


def test_a_refusal_in_a_worker_arrives_as_it_is(finished_run):
    normalised = list(torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)))
    with pytest.raises(UsageError, match="normalise") as raised:
        embed(finished_run, normalised, num_workers=1)
    assert "Traceback" not in str(raised.value)


def test_an_absurd_image_size_is_refused_by_name(finished_run, photos, tmp_path):
    done = run_command("embed", finished_run, photos, "--out", tmp_path / "features.npy", "--image_size", 1_000_000)
    assert done.returncode == 2 and "Lower --image_size" in done.stderr
