"""`hf-jepa segment`: a mask for each image, from a saved segmenter or from a frozen encoder and a few masks."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place, csv_cell
from ..data.settings import OFF
from ..data.table import Item
from ..evaluation.dense.segmentation import CELLS, Segmenter
from ..evaluation.dense.views import DenseSubject, Resolution, WholeImages
from ..evaluation.evaluator import Results
from ..evaluation.features.extraction import report_unreadable
from ..evaluation.report.pictures import class_colours
from ..evaluation.report.tables import segmentation_table
from .dense_model import DenseModel, picture_folder
from .evaluate_masks import masked_splits, segment_probe
from .labelled_data import open_labelled_sources, train_and_test
from .options import SEGMENT_FLAGS
from .shared import named_samples, open_source, whole

CLASSES_FILE = "classes.csv"


@dataclass(frozen=True)
class Masks:
    """The result of `segment`."""

    ids: list[str | int]
    masks: list[np.ndarray]  # (height, width) for each image, with its pixels' values; empty if written to `out`
    classes: dict[int, str]  # the name for each value
    expected: dict[str, Any]  # with `train`, the held-out scores, as `evaluate` gives them


def segment(
    model: Place,
    data: Any = None,
    out: Place | None = None,
    *,
    train: Any = None,
    save: Place | None = None,
    json: Place | None = None,
    image_size: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> Masks:
    """Give every pixel of each image in `data` a class. Write the masks to the new folder `out`, or return them.

    With `train`, a linear model is fitted to the masks there, on the patch features of any frozen encoder. `save` is a
    folder in which to keep the two as a segmenter, and `json` a file for the held-out score. Without `train`, `model`
    must be such a segmenter.
    """
    if data is None and (save is None or out is not None):
        raise UsageError("Give the images to segment as DATA, or only fit a segmenter with --train and --save.")
    if train is None and (save is not None or json is not None):
        raise UsageError("--save and --json are for a model that is fitted to --train.")
    if train is None and (unused := sorted(data_options.keys() & {"ignore_index", "group_column"})):
        raise UsageError(f"data.{unused[0]} is for the masks in --train. Leave it out.")
    outputs = Outputs()
    masks_folder = None if out is None else outputs.add_folder(out, "--out", for_pictures=True)
    folder = None if save is None else outputs.add_folder(save, "--save")
    json_path = None if json is None else outputs.add_scores(json)
    dense = DenseModel.find("segment", model, train is not None, image_size, bf16, data_options, SEGMENT_FLAGS)
    dense.settings.label_column = OFF
    dense.settings.expect("image", "segment")
    if train is None and not dense.head:
        raise UsageError(f"{dense.saved.name} is no segmenter. Give images with masks to learn from as --train.")
    items = [] if data is None else _images(data, dense, outputs)

    if dense.head:
        subject, expected = dense.fitted_subject(), dict[str, Any]()
        segmenter = Segmenter.restored(dense.head.values, dense.head.tensors).to(dense.device)
    else:
        subject, segmenter, expected = _fit(train, dense, outputs)
    if folder:
        score = f"On held-out images its mean IoU was {expected['segment']['miou']:.1%}."
        description = f"A linear layer on a frozen encoder's patch features, fitted by hf_jepa. {score}"
        dense.save(outputs, folder, subject.view, segmenter.facts(), segmenter.state_dict(), description)
    ids, masks = _masks(items, dense, subject, segmenter, outputs, masks_folder) if items else ([], [])
    if json_path:
        outputs.write_json(json_path, expected)
    return Masks(ids, masks, dict(zip(segmenter.mask_values, segmenter.names, strict=True)), expected)


def _images(data: Any, dense: DenseModel, outputs: Outputs) -> list[Item]:
    source, asked = open_source(data, dense.settings, outputs), dense.settings.split
    splits = [source.split(asked)] if asked else list(source.splits.values())
    wanted = [whole(split, "segment") for split in splits]
    return list(named_samples(source, [name for name, split in source.splits.items() if split in wanted]).items())


def _fit(train: Any, dense: DenseModel, outputs: Outputs) -> tuple[DenseSubject, Segmenter, dict[str, Any]]:
    """Score the probe on held-out images. If those were not set aside by the user, it then learns from them too."""
    settings = dense.settings.model_copy(update={"split": None})  # That key is for the images to segment.
    sources = open_labelled_sources([train], settings, outputs, needs_labels=False, uses_masks=True)
    fitted, test = masked_splits(train_and_test(sources, settings), sources)
    probe = segment_probe(dense.encoder, fitted, test, dense.workers)
    subject = dense.subject(
        Resolution.of(probe.train, probe.images.reader, CELLS, dense.image_size, is_for_a_head=True)
    )
    measured, segmenter = probe.measure_and_fit(subject, learns_from_test=not test)
    results = Results([], {})
    pixels = probe.measure(DenseSubject.of_pixels(subject.view))
    ours = measured._replace(facts={"segment": {"image_size": subject.view.side}})
    results.add(probe, {"encoder": ours, "pixels": pixels})
    report_unreadable(probe.images.unreadable)
    say(f"\n{segmentation_table(expected := results.to_json())}\n")
    return subject, segmenter, expected


def _masks(
    items: list[Item],
    dense: DenseModel,
    subject: DenseSubject,
    segmenter: Segmenter,
    outputs: Outputs,
    folder: Path | None,
) -> tuple[list[str | int], list[np.ndarray]]:
    read, ids, masks = WholeImages(dense.encoder.prepare.reader, len(items), dense.workers), [], []
    palette = np.zeros((256, 3), dtype=np.uint8)
    palette[segmenter.mask_values] = class_colours(len(segmenter.names))
    with picture_folder(outputs, folder) as pictures:
        for item, image, grid in read.grids(subject, items, "Segmenting"):
            mask = segmenter.mask(grid, image.shape[-2:])
            ids.append(item.id)
            if folder is None:
                masks.append(mask)
            elif pictures:
                (picture := Image.fromarray(mask)).putpalette(palette.tobytes())
                pictures.write(item, picture)
        if pictures:
            with (pictures.staging / CLASSES_FILE).open("w", newline="", encoding="utf-8") as file:
                rows = zip(segmenter.mask_values, map(csv_cell, segmenter.names), strict=True)
                csv.writer(file).writerows([("value", "name"), *rows])
    report_unreadable(read.unreadable)
    if folder:
        say(f"Wrote {len(ids):,} masks to {folder}, and what their values mean to {CLASSES_FILE}.")
    return ids, masks
