"""What the `objective.*` settings of every method can do."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from ..backbones.settings import ModelSettings
from ..common.settings import Settings, auto
from ..data.settings import DataSettings, Media
from ..training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..backbones.parent import Parent
    from ..data.image_set import ImageSet
    from ..data.reading import ImageReader
    from ..evaluation.evaluator import Evaluator
    from ..evaluation.run_context import RunContext
    from ..training.objective import Objective

NEW_HEAD_SPEED = 20.0  # A random head on a trained encoder learns at the rate for random weights.


class Budget(NamedTuple):
    """What a run has to learn with."""

    has_gpu: bool
    images: int | None  # of a stream, those at hand
    is_long: bool  # for a CPU
    is_a_check: bool  # of the set-up, with too few steps to learn from


class FeatureCache(Protocol):
    @property
    def reader(self) -> "ImageReader":
        """Reads an image as its stored features, once they have been filled in."""

    def fill(self, model: Any, images: "ImageSet", workers: int) -> None:
        """Every process calls this with the main export, once a resume has restored its weights."""


class ObjectiveSettings(Settings):
    name: str

    title: ClassVar[str]
    media: ClassVar[Media | None] = "image"  # None takes either
    needs_labels: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = False
    is_self_supervised: ClassVar[bool] = False
    needs_captions: ClassVar[bool] = False
    trains_encoder: ClassVar[bool] = True
    keeps_predictor: ClassVar[bool] = False  # of a parent
    summary: ClassVar[str]  # a paragraph of Markdown for the model card
    cpu_grid: ClassVar[int] = 4  # patches along a side
    cpu_batch: ClassVar[int] = 64
    cpu_steps: ClassVar[int] = 2800  # if no length is given

    _classes: list[str] = []
    _files: dict[str, str] = {}

    @property
    def classes(self) -> list[str]:
        return self._classes

    @property
    def class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self._classes)}

    @property
    def compares_samples(self) -> bool:
        """As the objective's own attribute. The plan then does not accumulate."""
        return False

    def tokens_per_sample(self, model: ModelSettings) -> int:
        """With a gradient, for the plan's estimate of memory. Twice every patch is enough to cover a predictor."""
        return 2 * model.cells

    def make_with(self, make: Any) -> None:
        """Take the class that was passed as `train(objective=...)`. Only a custom objective has one."""

    def see_labels(self, names: Sequence[str]) -> None:
        """Take note of the training data's classes. Called first, if the method `needs_labels`."""
        self._classes = list(dict.fromkeys(names))

    def parent_name(self, model: ModelSettings) -> str | None:
        """The model that the run starts from."""
        return model.init_from

    def first_run(self) -> dict[str, Any]:
        """If the method cannot do without a parent: the settings of a run that makes one where none is named."""
        return {}

    def inherit(self, parent: "Parent") -> None:
        """Take what must match from the model that `parent_name` names. Called before `resolve`."""

    def describe_start(self, parent: "Parent") -> str:
        """For the plan: what goes with the parent's encoder."""
        return "with a new head"

    def take_weights(self, objective: "Objective", parent: "Parent") -> None:
        """Load what else it has use for, once its encoder and predictor have the parent's weights."""

    def kept_files(self) -> dict[str, str]:
        """What `build` has read from elsewhere, as texts by name. A checkpoint keeps them."""
        return self._files

    def tokenizer_files(self) -> dict[str, str]:
        """For the export, if its model reads text."""
        return {}

    def restore_files(self, files: Mapping[str, str]) -> None:
        """On a resume, take the `kept_files`. Called before `resolve`."""
        self._files = dict(files)

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        """Choose the "auto" values of other sections that this method wants otherwise than the plan would."""

    @abstractmethod
    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        """Choose the "auto" values to suit the encoder and the data, and refuse what cannot work."""

    def resolve_length(self, max_steps: int) -> None:
        """Choose what depends on the run's length, which is known only after `build`."""

    @abstractmethod
    def build(self, model: ModelSettings, data: DataSettings) -> "Objective": ...

    def build_on(self, parent: "Parent", model: ModelSettings, data: DataSettings) -> "Objective":
        """As `build`, with the weights of `parent`."""
        from .shared.parent_weights import load_weights, undo_whitening

        undo_whitening(parent, model)
        objective = self.build(model, data)
        load_weights(objective, parent)
        self.take_weights(objective, parent)
        return objective

    def feature_cache(
        self, objective: "Objective", reader: "ImageReader", is_stream: bool, dry_run: bool
    ) -> FeatureCache | None:
        """For a method that trains on stored outputs of a frozen network, in place of the pixels from `reader`."""
        return None

    def evaluators(self, run: "RunContext") -> "list[Evaluator]":
        """What scores the run. A later one has the last word on the verdict."""
        from ..evaluation.encoder_evaluators import encoder_evaluators

        return encoder_evaluators(run, self.needs_labels, self.is_classifier)


class HeadSettings(ObjectiveSettings):
    head_learning_rate_factor: float = auto(
        1.0, "The learning rate of a predictor, projector or other head over the encoder's.", gt=0
    )


class PatchDropoutSettings(ObjectiveSettings):
    patch_dropout: float = auto(0.0, "Share of a view's patches that is left out in training.", ge=0, lt=1)


class SigRegSettings(ObjectiveSettings):
    sigreg_weight: float = auto(0.0, "SIGReg's share of the loss; 0 is off.", ge=0, le=1)
    sigreg_slices: int = auto(256, "Random directions along which SIGReg tests a batch.", ge=1, le=65_536)

    @property
    def compares_samples(self) -> bool:
        return self.sigreg_weight > 0
