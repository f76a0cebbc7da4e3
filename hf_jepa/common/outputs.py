"""What a command writes: checked against all that it reads before any work, and written whole by one process."""

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate import PartialState

from .atomic import atomic_file, move_files, staging_folder, writing_to
from .console import say
from .errors import JepaError, UsageError

Place = str | os.PathLike[str]

WEIGHTS_FILES = ("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*")
MODEL_FILES = (*WEIGHTS_FILES, "head.safetensors", "*config.json", "README.md")
SCORE_KEYS = {"protocols", "text_protocols", "comparisons", "threshold", "chance"}  # Each command writes one of these.
MAX_SCORES_BYTES = 2**24


class Outputs:
    """The files and folders that a command will write.

    Add them all before the processes are joined, so that none finds what another has already written. Then pass
    everything that is read to `check_inputs`. The methods that write do so on the main process only.
    """

    def __init__(self) -> None:
        self._flags: dict[Path, str] = {}  # by each output's real path
        self._replaced: set[Path] = set()  # the existing files that must not be inputs
        self._files: set[Path] = set()
        self._picture_folders: list[Path] = []

    def add_file(self, place: Place, flag: str, suffixes: Sequence[str] = ()) -> Path:
        """Add a file, which may replace one that is neither an input nor part of a model."""
        path = self._add(place, flag)
        if suffixes and path.suffix not in suffixes:
            raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
        if path.exists() and not path.is_file():
            raise UsageError(f"Cannot write {path}: it is a folder or a device. Give a file as {flag}.")
        _check_writable(path.parent, path)
        self._files.add(path.resolve())
        self._check_nesting()
        if not _holds_scores(path):
            if _belongs_to_a_model(path) or _belongs_to_a_model(path.resolve()):
                raise UsageError(f"{path} is part of a model, which would be damaged. Choose another {flag}.")
            if path.exists():
                self._replaced.add(path.resolve())
        return path

    def add_scores(self, place: Place) -> Path:
        """Add the file for `--json`. It may have any suffix, but replaces no other kind of file."""
        path = self.add_file(place, "--json")
        if path.resolve() in self._replaced and path.suffix != ".json" and path.stat().st_size:
            raise UsageError(f"{path} holds something other than scores, and would be lost. Choose another --json.")
        return path

    def add_folder(self, place: Place, flag: str, *, for_pictures: bool = False) -> Path:
        """Add a folder, which must be new or empty."""
        folder = self._add(place, flag)
        if os.path.lexists(folder) and not _is_empty_folder(folder):
            raise UsageError(f"{folder} is taken. Give a new or empty folder as {flag}.")
        _check_writable(folder, folder)
        self._check_nesting()
        if for_pictures:
            self._picture_folders.append(folder)
        return folder

    def check_inputs(self, places: Iterable[Any]) -> None:
        """Refuse to write over any of `places`, or to put pictures inside one. What is no path is passed over."""
        paths = [Path(place).expanduser() for place in places if isinstance(place, str | os.PathLike)]
        self.check_files(paths)
        for folder in self._picture_folders:
            if data := next((path for path in paths if folder.resolve().is_relative_to(path.resolve())), None):
                raise UsageError(
                    f"{folder} is inside {data}, where its pictures would be taken for data. Choose another folder."
                )

    def check_files(self, files: Iterable[Place]) -> None:
        """Refuse to write over any of `files`. They may be millions, and are read only if an output exists."""
        if not self._replaced:
            return
        # Files are told apart as the system does it, which sees through links and a disk that ignores case.
        outputs = {_identity(path): path for path in self._replaced}
        suffixes = tuple({path.suffix.lower() for path in self._replaced})
        for file in files:
            if os.fspath(file).lower().endswith(suffixes) and (output := outputs.get(_identity(file))):
                raise UsageError(f"{file} is also an input, and would be lost. Choose another {self._flags[output]}.")

    def write_file(self, path: Path, write: Callable[[Path], object]) -> None:
        """Call `write` with a temporary path, which replaces `path` once it is complete."""
        assert path.resolve() in self._flags, f"{path} was never checked"
        if PartialState().is_main_process:
            with writing_to(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as partial:
                    write(partial)

    def write_json(self, path: Path, content: Any) -> None:
        self.write_file(path, lambda partial: partial.write_text(json.dumps(content, indent=2) + "\n"))

    def write_csv(self, path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
        """Write a table, of which no cell can run as a formula in a spreadsheet."""

        def write(partial: Path) -> None:
            with partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
                csv.writer(file).writerows([header, *(map(csv_cell, row) for row in rows)])

        self.write_file(path, write)
        say(f"Wrote {path}")

    @contextmanager
    def writing_into(self, folder: Path, last: str = "") -> Iterator[Path]:
        """Yield a temporary folder, whose files move into `folder` if the block succeeds. For the main process only.

        They may replace only files that were added. The one named `last` moves last, to mark completion.
        """
        assert PartialState().is_main_process
        is_new = not folder.exists()
        # Inside a folder that exists, because that may be a disk of its own.
        with writing_to(folder), staging_folder(folder if is_new else folder / "output") as staging:
            yield staging
            if is_new and not folder.exists():
                staging.rename(folder)
                return
            for path in (folder / file.relative_to(staging) for file in staging.rglob("*") if file.is_file()):
                if path.exists() and path.resolve() not in self._flags:
                    raise JepaError(f"{path} has appeared meanwhile, so nothing was written. Choose another folder.")
            move_files(staging, folder, last)

    def _check_nesting(self) -> None:
        """A file may go into a new folder, unless it has a name that a model there could have."""
        for inner, outer in itertools.permutations(self._flags, 2):
            is_model_file = inner.parent == outer and any(map(inner.match, MODEL_FILES))
            if inner.is_relative_to(outer) and (outer in self._files or is_model_file):
                raise UsageError(f"{self._flags[outer]} and {self._flags[inner]} would both write {outer}. Move one.")

    def _add(self, place: Place, flag: str) -> Path:
        if not os.fspath(place):
            raise UsageError(f"{flag} is empty. Give a path.")
        path = Path(place).expanduser()
        if other := self._flags.get(path.resolve()):
            raise UsageError(f"{other} and {flag} would both write {path}. Give each its own.")
        if any(map(_is_checkpoint, path.resolve().parents)):
            raise UsageError(f"{path} is inside a checkpoint, which its run may delete. Choose another {flag}.")
        self._flags[path.resolve()] = flag
        return path


def csv_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Text that begins with one gets another, so removing one leading apostrophe always gives the exact value back.
    """
    is_risky = (
        isinstance(value, str)
        and re.match(r"['\t\r]|\s*[-=+@]", value)
        and not re.fullmatch(r"-\d+(\.\d+)?(e[-+]\d+)?", value)
    )
    return f"'{value}" if is_risky else value


def _check_writable(folder: Path, output: Path) -> None:
    """Check that `folder` exists or could be made, without making it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"Cannot write {output}: {existing} is not a folder that can be written.")


def _is_empty_folder(path: Path) -> bool:
    """Hidden files do not count: a file manager leaves them, and so does a command that was killed."""
    return path.is_dir() and all(entry.name.startswith(".") for entry in path.iterdir())


def _identity(file: Place) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = Path(file).stat()
        return status.st_dev, status.st_ino
    return None


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "checkpoint.json").exists() and (folder / "weights.safetensors").exists()


def _belongs_to_a_model(path: Path) -> bool:
    """Whether `path` is one of the files that a model's folder is loaded from."""
    folder = path.parent
    if not ((folder / "config.json").exists() and any(any(folder.glob(name)) for name in WEIGHTS_FILES)):
        return False
    return any(map(path.match, MODEL_FILES)) or (path.suffix == ".json" and path.exists())


def _holds_scores(path: Path) -> bool:
    """Whether `--json` wrote `path`. A run's own results have a verdict, and belong to its model."""
    with suppress(OSError, ValueError, RecursionError):
        scores = json.loads(path.read_bytes()) if path.stat().st_size < MAX_SCORES_BYTES else None
        if isinstance(scores, dict) and "verdict" not in scores:
            return not scores or bool(scores.keys() & SCORE_KEYS) or isinstance(scores.get("images"), int)
    return False
