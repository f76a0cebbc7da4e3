"""`hf-jepa anomalies`: scores how odd each image or video is, knowing only good ones."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..evaluation.dense.anomalies import CELLS, CLIP_CELLS, FALSE_ALARMS, Detection, Detector, heat_map, image_score
from ..evaluation.dense.views import DenseClipSubject, DenseSubject, Resolution
from ..evaluation.features.extraction import report_unreadable
from ..evaluation.report.pictures import heat_overlay
from ..evaluation.report.tables import SUBJECT_TITLES, markdown_table
from ..pretrained.video_encoder import VideoEncoder
from .anomaly_data import AnomalyData
from .anomaly_scorer import Scorer
from .dense_model import DenseModel, picture_folder
from .options import ANOMALY_FLAGS


@dataclass(frozen=True)
class Anomalies:
    """The result of `anomalies`: the images from the oddest down, and the score above which one is an anomaly."""

    ids: list[str | int]
    scores: np.ndarray
    threshold: float
    results: dict[str, Any]  # the threshold and, given labels, `image_auroc`, `pixel_auroc` and their `baselines`


def anomalies(
    model: Place,
    data: Any = None,
    out: Place | None = None,
    *,
    good: Any = None,
    good_label: str | None = None,
    save: Place | None = None,
    maps: Place | None = None,
    json: Place | None = None,
    image_size: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> Anomalies:
    """Score each image of `data` by how far its patches are from those of the `good` images. Higher is odder.

    Without `good`, the training split of `data` is good and its test split is scored. Of labelled images, the good ones
    are those of the class `good_label`. `out` is a CSV file to write, `maps` a new folder for a heat map of each
    image, and `json` a file for the `results`. A long video gets a score for each clip that covers it.

    `save` is a new folder for the detector, with which `data` may be left out. As `model`, it needs no good images.
    """
    if data is None and (save is None or good is None or out is not None or maps is not None):
        raise UsageError("Give the images to score as DATA, or only fit a detector with --good and --save.")
    outputs = Outputs()
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    folder = None if save is None else outputs.add_folder(save, "--save")
    maps_folder = None if maps is None else outputs.add_folder(maps, "--maps", for_pictures=True)
    json_path = None if json is None else outputs.add_scores(json)
    fits_anew = good is not None or save is not None
    dense = DenseModel.find("anomalies", model, fits_anew, image_size, bf16, data_options, ANOMALY_FLAGS)
    if dense.head:
        images = AnomalyData.to_score(data, good_label or dense.head.values["good_label"], dense.settings, outputs)
    else:
        images = AnomalyData.open(data, good, good_label, dense.settings, outputs)
    if isinstance(dense.encoder, VideoEncoder):
        images = images.in_clips(dense.encoder.prepare.reader)
    scorer, noun = (
        Scorer(images, dense.encoder.prepare.reader, dense.workers),
        "clips" if dense.settings.is_video else "images",
    )

    if dense.head:
        ours, detector = dense.fitted_subject(), Detector.restored(dense.head.values, dense.head.tensors, dense.device)
    else:
        cells = CLIP_CELLS if dense.settings.is_video else CELLS
        reader = scorer.read.reader
        ours = dense.subject(Resolution.of(images.good, reader, cells, image_size, is_for_a_head=True, keeps_area=True))
        detector = scorer.detector(ours)
    if folder:
        values = detector.values() | {"good_label": good_label}
        description = (
            f"It finds {noun} whose patches are far from those of {len(detector.bank.group_of):,} good ones, and holds "
            "features of those. It was fitted by hf_jepa."
        )
        dense.save(outputs, folder, ours.view, values, detector.tensors(), description)

    ids, scores, detection = _score(scorer, ours, detector, outputs, maps_folder)
    threshold = detector.threshold
    results: dict[str, Any] = {"threshold": threshold, "images": len(ids), "anomalies": int((scores > threshold).sum())}
    results |= {"good_images": len(detector.bank.group_of), "image_size": ours.view.side, "warnings": scorer.warnings}
    _say_threshold(results, detector.held_out, noun)
    if path:
        rows = ((id, f"{score:.6f}", int(score > threshold)) for id, score in zip(ids, scores, strict=True))
        outputs.write_csv(path, ("id", "score", "is_anomaly"), rows)
    if aurocs := detection.results():
        baselines = {} if dense.head else {each.name: scorer.aurocs(each) for each in _baselines(dense, ours)}
        results |= aurocs | {"baselines": baselines}
        _say_aurocs({"encoder": aurocs, **baselines}, detection, threshold, noun)
    if json_path:
        outputs.write_json(json_path, results)
    return Anomalies(ids, scores, threshold, results)


def _baselines(dense: DenseModel, ours: DenseSubject) -> list[DenseSubject]:
    pixels = ours.on_pixels() if isinstance(ours, DenseClipSubject) else DenseSubject.of_pixels(ours.view)
    return [dense.subject(ours.view, dense.encoder.untrained(), "untrained"), pixels]


def _score(
    scorer: Scorer, subject: DenseSubject, detector: Detector, outputs: Outputs, maps_folder: Path | None
) -> tuple[list[str | int], np.ndarray, Detection]:
    """The images and their scores, from the oddest down. Their heat maps are written on the way."""
    detection, scored = Detection(), []
    with picture_folder(outputs, maps_folder) as maps:
        for item, image, distances in scorer.distances(subject, detector, scorer.images.scored, detection):
            scored.append((item.name if item.span else item.id, image_score(distances)))
            if maps:
                shown = image[len(image) // 2] if image.ndim == 4 else image
                maps.write(item, heat_overlay(shown, heat_map(distances, tuple(shown.shape[1:])), detector.threshold))
    report_unreadable(scorer.read.unreadable)
    scored.sort(key=lambda row: -row[1])
    return [id for id, _ in scored], np.array([score for _, score in scored]), detection


def _say_threshold(results: dict[str, Any], held_out: int, noun: str) -> None:
    share = max(FALSE_ALARMS, 1 / (held_out + 1))
    above = f"{results['anomalies']:,} of {results['images']:,} {noun}"
    threshold = f"{results['threshold']:.3g}"
    say(f"{above} score above the threshold, {threshold}." if results["images"] else f"The threshold is {threshold}.")
    say(f"It was set on {held_out} distinct good {noun}. About {share:.0%} of new good ones will exceed it.")


def _say_aurocs(by_subject: dict[str, dict[str, float]], detection: Detection, threshold: float, noun: str) -> None:
    headings = [name.replace("_auroc", " AUROC") for name in by_subject["encoder"]]
    rows = [[SUBJECT_TITLES[name], *(f"{score:.3f}" for score in own.values())] for name, own in by_subject.items()]
    above, are_faulty = np.array(detection.scores) > threshold, np.array(detection.are_faulty)
    faulty, good = (f"{above[where].sum():,} of {where.sum():,}" for where in (are_faulty, ~are_faulty))
    say(f"\n{markdown_table([['Features', *headings], *rows])}\n")
    say(f"Above the threshold are {faulty} faulty and {good} good {noun}.")
    best = max(by_subject, key=lambda name: by_subject[name].get("image_auroc", 0))
    if best != "encoder":
        say("Warning: a baseline separates the images better. Try a larger --image_size, or another model.")
