"""The segmentation probe during a run whose images have masks."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...common.console import say
from ...common.errors import UsageError
from ...data.groups import every_nth, groups_of
from ...data.table import SampleTable
from ...training.progress import Scores
from ..comparison import Standing
from ..evaluator import Evaluator, Judgement, Measurement, Stopwatch, Subject
from ..probes.verdict import TRENDS
from ..run_context import RunContext
from .segmentation import CELLS, MIOU, Segmentation, masked_rows
from .views import DenseSubject, Resolution, WholeView

MIN_IMAGES, MAX_IMAGES = 4, 32  # to fit to, and again to score on
MASKS_LOOKED_AT = 128  # to tell what their values mean
BANK_SHARE = 1 / 8  # of `data.knn_bank_size`, which is fitted to the run's time and kept for a resume
HARMFUL_LOSS = 0.02


class RunSegmentation(Evaluator):
    """Every process does the same work, which is small."""

    prefixes, shown = ("segment_",), (MIOU,)

    def __init__(self, run: RunContext, fitted: SampleTable, scored: SampleTable | None) -> None:
        count = int(min(max(BANK_SHARE * run.reader.settings.knn_bank_size, MIN_IMAGES), MAX_IMAGES))
        rows = masked_rows(fitted, MASKS_LOOKED_AT)
        test = list(masked_rows(scored, count).items()) if scored else []
        self.is_held_out, used = bool(test), min(len(rows), count if test else 2 * count)
        train, others = (list(rows.take(part).items()) for part in (range(used), range(used, len(rows))))
        if not test:
            if used < 2:
                raise UsageError("Only one image has a mask.")
            is_scored = every_nth(groups_of(rows.take(range(used)), run.reader.settings), 2, first=1)
            train, test = (list(rows.take(np.flatnonzero(part)).items()) for part in (~is_scored, is_scored))
        self.probe = Segmentation(train, test, others, run.reader, is_quiet=True)
        self.probe.check()
        self.resolution, self.own_size = Resolution.of(train, self.probe.images.reader, CELLS), run.reader.image_size
        self.view_and_pixels: tuple[WholeView, Measurement] | None = None  # once there is a model to try shapes on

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
        return f"a segmentation probe, on {len(self.probe.test)} {kind} images against {len(self.probe.train)}"

    def measure(self, subject: Subject) -> Measurement:
        if isinstance(subject.encode, Stopwatch):  # The model's speed is that on its usual input.
            subject = replace(subject, encode=subject.encode.encode)
        if self.view_and_pixels is None:
            side_for = partial(self.resolution.side, self.own_size, subject.model.config)
            view = WholeView.find(subject.encode, self.probe.images.settings.num_channels, self.own_size, side_for)
            self.view_and_pixels = view, self.probe.measure(DenseSubject.of_pixels(view))
        view, pixels = self.view_and_pixels
        scores, draw, per_image = self.probe.measure(DenseSubject(replace(subject, prepare=view), view))
        name = f"{MIOU}_pixels"
        return Measurement(scores | {name: pixels.scores[MIOU]}, draw, {**per_image, name: pixels.per_query[MIOU]})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        assert self.view_and_pixels is not None
        view, pixels = self.view_and_pixels
        return self.probe.results({**scores, "pixels": pixels.scores}, view.side)

    def judge(self, judgement: Judgement) -> None:
        latest, first, pixels = judgement.latest[MIOU], judgement.first[MIOU], judgement.latest[f"{MIOU}_pixels"]
        sentence = f"mean IoU is {latest:.1%}, from {first:.1%} at step 0, and raw pixels get {pixels:.1%}."
        standing = judgement.against_first(MIOU).standing
        if "knn" in judgement.latest or judgement.warnings:
            judgement.verdict += f" On the masks, {sentence}"
        else:
            judgement.verdict = f"{TRENDS[standing]}: {sentence}"
        if standing is not Standing.LEVEL and latest < first - HARMFUL_LOSS:
            judgement.warnings.append(
                "Mean IoU has fallen, so training may have harmed the patch features. Before you segment with them, "
                "compare them with their start by `hf-jepa eval --probes segment`."
            )
