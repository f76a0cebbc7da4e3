"""`hf-jepa eval --probes segment`: the segmentation probe on an encoder and on its baselines."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..common.console import say
from ..common.errors import UsageError
from ..data.groups import every_nth, groups_of
from ..data.settings import DataSettings
from ..data.sources.masks import with_masks_beside
from ..data.sources.source import Source, Split
from ..data.table import Item, SampleTable
from ..evaluation.baselines import Baseline
from ..evaluation.comparison import compare
from ..evaluation.dense.segmentation import CELLS, MIOU, Segmentation, masked_rows
from ..evaluation.dense.views import DenseSubject, Resolution
from ..evaluation.evaluator import Measurement
from ..evaluation.features.extraction import report_unreadable
from ..pretrained.encoder import Encoder

MAX_FITTED_IMAGES, MAX_MASKS_LOOKED_AT = 1000, 5000
HELD_OUT_EVERY = 5


def masked_splits(splits: list[Split], sources: list[Source]) -> tuple[list[Item], list[Item]]:
    """The samples to fit to and to score on. With no test split, every fifth is held out."""
    found = []
    for split, source, role in zip(splits, (sources[0], sources[-1]), ("training", "test"), strict=False):
        if not isinstance(split, SampleTable):
            raise UsageError("The segment probe cannot take a stream.")
        if not (items := masked_rows(with_masks_beside(split, source))):
            raise UsageError(
                f"The {role} images have no masks. Put the images in a folder `images`, and beside it a folder `masks` "
                "with files of the same names."
            )
        if len(items) < len(split):
            say(f"Left out {len(split) - len(items):,} {role} images that have no mask.")
        found.append(items)
    if len(found) == 1:
        if len(items) < 2:
            raise UsageError("Only one image has a mask, and the segment probe needs another to score on.")
        say("There is no test split, so a random fifth of the images is held out.")
        is_scored = every_nth(groups_of(items, source.settings), HELD_OUT_EVERY)
        found = [items.take(np.flatnonzero(part)) for part in (~is_scored, is_scored)]
    if len(found[0]) > MAX_FITTED_IMAGES:
        say(f"The probe is fitted to {MAX_FITTED_IMAGES:,} of the {len(found[0]):,} training images.")
    return list(islice(found[0].items(), MAX_MASKS_LOOKED_AT)), list(found[1].items())


def score_masks(
    encoder: Encoder, train: list[Item], test: list[Item], others: Sequence[Baseline], image_size: int | None
) -> dict[str, Any]:
    train, unfitted = train[:MAX_FITTED_IMAGES], train[MAX_FITTED_IMAGES:]
    probe = Segmentation(train, test, unfitted, encoder.prepare.reader)
    reader = probe.images.reader
    resolution = Resolution.of(train, reader, CELLS, image_size)
    say(f"The masks are {probe.masks.describe()}.")
    ours = DenseSubject.of(encoder, "encoder", reader.settings, resolution)
    subjects = [
        DenseSubject.of_pixels(ours.view),
        ours,
        DenseSubject.of(encoder.untrained(), "untrained", reader.settings, resolution),
    ]
    measured = {each.subject.name: probe.measure(each) for each in subjects}
    results = probe.results({name: each.scores for name, each in measured.items()}, ours.view.side)

    def comparison(theirs: Measurement) -> dict[str, Any]:
        own = measured["encoder"]
        return {
            "segment": compare(
                own.scores[MIOU], theirs.scores[MIOU], own.per_query[MIOU], theirs.per_query[MIOU]
            ).to_json()
        }

    results["comparisons"] = {name: comparison(measured[name]) for name in ("untrained", "pixels")}
    for other in others:
        name, model = other.saved.name, other.saved.load_encoder(DataSettings(), encoder.backbone.model.device)
        theirs = probe.measure(subject := DenseSubject.of(model, name, reader.settings, resolution))
        entry = {"segment": probe.summary(theirs.scores)["segment"] | {"image_size": subject.view.side}}
        results["baselines"].setdefault("models", {})[name] = entry | {"is_parent": other.is_parent}
        results["comparisons"].setdefault("models", {})[name] = comparison(theirs)
    report_unreadable(probe.images.unreadable)
    return results
