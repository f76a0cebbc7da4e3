"""Chooses every "auto" setting from the data and the machine. `docs/defaults.md` states these rules."""

import math
import os
from dataclasses import replace

from ..backbones.architectures import backbone_class
from ..backbones.settings import FRAMES_OF_A_CLIP, IMAGE_KEYS, LONGEST_CLIP_SECONDS, VIDEO_KEYS, VIDEO_MODEL_KEYS
from ..common.errors import UsageError
from ..common.machine import Machine, asked_threads
from ..common.precision import automatic_precision
from ..data.settings import DataSettings
from ..data.survey import Survey
from ..data.video.reading import ClipReader
from ..objectives.facts import Budget, RunFacts
from ..objectives.jepa import MaskedSettings
from ..recipe.schema import Recipe
from .batch_size import batch_that_fits, power_of_two_below, rough_bytes_per_sample
from .capacity import check_capacity

MIN_GPU_STEPS = 2800
GPU_EPOCHS = 100
AUTO_EVALUATIONS = 5
AUTO_CHECKPOINTS = 10
WARM_START_RATE = 0.05  # a pretrained model's learning rate, as a fraction of that for random weights
VIDEO_FRAME_RATE = 4.0
FRAMES_OF_A_CAPTION = 16  # A sentence tells of several moments.
LARGEST_AUTO_CACHE_BYTES = 8e9
GPU_BATCH = 256
MAX_GPU_WORKERS, WORKERS_SHARE = 12, 0.5  # The share is of the host's memory.
IDLE_WORKER_BYTES, VIEW_COPIES = 250e6, 8
BASE_BATCH = 256  # the batch size that `base_learning_rate` refers to
SHORTEST_REAL_RUN = 100  # in steps
LONG_RUN_CORE_MINUTES, LONG_RUN_SAMPLES = 60, 2_500_000


def resolve(given: Recipe, facts: RunFacts) -> Recipe:
    """Return the recipe with its "auto" values decided, in this order. No step overrides the user or an earlier one.

    Those that depend on the run's length are left to `resolve_length`, because a time budget must time a step first.
    """
    recipe, machine = with_pixels(given, facts), facts.machine
    survey = _counted_in_clips(recipe, facts.survey)
    facts, parent = replace(facts, survey=survey, budget=_budget(recipe, survey, machine)), facts.parent
    recipe.objective.defaults(recipe, recipe.model, facts)  # optimiser, size, whitening; how to adapt a parent
    _resolve_encoder(recipe, survey, machine)  # frames, resolution, patches, width and depth
    if parent and recipe.objective.trains_encoder and recipe.model.image_size == parent.image_size:
        recipe.data.resize_like(parent.resizing)
    _resolve_clips(recipe.data, recipe.model.num_frames, survey)  # frame rate
    recipe.objective.resolve(recipe.model, recipe.data, facts)  # views, masks, heads, the size that images shrink to
    recipe.model.fill(whiten_patches=False, whiten_features=False)

    _resolve_cache(recipe, survey)
    resolve_precision(recipe, facts)
    _resolve_batch(recipe, facts)  # batch size and accumulation
    _resolve_cores(recipe, survey, machine)  # loader workers, threads, and the readers of a stream
    _resolve_optimizer(recipe, machine)  # learning rate and weight decay
    check_capacity(recipe, survey, machine, recipe.per_device_train_batch_size * rough_bytes_per_sample(recipe))
    return recipe


def with_pixels(given: Recipe, facts: RunFacts) -> Recipe:
    """The first steps of `resolve`, which are all that the timing of a parent or a teacher needs."""
    recipe = given.model_copy(deep=True)
    check_backbone(recipe)
    check_capacity(recipe, facts.survey, facts.machine)  # Even planning with an absurd size takes long.
    recipe.data.fill(label_type="multiclass")
    _resolve_pixels(recipe, facts.survey)  # mean and standard deviation
    _resolve_frames(recipe, facts.survey)  # whether an image model reads videos, and how clips are pooled
    if not (facts.machine.has_gpu or recipe.is_set("max_steps") or recipe.num_train_epochs or recipe.max_minutes):
        recipe.max_minutes = recipe.objective.cpu.minutes
    return recipe


def check_backbone(recipe: Recipe) -> None:
    if not (recipe.objective.takes_any_backbone or backbone_class(recipe.model).can_drop_tokens):
        raise UsageError(
            f"objective.name {recipe.objective.name} needs a vision transformer whose tokens it can drop, and "
            f"model.architecture is {recipe.model.architecture}. Use --objective.name lejepa, adapt, distill or "
            "classify."
        )


def resolve_length(recipe: Recipe, survey: Survey, machine: Machine, affordable_steps: int | None = None) -> None:
    """Turn a length in steps, epochs or minutes into `max_steps`, with which the run can be repeated exactly."""
    steps = asked_steps(recipe, survey, machine)
    if affordable_steps is not None:
        recipe.max_steps = int(min(steps, affordable_steps))
        recipe.length_history = [(0, recipe.max_steps)]
    elif steps < math.inf:
        recipe.max_steps = int(steps)
    elif machine.has_gpu:
        recipe.max_steps = max(
            MIN_GPU_STEPS, math.ceil(GPU_EPOCHS * (survey.images or 0) / global_batch(recipe, machine))
        )
    else:
        recipe.max_steps = recipe.objective.cpu.steps
    if recipe.length_history != recipe.planned_lengths:  # It is of a run with another length.
        recipe.length_history = []
    recipe.num_train_epochs = recipe.max_minutes = None
    if isinstance(recipe.objective, MaskedSettings):
        recipe.objective.resolve_warmup(recipe.max_steps)
    recipe.fill(
        # The average must forget the random start within the run, but below 0.99 the features degrade.
        ema_momentum=round(min(max(1 - 25 / max(1, recipe.max_steps), 0.99), 0.996), 4),
        save_steps=math.ceil(recipe.max_steps / AUTO_CHECKPOINTS),
        eval_steps=math.ceil(recipe.max_steps / AUTO_EVALUATIONS),
    )


def asked_steps(recipe: Recipe, survey: Survey, machine: Machine) -> float:
    """The length that is given in steps or epochs, or else infinity."""
    if recipe.is_set("max_steps"):
        return recipe.max_steps
    if not recipe.num_train_epochs:
        return math.inf
    if survey.images is None:
        raise UsageError("A stream has no epochs. Give its length as --max_steps or --max_minutes.")
    return math.ceil(recipe.num_train_epochs * (survey.images / global_batch(recipe, machine)))


def global_batch(recipe: Recipe, machine: Machine) -> int:
    return recipe.per_device_train_batch_size * recipe.gradient_accumulation_steps * machine.processes


def _wanted_batch(recipe: Recipe, machine: Machine) -> int:
    images = GPU_BATCH if machine.has_gpu else recipe.objective.cpu.batch
    return max(1, images // recipe.objective.frames_per_sample(recipe.model))


def _budget(recipe: Recipe, survey: Survey, machine: Machine) -> Budget:
    steps = recipe.max_steps if recipe.is_set("max_steps") else None
    samples: float | None = None
    batch = global_batch(recipe, machine) if recipe.is_set("per_device_train_batch_size") else None
    if steps is not None:
        samples = steps * (batch or recipe.objective.cpu.batch // recipe.objective.frames_per_sample(recipe.model))
    elif recipe.num_train_epochs and survey.images:
        samples = recipe.num_train_epochs * survey.images
    shares = [] if samples is None else [samples / LONG_RUN_SAMPLES]  # each given length, as a fraction of a long run
    if recipe.max_minutes:
        shares.append(recipe.max_minutes * min(machine.cores, 8) * machine.processes / LONG_RUN_CORE_MINUTES)
    return Budget(
        recipe.max_minutes,
        samples,
        batch or _wanted_batch(recipe, machine),
        is_long=min(shares, default=0) >= 1,
        is_smoke_test=steps is not None and steps < SHORTEST_REAL_RUN,
        fixed_images=0 if recipe.data.weights else survey.images or 0,
    )


def _resolve_optimizer(recipe: Recipe, machine: Machine) -> None:
    if recipe.base_learning_rate is not None:
        recipe.fill(learning_rate=recipe.base_learning_rate * global_batch(recipe, machine) / BASE_BATCH)
    model = recipe.model
    recipe.fill(optim="adamw", lr_scheduler_type="cosine")
    if recipe.optim == "muon":
        rate, decay = 8e-3 * min(1, (192 / (model.hidden_size * model.num_hidden_layers)) ** 0.5), 0.1
    elif recipe.optim == "lamb":  # Its steps are a share of each tensor's size.
        rate, decay = 1e-2, 0.02
    else:
        rate, decay = 1e-3 * min(1, (384 / model.hidden_size) ** 0.5), 0.04 if recipe.optim == "adamw" else 0.0
    recipe.fill(learning_rate=float(f"{rate * (WARM_START_RATE if model.init_from else 1):.2g}"), weight_decay=decay)


def _resolve_pixels(recipe: Recipe, survey: Survey) -> None:
    recipe.data.fill(image_mean=survey.mean, image_std=survey.std)
    for key in ("image_mean", "image_std"):
        values = getattr(recipe.data, key)
        if len(values) not in (1, len(survey.mean)):
            raise UsageError(f"data.{key} needs one number, or one for each of the {len(survey.mean)} channels.")
        setattr(recipe.data, key, values * (len(survey.mean) // len(values)))


def _resolve_frames(recipe: Recipe, survey: Survey) -> None:
    model, data, objective = recipe.model, recipe.data, recipe.objective
    if not data.is_video and (ignored := model.changed(VIDEO_KEYS)):
        raise UsageError(f"model.{ignored[0]} is for video. Give videos as --data.train, or pass --data.media video.")
    model.fill(frame_by_frame=data.is_video and objective.prefers_frames(model, None))
    keeps_motion = data.is_video and (objective.is_self_supervised or model.frame_by_frame)
    model.fill(time_pooling="both" if keeps_motion else "mean")
    if model.time_pooling != "mean" and not keeps_motion:
        raise UsageError(f"model.time_pooling does not apply to {objective.title}, which pools by itself.")
    takes_either = objective.fits_to_parent or objective.needs_captions
    if data.is_video and model.frame_by_frame != objective.reads_frames and not takes_either:
        raise UsageError(f"{objective.title} cannot go with model.frame_by_frame {model.frame_by_frame}. Leave it out.")
    if model.frame_by_frame:
        if ignored := model.changed(VIDEO_MODEL_KEYS):
            raise UsageError(f"model.{ignored[0]} is for a video model, which --objective.name vjepa trains.")
        if model.whiten_features:
            raise UsageError("model.whiten_features is for images only.")
        model.fill(num_frames=FRAMES_OF_A_CAPTION if data.reads_captions else FRAMES_OF_A_CLIP)
        if not (data.has_frame_sampling or data.reads_captions):
            data.fill(frame_rate=model.num_frames / LONGEST_CLIP_SECONDS)
    if data.is_video and objective.reads_frames:
        if model.num_frames < 2:
            raise UsageError(f"{objective.title} learns from how frames differ. Raise model.num_frames.")
        _resolve_clips(data, model.num_frames, survey)


def _counted_in_clips(recipe: Recipe, survey: Survey) -> Survey:
    """Count each of the clips that cover a video as a sample, for a method that can cut them out."""
    if not (recipe.data.is_video and recipe.objective.reads_frames and survey.images):
        return survey
    sampler = ClipReader(recipe.data, num_frames=recipe.model.num_frames).sampler
    clips = survey.images * sampler.clips_to_cover(round(survey.seconds * survey.frame_rate), survey.frame_rate)
    return replace(survey, images=clips)


def _resolve_encoder(recipe: Recipe, survey: Survey, machine: Machine) -> None:
    model = recipe.model
    if not model.is_video_model(recipe.data):
        model.fill(num_frames=1, tubelet_size=1, positions="image", factorized=False, scale_init_by_depth=False)
    if not model.can_whiten and (asked := model.changed(IMAGE_KEYS)):
        raise UsageError(f"model.{asked[0]} cannot go with model.architecture {model.architecture}. Turn it off.")
    backbone_class(model).resolve(model, recipe.data, survey, machine.has_gpu, recipe.objective.cpu.grid)
    model.fill(trainable_layers="all")
    if (layers := model.trainable_layers) == "all":
        return
    if not model.init_from or recipe.objective.freezes_encoder:
        raise UsageError("model.trainable_layers needs a model.init_from whose encoder is trained. Leave it out.")
    if layers > model.num_hidden_layers:
        raise UsageError(f"model.trainable_layers is {layers}, and {model.init_from} has {model.num_hidden_layers}.")


def _resolve_clips(data: DataSettings, num_frames: int, survey: Survey) -> None:
    data.fill(spans=False)
    if not data.is_video:
        data.fill(media="image", frame_rate=None, spread_frames=False)
        return
    # As slow as V-JEPA 2, unless a clip would then be longer than most of the videos.
    fitting = min(max(VIDEO_FRAME_RATE, num_frames / survey.seconds), survey.frame_rate)
    data.fill(spread_frames=data.reads_captions and not data.has_frame_sampling)  # A caption is about all of its span.
    data.fill(frame_rate=None if data.has_frame_sampling else round(fitting, 3))


def _resolve_cache(recipe: Recipe, survey: Survey) -> None:
    data = recipe.data
    data.fill(shrink_to=0)
    data.check_shrinking(recipe.model.image_size)
    values = (survey.images or math.inf) * data.num_channels * data.shrink_to**2 * 4 / 3
    fits = values * (4 if data.high_precision else 1) <= LARGEST_AUTO_CACHE_BYTES
    data.fill(temporary_cache=0 < data.shrink_to < survey.short_side and fits and not (data.is_video or data.cache_dir))


def resolve_precision(recipe: Recipe, facts: RunFacts) -> None:
    model = recipe.model
    own_width = 0 if backbone_class(model).has_depthwise_layers(model) else model.hidden_size
    width = max(own_width, facts.teacher.width if facts.teacher else 0)
    precision = precision_of(recipe, facts.machine, width)
    recipe.fill(bf16=precision == "bf16", fp16=precision == "fp16")


def precision_of(recipe: Recipe, machine: Machine, width: int) -> str:
    """What was asked for, or else the rule's choice for networks of this `width`. `bf16: false` asks for fp32."""
    if recipe.bf16 or recipe.fp16 or recipe.is_set("bf16"):
        return recipe.mixed_precision
    precision = automatic_precision(machine, width)
    return "no" if precision == "fp16" and recipe.is_set("fp16") else precision


def _resolve_batch(recipe: Recipe, facts: RunFacts) -> None:
    """Aim at the same global batch size on any number of devices, with gradient accumulation if the loss allows."""
    survey, machine = facts.survey, facts.machine
    if "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" in os.environ:
        recipe.fill(gradient_accumulation_steps=int(os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"]))
    if not recipe.is_set("per_device_train_batch_size"):
        wanted = min(_wanted_batch(recipe, machine), survey.images or math.inf)
        share = power_of_two_below(max(wanted / machine.processes, min(wanted, 32)))
        check_capacity(recipe, survey, machine, rough_bytes_per_sample(recipe))  # An absurd size is slow to rehearse.
        batch = batch_that_fits(recipe, facts, share)
        passes = 1 if recipe.compares_samples else share // batch
        recipe.fill(per_device_train_batch_size=batch, gradient_accumulation_steps=passes)
    recipe.fill(gradient_accumulation_steps=1)


def _bytes_per_worker(recipe: Recipe, survey: Survey) -> float:
    """Estimate a loader worker's memory: a batch of decoded images, and its views while they are made and queued."""
    data, model = recipe.data, recipe.model
    side = model.image_size if data.native_crop else min(survey.short_side, data.shrink_to or math.inf)
    views = recipe.objective.views_per_sample(model) / recipe.objective.frames_per_sample(model)
    pixels = model.num_frames * (4 / 3 * side**2 + VIEW_COPIES * max(1, views) * model.image_size**2)
    values = recipe.per_device_train_batch_size * data.num_channels * pixels
    return IDLE_WORKER_BYTES + values * (4 if data.high_precision else 1)


def _resolve_cores(recipe: Recipe, survey: Survey, machine: Machine) -> None:
    fitting = int(min(machine.cores, WORKERS_SHARE * machine.host_memory / _bytes_per_worker(recipe, survey)))
    is_large = survey.short_side > 4 * recipe.model.image_size
    if machine.has_gpu:
        recipe.fill(dataloader_num_workers=min(machine.cores - 1, MAX_GPU_WORKERS, fitting))
    # Otherwise, workers pay only when decoding an image costs more than training on it.
    recipe.fill(dataloader_num_workers=min(machine.cores, 8, fitting) if is_large else 0)
    if threads := asked_threads():
        recipe.fill(num_threads=threads)
    # Small models gain nothing from more than a few threads.
    recipe.fill(num_threads=min(machine.cores, max(4, recipe.model.hidden_size // 12)))
    readers = machine.processes * max(1, recipe.dataloader_num_workers)
    recipe.data.fill(num_readers=readers, reader_turn=recipe.per_device_train_batch_size)
