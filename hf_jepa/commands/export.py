"""`hf-jepa export`: writes a model as an ONNX graph, or an image encoder as a backbone."""

from pathlib import Path
from typing import Any

import torch

from ..common.console import say
from ..common.errors import JepaError, UsageError
from ..common.outputs import Outputs, Place
from ..common.processes import on_main_process
from ..data.settings import DataSettings
from ..evaluation.dense.anomalies import Detector
from ..evaluation.dense.segmentation import Segmenter
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CLIPS_KEY, CONFIG_FILE, MODEL_PLACEHOLDER, WINDOW_KEY
from ..hub.lineage import Lineage
from ..pretrained.export import export_processor
from ..pretrained.feature_maps import largest_difference, write_backbone
from ..pretrained.onnx_graph import ClipGraph, Graph, HeadGraph, check_installed
from ..pretrained.saved_head import SavedHead
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .onnx_notes import notes_on
from .options import EXPORT_FORMATS, EXPORT_POOLINGS
from .shared import start

GRAPH_FILE = "model.onnx"
LARGEST_ERROR = 1e-3  # as a share of an output's largest value; rounding stays far below it
NEGLIGIBLE_ERROR = 1e-6  # for an output that is all but zero
BACKBONE_USAGE = """\
name = {model}

{loading}
maps = backbone(pixel_values).feature_maps  # each (batch, channels, rows, columns), with channels {channels}"""


def export(
    model: Place,
    out: Place,
    *,
    format: str = "onnx",
    pooling: str | None = None,
    image_size: int | None = None,
    num_frames: int | None = None,
    time_pooling: str | None = None,
) -> dict[str, Any]:
    """Write an encoder, classifier, anomaly detector or segmenter as an ONNX graph, with notes on its input beside it.

    `out` is a file that ends in `.onnx`, or a folder for `model.onnx`. Returns the graph's `path`, and under
    `differences`, how far each of its outputs in ONNX Runtime is from torch's.

    The graph takes clips if the model was trained on videos, or if `num_frames` or `time_pooling` is given.
    With `num_frames` 1, that of an image model takes images.
    With the `format` "backbone", `out` is a new folder for a stock backbone of transformers, whose `class` is returned.
    """
    for name, value, allowed in (("format", format, EXPORT_FORMATS), ("pooling", pooling or "auto", EXPORT_POOLINGS)):
        if value not in allowed:
            raise UsageError(f"{name} must be one of {', '.join(allowed)}, not {value!r}.")
    saved = SavedModel.find(model)
    settings, views = DataSettings(), VideoViews(num_frames=num_frames, time_pooling=time_pooling)
    saved.expect_its_data(settings)
    wants_images = views.given() == ["num_frames"] and num_frames == 1 and not saved.takes_only_videos
    if wants_images:
        views = VideoViews()
    if views.given():
        settings.expect("video", saved.name)
    outputs = Outputs()
    if format == "backbone":
        if settings.is_video:
            raise UsageError("A backbone takes images, so it needs an image model, and no num_frames or time_pooling.")
        if pooling not in (None, "auto"):
            raise UsageError("A backbone gives feature maps, and pools nothing. Leave pooling out.")
        folder = outputs.add_folder(out, "OUT")
        start(None, None)
        return on_main_process(lambda: export_backbone(saved, outputs, folder, image_size))
    check_installed()
    if head := SavedHead.find(saved):
        _check_head(
            head, saved, has_options=bool(pooling not in (None, "auto") or image_size or num_frames or time_pooling)
        )
    elif CLIPS_KEY in saved.config and not wants_images:
        settings.expect("video", saved.name)
    if (
        not head
        and saved.kind.is_classifier(saved.config)
        and (time_pooling or (settings.is_video and not saved.takes_only_videos))
    ):
        raise UsageError(
            "A classifier pools as it was fitted, and one of images takes no clips. Leave those flags out."
        )
    pooling = saved.pooling("aligned" if saved.kind.aligns_text and pooling in (None, "auto") else pooling)
    path = outputs.add_file(out if Path(out).suffix.lower() == ".onnx" else Path(out, GRAPH_FILE), "OUT")
    for suffix in (".md", ".data"):  # its notes, and its weights if they are large
        outputs.add_file(f"{path}{suffix}", "OUT")
    start(None, None)

    def write() -> dict[str, Any]:
        if head:
            return _export_graph(_head_graph(head, saved), saved, outputs, path)
        encoder, classifier = saved.load_whole(image_size, settings, views)
        if isinstance(encoder, VideoEncoder):
            return _export_graph(ClipGraph(encoder, pooling, classifier), saved, outputs, path)
        return _export_graph(Graph(encoder, pooling, classifier), saved, outputs, path)

    return on_main_process(write)


def _check_head(head: SavedHead, saved: SavedModel, has_options: bool) -> None:
    if head.spec.views:
        raise UsageError(f"{saved.name} is a detector for videos, and only one for images can be written as ONNX.")
    if has_options:
        raise UsageError(
            f"{saved.name} is exported as it was fitted. Leave out pooling, image_size and flags for clips."
        )


def _head_graph(head: SavedHead, saved: SavedModel) -> HeadGraph:
    encoder, _ = saved.load_whole(head.values["image_size"], DataSettings(**head.spec.reading or {}))
    head.check_encoder(encoder, saved.name)
    if head.command == "segment":
        return HeadGraph(encoder, Segmenter.restored(head.values, head.tensors), head.view)
    return HeadGraph(encoder, Detector.restored(head.values, head.tensors, torch.device("cpu")), head.view)


def _export_graph(graph: Graph, saved: SavedModel, outputs: Outputs, path: Path) -> dict[str, Any]:
    notes = f"{path.name}.md"
    with outputs.writing_into(path.parent, last=path.name) as staging:
        graph.write(staging / path.name)
        differences = graph.differences(staging / path.name)
        for name, (difference, largest) in differences.items():
            if not difference <= max(LARGEST_ERROR * largest, NEGLIGIBLE_ERROR):
                raise JepaError(f"The graph's {name} differs from torch's by {difference:.2g}, so it was not written.")
        (staging / notes).write_text(notes_on(path.name, graph, saved.config.get(WINDOW_KEY)), encoding="utf-8")
    say(f"Wrote {path}, and how to prepare its input in {notes}.")
    listed = ", ".join(f"{name} {difference:.1e}" for name, (difference, _) in differences.items())
    say(f"Largest difference between ONNX Runtime and torch: {listed}")
    return {"path": str(path), "differences": {name: difference for name, (difference, _) in differences.items()}}


def export_backbone(saved: SavedModel, outputs: Outputs, folder: Path, image_size: int | None) -> dict[str, Any]:
    encoder, _ = saved.load_whole(image_size)
    lineage = Lineage.read(
        saved.download(), saved.kind.model_class or type(encoder.backbone.model).__name__, saved.hub_id
    )
    with outputs.writing_into(folder, last=CONFIG_FILE) as staging:
        backbone, loading = write_backbone(saved, encoder.image_size, staging)
        error, largest = largest_difference(backbone, encoder)
        if not error <= LARGEST_ERROR * largest:
            raise JepaError(f"The backbone's features differ from the model's by {error:.2g}, so it was not written.")
        export_processor(staging, encoder.image_size, encoder.prepare.as_settings())
        name = type(backbone).__name__
        introduction = f"{lineage.sentence('Its weights come from')} hf_jepa wrote it as a stock `{name}`."
        usage = BACKBONE_USAGE.format(model=MODEL_PLACEHOLDER, loading=loading, channels=list(backbone.channels))
        card = card_text("Image backbone", short_body(introduction, usage, lineage.terms()), lineage.licence, [lineage])
        (staging / CARD_FILE).write_text(card, encoding="utf-8")
    say(f"Wrote a {name} to {folder}, and how to load it in {CARD_FILE}.")
    say(f"Largest difference between its last feature map and the model's: {error:.1e}")
    return {"path": str(folder), "class": name, "differences": {"feature_map": error}}
