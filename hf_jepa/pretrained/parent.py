"""The parent of a run: the pretrained model that it starts from, usually named by `model.init_from`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..backbones.backbone import TrainableBackbone
from ..common.errors import UsageError, first_line
from ..common.settings import Settings
from ..data.resizing import Resizing, crops_by_share
from ..hub.files import (
    CLIPS_KEY,
    JOINT_PROCESSOR_FILE,
    OBJECTIVE_KEY,
    PROCESSOR_FILE,
    TWO_VIEWS_KEY,
    VIDEO_PROCESSOR_FILE,
)
from ..hub.lineage import Lineage
from .kinds import trained_backbone
from .loading import read_json
from .model_kind import ParentModels
from .saved_model import SavedModel


@dataclass(frozen=True, kw_only=True)
class Parent(ParentModels):
    name: str
    lineage: Lineage
    objective: str | None  # the `objective.name` that trained it, if hf_jepa did
    had_two_views: bool
    clips: dict[str, Any]  # how its run read videos, if it did

    @classmethod
    def open(cls, name: str) -> "Parent":
        saved = SavedModel.find(name)
        name, config, kind = saved.name, saved.config, saved.kind
        if not kind.can_be_parent:
            raise UsageError(
                f"A run cannot start from {name}, which is of the model type {config['model_type']}. It can start "
                "from I-JEPA, V-JEPA 2, ViT, DINOv2, DINOv3, CLIP, SigLIP, ResNet, ConvNeXt and timm models, and from "
                "our exports other than a prior."
            )
        try:
            kind.check_parent(config)
            models = kind.load_parent(folder := saved.download(), config, name)
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, RuntimeError, ArithmeticError) as error:
            raise UsageError(f"Cannot start from {name}, because of its config: {first_line(error)}") from error
        is_video = kind.media(config) == "video"
        processor = models.processor | _processor_settings(folder, is_video, name)
        if not is_video:
            with suppress(UsageError):  # It has no processor. A file leaves out what is its class's default.
                processor |= SavedModel(str(folder), config, None).processor.to_dict()
        lineage = Lineage.read(folder, kind.model_class, saved.hub_id)
        parts: dict[str, Any] = vars(models) | {"processor": processor}
        objective, had_two_views = config.get(OBJECTIVE_KEY), config.get(TWO_VIEWS_KEY, False)
        return cls(
            **parts,
            name=name,
            lineage=lineage,
            objective=objective,
            had_two_views=had_two_views,
            clips=config.get(CLIPS_KEY, {}),
        )

    @property
    def may_be_whitened(self) -> bool:
        """Whether its own method whitens features. Any other parent's users rely on them as they are."""
        return self.objective == "lejepa" or self.had_two_views

    @property
    def backbone(self) -> TrainableBackbone:
        return trained_backbone(self.encoder)

    @property
    def image_size(self) -> int:
        """The resolution that its processor gives. DINOv2's table is for 518 px, and its processor crops 224."""
        size = self.processor.get("crop_size" if self.processor.get("do_center_crop") else "size")
        key = "shortest_edge" if crops_by_share(self.processor) else "height"
        side = size.get(key) if isinstance(size, dict) else size
        return self.backbone.input_size(side if isinstance(side, int) else None)

    @property
    def resizing(self) -> Resizing:
        return Resizing.of(self.processor)

    def impose(self, settings: Settings, section: str, values: dict[str, Any]) -> None:
        """Set the `values` that the parent's weights require, and raise if the user gave different ones."""
        settings.fill(**values)
        if others := [key for key, value in values.items() if getattr(settings, key) != value]:
            lines = [f"  {section}{key} is {getattr(settings, key)}, and there {values[key]}" for key in others]
            raise UsageError("\n".join([f"These settings do not fit {self.name}:", *lines, "Leave them out."]))


def _processor_settings(folder: Path, is_video: bool, title: str) -> dict[str, Any]:
    file, part = (VIDEO_PROCESSOR_FILE, "video_processor") if is_video else (PROCESSOR_FILE, "image_processor")
    if (folder / file).exists():
        return read_json(folder / file, title)
    joint = folder / JOINT_PROCESSOR_FILE
    return read_json(joint, title).get(part, {}) if joint.exists() else {}
