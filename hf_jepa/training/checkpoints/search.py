"""Finding the checkpoint to resume from."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...common.atomic import staging_folder
from ...common.console import say
from ...common.errors import UsageError, first_line
from . import files
from .files import DamagedCheckpoint
from .mirrors import Mirror, mirrored_steps


def newest_intact(run_folder: Path, mirrors: Sequence[Mirror] = (), at_most: int | None = None) -> Path | None:
    """Find the newest undamaged checkpoint, downloading it if only a mirror has it. None if there are none at all."""
    candidates: list[tuple[int, Mirror | None]] = [(step, None) for step in files.steps_in(run_folder)]
    for mirror in mirrors:
        candidates += [(step, mirror) for step in mirrored_steps(mirror)]
    candidates = [(step, mirror) for step, mirror in candidates if at_most is None or step <= at_most]
    candidates.sort(key=lambda candidate: -candidate[0])  # stable, so the local copy of a step comes first

    for step, source in candidates:
        folder = run_folder / files.folder_name(step)
        try:
            if source is None:
                files.verify(folder)
            else:
                _download(source, folder)
            return folder
        except DamagedCheckpoint as damage:
            say(f"Warning: {damage}")
    if candidates:
        raise UsageError(
            f"No checkpoint of {run_folder} is intact; the newest is {files.folder_name(candidates[0][0])}."
            " To start again from step 0, choose a new --output_dir."
        )
    return None


def mirrored_run_id(mirror: Mirror) -> str | None:
    """The id of the run whose checkpoints `mirror` holds, or None."""
    for step in reversed(mirrored_steps(mirror)):
        with tempfile.TemporaryDirectory() as folder:
            _fetch(mirror, files.folder_name(step), Path(folder), only=files.MANIFEST_FILE)
            if run_id := files.run_id_of(Path(folder)):
                return run_id
    return None


def _fetch(mirror: Mirror, name: str, folder: Path, only: str | None = None) -> None:
    try:
        mirror.download(name, folder, only)
    except Exception as error:
        raise UsageError(f"Cannot download {name} from {mirror.address}: {first_line(error)}") from error


def _download(mirror: Mirror, folder: Path) -> None:
    with staging_folder(folder) as partial:
        _fetch(mirror, folder.name, partial)
        try:
            files.verify(partial)
        except DamagedCheckpoint as damage:
            raise DamagedCheckpoint(str(damage).replace(str(partial), f"{mirror.address}/{folder.name}")) from damage
        if folder.exists():
            files.set_aside(folder)  # the damaged copy
        files.publish(partial, folder)
