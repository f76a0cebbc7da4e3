"""`hf-jepa generate`: samples images of each class from a prior, and measures their distance from real images."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState

from ..common.atomic import atomic_file, writing_to
from ..common.console import progress_bar
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..common.precision import Precision
from ..data.formats import UnreadableFiles
from ..data.settings import DataSettings
from ..evaluation.evaluator import Subject
from ..evaluation.features.extraction import Extractor, report_unreadable
from ..evaluation.generation.fidelity import INCEPTION, FeatureNetwork, Statistics
from ..evaluation.generation.sampling import gather_in_order, generated, own_batches, shrunk
from ..evaluation.report.pictures import to_picture
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from .options import IMAGE_READING_FLAGS
from .shared import data_settings, open_source, start

MAX_IMAGES = 1_000_000
LONGEST_NAME = 60


def generate(
    model: Place,
    out: Place,
    per_class: int = 10,
    *,
    num_slots: int | None = None,
    guidance: float | None = None,
    guidance_schedule: str | None = None,
    temperature: float | None = None,
    seed: int = 0,
    batch_size: int = 50,
    real: Any = None,
    feature_network: Place | None = None,
    save_statistics: Place | None = None,
    json: Place | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    """Generate `per_class` images of each class with a prior, and return the number of `images` and any scores.

    The files are `out/<label id>-<name>/<number>.png`. Sampling options that are None take the model's defaults.
    With `real`, which is data or a `.npz` of its statistics, the images are compared with it in the features of
    `feature_network`, by default the standard Inception. `json` is a file for the result.
    """
    settings = data_settings(data_options, IMAGE_READING_FLAGS)
    saved = SavedModel.find(model)
    settings.expect("image", "`generate`")
    if not saved.kind.generates:
        raise UsageError(f"Generating needs a model that --objective.name prior has trained, and {saved.name} is none.")
    if real is None and (feature_network or save_statistics or data_options):
        raise UsageError("feature_network, save_statistics and data.* are for scores. Give --real too.")
    outputs = Outputs()
    folders = _add_class_folders(outputs, Path(out).expanduser(), saved.config["id2label"])
    path = outputs.add_file(save_statistics, "--save_statistics", [".npz"]) if save_statistics else None
    json_path = None if json is None else outputs.add_scores(json)
    outputs.check_inputs([real])
    device, workers = start(batch_size, None)
    prior = saved.load(device)
    options = {"num_slots": num_slots, "guidance": guidance, "temperature": temperature}
    _check(prior.config, per_class, seed, guidance_schedule, **options)

    network, statistics = None, {}
    if real is not None:
        with PartialState().local_main_process_first():
            network = FeatureNetwork.load(str(feature_network or INCEPTION), device)
        encoder = saved.encoder_in(prior, settings)
        side = prior.config.tokenizer_config.decoded_size
        statistics = _real_statistics(real, network, encoder, side, settings, workers, outputs)
        if path:
            outputs.write_file(path, lambda partial: np.savez(partial, mu=statistics["mu"], sigma=statistics["sigma"]))

    labels, features = np.arange(len(folders)).repeat(per_class).tolist(), []
    precision = Precision.of(prior, bf16)
    if precision.dtype == torch.bfloat16:  # Nothing here would catch an overflow of fp16.
        prior.generate = torch.autocast(device.type, torch.bfloat16)(prior.generate)
    batches = generated(prior, labels, batch_size, seed, guidance_schedule=guidance_schedule, **options)
    total = len(own_batches(len(labels), batch_size))
    for rows, images in progress_bar(batches, desc="Generating", total=total, unit=" batches"):
        for row, image in zip(rows, images, strict=True):
            # Each image has one writer, the process that drew it, so that none need be sent to another.
            with (
                writing_to(folder := folders[labels[row]]),
                atomic_file(folder / f"{row % per_class:05}.png") as partial,
            ):
                folder.mkdir(parents=True, exist_ok=True)
                to_picture(image).save(partial)
        if network:
            features.append((rows, network(images)))
    PartialState().wait_for_everyone()
    results = {"images": len(labels)} | (network.scores(gather_in_order(features), statistics) if network else {})
    if json_path:
        outputs.write_json(json_path, results)
    return results


def folder_name(label: int, name: str) -> str:
    """Name a class's folder by its id and name, with a hyphen for each run of characters that are not in words."""
    safe = re.sub(r"\W+", "-", str(name)).strip("-")[:LONGEST_NAME]
    return f"{label}-{safe or 'class'}"


def _check(config: Any, per_class: int, seed: int, schedule: str | None, **options: Any) -> None:
    if not 1 <= per_class * config.num_labels <= MAX_IMAGES:
        raise UsageError(f"per_class must be at least 1, and make at most {MAX_IMAGES:,} images of all classes.")
    if options["num_slots"] is not None and not 1 <= options["num_slots"] <= config.num_slots:
        raise UsageError(f"num_slots must be from 1 to {config.num_slots}, which the prior was trained on.")
    if seed < 0 or not all(0 <= (options[name] or 0) < math.inf for name in ("guidance", "temperature")):
        raise UsageError("seed, guidance and temperature must be numbers from 0 up.")
    if options["guidance"] not in (None, 1) and not config.label_dropout:
        raise UsageError("This prior was trained with no label dropout, so it cannot be guided.")
    if schedule not in (None, "linear", "constant"):
        raise UsageError(f"guidance_schedule must be linear or constant, not {schedule!r}.")


def _add_class_folders(outputs: Outputs, out: Path, classes: dict[str, str]) -> list[Path]:
    """The folder of each class, in the order of their ids. Another prior's images must not mix with these."""
    if taken := next(out.glob("[0-9]*-*/*.png"), None):
        raise UsageError(f"{taken.parent} already holds images. Choose another --out.")
    names = [folder_name(int(label), classes[label]) for label in sorted(classes, key=int)]
    return [outputs.add_folder(out / name, "--out", for_pictures=True) for name in names]


def _real_statistics(
    real: Any,
    network: FeatureNetwork,
    encoder: Encoder,
    side: int,
    settings: DataSettings,
    workers: int,
    outputs: Outputs,
) -> Statistics:
    """Read or compute the feature statistics of `real`. Images are first resized to match the generated ones."""
    if isinstance(real, str | Path) and str(real).lower().endswith(".npz"):
        return network.read_statistics(Path(real).expanduser())
    split = open_source(real, settings, outputs).split(settings.split or "train")
    subject = Subject(network.name, lambda views, _: network(shrunk(views, side)), prepare=encoder.prepare.view)
    extract = Extractor(encoder.prepare.reader, [subject], "mean", encoder.batch_size, workers)
    unreadable = UnreadableFiles(settings.max_unreadable)
    if not (rows := [batch.features[0] for batch in extract(split, unreadable, "Real images")]):
        raise unreadable.error("None of the real images can be read")
    report_unreadable(unreadable)
    return network.statistics(torch.from_numpy(np.concatenate(rows)))
