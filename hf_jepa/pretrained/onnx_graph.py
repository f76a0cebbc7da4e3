"""Writing an encoder or classifier as an ONNX graph, and checking that graph. Its libraries are optional."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..common.errors import JepaError, UsageError, first_line
from ..data.settings import DataSettings
from ..data.transforms import evaluation_view
from ..data.whole_view import WholeView
from ..models.time_pooling import by_frame
from .encoder import Encoder, features_of, pixel_dtype
from .video_encoder import VideoEncoder

INPUT, METADATA_KEY = "pixel_values", "hf_jepa"
LIBRARIES = ("onnx", "onnxruntime", "onnxscript")
OPSET = 18
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3)  # They differ, which shows that the batch size is free.


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, LIBRARIES)):
        raise UsageError(f"ONNX needs the onnx extra of hf_jepa: pip install {' '.join(LIBRARIES)}")


class Graph(nn.Module):
    """Goes from resized images to all outputs in one pass. `classifier` is the model that holds the encoder, if any."""

    def __init__(self, encoder: Encoder, pooling: str, classifier: Any = None) -> None:
        super().__init__()
        self.encoder, self.pooling, self.is_classifier = encoder, pooling, classifier is not None
        self.model = classifier or encoder.dual or encoder.backbone.model
        self.pixel_map = encoder.pixel_map(encoder.prepare.reader.settings, "The model")
        self.output_names = [*(["logits"] if self.is_classifier else []), "embedding", "last_hidden_state"]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.outputs(self.pixel_map(images))

    def outputs(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        backbone, seen = self.encoder.backbone, list[Any]()
        with backbone.model.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            if self.is_classifier:
                logits = self.model(pixel_values, **backbone.options(pixel_values, self.pooling)).logits
                first = [logits, backbone.pool(seen[0], pixel_values, self.pooling)]
            elif self.pooling == "aligned":
                first = [self.model.embed_pixels(pixel_values)]
            else:
                first = [backbone.features(pixel_values, self.pooling)]
        return *first, seen[0].last_hidden_state

    @torch.no_grad()
    def examples(self, count: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Make up images, and return them as the graph takes them, with what the model and its processor give."""
        prepare, size = self.encoder.prepare, self.encoder.image_size
        images = _made_up_images(count, prepare.reader.settings, (prepare.resizing.side_for(size),) * 2)
        expected = self.outputs(torch.stack(list(map(prepare, images))))
        views = torch.stack([evaluation_view(image, size, prepare.resizing) for image in images])
        return views, dict(zip(self.output_names, expected, strict=True))

    def facts(self) -> dict[str, Any]:
        """What a program must know to prepare the input and read the outputs. The graph's metadata has it as JSON."""
        resizing = self.encoder.prepare.resizing
        facts = {"side": resizing.side_for(self.encoder.image_size), "squashes": resizing.squashes}
        return facts | {"interpolation": resizing.interpolation} | self._labels()

    def _labels(self) -> dict[str, Any]:
        return (
            {"labels": [name for _, name in sorted(self.model.config.id2label.items())]} if self.is_classifier else {}
        )

    def free_axes(self) -> dict[int, Any]:
        """The axes of the input that may have any size."""
        return {0: "batch"}

    def write(self, path: Path) -> None:
        """Write the graph. Weights of over 2 GB go into a second file, whose name adds `.data`."""
        views, _ = self.examples(TRACED_BATCH)
        try:
            with _without_warnings(), torch.no_grad():
                program = torch.onnx.export(
                    self.eval(),
                    (views,),
                    input_names=[INPUT],
                    output_names=[f"output.{name}" for name in self.output_names],
                    dynamic_shapes=(self.free_axes(),),
                    opset_version=OPSET,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise JepaError(f"torch cannot write this model as ONNX: {first_line(error.__cause__ or error)}") from error
        assert program is not None
        graph = program.model.graph
        for node in graph.all_nodes():
            node.metadata_props.clear()  # Its stack trace names folders of this machine.
        for value in [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]:
            if value.name in self.output_names:  # torch names each after its operation, and one is `embedding`.
                value.name = f"inner.{value.name}"
        for value, name in zip(graph.outputs, self.output_names, strict=True):
            value.name = name
        program.model.metadata_props[METADATA_KEY] = json.dumps(self.facts())
        program.save(path)

    def differences(self, path: Path) -> dict[str, tuple[float, float]]:
        """Run the written graph. Returns each output's largest difference from torch, and its largest value."""
        import onnxruntime

        try:
            session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            examples = list(map(self.examples, CHECKED_BATCHES))
            found = [session.run(self.output_names, {INPUT: views.numpy()}) for views, _ in examples]
        except Exception as error:  # Its errors have no common class.
            raise JepaError(f"ONNX Runtime cannot run this model's graph: {first_line(error)}") from error
        differences = {}
        for name, parts in zip(self.output_names, zip(*found, strict=True), strict=True):
            expected = torch.cat([outputs[name].flatten() for _, outputs in examples]).numpy()
            gaps = np.abs(np.concatenate(parts, axis=None) - expected)
            differences[name] = float(gaps.max()), float(np.abs(expected).max())
        return differences


class ClipGraph(Graph):
    """The same for clips (batch, frames, 3, size, size). A classifier's `embedding` is what its last layer reads."""

    encoder: VideoEncoder

    def __init__(self, encoder: VideoEncoder, pooling: str, classifier: Any = None) -> None:
        super().__init__(encoder, pooling, classifier)
        self.output_names.remove("last_hidden_state")

    def facts(self) -> dict[str, Any]:
        return self._labels()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.outputs(by_frame(self.pixel_map, images))

    def outputs(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        encoder, seen = self.encoder, list[Tensor]()
        if not self.is_classifier:
            return (features_of(encoder.dual, encoder.backbone, pixel_values, self.pooling, encoder.time_pooling),)
        with self.model.classifier.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return self.model(pixel_values).logits, seen[0]

    @torch.no_grad()
    def examples(self, count: int) -> tuple[Tensor, dict[str, Tensor]]:
        reader = self.encoder.prepare.reader
        noise = torch.rand(count, reader.num_frames, 3, 8, 8, generator=torch.Generator().manual_seed(count))
        clips = (255 * by_frame(lambda frames: F.interpolate(frames, reader.image_size, mode="bilinear"), noise)).byte()
        return clips, dict(zip(self.output_names, self(clips), strict=True))


class HeadGraph(Graph):
    """The same for a `head` on the patch features of images that are in a `view`. It names its own outputs."""

    def __init__(self, encoder: Encoder, head: Any, view: WholeView) -> None:
        super().__init__(replace(encoder, backbone=replace(encoder.backbone, is_resized=True)), "dense")
        self.head, self.view, self.output_names = head, view, list(head.output_names)

    def facts(self) -> dict[str, Any]:
        return self.head.facts() | asdict(self.view)

    def free_axes(self) -> dict[int, Any]:
        if self.view.shape:
            return super().free_axes()
        rows, columns = (self.view.stride * torch.export.Dim(name) for name in ("rows", "columns"))
        return {0: torch.export.Dim("batch"), 2: rows, 3: columns}

    def outputs(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        return self.head(self.encoder.backbone.features(pixel_values, "dense"))

    @torch.no_grad()
    def examples(self, count: int) -> tuple[Tensor, dict[str, Tensor]]:
        shape = self.view.shape_for(2 * count, 3)  # Where shapes are free, the traced and the checked ones differ.
        images = _made_up_images(count, self.encoder.prepare.reader.settings, shape)
        return images, dict(zip(self.output_names, self(images), strict=True))


def _made_up_images(count: int, data: DataSettings, shape: tuple[int, int]) -> Tensor:
    noise = torch.rand(count, data.num_channels, 8, 8, generator=torch.Generator().manual_seed(count))
    images = F.interpolate(noise, shape, mode="bilinear")
    if not data.high_precision:
        return (255 * images).to(pixel_dtype(data))
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (data.image_mean, data.image_std))
    return mean + std * (4 * images - 2)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The exporter warns about its own workings, on which a user cannot act."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
