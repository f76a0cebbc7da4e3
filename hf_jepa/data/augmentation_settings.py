"""The `objective.*` settings for data augmentation, which most methods share."""

from ..common.errors import UsageError
from ..common.settings import Settings, ShareRange, auto, setting
from .settings import DataSettings

SMALLEST_SHRUNK_SIDE = 128  # Smaller images are cheap, and are better resized once, as the export does it.


class AugmentationSettings(Settings):
    crop_scale: ShareRange = auto(
        (0.3, 1.0), "Range of the fraction of an image's area that a random crop keeps; `1 1` turns cropping off."
    )
    horizontal_flip: bool = auto(False, "Flip each image horizontally with probability 0.5.")
    color_distortion: float = auto(
        0.0, "Strength of colour jitter, which comes with random greyscale; 0 is off.", ge=0, le=2.5
    )
    grayscale_probability: float = auto(0.2, "Probability that colour jitter turns a view grey.", ge=0, le=1)
    gaussian_blur: bool = setting(False, "Apply Gaussian blur to each image with probability 0.5.")
    solarize: bool = setting(False, "Solarize each image (invert its bright values) with probability 0.2.")

    def resolve_views(self, image_size: int, data: DataSettings) -> None:
        """Choose the remaining "auto" augmentations and `data.shrink_to`. Call it once `crop_scale` is chosen."""
        self.fill(horizontal_flip=False, color_distortion=0.0, grayscale_probability=0.2)
        if not data.is_plain_rgb and (asked := self.changed(("color_distortion", "solarize"))):
            raise UsageError(f"objective.{asked[0]} needs 8-bit RGB images. Turn it off for this data.")
        if not data.native_crop:  # The smallest crop should still fill the model's input.
            data.fill(shrink_to=max(SMALLEST_SHRUNK_SIDE, round(image_size * max(2, self.crop_scale[0] ** -0.5))))

    def for_workers(self) -> "AugmentationSettings":
        """These keys alone, for a loader worker."""
        return AugmentationSettings(**{key: getattr(self, key) for key in AugmentationSettings.model_fields})
