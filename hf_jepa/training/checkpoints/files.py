"""A checkpoint on disk: complete or absent, checked on reading, and free of pickles."""

import itertools
import json
import os
import re
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from ...common.atomic import partial_path, staging_folder
from ...common.errors import UsageError, first_line
from ..reporting import METRICS_FILE

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
WEIGHTS_FILE = "weights.safetensors"
OPTIMIZER_FILE = "optimizer.safetensors"
CHECKED_FILES = (WEIGHTS_FILE, OPTIMIZER_FILE, METRICS_FILE)
PRIVATE_FILE = "private.json"  # optional, because a mirror on the Hub does not get it


class DamagedCheckpoint(UsageError):
    pass


@dataclass
class Checkpoint:
    """A run's saved state. Its tensors are unsharded and on the CPU, so any number of processes can resume from it."""

    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    progress: dict[str, Any]  # the trainer's counters
    metrics: bytes  # the log so far
    unreadable: dict[str, str]  # why each unreadable image failed, by its name
    run: dict[str, Any] = field(default_factory=dict)  # the caller's description of the run
    private: dict[str, Any] = field(default_factory=dict)  # the part of that description that names local paths
    folder: Path | None = None  # that it was read from


def folder_name(step: int) -> str:
    return f"checkpoint-{step}"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"checkpoint-(0|[1-9]\d*)", name)
    return int(match[1]) if match else None


def steps_in(run_folder: Path) -> list[int]:
    steps = (step_of(path.name) for path in run_folder.glob("checkpoint-*"))
    return sorted(step for step in steps if step is not None)


def write(checkpoint: Checkpoint, folder: Path) -> None:
    with staging_folder(folder) as partial:
        save_file(checkpoint.weights, partial / WEIGHTS_FILE)
        save_file(checkpoint.optimizer, partial / OPTIMIZER_FILE)
        (partial / METRICS_FILE).write_bytes(checkpoint.metrics)
        (partial / PRIVATE_FILE).write_text(
            json.dumps({"run": checkpoint.private, "unreadable": checkpoint.unreadable}, indent=1)
        )
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": checkpoint.step,
            "crc32": {name: _crc32(partial / name) for name in CHECKED_FILES},
            "progress": checkpoint.progress,
            "run": checkpoint.run,
        }
        (partial / MANIFEST_FILE).write_text(json.dumps({**manifest, "seal": _seal(manifest)}, indent=1))
        publish(partial, folder)


def publish(partial: Path, folder: Path) -> None:
    """Sync `partial` to disk and then rename it to `folder`, so that a power cut cannot leave half a checkpoint."""
    for path in (*partial.iterdir(), partial):
        _sync(path)
    partial.rename(folder)
    _sync(folder.parent)


def delete(folder: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that a half-deleted one is never seen."""
    shutil.rmtree(folder.rename(partial_path(folder)))


def set_aside(folder: Path) -> None:
    """Take a checkpoint out of use without deleting it."""
    names = (folder.with_name(f"{folder.name}.unused-{number}") for number in itertools.count(1))
    folder.rename(next(name for name in names if not name.exists()))


def verify(folder: Path) -> None:
    manifest = _read_manifest(folder)
    for name in CHECKED_FILES:
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.")
        if _crc32(folder / name) != manifest["crc32"][name]:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.")


def read(folder: Path) -> Checkpoint:
    if not folder.is_dir():
        raise UsageError(f"This process cannot see {folder}. All machines of a run must share its output_dir.")
    manifest = _read_manifest(folder)
    try:
        private = json.loads((folder / PRIVATE_FILE).read_bytes())
    except (OSError, ValueError):
        private = {}  # The user gives the paths again, and the data is checked against its fingerprint.
    weights, optimizer = load_file(folder / WEIGHTS_FILE), load_file(folder / OPTIMIZER_FILE)
    metrics = (folder / METRICS_FILE).read_bytes()
    return Checkpoint(
        manifest["step"],
        weights,
        optimizer,
        manifest["progress"],
        metrics,
        private.get("unreadable", {}),
        manifest["run"],
        private.get("run", {}),
        folder,
    )


def run_id_of(folder: Path) -> str | None:
    try:
        return _read_manifest(folder)["progress"]["counters"]["run_id"]
    except DamagedCheckpoint:
        return None


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"{folder} is damaged: cannot read {MANIFEST_FILE} ({first_line(error)}).") from error
    if newer:
        raise UsageError(
            f"{folder} has format {manifest['format_version']}, and this hf_jepa reads up to {FORMAT_VERSION}. "
            "Upgrade hf_jepa."
        )
    if manifest.pop("seal", None) != _seal(manifest):
        raise DamagedCheckpoint(f"{folder} is damaged: {MANIFEST_FILE} does not match its checksum.")
    return manifest


def _seal(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
