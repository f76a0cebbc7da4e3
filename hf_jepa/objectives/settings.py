"""The base class of every method's `objective.*` settings, and the settings that several methods share."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ..backbones.settings import ModelSettings
from ..common.errors import UsageError
from ..common.settings import Settings, auto
from ..data.settings import DataSettings, Media
from ..training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..evaluation.evaluator import Evaluator
    from ..evaluation.run_context import RunContext
    from ..pretrained.parent import Parent
    from .facts import RunFacts
    from .method import Method

TRAINED_FRAMES = 4  # of a clip, in one step of a method that `reads_frames`
NEW_HEAD_LR_FACTOR = 20.0  # A new head's learning rate over a pretrained encoder's: the usual rate for random weights.


class CpuDefaults(NamedTuple):
    """What a method's runs get on a machine with no GPU."""

    grid: int = 4  # patches along a side
    batch: int = 64
    steps: int = 2800  # if no length is given
    minutes: float | None = None  # a time limit, if no length is given


class Inputs(NamedTuple):
    """The names of the models that a run opens for its method. They come back in the `RunFacts`."""

    parent: str | None
    teacher: str | None = None
    text_model: str | None = None
    pretraining: dict[str, Any] = {}  # the settings of a run that makes the parent, if none is named


class ObjectiveSettings(Settings):
    """A method's keys, which are plain data. A run calls `inputs`, `defaults`, `resolve`, `build` and `evaluators`."""

    name: str

    title: ClassVar[str]
    summary: ClassVar[str]  # a paragraph of Markdown for the model card
    media: ClassVar[Media | None] = "image"  # None takes either
    reads_frames: ClassVar[bool] = False  # whether it learns from how the frames of a clip differ
    needs_labels: ClassVar[bool] = False
    needs_captions: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = False
    is_self_supervised: ClassVar[bool] = False
    trains_encoder: ClassVar[bool] = True
    takes_any_backbone: ClassVar[bool] = False  # Otherwise it works on the tokens of our vision transformer.
    keeps_predictor: ClassVar[bool] = False  # whether it uses the predictor of the model that it starts from
    fits_to_parent: ClassVar[bool] = False  # whether its rules, the resolution's too, need a trial of the parent
    cpu: ClassVar[CpuDefaults] = CpuDefaults()

    @property
    def compares_samples(self) -> bool:
        """Whether the loss compares the samples in a batch. If so, the plan does not choose gradient accumulation."""
        return False

    @property
    def freezes_encoder(self) -> bool:
        """Whether the encoder's blocks get no gradients, and so need no optimiser state."""
        return not self.trains_encoder

    def prefers_frames(self, model: ModelSettings, parent: "Parent | None") -> bool:
        """Whether on videos it trains an image model that reads each frame, and not a video model."""
        return self.reads_frames and not (parent and parent.backbone.is_video)

    def frames_per_sample(self, model: ModelSettings) -> int:
        """How many images' worth a step takes of a sample. The automatic batch size is that much smaller."""
        return min(TRAINED_FRAMES, model.num_frames) if self.reads_frames else 1

    def views_per_sample(self, model: ModelSettings) -> float:
        """About how many times a step runs the whole encoder for each sample."""
        return model.num_frames if model.frame_by_frame else 1

    def inputs(self, model: ModelSettings) -> Inputs:
        return Inputs(model.init_from)

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        """Choose the "auto" values that follow from the parent, and this method's own in the other sections."""

    @abstractmethod
    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        """Choose the other "auto" values, now that the encoder's shape is known, and refuse what cannot work."""

    @abstractmethod
    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        """Build the networks, with the weights of any parent."""

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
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
        "Number of images or clips to train on, which are read once, with any targets computed then. 0 takes all, "
        "and reads and computes anew at each step.",
        ge=0,
    )

    def check_fixed_images(self, data: DataSettings) -> None:
        if self.num_images and (data.streaming or data.weights):
            raise UsageError("objective.num_images cannot choose from a stream or from weighted sources. Set it to 0.")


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
