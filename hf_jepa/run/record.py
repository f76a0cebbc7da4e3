"""What a checkpoint records of its run, and how the recipe of a resumed run is rebuilt from that."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..common.console import say
from ..common.errors import UsageError
from ..data.opening import RunData
from ..data.settings import OFF
from ..evaluation.baselines import BaselineScores
from ..hub.lineage import Lineage
from ..hub.settings import HubSettings
from ..objectives.facts import RunFacts
from ..recipe.schema import LENGTH_KEYS, Recipe, text_keys
from ..training.checkpoints.files import Checkpoint
from ..training.settings import FREE_ON_RESUME
from .migration import GROUP_KEY, migrated

BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps")
HISTORY = "length_history"
MACHINE_KEYS = ("num_threads", "dataloader_num_workers")
# Every other key, also one that is added later, must stay as it was.
MAY_CHANGE = {
    *HubSettings.model_fields,
    *LENGTH_KEYS,
    *FREE_ON_RESUME,
    *("num_threads", "resume_from_checkpoint", "mirror_url", "dry_run", "plan_for"),
    *("data.max_unreadable", "data.cache_dir", "data.temporary_cache", "objective.latent_cache", "objective.cache_gb"),
    # These may move. Their contents are compared.
    *("data.train", "data.eval", "data.root", "data.label_column", "objective.teacher"),
}
BASELINE_NAMES = "baseline_names"  # among the private settings, since they may be local paths
NO_REMOTE_PLACES = {"mirror_url": None, "push_to_hub": False, "hub_strategy": "end", "hub_overwrite": False}


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]  # by dotted key, all resolved
    asked_length: dict[str, float]  # before it was resolved to `max_steps`
    global_batch: int
    images: int | None
    fingerprints: dict[str, str | None]
    contents: dict[str, str]  # checksums of some samples
    parent: dict[str, Any] | None  # the parent's `Lineage`, so that a resume does not need the parent
    teacher: dict[str, Any] | None  # the teacher's `Lineage`
    files: dict[str, str]  # the `Method.files`, for the same reason
    resizing: Sequence[Any]  # the fields of the `Resizing` that the run took from its parent
    first_per_query: dict[str, str] = field(default_factory=dict)  # the monitor's results at step 0
    may_cross_validate: bool = True  # as at step 0, so that the scores compare
    baselines: Sequence[BaselineScores] = ()  # so that a resume needs none of those models

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        asked: dict[str, Any],
        global_batch: int,
        data: RunData,
        facts: RunFacts,
        lineage: Lineage | None,
    ) -> "RunRecord":
        """Record a run. `asked` are the user's own settings: defaults that depend on the machine are not recorded."""
        settings = {key: value for key, value in recipe.flat().items() if key in asked or key not in MACHINE_KEYS}
        parent, files = asdict(lineage) if lineage else None, dict(facts.files)
        return cls(
            settings,
            _length(asked),
            global_batch,
            data.size,
            data.fingerprints,
            data.contents,
            parent,
            asdict(facts.teacher.lineage) if facts.teacher else None,
            files,
            list(recipe.data.resizing),
        )

    @property
    def lineage(self) -> Lineage | None:
        return Lineage(**self.parent) if self.parent else None

    @property
    def teacher_lineage(self) -> Lineage | None:
        return Lineage(**self.teacher) if self.teacher else None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "RunRecord":
        if "settings" not in checkpoint.run:
            raise UsageError("This checkpoint has no recipe, because a `Trainer` wrote it. Resume it with one.")
        private = dict(checkpoint.private)
        given_names = private.pop(BASELINE_NAMES, ())
        record = migrated(checkpoint.run | {"settings": checkpoint.run["settings"] | private})
        stored = record["baselines"]
        names = given_names or [f"baseline {number}" for number in range(1, len(stored) + 1)]
        scores = [BaselineScores.from_json(each)._replace(name=name) for each, name in zip(stored, names, strict=True)]
        return replace(cls(**record), baselines=scores)

    def public_and_private(self) -> tuple[dict[str, Any], dict[str, Any]]:
        free_text = text_keys()
        private = {key: value for key, value in self.settings.items() if key in free_text}
        public = {key: value for key, value in self.settings.items() if key not in private}
        if self.baselines:
            private[BASELINE_NAMES] = [scores.name for scores in self.baselines]
        return {
            **asdict(self),
            "settings": public,
            "baselines": [each._replace(name="") for each in self.baselines],
        }, private

    def continued(self, given: dict[str, Any], processes: int, is_fork: bool) -> tuple[Recipe, dict[str, Any]]:
        """Return the recorded recipe with the user's changes applied, and the settings that now count as the user's.

        A fork, which resumes into another folder, must not write to the original run's mirror or Hub repository.
        """
        refuse_changes(changed_keys(given, self.settings), given, self.settings)
        kept = {key: value for key, value in given.items() if key not in (*LENGTH_KEYS, HISTORY)}
        length = self._corrected_length(given) or {"max_steps": self._max_steps(_length(given))}
        fixed = length | self._batch_split(given, processes)
        saved = self.settings | (NO_REMOTE_PLACES if is_fork else {})
        if kept.get("hub_license") == "unknown":
            del kept["hub_license"]  # The inherited one stays.
        if kept.get(GROUP_KEY, "") is None:
            del kept[GROUP_KEY]  # The recorded groups stay.
        if given.get("push_to_hub") is False:
            saved = saved | {"hub_strategy": "end"}
        machine = {key: self.settings[key] for key in MACHINE_KEYS if key in self.settings}
        return Recipe.from_layers(saved, kept, fixed), machine | kept | (_length(given) or self.asked_length)

    def changed_listing(self, data: RunData) -> str | None:
        """Say which data does not have the names, labels and captions that it had. None if all does."""
        for key, fingerprint in data.fingerprints.items():
            if fingerprint != self.fingerprints[key]:
                change = f"{key} does not hold the files and labels that the run began with"
                if self.images and data.size and self.images != data.size:
                    change += f" ({self.images:,} images then, {data.size:,} now)"
                return change
        return None

    def _corrected_length(self, given: dict[str, Any]) -> dict[str, Any]:
        """A run's `recipe.yaml` may be older or newer than its checkpoint. The one with more corrections counts."""
        histories = [each.get(HISTORY) or [] for each in (given, self.settings)]
        shorter, longer = sorted(histories, key=len)
        if not shorter or longer[: len(shorter)] != shorter or _length(given) != {"max_steps": histories[0][-1][1]}:
            return {}
        return {"max_steps": longer[-1][1], HISTORY: longer}

    def _max_steps(self, length: dict[str, float]) -> int:
        before = self.settings["max_steps"]
        if length in ({}, self.asked_length):
            return before
        limits = []
        if "max_steps" in length:
            limits.append(length["max_steps"])
        elif "num_train_epochs" in length:
            if self.images is None:
                raise UsageError("A stream has no epochs. Raise --max_steps.")
            limits.append(length["num_train_epochs"] * self.images / self.global_batch)
        if "max_minutes" in length:
            if "max_minutes" not in self.asked_length:
                raise UsageError(f"Cannot resume with max_minutes: the run has {before:,} steps. Raise --max_steps.")
            limits.append(before * length["max_minutes"] / self.asked_length["max_minutes"])
        steps = math.ceil(min(limits))
        if steps < before:
            raise UsageError(f"Cannot resume with a smaller {' and '.join(length)}: the run has {before:,} steps.")
        if steps > before:
            say(f"The run grows from {before:,} to {steps:,} steps, and its schedules are stretched to match.")
        return steps

    def _batch_split(self, given: dict[str, Any], processes: int) -> dict[str, int]:
        batch, passes = (given.get(key) for key in BATCH_KEYS)
        share, uneven = divmod(self.global_batch, processes)
        if batch is None and passes is None and Recipe.from_layers(self.settings).compares_samples:
            passes = self.settings[BATCH_KEYS[1]]  # Other accumulation would change this loss.
        if batch is None:
            fitting = (size for size in range(self.settings[BATCH_KEYS[0]], 0, -1) if share % size == 0)
            batch = max(1, share // passes) if passes else next(fitting)
            passes = passes or share // batch
        passes = passes or self.settings[BATCH_KEYS[1]]
        if uneven or batch * passes != share:
            raise UsageError(
                f"Cannot resume with another global batch: per_device_train_batch_size x gradient_accumulation_steps "
                f"x processes must stay {self.global_batch}, and is {batch} x {passes} x {processes}."
            )
        return dict(zip(BATCH_KEYS, (batch, passes), strict=True))


def changed_keys(given: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """List the `given` settings that would make another run of the `saved` one."""
    if given.get(GROUP_KEY, "") is None and saved.get(GROUP_KEY) == OFF:
        saved = saved | {GROUP_KEY: None}
    return [key for key in given if key not in MAY_CHANGE and _differs(given[key], saved.get(key, given[key]))]


def refuse_changes(keys: list[str], given: dict[str, Any], saved: dict[str, Any]) -> None:
    if keys:
        lines = [f"  {key} was {saved[key]}, and is now {given[key]}" for key in keys]
        raise UsageError("\n".join(["Cannot resume with other settings:", *lines, "Restore them, or start a new run."]))


def _differs(given: Any, recorded: Any) -> bool:
    if isinstance(given, list) and isinstance(recorded, list) and len(given) == 1:
        return given * len(recorded) != recorded  # one number for every channel
    return given != recorded


def _length(settings: dict[str, Any]) -> dict[str, float]:
    return {key: settings[key] for key in sorted(LENGTH_KEYS) if settings.get(key) is not None}
