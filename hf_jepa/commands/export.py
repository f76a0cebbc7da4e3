"""`hf-jepa export`: writes an encoder or classifier as an ONNX graph, or an image encoder as a backbone."""

import json
import math
from pathlib import Path
from typing import Any

from ..common.console import say
from ..common.errors import JepaError, UsageError
from ..common.outputs import Outputs, Place
from ..common.processes import on_main_process
from ..data.resizing import Resizing
from ..data.settings import DataSettings
from ..data.transforms import side_with_margin
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CLIPS_KEY, CONFIG_FILE, MODEL_PLACEHOLDER, WINDOW_KEY
from ..hub.lineage import Lineage
from ..hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from ..pretrained.export import export_processor
from ..pretrained.feature_maps import largest_difference, write_backbone
from ..pretrained.onnx_graph import INPUT, ClipGraph, Graph, check_installed
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .options import EXPORT_FORMATS, EXPORT_POOLINGS
from .shared import start

GRAPH_FILE = "model.onnx"
LARGEST_ERROR = 1e-3  # as a share of an output's largest value; rounding stays far below it
NEGLIGIBLE_ERROR = 1e-6  # for an output that is all but zero
NOTES = """\
# {name}

## Input

`{input}` is {dtype}, of shape (batch, {shape}). The batch may have any size.

1. {first}
2. {reading}
3. {resizing}

The graph normalises the values itself.

## Outputs

{outputs}
"""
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
    """Write an encoder or classifier as an ONNX graph, with notes on its input beside it.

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
    if CLIPS_KEY in saved.config and not wants_images:
        settings.expect("video", saved.name)
    if saved.kind.is_classifier(saved.config) and (time_pooling or (settings.is_video and not saved.takes_only_videos)):
        raise UsageError(
            "A classifier pools as it was fitted, and one of images takes no clips. Leave those flags out."
        )
    pooling = saved.pooling("aligned" if saved.kind.aligns_text and pooling in (None, "auto") else pooling)
    path = outputs.add_file(out if Path(out).suffix.lower() == ".onnx" else Path(out, GRAPH_FILE), "OUT")
    for suffix in (".md", ".data"):  # its notes, and its weights if they are large
        outputs.add_file(f"{path}{suffix}", "OUT")
    start(None, None)

    def write() -> dict[str, Any]:
        encoder, classifier = saved.load_whole(image_size, settings, views)
        if isinstance(encoder, VideoEncoder):
            return _export_graph(ClipGraph(encoder, pooling, classifier), saved, outputs, path)
        return _export_graph(Graph(encoder, pooling, classifier), saved, outputs, path)

    return on_main_process(write)


def _export_graph(graph: Graph, saved: SavedModel, outputs: Outputs, path: Path) -> dict[str, Any]:
    notes = f"{path.name}.md"
    with outputs.writing_into(path.parent, last=path.name) as staging:
        graph.write(staging / path.name)
        differences = graph.differences(staging / path.name)
        for name, (difference, largest) in differences.items():
            if not difference <= max(LARGEST_ERROR * largest, NEGLIGIBLE_ERROR):
                raise JepaError(f"The graph's {name} differs from torch's by {difference:.2g}, so it was not written.")
        (staging / notes).write_text(_notes(path.name, graph, saved.config.get(WINDOW_KEY)), encoding="utf-8")
    say(f"Wrote {path}, and how to prepare its input in {notes}.")
    listed = ", ".join(f"{name} {difference:.1e}" for name, (difference, _) in differences.items())
    say(f"Largest difference between ONNX Runtime and torch: {listed}")
    return {"path": str(path), "differences": {name: difference for name, (difference, _) in differences.items()}}


def _notes(name: str, graph: Graph, window_seconds: float | None) -> str:
    prepare, size = graph.encoder.prepare, graph.encoder.image_size
    data, resizing, side = prepare.reader.settings, prepare.resizing, prepare.resizing.side_for(size)
    shape, first = [data.num_channels, size, size], "Turn the image upright, by its EXIF orientation."
    if isinstance(encoder := graph.encoder, VideoEncoder):
        shape.insert(0, encoder.prepare.reader.num_frames)
        first, side = _choosing_frames(encoder, window_seconds), side_with_margin(size)
        resizing = Resizing(interpolation="bilinear")
    sides = "both sides" if resizing.squashes else "the shorter side"
    resize = f"Resize {sides} to {side} pixels, with antialiased {resizing.interpolation} interpolation. "
    crop = f"Keep the central {size} x {size} pixels, from row (height - {size}) // 2 and column (width - {size}) // 2."
    words = {**POOLING_WORDS, "aligned": "the unit vector that is aligned with text"}
    meanings = {
        "logits": "a score for each of the labels below",
        "embedding": words[graph.pooling],
        "last_hidden_state": "the encoder's last features, laid out as transformers gives them",
    }
    if isinstance(encoder, VideoEncoder) and graph.is_classifier:
        meanings["embedding"] = "the features from which those are computed"
    elif isinstance(encoder, VideoEncoder) and graph.pooling != "aligned":
        meanings["embedding"] += f", as {TIME_POOLING_WORDS[encoder.time_pooling]}"
    outputs = [
        f"- `{output}` (batch, {', '.join(map(str, example.shape[1:]))}): {meanings[output]}."
        for output, example in graph.examples(1)[1].items()
    ]
    if graph.is_classifier:
        labels = [label for _, label in sorted(graph.model.config.id2label.items())]
        outputs += ["", f"    {json.dumps(labels, ensure_ascii=False)}"]  # indented, so that they stay plain text
    return NOTES.format(
        name=name,
        input=INPUT,
        dtype="float32" if data.high_precision else "uint8",
        shape=", ".join(map(str, shape)),
        first=first,
        reading=_reading(data),
        resizing=crop if data.native_crop else resize + crop,
        outputs="\n".join(outputs),
    )


def _choosing_frames(encoder: VideoEncoder, window_seconds: float | None) -> str:
    reader = encoder.prepare.reader
    sampler, count = reader.sampler, reader.num_frames
    evenly = f"take frame floor((i + 0.5) * n / {count}) for each i from 0 to {count - 1}"
    if sampler.spread:
        text = f"Take {count} frames from the middles of as many equal parts of the clip."
    elif window_seconds and sampler.stretches and window_seconds * (sampler.rate or math.inf) < count:
        text = f"Of a clip's n frames, {evenly}."
    else:
        text = (
            f"Take {sampler.describe()} from the middle of the clip. If its n frames are too few for that, "
            f"{evenly if sampler.stretches else 'start at the first and repeat the last'}."
        )
    if window_seconds:
        text = f"Cut the video into clips of about {window_seconds:g} s, like those that it was fitted to. {text}"
    else:
        text += " For a longer video, average the outputs of clips from all along it."
    return f"{text} Turn each frame upright and make its pixels square. Then treat it as an image."


def _reading(data: DataSettings) -> str:
    bands = f"the bands {', '.join(map(str, data.bands))}, counted from 1" if data.bands else "all bands"
    if not data.high_precision:
        return f"Read {bands if data.bands else 'the image as red, green and blue'}, with values from 0 to 255."
    scale = "Divide integers of 8 or 16 bits by the largest value of their type."
    if data.intensity_window:
        scale = "Map {:g} to 0 and {:g} to 1, and clip to that range.".format(*data.intensity_window)
    return (
        f"Read {bands}. {scale} Then make 0 of all that stood for no data: NaN, the file's marker, or one like -9999."
    )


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
