"""Choosing how a run is watched."""

from ...backbones.whitening import Calibration
from ...common.console import say
from ...data.opening import RunData
from ...data.unreadable import UnreadableFiles
from ...hub.lineage import Lineage
from ...objectives.shared.generator_settings import GeneratorSettings
from ...recipe.schema import Recipe
from ...training.trainer import Trainer
from .encoders import EncoderWatch
from .generators import GeneratorWatch
from .watch import Watch


def start_watching(
    recipe: Recipe, data: RunData, trainer: Trainer, lineage: Lineage | None, calibration: Calibration
) -> Watch:
    """Has the trainer call it, and says what was wrong with the samples that it read."""
    watch: Watch
    if isinstance(recipe.objective, GeneratorSettings):
        watch = GeneratorWatch(recipe, data, trainer)
    else:
        watch = EncoderWatch(recipe, data, trainer, lineage, calibration)
    trainer.evaluate = watch.evaluate
    trainer.data.unreadable.reasons |= watch.unreadable
    trainer.data.unreadable.check(len(data.train))
    noun = recipe.data.noun
    if held_out := watch.unreadable_held_out:
        say(f"Warning: {UnreadableFiles(0, held_out).error(f'{len(held_out):,} held-out {noun} cannot be read')}")
    if repeated := watch.repeated_queries:
        say(f"Warning: {repeated:,} {noun} are both fitted to and scored on, which flatters the scores.")
    return watch
