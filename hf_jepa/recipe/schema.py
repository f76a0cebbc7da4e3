"""`Recipe`, the schema of all the settings of a run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, get_args

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError, field_validator
from pydantic.fields import FieldInfo

from ..backbones.architectures import backbone_class
from ..backbones.settings import ModelSettings
from ..common.cards import Cards
from ..common.errors import UsageError, did_you_mean
from ..common.settings import Settings, auto, listed, setting
from ..data.settings import FRAME_SAMPLING_KEYS, DataSettings
from ..hub.settings import HubSettings
from ..objectives import OBJECTIVES, unnamed_objective
from ..objectives.custom import CustomSettings
from ..objectives.settings import ObjectiveSettings
from ..training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..objectives.facts import RunFacts
    from ..objectives.method import Method

SECTIONS = ("data", "model", "objective")
LENGTH_KEYS = {"max_steps", "num_train_epochs", "max_minutes"}
# Mutually exclusive keys. A layer of settings that gives one of them drops the others from earlier layers.
ALTERNATIVES = (LENGTH_KEYS, {"bf16", "fp16"}, {f"data.{key}" for key in FRAME_SAMPLING_KEYS})


class Recipe(HubSettings, TrainingSettings):
    """Holds and validates every setting of a run. Those left at "auto" are chosen from the data and the machine."""

    num_train_epochs: float | None = setting(None, "Length of the run in epochs (passes over the training data).", gt=0)
    max_minutes: float | None = setting(
        None,
        "Time limit for the whole run in minutes, including start-up and export. It caps `max_steps` and "
        "`num_train_epochs`.",
        gt=0,
    )
    resume_from_checkpoint: str | None = setting(
        None,
        "Where to resume from: a checkpoint, a run's folder or its `mirror_url`. `auto` takes the newest "
        "checkpoint if there is one.",
    )
    mirror_url: str | None = setting(
        None, "Remote location that checkpoints are also copied to: `s3://...`, `gs://...` or any fsspec URL."
    )
    baselines: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(listed)] = setting(
        [], "Other encoders to score beside the run, as folders or Hub ids. The parent joins them."
    )
    num_threads: int = auto(1, "Number of CPU threads for each training process.", ge=1)
    dry_run: bool = setting(
        False, "Set up the run, time a training step, and report the expected memory and duration. Nothing is written."
    )
    plan_for: str | None = setting(
        None,
        "GPUs to plan the run for, such as `16xA100-80GB`. It computes memory, FLOPs and hours, and trains nothing.",
    )

    data: DataSettings = Field(default_factory=DataSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    objective: SerializeAsAny[ObjectiveSettings] = Field(default_factory=OBJECTIVES[unnamed_objective(())])

    def __init__(self, /, **settings: Any) -> None:
        """Take sections as dictionaries, or dotted keys. All mistakes are reported at once, as a `UsageError`."""
        given, known = by_dotted_key(settings), {*SECTIONS, *(key for key, _, _ in all_settings())}
        problems = [f"{key}: no such setting.{did_you_mean(key, sorted(known))}" for key in given if key not in known]
        nested: dict[str, Any] = {}
        for key in known & given.keys():
            section, _, name = key.rpartition(".")
            if section in given:
                problems.append(f"{key}: give it inside {section}, or give {section} as a dictionary")
            else:
                (nested.setdefault(section, {}) if section else nested)[name] = given[key]
        try:
            super().__init__(**nested)
        except ValidationError as error:
            problems += map(_explain, error.errors())
        if problems:
            raise UsageError("\n".join(problems))

    @field_validator("objective", mode="before")
    @classmethod
    def _settings_of_the_named_objective(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        name = str(given.get("name") or unnamed_objective(given))
        if name not in (*OBJECTIVES, "custom"):
            raise ValueError(f"the name {name!r} is none of {', '.join(OBJECTIVES)}.{did_you_mean(name, OBJECTIVES)}")
        return OBJECTIVES.get(name, CustomSettings).model_validate(given)

    @field_validator("output_dir")
    @classmethod
    def _on_a_disk(cls, output_dir: str) -> str:
        if "://" in output_dir:
            raise ValueError("must be a local folder; keep checkpoints at a URL with --mirror_url")
        return output_dir

    @field_validator("plan_for")
    @classmethod
    def _known_cards(cls, text: str | None) -> str | None:
        if text is not None:
            Cards.named(text)
        return text

    @classmethod
    def from_layers(cls, *layers: dict[str, Any]) -> "Recipe":
        """Build a recipe from dictionaries of settings by dotted key. Later ones override earlier ones."""
        merged: dict[str, Any] = {}
        for layer in layers:
            for keys in ALTERNATIVES:
                if any(str(layer.get(key)).lower() not in ("none", "false", "no", "off") for key in keys):
                    merged = {key: value for key, value in merged.items() if key not in keys}
            merged |= layer
        return cls(**merged)

    @property
    def records_clips(self) -> bool:
        """Whether the run is scored on clips that are stretched to fit short videos, and its export says so."""
        return self.data.is_video and (
            self.objective.reads_frames or self.model.frame_by_frame or self.model.time_pooling != "mean"
        )

    @property
    def compares_samples(self) -> bool:
        """Whether the loss or the encoder compares the samples of a pass, so that accumulation is no larger batch."""
        return self.objective.compares_samples or backbone_class(self.model).has_batch_norm(self.model)

    def build(self, facts: "RunFacts") -> "Method":
        """Build the networks of a resolved recipe."""
        return self.objective.build(self, self.model, self.data, facts)

    def flat(self, *, only_given: bool = False) -> dict[str, Any]:
        """The settings by dotted key, as JSON values."""
        return by_dotted_key(self.model_dump(mode="json", exclude_unset=only_given))

    def public_settings(self) -> dict[str, Any]:
        """Return the settings that are safe to publish: all but the Hub's and free text, which may name local paths."""
        left_out = text_keys() | set(HubSettings.model_fields)
        return {key: value for key, value in self.flat().items() if key not in left_out and value not in (None, [])}


def by_dotted_key(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = name in SECTIONS and isinstance(value, dict)
        flat |= {f"{name}.{key}": inner for key, inner in value.items()} if is_section else {name: value}
    return flat


def text_keys() -> set[str]:
    """The keys that take free text, which may name local paths."""

    def takes_text(annotation: Any) -> bool:
        return annotation is str or any(map(takes_text, get_args(annotation)))

    return {key for key, field, _ in all_settings() if takes_text(field.annotation)} - set(HubSettings.model_fields)


def all_settings() -> Iterator[tuple[str, FieldInfo, bool]]:
    """Yield each dotted key with its field, and whether it is "auto" by default."""
    sections: list[tuple[str, type[Settings]]] = [
        ("", Recipe),
        ("data.", DataSettings),
        ("model.", ModelSettings),
    ]
    for prefix, section in sections + [("objective.", objective) for objective in OBJECTIVES.values()]:
        auto_keys = section.auto_keys()
        for name, field in section.model_fields.items():
            if field.description:
                yield prefix + name, field, name in auto_keys


def _explain(error: Any) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        message = "needs two numbers"
    elif error["type"] == "extra_forbidden":
        message = "a setting of another objective. Check objective.name"
    elif error["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:].partition(', unable')[0]}, not {error['input']!r:.60}"
    return f"{key}: {message}" if key else message
