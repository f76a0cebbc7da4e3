"""Writing, rotating and mirroring checkpoints in the background."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...common.atomic import remove_partial_folders
from ...common.console import say
from ...common.errors import first_line
from ..faults import explained_faults
from ..settings import TrainingSettings
from . import files
from .files import Checkpoint
from .mirrors import Mirror, mirrored_steps


class RunInfo(NamedTuple):
    record: dict[str, Any]  # goes into every checkpoint as it is
    private: dict[str, Any] = {}  # the part of the record that names local paths
    mirrors: Sequence[Mirror] = ()


class CheckpointStore:
    """Writes, rotates and mirrors a run's checkpoints. Used on the main process only.

    `describe_run` is called when training starts, because a time budget sets a run's length by timing its trainer.
    """

    def __init__(self, settings: TrainingSettings, describe_run: Callable[[], RunInfo]) -> None:
        self.settings = settings
        self.folder = Path(settings.output_dir)
        self.describe_run = describe_run
        self.run = RunInfo({})
        self._start_threads()
        self._writing: Future[None] | None = None
        self._newest = 0
        self._to_upload: set[int] = set()  # spared by rotation meanwhile
        self._rotating = threading.Lock()

    def begin_after(self, step: int) -> None:
        """Prepare to train from `step`: delete partial checkpoints, set aside later ones, and upload missing ones."""
        self.run = self.describe_run()
        remove_partial_folders(self.folder, "checkpoint-*")
        for later in files.steps_in(self.folder):
            if later > step:
                files.set_aside(self.folder / files.folder_name(later))
        self._newest = step
        missing: set[int] = set()
        for mirror in self.run.mirrors:
            mirrored = mirrored_steps(mirror)
            for later in mirrored:
                if later > step:
                    mirror.set_aside(files.folder_name(later))
            missing |= set(files.steps_in(self.folder)) - set(mirrored)
        for unsent in sorted(missing):
            with suppress(files.DamagedCheckpoint):
                files.verify(self.folder / files.folder_name(unsent))
                self._queue_upload(unsent)

    def describe_again(self) -> None:
        """Record the run anew in later checkpoints, once its length has changed."""
        self.run = self.describe_run()._replace(mirrors=self.run.mirrors)

    def save(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint` in the background. Call `wait` first, so that only one copy of the state is held."""
        checkpoint.run, checkpoint.private = self.run.record, self.run.private
        self._writing = self._disk.submit(self._write, checkpoint)

    def has_failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        """Block until the last checkpoint is on disk, and raise any error from writing it."""
        writing, self._writing = self._writing, None
        if writing is not None:
            with explained_faults(self.settings):
                writing.result()

    def close(self) -> None:
        self._disk.shutdown()
        self._network.shutdown()
        self._start_threads()  # for a trainer that is told to go on

    def _start_threads(self) -> None:
        """Make one thread for the disk and one for uploads, so that a slow network never holds up the disk."""
        self._disk, self._network = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def _write(self, checkpoint: Checkpoint) -> None:
        files.write(checkpoint, self.folder / files.folder_name(checkpoint.step))
        self._newest = checkpoint.step
        if self.run.mirrors:
            self._queue_upload(checkpoint.step)
        self._rotate()

    def _queue_upload(self, step: int) -> None:
        with self._rotating:
            self._to_upload.add(step)
        self._network.submit(self._upload, step)

    def _rotate(self) -> None:
        with self._rotating:
            for step in set(self._expired(files.steps_in(self.folder))) - self._to_upload:
                files.delete(self.folder / files.folder_name(step))

    def _upload(self, step: int) -> None:
        folder = self.folder / files.folder_name(step)
        for mirror in self.run.mirrors:
            if step < self._newest and not (mirror.keeps_all or self._is_milestone(step)):
                continue  # The network has fallen behind, and a newer checkpoint is waiting.
            try:
                private = [files.PRIVATE_FILE] if mirror.may_hold_paths else []
                mirror.upload(folder, [*files.CHECKED_FILES, *private, files.MANIFEST_FILE])
                if not mirror.keeps_all:
                    for old in self._expired(other for other in mirrored_steps(mirror) if other <= step):
                        mirror.delete(files.folder_name(old))
            except Exception as error:  # An outage of the mirror must not end the run.
                say(f"Warning: could not mirror {folder.name} to {mirror.address}: {first_line(error)}")
        with self._rotating:
            self._to_upload.discard(step)
        self._rotate()

    def _expired(self, steps: Iterable[int]) -> list[int]:
        limit = self.settings.save_total_limit
        return [step for step in sorted(steps)[:-limit] if not self._is_milestone(step)] if limit else []

    def _is_milestone(self, step: int) -> bool:
        return self.settings.milestone_steps > 0 and step % self.settings.milestone_steps == 0
