"""The evaluator that scores a dual encoder by retrieval and by zero-shot labels."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.formats import NO_CAPTION, UnreadableFiles
from ...data.rng import Purpose, generator
from ...data.table import SampleTable
from ...pretrained.text_tower import embed_texts
from ...training.progress import Scores
from ..evaluator import NOT_HELD_OUT, Evaluator, Measurement, Results, Subject
from ..features.eval_subset import map_views, read_views, subset_sizes
from ..features.extraction import Extractor, report_unreadable
from ..metrics import wilson_interval
from ..probes.verdict import TRENDS, UNHEALTHY
from ..run_context import RunContext
from .table import NAMES, SKIPPED
from .tasks import Candidates, TextTasks


class TextScores(Evaluator):
    """Scores a dual encoder by retrieval and zero-shot classification.

    `vectors_of` gives a subject's unit vector for each sample of `tasks`. `facts` go into the results.
    """

    prefixes = (*NAMES, *SKIPPED, "map_margin")
    shown = headlines = ("map", "ndcg", "zero_shot")

    def __init__(
        self,
        tasks: TextTasks,
        tokenizer: Any,
        vectors_of: Callable[[Subject], Tensor],
        facts: dict[str, int],
        is_held_out: bool = True,
    ) -> None:
        self.tasks, self.tokenizer, self.vectors_of = tasks, tokenizer, vectors_of
        self.facts, self.is_held_out = facts, is_held_out

    @classmethod
    def for_run(cls, run: RunContext, tokenizer: Any, prompts: Sequence[str]) -> "TextScores":
        """Build the evaluator for a fixed subset of a run's held-out samples, or else of its training samples."""
        images, settings = run.data.eval or run.data.train, run.reader.settings
        candidates = Candidates.open(images, settings)
        chosen = generator(0, Purpose.SUBSET).permutation(len(images))[: subset_sizes(run.reader)[1]].tolist()
        items = {row: images.item(row) for row in chosen}
        usable = {row: item for row, item in items.items() if item.captions or item.label}
        read, views, failed = read_views(list(usable.values()), run.reader)
        rows = [row for row, item in usable.items() if item.name not in failed]
        tasks = TextTasks(read, rows, candidates, images.labels.names if images.labels else (), prompts, settings)
        if tasks.captioned or not tasks.labelled:
            failed |= {item.name: NO_CAPTION for item in items.values() if not item.captions}
        if not tasks:
            raise UnreadableFiles(0, failed).error(f"Too few {settings.noun} can be read to measure the run on")
        if run.data.eval:
            run.unreadable_held_out |= failed

        def vectors_of(subject: Subject) -> Tensor:
            return map_views(lambda batch: subject.encode(batch, "aligned"), [views], run.batch_size)

        negatives = run.layout.micro_batch * run.layout.processes - 1
        return cls(tasks, tokenizer, vectors_of, {"negatives": negatives}, is_held_out=run.data.eval is not None)

    @classmethod
    def for_split(
        cls, images: SampleTable, candidates: Candidates, extract: Extractor, tokenizer: Any, prompts: Sequence[str]
    ) -> "TextScores":
        """Build the evaluator for all of `images`, and embed them with each subject of `extract`."""
        settings = extract.reader.settings
        unreadable = UnreadableFiles(settings.max_unreadable)
        batches = [batch.features for batch in extract(images, unreadable, "test")]
        read = {row: item for row, item in enumerate(images.items()) if item.name not in unreadable.reasons}
        class_names = images.labels.names if images.labels else ()
        if not (tasks := TextTasks(list(read.values()), list(read), candidates, class_names, prompts, settings)):
            raise unreadable.error(f"None of the test {settings.noun} can be read")
        if tasks.captioned:
            unreadable.reasons |= {item.name: NO_CAPTION for item in read.values() if not item.captions}
        report_unreadable(unreadable)
        parts = dict(zip(extract.subjects, zip(*batches, strict=True), strict=True))
        facts = {"test_images": len(read), "unreadable_images": len(unreadable.reasons)}
        return cls(tasks, tokenizer, lambda subject: torch.from_numpy(np.concatenate(parts[subject])), facts)

    def describe(self) -> str:
        return "; ".join(f"{name.replace('_', '-')} on {text}" for name, text in self.tasks.protocols().items())

    def measure(self, subject: Subject) -> Measurement:
        embed = partial(embed_texts, subject.model, self.tokenizer)
        scores, per_query = self.tasks.scores(self.vectors_of(subject), embed)
        return Measurement(scores, per_query=per_query)

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        latest = scores["encoder"]
        return {
            **_picked(latest, *NAMES, *SKIPPED),
            "baselines": {name: _picked(own, *NAMES) for name, own in scores.items() if name != "encoder"},
            "intervals": self._intervals(latest),
            "text_protocols": self.tasks.protocols(),
            **self.facts,
        }

    def judge(self, results: Results) -> None:
        first, latest = results.first, results.latest
        key, title = ("map", "retrieval mAP") if "map" in latest else ("zero_shot", "zero-shot accuracy")
        low, high = self._intervals(latest)[key]
        trend = UNHEALTHY if results.warnings else TRENDS[results.against_first(key).standing]
        results.verdict = (
            f"{trend}: {title} is {latest[key]:.1%} "
            f"({100 * low:.1f} to {100 * high:.1f}), from {first[key]:.1%} at step 0."
        )
        if not self.is_held_out:
            results.warnings.append(NOT_HELD_OUT)

    def _intervals(self, scores: Scores) -> dict[str, list[float]]:
        labelled = len(self.tasks.labelled)
        intervals = {"zero_shot": wilson_interval(scores["zero_shot"], labelled)} if labelled else {}
        if "map" in scores:
            ends = (scores["map"] + sign * scores["map_margin"] for sign in (-1, 1))
            intervals["map"] = [round(min(max(end, 0.0), 1.0), 4) for end in ends]
        return intervals


def _picked(scores: Scores, *keys: str) -> Scores:
    return {key: scores[key] for key in keys if key in scores}
