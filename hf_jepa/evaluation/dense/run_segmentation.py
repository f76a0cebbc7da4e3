"""The segmentation probe during a run whose images have masks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...common.console import say
from ...common.errors import UsageError
from ...data.table import SampleTable
from ...data.whole_view import WholeView
from ...training.progress import Scores
from ..comparison import Standing
from ..evaluator import Measurement, Results, Stopwatch, Subject, merged
from ..probes.verdict import TRENDS
from ..run_context import RunContext
from .segmentation import CELLS, MIOU, Segmentation, masked_rows
from .views import DenseSubject, Resolution

MIN_IMAGES, MAX_IMAGES = 4, 32  # to fit to, and again to score on
MASKS_LOOKED_AT = 128  # to tell what their values mean
BANK_SHARE = 1 / 8  # of `data.knn_bank_size`, which is fitted to the run's time and kept for a resume
HARMFUL_LOSS = 0.02
CHECKED_CELLS = 4


class RunSegmentation(Segmentation):
    """Every process does the same work, which is small."""

    held_out_turn = 2, 1

    def __init__(self, run: RunContext, fitted: SampleTable, scored: SampleTable | None) -> None:
        count = int(min(max(BANK_SHARE * run.reader.settings.knn_bank_size, MIN_IMAGES), MAX_IMAGES))
        rows = masked_rows(fitted, MASKS_LOOKED_AT)
        test = list(masked_rows(scored, count).items()) if scored else []
        self.is_held_out, used = bool(test), min(len(rows), count if test else 2 * count)
        train, others = (list(rows.take(part).items()) for part in (range(used), range(used, len(rows))))
        super().__init__(train, test, others, run.reader, is_quiet=True)
        super().measure(DenseSubject.of_pixels(WholeView(CHECKED_CELLS, 1)))  # so that any fault in a mask shows now
        self.resolution, self.own_size = Resolution.of(self.train, self.images.reader, CELLS), run.reader.image_size
        self.view: WholeView | None = None  # once there is a model to try shapes on

    @classmethod
    def find(cls, run: RunContext) -> "RunSegmentation | None":
        """None if the data has no masks, or has some that cannot be used, which does not stop pretraining."""
        with_masks = [images for images in (run.data.train, run.data.eval) if images and images.has("mask")]
        if not with_masks or run.reader.settings.is_video or not run.may_score(MIOU):
            return None
        try:
            return cls(run, with_masks[0], with_masks[1] if with_masks[1:] else None)
        except UsageError as error:
            say(f"The masks cannot be used. {error}")  # It may name files, which a warning would publish.
            run.warnings.append("The masks are not scored.")
            return None

    def describe(self) -> str:
        kind = "held-out" if self.is_held_out else "other"
        return f"a segmentation probe, on {len(self.test)} {kind} images against {len(self.train)}"

    def measure(self, subject: Subject) -> Measurement:
        if isinstance(subject.encode, Stopwatch):  # The model's speed is that on its usual input.
            subject = replace(subject, encode=subject.encode.encode)
        if self.view is None or self.pixels is None:
            channels, config = self.images.settings.num_channels, subject.model.config
            self.view = self.resolution.view(subject.encode, channels, self.own_size, config)
            self.pixels = super().measure(DenseSubject.of_pixels(self.view))
        measured = super().measure(DenseSubject(subject.name, subject.encode, view=self.view))
        return measured._replace(scores=measured.scores | {f"{MIOU}_pixels": self.pixels.scores[MIOU]})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        assert self.view is not None
        return merged(super().results(scores), {"segment": {"image_size": self.view.side}})

    def judge(self, results: Results) -> None:
        latest, first, pixels = results.latest[MIOU], results.first[MIOU], results.latest[f"{MIOU}_pixels"]
        sentence = f"mean IoU is {latest:.1%}, from {first:.1%} at step 0, and raw pixels get {pixels:.1%}."
        standing = results.against_first(MIOU).standing
        if "knn" in results.latest or results.warnings:
            results.verdict += f" On the masks, {sentence}"
        else:
            results.verdict = f"{TRENDS[standing]}: {sentence}"
        if standing is not Standing.LEVEL and latest < first - HARMFUL_LOSS:
            results.warnings.append(
                "Mean IoU has fallen, so training may have harmed the patch features. Before you segment with them, "
                "compare them with their start by `hf-jepa eval --probes segment`."
            )
