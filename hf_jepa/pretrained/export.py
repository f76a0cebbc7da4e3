"""Writing models so that plain transformers loads them."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from .. import models
from ..common.version import __version__
from ..data.resizing import Resizing
from ..data.settings import RECORDED_VIDEO_KEYS, DataSettings
from ..data.transforms import side_with_margin
from ..hub.files import (
    CLIPS_KEY,
    ENTRY_CODE,
    JOINT_PROCESSOR_FILE,
    OBJECTIVE_KEY,
    POOLED_CODE,
    POOLING_KEY,
    RUN_ID_KEY,
    VERSION_KEY,
    WEIGHTS_FILE,
)
from ..hub.usage import Readout
from .kinds import exported_kind, trained_backbone
from .loading import quietly
from .model_kind import PARENT_EXTRAS, ModelKind
from .processor import processor_for

ENTRY_TEXT = """\
# The code of this model. Every file is named here, because transformers 4 would fail on others before this check.
from transformers.utils.versions import require_version

require_version("transformers>=5.27", "This model's code needs it: pip install --upgrade transformers")

"""
VIDEO_TEXT_PROCESSOR = {
    "processor_class": "JepaVideoTextProcessor",
    "auto_map": {"AutoProcessor": "video_text_processor.JepaVideoTextProcessor"},
}


@dataclass(frozen=True)
class Export:
    """What a run saves: its models by subfolder, how their features are read, and how their pixels are."""

    models: dict[str, Any]
    readout: Readout
    data: DataSettings
    config_values: Mapping[str, Any] = field(default_factory=dict)  # the `Method`'s

    @property
    def kind(self) -> ModelKind:
        return exported_kind(self.models)

    def usage(self, name: str, is_classifier: bool) -> str:
        """Python code that uses the export. `name` is its place as a string literal."""
        return self.kind.usage(name, self.data, self.readout, is_classifier)

    def write(self, folder: Path, run_id: str, objective: str, is_trained: bool = True) -> None:
        """Save the models and their processor."""
        data, values = self.data, dict(self.config_values)
        if clips := self.readout.clips:
            reading = {key: value for key in RECORDED_VIDEO_KEYS if (value := getattr(data, key))}
            values[CLIPS_KEY] = {
                "num_frames": clips.num_frames,
                "time_pooling": clips.time_pooling,
                "stretches": clips.stretches,
                **reading,
            }
        if clips and clips.is_by_frame:  # It is saved as an image model, whose processor crops as clips were cropped.
            size, data = self.readout.image_size, data.model_copy(update={"media": "image", "intensity_window": None})
            data.resize_like(Resizing(side_with_margin(size) / size, interpolation="bilinear"))
        export_models(self.models, folder, run_id, objective, is_trained, self.readout, data, values)
        export_processor(folder, self.readout.image_size, data)


def export_models(
    by_subfolder: Mapping[str, Any],
    folder: Path,
    run_id: str,
    objective: str,
    is_trained: bool = True,
    readout: Readout | None = None,
    data: DataSettings | None = None,
    config_values: Mapping[str, Any] | None = None,
) -> None:
    """Save a run's models to `folder`: the main one as a stock class if one fits, the others as our own types.

    The main one has the key "". For I-JEPA its kind is a `VitKind`, which renames the weights for `IJepaModel`.
    """
    others, kind = dict(by_subfolder), exported_kind(by_subfolder)
    model, extras = others.pop(""), others.pop(PARENT_EXTRAS, None)
    pooling = readout.pooling if readout else "mean"
    if readout and model is model.base_model and not kind.takes_any_size:
        model = trained_backbone(model).at_size(readout.image_size)
    config, tensors = kind.export_like_parent(model, extras) if extras else kind.export(model, others, is_trained)
    config.update({RUN_ID_KEY: run_id, OBJECTIVE_KEY: objective, VERSION_KEY: __version__})
    config.update(dict(config_values or {}))
    if pooling != "mean" or hasattr(config, POOLING_KEY):
        config.update({POOLING_KEY: pooling})
    if readout and data:
        kind.record_pixels(config, readout.image_size, data)
    folder.mkdir(parents=True, exist_ok=True)
    if classes := kind.auto_classes(model):
        module = _export_code(kind.files, folder)
        config.auto_map = {auto_class: f"{module}.{name}" for auto_class, name in classes.items()}
    config.save_pretrained(folder)
    _save_tensors(tensors, folder / WEIGHTS_FILE)
    with quietly(warnings=True):
        for subfolder, model in others.items():
            model.save_pretrained(folder / subfolder)


def export_processor(folder: Path, image_size: int, data: DataSettings) -> None:
    processor_for(image_size, data).save_pretrained(folder)


def export_tokenizer(folder: Path, files: Mapping[str, str], is_video: bool) -> None:
    """Save the text tokenizer's files, and the config that joins it with the image or video processor."""
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    joint = VIDEO_TEXT_PROCESSOR if is_video else {"processor_class": "VisionTextDualEncoderProcessor"}
    (folder / JOINT_PROCESSOR_FILE).write_text(json.dumps(joint, indent=2) + "\n")


def _export_code(files: tuple[str, ...], folder: Path) -> str:
    """Copy a kind's remote code, so that it loads without hf_jepa. Returns the module that has its classes."""
    code = [name for name in files if name.endswith(".py") and name != ENTRY_CODE]
    for name in code or [POOLED_CODE]:  # A stock class gains only a pooled output.
        shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
    if code:
        (folder / ENTRY_CODE).write_text(ENTRY_TEXT + "".join(f"from .{Path(name).stem} import *\n" for name in code))
    return Path(ENTRY_CODE if code else POOLED_CODE).stem


def _save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Copied, because safetensors refuses the parts of one fused matrix.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
