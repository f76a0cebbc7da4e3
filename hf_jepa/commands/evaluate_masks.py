"""`hf-jepa eval --probes segment`: the segmentation probe on an encoder and on its baselines."""

from collections.abc import Sequence

from ..common.console import say
from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..data.sources.masks import with_masks_beside
from ..data.sources.source import Source, Split
from ..data.table import Item, SampleTable
from ..evaluation.baselines import Baseline
from ..evaluation.dense.segmentation import CELLS, MAX_FITTED_IMAGES, ONLY_ONE_MASK, Segmentation, masked_rows
from ..evaluation.dense.views import DenseSubject, Resolution
from ..evaluation.evaluator import MODEL, Measurement
from ..evaluation.features.extraction import report_unreadable
from ..pretrained.encoder import Encoder
from .frozen_model import FrozenModel

MAX_MASKS_LOOKED_AT = 5000


def masked_splits(splits: list[Split], sources: list[Source]) -> tuple[list[Item], list[Item]]:
    """The samples to fit to and to score on. With no test split, the probe holds out some of the first."""
    found = []
    for split, source, role in zip(splits, (sources[0], sources[-1]), ("training", "test"), strict=False):
        if not isinstance(split, SampleTable):
            raise UsageError("The segment probe cannot take a stream.")
        if not (items := masked_rows(with_masks_beside(split, source))):
            raise UsageError(
                f"The {role} images have no masks. Put the images in a folder `images`, and beside it a folder `masks` "
                "with files of the same names. For COCO, YOLO or VOC, give the folder with images and annotations."
            )
        if len(items) < len(split):
            say(f"Left out {len(split) - len(items):,} {role} images that have no mask.")
        found.append(list(items.items()))
    if len(found) == 1:
        if len(items) < 2:
            raise UsageError(ONLY_ONE_MASK)
        among = f"of {MAX_MASKS_LOOKED_AT:,} " if len(items) > MAX_MASKS_LOOKED_AT else ""
        say(f"There is no test split, so a random fifth {among}of the images is held out.")
        found.append([])
    if len(found[0]) > MAX_FITTED_IMAGES:
        say(f"The probe is fitted to at most {MAX_FITTED_IMAGES:,} of the {len(found[0]):,} training images.")
    return found[0][:MAX_MASKS_LOOKED_AT], found[1]


def segment_probe(encoder: Encoder, train: list[Item], test: list[Item], workers: int) -> Segmentation:
    used = MAX_FITTED_IMAGES if test else len(train)
    probe = Segmentation(train[:used], test, train[used:], encoder.prepare.reader, workers)
    for warning in probe.warnings:
        say(f"Warning: {warning}")
    say(f"The masks are {probe.masks.describe()}.")
    return probe


def score_masks(
    frozen: FrozenModel, train: list[Item], test: list[Item], others: Sequence[Baseline]
) -> tuple[Segmentation, dict[str, Measurement]]:
    encoder = frozen.encoder
    probe = segment_probe(encoder, train, test, frozen.workers)
    reader = probe.images.reader
    resolution = Resolution.of(probe.train, reader, CELLS, frozen.image_size)
    ours = DenseSubject.of_encoder(encoder, "encoder", reader.settings, resolution)
    untrained = DenseSubject.of_encoder(encoder.untrained(), "untrained", reader.settings, resolution)
    measured = {each.name: probe.measure(each) for each in (ours, untrained, DenseSubject.of_pixels(ours.view))}
    measured["encoder"] = measured["encoder"]._replace(facts={"segment": {"image_size": ours.view.side}})
    for other in others:
        model = other.saved.load_encoder(DataSettings(), frozen.device, bf16=frozen.bf16)
        subject = DenseSubject.of_encoder(model, other.saved.name, reader.settings, resolution)
        facts = {"segment": {"image_size": subject.view.side}, "is_parent": other.is_parent}
        measured[MODEL + subject.name] = probe.measure(subject)._replace(facts=facts)
    report_unreadable(probe.images.unreadable)
    return probe, measured
