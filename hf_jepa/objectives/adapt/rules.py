"""The rules that fit an adapting run to its time, its machine and its images. `docs/adapting.md` states them.

Work is counted in passes: one token through one block, forwards.
"""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..facts import RunFacts
    from . import AdaptSettings


STEM_RATE_PER_SIZE = 3.5  # The stem's share of the rate is this times its weights' root mean square.
ANCHOR_WEIGHT = 0.5
NEIGHBOURS = 5
PARENT_SHARE = 0.7  # for images so large that their patch features may be used, as in segmentation
DEPTHS = (1 / 6, 1 / 3, 1 / 2, 2 / 3, 5 / 6)  # at which the parent's patches are read, as shares of its blocks
SMALLEST_STOCK_SIZE, WANTED_STOCK_SIZE = 64, 96  # in pixels
MIN_VIEWS, MAX_VIEWS = 4, 16
MIN_IMAGES, WANTED_IMAGES = 64, 1000  # The resolution gives way until the second number fit in the time.
USES_OF_A_VIEW = 4  # when the length is given in steps
MAX_USES_OF_A_VIEW, MIN_STEPS = 30, 400
MAX_FITTED_VIEWS = 32_768  # More would not make the targets' estimate better. Above a width of 768, fewer.
MAX_CACHE_GB, CACHE_SHARE = 8.0, 0.25  # the share is of the device's memory
TRAINED_SHARE = 1 / 2  # of the blocks
BYTES_PER_VALUE = 2


class Family(NamedTuple):
    """The values that differ between kinds of encoder."""

    learning_rate: float  # at a width of 384
    views_share: float  # of `max_minutes`, for the parent's pass over the fixed views
    min_grid: int  # cells along a side; with fewer, the parent is far from what it knows
    wanted_grid: int  # Even tiny images gain from being enlarged this far.
    least_views: int  # The resolution gives way until so many would fit in that share, however few the images are.
    trains_all: bool = False  # Otherwise the first layer and some blocks stay frozen.

    @classmethod
    def of(cls, model: ModelSettings) -> "Family":
        if backbone_class(model).can_drop_tokens:
            return cls(5e-4, 0.4, 8, 12, 0)
        # Steps on whole views are dear. With that many views, the rest of the time holds about `MIN_STEPS`.
        smallest, wanted = (math.ceil(size / model.patch_size) for size in (SMALLEST_STOCK_SIZE, WANTED_STOCK_SIZE))
        has_batch_norm = backbone_class(model).has_batch_norm(model)
        return cls(2e-3 if has_batch_norm else 5e-4, 0.25, smallest, wanted, 18_000, has_batch_norm)


def fit_to_budget(
    settings: "AdaptSettings", training: TrainingSettings, model: ModelSettings, facts: "RunFacts"
) -> None:
    budget, trial = facts.budget, facts.trial
    assert trial is not None
    settings.fill(keep_parent_if_better=budget.samples != 0)
    if model.num_frames == 1 and not settings.is_set("num_fitted_images"):  # A saved recipe has its targets.
        _choose_targets(settings, trial.have_no_up)
    if budget.samples == 0:
        model.fill(image_size=trial.image_size)
    is_told_to_train = budget.samples is not None or model.is_set("trainable_layers")
    if trial.spread.is_risky and not is_told_to_train:
        model.fill(image_size=trial.image_size, trainable_layers=0 if backbone_class(model).can_drop_tokens else 1)
        training.fill(max_steps=0)

    family = Family.of(model)
    passes = family.views_share * 60 * (budget.minutes or math.inf) * trial.passes_per_second
    model.fill(trainable_layers=trained_layers(model))
    model.fill(image_size=_image_size(model, facts, family, passes))
    decoding = facts.clip_seconds * trial.passes_per_second / MIN_VIEWS if facts.clip_seconds else 0
    _choose_views(settings, model, facts, passes / (_passes_per_view(model, model.image_size) + decoding))

    is_large = facts.survey.short_side >= family.wanted_grid * model.patch_size and model.num_frames == 1
    if is_large and settings.reads_class_token(model) and not settings.is_set("anchor_weight"):
        settings.fill(parent_share=PARENT_SHARE)

    training.fill(optim="adamw")
    if training.optim == "adamw" and training.base_learning_rate is None:
        training.fill(learning_rate=float(f"{family.learning_rate * min(1, 384 / model.hidden_size):.2g}"))
    if budget.samples is None and settings.num_images:
        uses = MAX_USES_OF_A_VIEW * settings.num_images * settings.num_views * _drawn_from_a_view(model)
        training.fill(max_steps=max(MIN_STEPS, math.ceil(uses / budget.batch)))
    if not facts.has_gpu:  # An evaluation takes as long as a hundred steps.
        training.fill(eval_steps=0)


def _choose_targets(settings: "AdaptSettings", have_no_up: bool) -> None:
    """Images with an up are more like what the parent learned from, so more of its own vector is worth keeping."""
    settings.fill(quarter_turns=have_no_up and not settings.is_set("horizontal_flip"))
    settings.fill(num_neighbours=NEIGHBOURS, parent_weight=0.0 if settings.quarter_turns else 1.0)


def trained_layers(model: ModelSettings) -> int | Literal["all"]:
    return "all" if Family.of(model).trains_all else max(1, round(TRAINED_SHARE * model.num_hidden_layers))


def read_depths(shares: Iterable[float], depth: int) -> list[int]:
    """Which of `depth` outputs the targets are made of. The stem's is the first, and the encoder's own is left out."""
    return sorted({min(round(share * depth), depth - 1) for share in shares}) if depth else []


def patch_dropout(model: ModelSettings, data: DataSettings) -> float:
    """Keep two patches for each row of the grid. Dropping them before a stem that learns loses more, so keep half."""
    if not backbone_class(model).can_drop_tokens:
        return 0.0
    learns_stem = model.trainable_layers == "all" or data.num_channels != 3
    return 0.5 if learns_stem else round(1 - min(1, max(16, 2 * model.grid_size) / model.grid_size**2), 3)


def stem_rate_factor(weights: Iterable[Any]) -> float:
    """Scale a stem's rate to its matrix. DINOv2's is so small that at the blocks' rate a few steps would ruin it."""
    matrix = max(weights, key=lambda weight: weight.ndim).detach()
    return min(1.0, float(f"{STEM_RATE_PER_SIZE * matrix.square().mean().sqrt():.2g}"))


def view_gb(model: ModelSettings, channels: int) -> float:
    """The memory for one stored view: its tokens, or its pixels if the stem is trained or there are no tokens."""
    pixels = model.num_frames * channels * model.image_size**2
    tokens = _drawn_from_a_view(model) * (model.cells + 1 + model.num_register_tokens) * model.hidden_size
    if not backbone_class(
        model
    ).can_drop_tokens:  # Its stages' features in fp32, about twice its width, can be as large.
        return BYTES_PER_VALUE * (pixels + 4 * model.hidden_size) / 1e9
    learns_stem = model.trainable_layers == "all" or channels != 3
    return BYTES_PER_VALUE * (pixels if learns_stem else tokens) / 1e9


def _passes_per_view(model: ModelSettings, image_size: int) -> int:
    steps = model.num_frames // model.tubelet_size
    return steps * ((image_size // model.patch_size) ** 2 + 1) * model.num_hidden_layers


def _drawn_from_a_view(model: ModelSettings) -> int:
    """How many different inputs of the encoder a view holds."""
    return model.num_frames if model.frame_by_frame else 1


def _image_size(model: ModelSettings, facts: "RunFacts", family: Family, passes: float) -> int:
    """The images' own size, between the wanted grid and the parent's size, and lower if the time is short."""
    assert facts.trial is not None
    largest = facts.trial.image_size // model.patch_size
    smallest = min(family.min_grid, largest)
    views = max(family.least_views / model.num_frames, MIN_VIEWS * min(WANTED_IMAGES, facts.images or math.inf))
    sizes = [grid * model.patch_size for grid in range(smallest, largest + 1)]
    wanted = max(facts.survey.short_side, family.wanted_grid * model.patch_size)
    fitting = [size for size in sizes if size < wanted + model.patch_size]
    return max((size for size in fitting if views * _passes_per_view(model, size) <= passes), default=sizes[0])


def _choose_views(settings: "AdaptSettings", model: ModelSettings, facts: "RunFacts", affordable: float) -> None:
    """Choose how many images get fixed views, and how many each. `affordable` is the number that the time allows."""
    budget, trial = facts.budget, facts.trial
    assert trial is not None
    settings.fill(cache_gb=round(min(MAX_CACHE_GB, CACHE_SHARE * facts.machine.memory / 1e9), 1))
    if budget.samples is not None:
        affordable = min(
            affordable, max(budget.samples / USES_OF_A_VIEW / _drawn_from_a_view(model), MIN_VIEWS * MIN_IMAGES)
        )
    fitting = (settings.cache_gb or math.inf) / view_gb(model, trial.channels)
    images, views = budget.fixed_images, min(affordable, fitting)
    if not images or not settings.cache_gb or (facts.has_gpu and fitting < MIN_VIEWS * images):
        settings.fill(num_images=0)
    chosen = min(settings.num_images, images) if settings.is_set("num_images") else images
    settings.fill(num_views=int(min(max(views / chosen, MIN_VIEWS), MAX_VIEWS)) if chosen else MIN_VIEWS)
    # Rounded, so that a little noise in the timing seldom changes the run.
    enough = max(MIN_IMAGES, float(f"{min(affordable / settings.num_views, images):.2g}"))
    every = affordable >= images * settings.num_views
    settings.fill(num_images=max(1, int(min(images if every else enough, images, fitting / settings.num_views))))
    if images:
        settings.num_images = min(settings.num_images, images)
    fitted = settings.num_images or max(MIN_IMAGES, float(f"{affordable / settings.num_views:.2g}"))
    most = MAX_FITTED_VIEWS * min(1, 768 / model.hidden_size) / (model.num_frames // model.tubelet_size)
    settings.fill(num_fitted_images=max(1, int(min(fitted, most / settings.num_views))))
