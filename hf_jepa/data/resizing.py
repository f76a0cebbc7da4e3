"""The rule by which a model's image processor brings a picture to the model's size."""

from collections.abc import Mapping
from typing import Any, NamedTuple

BILINEAR, BICUBIC = 2, 3  # Pillow's numbers, which processors store as `resample`
SMALLEST_UNCROPPED_SIDE = 384  # From this size on, ConvNeXt's processor squashes the whole picture.


class Resizing(NamedTuple):
    """The picture is resized to `zoom` times the model's size, and its centre is cropped."""

    zoom: float = 1.0
    squashes: bool = False  # whether both sides are resized to that length, and not only the shorter
    interpolation: str = "bicubic"

    @classmethod
    def of(cls, processor: Mapping[str, Any]) -> "Resizing":
        """Read the rule from the settings of an image processor, with its defaults filled in."""
        size, crop = (each if isinstance(each := processor.get(key), dict) else {} for key in ("size", "crop_size"))
        side = size.get("shortest_edge") or size.get("height")
        if not (side and processor.get("do_resize")):
            return cls()
        zoom = side / crop["height"] if processor.get("do_center_crop") and crop.get("height") else 1.0
        interpolation = "bilinear" if processor.get("resample") == BILINEAR else "bicubic"
        if crops_by_share(processor):
            is_cropped = side < SMALLEST_UNCROPPED_SIDE
            zoom = int(side / processor["crop_pct"]) / side if is_cropped else 1.0
            return cls(max(1.0, zoom), not is_cropped, interpolation)
        return cls(max(1.0, zoom), not size.get("shortest_edge"), interpolation)

    def side_for(self, image_size: int) -> int:
        return round(self.zoom * image_size)

    def processor_settings(self, image_size: int) -> dict[str, Any]:
        """The inverse of `of`, for a model of this size."""
        side = self.side_for(image_size)
        return {
            "size": {"height": side, "width": side} if self.squashes else {"shortest_edge": side},
            "resample": BILINEAR if self.interpolation == "bilinear" else BICUBIC,
        }


def crops_by_share(processor: Mapping[str, Any]) -> bool:
    """Whether a processor's `size` is that of its crop, as in the one of ConvNeXt and ResNet."""
    return bool(processor.get("crop_pct")) and not processor.get("do_center_crop")


PLAIN_RESIZING = Resizing()
