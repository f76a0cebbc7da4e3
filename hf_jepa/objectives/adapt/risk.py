"""Telling the user whether adapting is likely to help or to harm, which can be said without labels."""

from collections.abc import Mapping
from typing import Any

from ...evaluation.dense.segmentation import MIOU
from ...evaluation.evaluator import Evaluator, Judgement, Measurement, Subject
from ...evaluation.parent_trial import Spread
from ...training.progress import Scores

LEFT_ALONE = (
    "Not adapted: the parent already tells these images apart well ({spread}), as it does ordinary photographs, and "
    "adapting usually harms those. To adapt anyway, pass --model.trainable_layers {layers}."
)
MAY_HARM = (
    "The parent already tells these images apart well ({spread}), so adapting may have harmed it. Label a few hundred "
    "images, and compare the two with `hf-jepa eval`."
)
LIKELY_TO_HELP = "The parent sees these images as much alike ({spread}), which is where adapting usually helps."


class Risk(Evaluator):
    """Reports how the parent's features were spread over the images before the run."""

    def __init__(self, spread: Spread, usual_layers: int | str) -> None:
        """`usual_layers` is the number of blocks that would be trained if there were no risk."""
        self.spread, self.usual_layers = spread, usual_layers

    def measure(self, subject: Subject) -> Measurement:
        return Measurement({})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return {"risk": {**self.spread._asdict(), "is_high": self.spread.is_risky}}

    def judge(self, judgement: Judgement) -> None:
        spread, has_labels = self.spread.describe(), not judgement.latest.keys().isdisjoint(("knn", MIOU))
        if self.spread.is_risky and not judgement.step:
            judgement.verdict = LEFT_ALONE.format(spread=spread, layers=self.usual_layers)
        elif self.spread.is_risky and not has_labels:
            judgement.warnings.append(MAY_HARM.format(spread=spread))
        elif judgement.step and not has_labels and not judgement.warnings:
            judgement.verdict = f"{LIKELY_TO_HELP.format(spread=spread)} Only labels can show that it did."
