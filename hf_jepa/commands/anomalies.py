"""`hf-jepa anomalies`: scores how odd each image or video is, knowing only good ones."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.copies import NEARNESS
from ..data.groups import check_group_column, scored_groups
from ..data.reading import ImageReader
from ..data.segmentation_masks import MaskFormat, check_fit
from ..data.table import Item
from ..evaluation.dense.anomalies import CELLS, CLIP_CELLS, FALSE_ALARMS, Detection, PatchBank, heat_map, image_score
from ..evaluation.dense.views import DenseClipSubject, DenseSubject, Resolution, WholeImages
from ..evaluation.features.extraction import report_unreadable
from ..evaluation.report.pictures import heat_overlay
from ..evaluation.report.tables import SUBJECT_TITLES, markdown_table
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder
from .anomaly_data import AnomalyData
from .options import ANOMALY_FLAGS
from .shared import data_settings, start

MAX_COMPARED = 200  # scored images, to see whether they show the good ones' scenes


@dataclass(frozen=True)
class Anomalies:
    """The result of `anomalies`: the images from the oddest down, and the score above which one is an anomaly."""

    ids: list[str | int]
    scores: np.ndarray
    threshold: float
    results: dict[str, Any]  # the threshold and, given labels, `image_auroc`, `pixel_auroc` and their `baselines`


def anomalies(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    good: Any = None,
    good_label: str | None = None,
    maps: Place | None = None,
    json: Place | None = None,
    image_size: int | None = None,
    **data_options: Any,
) -> Anomalies:
    """Score each image of `data` by how far its patches are from those of the `good` images. Higher is odder.

    Without `good`, the training split of `data` is good and its test split is scored. Of labelled images, the good ones
    are those of the class `good_label`. `out` is a CSV file to write, `maps` a new folder for a heat map of each
    image, and `json` a file for the `results`. A long video gets a score for each clip that covers it.
    """
    outputs = Outputs()
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    folder = None if maps is None else outputs.add_folder(maps, "--maps", for_pictures=True)
    json_path = None if json is None else outputs.add_scores(json)
    settings = data_settings(data_options, ANOMALY_FLAGS)
    device, _ = start(None, None)
    saved = SavedModel.find(model)
    saved.expect_its_data(settings)
    images = AnomalyData.open(data, good, good_label, settings, outputs)

    encoder = saved.load_encoder(settings, device, image_size)
    if isinstance(encoder, VideoEncoder):
        images = images.in_clips(encoder.prepare.reader)
    scorer = _Scorer(images, encoder.prepare.reader)
    reader = scorer.read.reader
    resolution = Resolution.of(images.good, reader, CLIP_CELLS if settings.is_video else CELLS, image_size)

    def subject_of(model: Encoder, name: str) -> DenseSubject:
        if isinstance(model, VideoEncoder):
            return DenseClipSubject.of_video(model, name, resolution)
        return DenseSubject.of_encoder(model, name, reader.settings, resolution)

    ours = subject_of(encoder, "encoder")
    noun = "clips" if settings.is_video else "images"
    bank, detection, scored = scorer.bank(ours), Detection(), []
    threshold = bank.threshold()
    with outputs.writing_into(folder) if folder and PartialState().is_main_process else nullcontext() as staging:
        for item, image, distances in scorer.distances(ours, bank, images.scored, detection):
            scored.append((item.name if item.span else item.id, image_score(distances)))
            if staging:
                (map_path := staging / _map_name(item)).parent.mkdir(parents=True, exist_ok=True)
                if settings.is_video:
                    image = image[len(image) // 2]
                heat_overlay(image, heat_map(distances, tuple(image.shape[1:])), threshold).save(map_path)
    report_unreadable(scorer.read.unreadable)

    scored.sort(key=lambda row: -row[1])
    scores = np.array([score for _, score in scored])
    results: dict[str, Any] = {
        "threshold": threshold,
        "images": len(scores),
        "anomalies": int((scores > threshold).sum()),
    }
    results |= {"good_images": len(bank.group_of), "image_size": ours.view.side, "warnings": scorer.warnings}
    _say_threshold(results, len(bank.held_out), noun)
    if path:
        outputs.write_csv(
            path, ("id", "score", "is_anomaly"), ((id, f"{score:.6f}", int(score > threshold)) for id, score in scored)
        )
    if aurocs := detection.results():
        untrained = subject_of(encoder.untrained(), "untrained")
        pixels = ours.on_pixels() if isinstance(ours, DenseClipSubject) else DenseSubject.of_pixels(ours.view)
        baselines = {each.name: scorer.aurocs(each) for each in (untrained, pixels)}
        results |= aurocs | {"baselines": baselines}
        _say_aurocs({"encoder": aurocs, **baselines}, detection, threshold, noun)
    if json_path:
        outputs.write_json(json_path, results)
    return Anomalies([id for id, _ in scored], scores, threshold, results)


class _Scorer:
    def __init__(self, images: AnomalyData, reader: ImageReader) -> None:
        self.images, self.read = images, WholeImages(reader, len(images.good) + len(images.scored))
        is_video = reader.settings.is_video
        masked = [item for item in images.scored if item.mask and not is_video and images.is_faulty(item) is not None]
        self.masks = MaskFormat.find(masked, reader.settings, marks_faults=True) if masked else None
        faulty = [item for item in images.scored if images.is_faulty(item)]
        self.good, self.groups = self._grouped(images.good)
        if self.masks:
            say(f"The masks are {self.masks.describe()}.")
        if not is_video and (lacking := [item for item in faulty if not item.mask]):
            effect = "so their pixels are not scored" if self.masks else "so there is no pixel AUROC"
            say(f"Note: no mask was found for {len(lacking):,} of the {len(faulty):,} faulty images, {effect}.")

    def _grouped(self, good: list[Item]) -> tuple[list[Item], dict[str, int]]:
        """The readable good images, and the group of each by its name.

        A scene that comes again among the scored images is a fixed view, whose other shots a new image may rely on.
        """
        settings, scored = self.read.settings, self.images.scored
        table, pictures = self.read.thumbnails(good)
        check_group_column([table], settings)
        groups, self.warnings = scored_groups([table], pictures, settings)
        if not settings.group_column and len(set(groups)) < len(groups):
            _, others = self.read.thumbnails(scored[:: 1 + len(scored) // MAX_COMPARED])
            if _show_the_same_scenes(pictures, groups, others):
                groups, self.warnings = np.arange(len(groups)), []
        for warning in self.warnings:
            say(f"Warning: {warning}")
        return list(table.items()), dict(zip(table.names(), groups.tolist(), strict=True))

    def bank(self, subject: DenseSubject) -> PatchBank:
        bank = PatchBank(len(self.images.good))
        for item, image in self.read(self.good, f"Good images ({subject.name})"):
            bank.add(subject.grid(image), _key(image), self.groups[item.name])
        if len(bank.held_out) < 2:
            raise UsageError("At least two different good images are needed, and twenty or more are better.")
        return bank

    def distances(
        self, subject: DenseSubject, bank: PatchBank, items: list[Item], detection: Detection
    ) -> Iterator[tuple[Item, Tensor, Tensor]]:
        """Yield each item with its pixels and its patches' distances, and add the labelled ones to `detection`."""
        for item, image in self.read(items, f"Scoring ({subject.name})"):
            distances = bank.distances(subject.grid(image), bank.group_of.get(_key(image)))
            if (is_faulty := self.images.is_faulty(item)) is not None:
                detection.add(distances, is_faulty, self._mask(item, image, is_faulty))
            yield item, image, distances

    def aurocs(self, subject: DenseSubject) -> dict[str, float]:
        labelled = [item for item in self.images.scored if self.images.is_faulty(item) is not None]
        for _ in self.distances(subject, self.bank(subject), labelled, detection := Detection()):
            pass
        return detection.results()

    def _mask(self, item: Item, image: Tensor, is_faulty: bool) -> np.ndarray | None:
        if self.masks and item.mask:
            check_fit(item, image.shape, (mask := self.masks.read(item)).shape)
            return mask
        return np.zeros(image.shape[1:], dtype=np.int8) if self.masks and not is_faulty else None


def _show_the_same_scenes(good: np.ndarray, groups: np.ndarray, scored: np.ndarray) -> bool:
    """Whether many of the `scored` thumbnails are far nearer to a good one than the good scenes are to each other."""
    known, new = (torch.from_numpy(each).flatten(1).double() for each in (good, scored))
    between = torch.cdist(known, known).masked_fill(torch.from_numpy(groups[:, None] == groups), torch.inf).amin(1)
    nearest = torch.cdist(new, known, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
    nearest = nearest[nearest > 0]  # A good image that is also scored shows nothing.
    return len(nearest) > 0 and bool(nearest.quantile(0.25) < NEARNESS * between.median())


def _key(image: Tensor) -> bytes:
    """What copies of an image have in common."""
    return hashlib.sha256(image.numpy().tobytes()).digest()


def _map_name(item: Item) -> Path:
    """The image's own path with .png added, kept inside the folder of maps."""
    parts: Iterable[str] = filter(None, item.name.replace(":", "_").replace("\\", "/").split("/"))
    return Path("/".join("__" if part == ".." else part for part in parts) + ".png")


def _say_threshold(results: dict[str, Any], held_out: int, noun: str) -> None:
    share = max(FALSE_ALARMS, 1 / (held_out + 1))
    above = f"{results['anomalies']:,} of {results['images']:,} {noun}"
    say(f"{above} score above the threshold, {results['threshold']:.3g}.")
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
