"""The base class of every method's `objective.*` settings, and the settings that several methods share."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from ..backbones.architectures import backbone_class
from ..backbones.settings import ModelSettings
from ..common.errors import UsageError
from ..common.settings import Settings, auto
from ..data.settings import DataSettings, Media
from ..training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..data.opening import RunData
    from ..data.reading import ImageReader
    from ..data.table import SampleTable
    from ..data.targets import Targets
    from ..evaluation.evaluator import Evaluator
    from ..evaluation.parent_trial import ParentTrial
    from ..evaluation.run_context import RunContext
    from ..hub.lineage import Lineage
    from ..pretrained.parent import Parent
    from ..pretrained.teacher import Teacher
    from ..training.objective import Objective

NEW_HEAD_LR_FACTOR = 20.0  # A new head's learning rate over a pretrained encoder's: the usual rate for random weights.


class Budget(NamedTuple):
    """The hardware, data and time that a run has, from which an objective chooses its defaults."""

    has_gpu: bool
    images: int | None  # the number of training images; for a stream, only its first ones
    is_long: bool  # whether the run is long by the standards of a CPU
    is_smoke_test: bool  # whether it only tests the set-up, with too few steps to learn from

    minutes: float | None = None  # the time limit
    samples: float | None = None  # the length, if it is given in steps or epochs
    batch: int = 1  # the global batch size that is given or aimed at
    short_side: int = 0  # of the images
    memory: int = 0  # bytes on the device
    fixed_images: int = 0  # how many images a subset can be chosen from: none of a stream or of weighted sources
    parent: "ParentTrial | None" = None  # for a new run of a method that `fits_to_parent`
    teacher_speed: float = math.inf  # images per second, on all processes together
    contrast_share: float = 1.0  # of the pixels' variance: that within images, and not between their mean colours


class FeatureCache(Protocol):
    @property
    def reader(self) -> "ImageReader":
        """The reader that returns an image's cached features, once `fill` has run."""

    @property
    def subset(self) -> "SampleTable | None":
        """The images to train on, if not all."""

    def fill(self, model: Any, images: "SampleTable", workers: int) -> float:
        """Fill the cache using the main exported `model`. Every process calls this, after a resume loads weights.

        Returns the seconds of work that a dry run left out.
        """


class ObjectiveSettings(Settings):
    name: str

    title: ClassVar[str]
    media: ClassVar[Media | None] = "image"  # None takes either
    needs_labels: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = False
    is_self_supervised: ClassVar[bool] = False
    needs_captions: ClassVar[bool] = False
    trains_encoder: ClassVar[bool] = True
    takes_any_backbone: ClassVar[bool] = False  # Otherwise it works on the tokens of our vision transformer.
    keeps_predictor: ClassVar[bool] = False  # whether it uses the predictor of the model that it starts from
    fits_to_parent: ClassVar[bool] = False  # whether its rules, the resolution's too, need a trial of the parent
    summary: ClassVar[str]  # a paragraph of Markdown for the model card
    cpu_grid: ClassVar[int] = 4  # patches along a side
    cpu_batch: ClassVar[int] = 64
    cpu_steps: ClassVar[int] = 2800  # if no length is given
    cpu_minutes: ClassVar[float | None] = None  # a time limit, if no length is given
    gains_from_cpu_bf16: ClassVar[bool] = False  # whether its matrices are large enough to repay the casts

    _targets: "Targets | None" = None
    _files: dict[str, str] = {}

    @property
    def classes(self) -> list[str]:
        return list(self._targets.names) if self._targets else []

    @property
    def class_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    @property
    def compares_samples(self) -> bool:
        """Whether the loss compares the samples in a batch. If so, the plan does not choose gradient accumulation."""
        return False

    @property
    def freezes_encoder(self) -> bool:
        """Whether the encoder's blocks get no gradients, and so need no optimiser state."""
        return not self.trains_encoder

    @property
    def feature_pooling(self) -> str:
        """The pooling that gives the features which are scored, and which the export records."""
        return "mean"

    @property
    def parent_role(self) -> str:
        """How the model card begins its sentence about the parent."""
        return "Training went on from" if self.trains_encoder else "Its frozen part comes from"

    @property
    def teacher_name(self) -> str | None:
        """The frozen model that the method learns from, if any. The run opens it, and passes it to `learn_from`."""
        return None

    @property
    def teacher_lineage(self) -> "Lineage | None":
        return None

    @property
    def text_lineage(self) -> "Lineage | None":
        """That of the pretrained text model, if the method has one."""
        return None

    def learn_from(self, teacher: "Teacher") -> None:
        """Take the model that `teacher_name` names. Called before `resolve`, and after any `restore_files`."""

    def samples_used(self, available: int | None) -> int | None:
        """How many of the `available` samples are trained on. A stream has no number."""
        return available

    def tokens_per_sample(self, model: ModelSettings) -> int:
        """Count a sample's tokens that need gradients, to estimate memory. Twice the patches covers a predictor."""
        return 2 * model.cells

    def make_with(self, make: Any) -> None:
        """Take the class that was passed as `train(objective=...)`. Only a custom objective has one."""

    def set_targets(self, targets: "Targets") -> None:
        """Record what the training data's labels are. Called first, if the method `needs_labels`."""
        if targets.label_type != "multiclass" and not self.is_classifier:
            raise UsageError(f"objective.name {self.name} needs classes, and data.label_type is {targets.label_type}.")
        self._targets = targets

    def parent_name(self, model: ModelSettings) -> str | None:
        """The model that the run starts from."""
        return model.init_from

    def pretraining_settings(self) -> dict[str, Any]:
        """If the method needs a pretrained encoder, return the settings of a run that trains one when none is given."""
        return {}

    def check_backbone(self, model: ModelSettings) -> None:
        if not (self.takes_any_backbone or backbone_class(model).can_drop_tokens):
            raise UsageError(
                f"objective.name {self.name} needs a vision transformer whose tokens it can drop, and "
                f"model.architecture is {model.architecture}. Use --objective.name lejepa, adapt, distill or classify."
            )

    def inherit(self, parent: "Parent") -> None:
        """Copy the settings that must match the model that `parent_name` names. Called before `resolve`."""

    def describe_start(self, parent: "Parent") -> str:
        """Say what the run uses with the parent's encoder, for the printed plan."""
        return "with a new head"

    def take_weights(self, objective: "Objective", parent: "Parent") -> None:
        """Load any other weights from the parent, after those of the encoder and predictor."""

    def kept_files(self) -> dict[str, str]:
        """Return the external files that `build` needs, as strings by name. Checkpoints store them."""
        return self._files

    def for_export(self, model: Any) -> Any:
        """Return the main exported `model`, or a copy of it with a last change that training must not see."""
        return model

    def tokenizer_files(self) -> dict[str, str]:
        """Return the text tokenizer's files for the export, if the model reads text."""
        return {}

    def restore_files(self, files: Mapping[str, str]) -> None:
        """Restore the `kept_files` from a checkpoint when resuming. Called before `resolve`."""
        self._files = dict(files)

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        """Choose this method's own defaults for "auto" values in other sections, before the general rules apply."""

    @abstractmethod
    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        """Choose the "auto" values to suit the encoder and the data, and refuse what cannot work."""

    def resolve_length(self, max_steps: int) -> None:
        """Choose what depends on the run's length, which is known only after `build`."""

    @abstractmethod
    def build(self, model: ModelSettings, data: DataSettings) -> "Objective": ...

    def build_on(self, parent: "Parent", model: ModelSettings, data: DataSettings) -> "Objective":
        """Build the objective, and load the weights of `parent` into it."""
        from .parent_weights import load_weights, undo_whitening

        undo_whitening(parent, model)
        objective = self.build(model, data)
        load_weights(objective, parent)
        self.take_weights(objective, parent)
        return objective

    def feature_cache(
        self, objective: "Objective", reader: "ImageReader", data: "RunData", training: TrainingSettings
    ) -> FeatureCache | None:
        """Return a cache of a frozen network's outputs, if the method trains on those instead of on pixels."""
        return None

    def evaluators(self, run: "RunContext") -> "list[Evaluator]":
        """Build the run's evaluators. A later one may replace the verdict of an earlier one."""
        from ..evaluation.encoder_evaluators import encoder_evaluators

        return encoder_evaluators(run, run.subset(), self.needs_labels, self.is_classifier)


class HeadSettings(ObjectiveSettings):
    head_learning_rate_factor: float = auto(
        1.0, "Learning rate of the predictor, projector or other head, as a multiple of the encoder's.", gt=0
    )


class FixedImagesSettings(ObjectiveSettings):
    num_images: int = auto(
        0,
        "Number of images to train on, whose targets are then computed once. 0 takes all images, and computes the "
        "targets of new views at each step.",
        ge=0,
    )

    def check_fixed_images(self, data: DataSettings) -> None:
        if self.num_images and (data.streaming or data.weights):
            raise UsageError("objective.num_images cannot choose from a stream or from weighted sources. Set it to 0.")

    def samples_used(self, available: int | None) -> int | None:
        return self.num_images or available


class PatchDropoutSettings(ObjectiveSettings):
    patch_dropout: float = auto(0.0, "Fraction of each view's patches that is dropped in training.", ge=0, lt=1)


class SigRegSettings(ObjectiveSettings):
    sigreg_weight: float = auto(
        0.0,
        "Weight, from 0 (off) to 1, of SIGReg in the loss. This regulariser prevents collapse by pushing "
        "embeddings towards a standard normal distribution.",
        ge=0,
        le=1,
    )
    sigreg_slices: int = auto(
        256,
        "Number of random directions along which the SIGReg regulariser tests a batch for normality.",
        ge=1,
        le=65_536,
    )

    @property
    def compares_samples(self) -> bool:
        return self.sigreg_weight > 0
