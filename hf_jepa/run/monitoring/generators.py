"""Watching a run that trains a decoder or a prior: by the pictures that it draws."""

from pathlib import Path
from typing import Any

from ...data.opening import RunData
from ...evaluation.generation import reconstructions
from ...evaluation.generation.fidelity import FeatureNetwork
from ...evaluation.generation.real_images import RealImages
from ...evaluation.generation.samples import Samples
from ...evaluation.report.page import Gallery
from ...objectives.prior.settings import PriorSettings
from ...recipe.schema import Recipe
from ...training.processes import on_main_process
from ...training.progress import Scores
from ...training.trainer import Trainer
from .watch import Watch


class GeneratorWatch(Watch):
    def __init__(self, recipe: Recipe, data: RunData, trainer: Trainer) -> None:
        super().__init__(recipe, trainer)
        settings = recipe.objective
        self.judge = (
            self._samples(settings, data) if isinstance(settings, PriorSettings) else self._reconstructions(data)
        )

    def _reconstructions(self, data: RunData) -> reconstructions.Reconstructions:
        reader = self.trainer.data.reader
        real = RealImages.read(data.eval or data.train, reconstructions.IMAGES, reader, reader.image_size, False)
        (self.unreadable_held_out if data.eval else self.unreadable).update(real.unreadable)
        return reconstructions.Reconstructions(real, is_held_out=bool(data.eval))

    def _samples(self, settings: PriorSettings, data: RunData) -> Samples:
        network = statistics = None
        if settings.feature_network:
            with self.trainer.accelerator.local_main_process_first():
                network = FeatureNetwork.load(settings.feature_network, self.trainer.accelerator.device)
            if settings.real_statistics:
                statistics = network.read_statistics(Path(settings.real_statistics).expanduser())
        prior: Any = self.trainer.objective.exports()[""]
        reader, side = self.trainer.data.reader, prior.config.tokenizer_config.decoded_size
        bank = RealImages.read(data.train, self.recipe.data.knn_bank_size, reader, side, True)
        held_out = (
            RealImages.read(data.eval, self.recipe.data.knn_query_size, reader, side, True) if data.eval else None
        )
        self.unreadable, self.unreadable_held_out = bank.unreadable, held_out.unreadable if held_out else {}
        return Samples(bank, held_out, settings.classes, settings.eval_samples, network, statistics)

    def describe(self) -> str:
        return self.judge.describe()

    def measure(self) -> tuple[Scores, list[Gallery]]:
        model = self.models()[""]
        with self.trainer.accelerator.autocast():
            return self.judge.measure(model)

    def evaluate(self) -> Scores:
        scores, galleries = self.measure()
        results = self.results(scores)
        self._announce(scores, self.judge.shown_scores, results)
        on_main_process(lambda: self._write_report(scores, results, galleries))
        return scores

    def results(self, latest: Scores | None = None) -> dict[str, Any]:
        progress = self.trainer.progress
        latest = latest or progress.scores[progress.step]
        own = self.judge.results(progress.scores.get(0, latest), latest)
        return {"steps": progress.step, **own, "scoring": self.describe(), "warnings": [], **self._counts()}
