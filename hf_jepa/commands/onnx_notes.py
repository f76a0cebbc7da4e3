"""The notes beside an ONNX graph: how to prepare its input, and what its outputs mean."""

import json
import math

from ..data.resizing import Resizing
from ..data.settings import DataSettings
from ..data.transforms import side_with_margin
from ..data.whole_view import MAX_ASPECT
from ..evaluation.dense.anomalies import Detector
from ..hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from ..pretrained.onnx_graph import INPUT, Graph, HeadGraph
from ..pretrained.video_encoder import VideoEncoder

UPRIGHT = "Turn the image upright, by its EXIF orientation."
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


def notes_on(name: str, graph: Graph, window_seconds: float | None) -> str:
    if isinstance(graph, HeadGraph):
        return _notes_on_head(name, graph)
    prepare, size = graph.encoder.prepare, graph.encoder.image_size
    data, resizing, side = prepare.reader.settings, prepare.resizing, prepare.resizing.side_for(size)
    shape, first = [data.num_channels, size, size], UPRIGHT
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
        labels = graph.facts()["labels"]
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


def _notes_on_head(name: str, graph: HeadGraph) -> str:
    data, view, head = graph.encoder.prepare.reader.settings, graph.view, graph.head
    if view.shape:
        height, width = map(str, view.shape)
        grid = ", ".join(map(str, graph.examples(1)[1][head.output_names[-1]].shape[-2:]))
        resizing = f"Resize all of it to {height} rows and {width} columns"
    else:
        height, width, grid = "height", "width", "rows, columns"
        resizing = (
            f"Multiply both its sides by {view.side} / max(min(height, width), sqrt(height * width / "
            f"{view.max_aspect:g})), and round each to a multiple of {view.stride}, from {view.stride} to "
            f"{MAX_ASPECT**2 * view.side}. Resize all of it to that shape"
        )
    if isinstance(head, Detector):
        outputs = [
            f"- `score` (batch,): how odd the image is. Above {head.threshold:.6f}, it is an anomaly.",
            f"- `distances` (batch, {grid}): how odd each patch is, on the same scale.",
        ]
    else:
        classes = json.dumps(list(zip(head.mask_values, head.names, strict=True)), ensure_ascii=False)
        outputs = [
            f"- `logits` (batch, {len(head.names)}, {grid}): a score for each class at each patch. For a mask, resize "
            "them to the image's own size with bilinear interpolation, and take the highest.",
            "\nThese are the classes, each after its value in the masks that `hf-jepa segment` writes:\n",
            f"    {classes}",
        ]
    return NOTES.format(
        name=name,
        input=INPUT,
        dtype="float32" if data.high_precision else "uint8",
        shape=f"{data.num_channels}, {height}, {width}",
        first=UPRIGHT,
        reading=_reading(data),
        resizing=f"{resizing}, with antialiased bicubic interpolation.",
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
