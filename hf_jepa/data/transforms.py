"""Image and video transforms: a centre crop for evaluation, and random augmentations for training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from .augmentation_settings import AugmentationSettings
from .resizing import PLAIN_RESIZING, Resizing
from .rng import Draws

CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
STRIP_ASPECT = 64  # An image that is more times longer than wide is a strip.
KEPT_ASPECT = 8  # leaves the resizing filter all the neighbours of the central square

Drafts = dict[str, Tensor]  # cropped "pixels", and a row of parameters for each of their other augmentations
JITTER_CHANCE, BLUR_CHANCE, SOLARIZE_CHANCE = 0.8, 0.5, 0.2
BLUR_SIGMA = (0.1, 2.0)
BLUR_RADIUS = math.ceil(3 * BLUR_SIGMA[1])
# To luma and two axes of chroma, in whose plane hue is an angle and saturation a length
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def evaluation_view(image: Tensor, size: int, resizing: Resizing = PLAIN_RESIZING) -> Tensor:
    """Resize an image and crop its central `size` x `size` pixels, as the exported processor does."""
    if image.ndim == 4:
        return clip_views(image, size, 1)[0]
    side, mode = resizing.side_for(size), InterpolationMode(resizing.interpolation)
    if resizing.squashes:
        image = TF.resize(image, [side, side], mode)
    elif min(image.shape[-2:]) != side:
        image = TF.resize(without_far_ends(image, side), [side], mode)
    top, left = (image.shape[-2] - size) // 2, (image.shape[-1] - size) // 2
    return image[..., top : top + size, left : left + size]


def clip_views(clip: Tensor, size: int, crops: int) -> list[Tensor]:
    """Crop a clip at the centre, with the stock video processor's margin, or `crops` times along the long side."""
    short_side = side_with_margin(size) if crops == 1 else size
    if crops > 1 and _is_thin_strip(clip, size):
        return [TF.resize(square, [size]) for square in _squares(clip, min(clip.shape[-2:]), crops)]
    if min(clip.shape[-2:]) != short_side:
        clip = TF.resize(without_far_ends(clip, short_side), [short_side])
    return _squares(clip, size, crops)


def side_with_margin(size: int) -> int:
    """The short side to which the stock video processor resizes frames before it crops `size`."""
    return int(size * 256 / 224)


def without_far_ends(image: Tensor, size: int) -> Tensor:
    """Cut a thin strip down to its middle, before it is enlarged to `size` and cropped. Other images are unchanged.

    Enlarged whole, a strip can take gigabytes, of which the crop keeps one square.
    """
    if not _is_thin_strip(image, size):
        return image
    height, width = image.shape[-2:]
    top, left = (max(0, side - KEPT_ASPECT * min(height, width)) // 2 for side in (height, width))
    return image[..., top : height - top, left : width - left]


def _is_thin_strip(image: Tensor, size: int) -> bool:
    short, long = sorted(image.shape[-2:])
    return short < size and long > STRIP_ASPECT * short


def _squares(clip: Tensor, size: int, crops: int) -> list[Tensor]:
    spare = np.array(clip.shape[-2:]) - size
    corners = [spare // 2] if crops == 1 else [crop * (spare // (crops - 1)) for crop in range(crops)]
    return [clip[..., top : top + size, left : left + size] for top, left in corners]


@dataclass(frozen=True)
class Augmentation:
    """Random augmentations. torchvision's own would use the global generator, and so differ between workers."""

    size: int
    settings: AugmentationSettings

    def __call__(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        """Augment each image once, giving (batch, channels, size, size). A clip's frames share one augmentation."""
        return finished(self.drafts(images, draws))

    def drafts(self, images: Sequence[Tensor], draws: Draws) -> Drafts:
        """Crop each image, and draw the rest of its augmentation, which a device applies far faster than a worker."""
        settings = self.settings
        if settings.crop_scale[0] < 1:
            boxes = crop_boxes([image.shape[-2:] for image in images], settings.crop_scale, draws)
            crops = list(map(self._resized, images, boxes.tolist()))
        else:
            crops = [evaluation_view(image, self.size) for image in images]
        # Images are decoded with their channels last, and are copied fastest in that order.
        pixels = torch.stack([crop.movedim(-3, -1) for crop in crops]).movedim(-1, -3)
        drafts = {"pixels": pixels}
        if settings.horizontal_flip:
            drafts["mirrored"] = torch.from_numpy(draws.uniform() < 0.5)
        if settings.color_distortion:
            strength, grey_chance = settings.color_distortion, settings.grayscale_probability
            drafts["colour_maps"] = colour_maps(pixels, strength, grey_chance, draws.uniform(6))
        if settings.gaussian_blur:
            drafts["blur_kernels"] = blur_kernels(self.size, draws.uniform(2))
        if settings.solarize:
            drafts["solarized"] = torch.from_numpy(draws.uniform() < SOLARIZE_CHANCE)
        return drafts

    def _resized(self, image: Tensor, box: list[int]) -> Tensor:
        top, left, rows, columns = box
        crop = image[..., top : top + rows, left : left + columns]
        # After a plain `crop[None]`, torch would miss that the channels are last, and take up to twice as long.
        frames = crop if crop.ndim == 4 else crop.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        # For a small image, torchvision's wrapper takes longer than the resizing.
        view = F.interpolate(frames, self.size, mode="bilinear", antialias=True)
        return view if crop.ndim == 4 else view[0]


def finished(drafts: Drafts) -> Tensor:
    """Apply the flips and colours of `drafts` to their pixels, on any device."""
    views = drafts["pixels"].contiguous()
    if "mirrored" in drafts:
        views = views.flip(-1).where(drafts["mirrored"].view(-1, *[1] * (views.ndim - 1)), views)
    for name, apply in COLOUR_STEPS.items():
        views = apply(views, drafts[name]) if name in drafts else views
    return views


def joined(views: Sequence[Drafts]) -> Drafts:
    """Make one batch of several, with the pixels still in their stored order."""
    pixels = torch.cat([view["pixels"].movedim(-3, -1) for view in views]).movedim(-1, -3)
    return {name: pixels if name == "pixels" else torch.cat([view[name] for view in views]) for name in views[0]}


def as_frames(drafts: Drafts) -> Drafts:
    """Make an image of each frame in the drafts of clips."""
    frames = drafts["pixels"].shape[1]
    each_frame = {name: values.repeat_interleave(frames, dim=0) for name, values in drafts.items() if name != "pixels"}
    return each_frame | {"pixels": drafts["pixels"].flatten(0, 1)}


def patches_of(drafts: Drafts, cells: np.ndarray, patch_size: int) -> Drafts:
    """Cut unblurred `drafts` down to what will be the `cells` (batch, kept), as (batch, kept, channels, size, size)."""
    pixels = drafts["pixels"].movedim(1, -1).numpy()
    side = pixels.shape[1] // patch_size
    rows, columns = np.divmod(cells, side)
    if "mirrored" in drafts:
        columns = np.where(drafts["mirrored"].numpy()[:, None], side - 1 - columns, columns)
    grid = pixels.reshape(len(pixels), side, patch_size, side, patch_size, -1)
    return drafts | {"pixels": torch.from_numpy(grid[np.arange(len(grid))[:, None], rows, :, columns]).movedim(-1, 2)}


def crop_boxes(shapes: Sequence[Sequence[int]], scale: tuple[float, float], draws: Draws) -> np.ndarray:
    """Top, left, rows and columns (batch, 4) of a random crop in images of `shapes`."""
    uniform, sides = draws.uniform(CROP_ATTEMPTS + 1, 2), np.array(shapes)
    area = sides.prod(axis=1, keepdims=True) * np.interp(uniform[:, 1:, 0], (0, 1), scale)
    aspect = np.exp(np.interp(uniform[:, 1:, 1], (0, 1), np.log(CROP_ASPECT)))
    attempts = np.sqrt(np.stack([area / aspect, area * aspect], axis=-1)).round()
    # If none fits a long, thin image, the largest crop of an allowed shape does.
    largest = np.minimum(sides, np.round(sides[:, ::-1] * (1 / CROP_ASPECT[0], CROP_ASPECT[1])))
    attempts = np.concatenate([attempts, largest[:, None]], axis=1)
    first_fit = ((attempts > 0) & (attempts <= sides[:, None])).all(axis=-1).argmax(axis=1)
    sizes = attempts[np.arange(len(sides)), first_fit]
    return np.concatenate([uniform[:, 0] * (sides - sizes + 1), sizes], axis=1).astype(np.int64)


class Normalize(nn.Module):
    """Turns images into normalised `pixel_values` on the device, so that batches can be sent as uint8, not float32."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (TF.to_dtype(images, torch.float32, scale=True) - self.mean) / self.std


# Colour jitter, blur and solarization work on a whole batch of views (batch, ..., channels, height, width). Each has
# two halves: one turns random numbers in [0, 1) into parameters, and one applies those on any device.


def colour_maps(views: Tensor, strength: float, grey_chance: float, uniform: np.ndarray) -> Tensor:
    """Make an affine map of the colours (batch, 3, 4) for each of the 8-bit `views`, from `uniform` (batch, 6).

    It jitters brightness, contrast, saturation and hue, and may turn the view grey.
    """
    amounts = strength * (2 * uniform[:, 2:].T - 1) * (uniform[:, 0] < JITTER_CHANCE)
    brightness, contrast, saturation = np.maximum(0, 1 + 0.8 * amounts[:3])
    chroma = saturation * (uniform[:, 1] >= grey_chance) * np.exp(2j * math.pi * 0.2 * amounts[3])
    turns = np.zeros((len(views), 3, 3))
    turns[:, 0, 0] = 1
    turns[:, 1:, 1:] = np.moveaxis(np.array([[chroma.real, -chroma.imag], [chroma.imag, chroma.real]]), -1, 0)
    maps = np.empty((len(views), 3, 4), np.float32)
    maps[..., :3] = np.linalg.inv(YIQ) @ turns @ YIQ * (brightness * contrast)[:, None, None]
    # Adding up rows in a narrow type first is several times as fast as a plain mean.
    totals = views.numpy().sum(axis=-2, dtype=np.uint16 if views.shape[-2] <= 256 else np.uint32)
    maps[..., 3] = (totals.reshape(len(views), -1).mean(axis=1) / views.shape[-2] * brightness * (1 - contrast))[
        :, None
    ]
    return torch.from_numpy(maps)


def recoloured(views: Tensor, maps: Tensor) -> Tensor:
    planes = views.contiguous().view(len(views), -1, 3, views.shape[-2] * views.shape[-1]).float()
    *columns, result = maps[:, None, :, :, None].unbind(3)
    for column, plane in zip(columns, planes.split(1, dim=2), strict=True):
        result = result.addcmul(column, plane)
    return result.round_().clamp_(0, 255).byte().view(views.shape)


def blur_kernels(size: int, uniform: np.ndarray) -> Tensor:
    """Make a Gaussian kernel (batch, taps) for views of `size` px from `uniform` (batch, 2). Half change nothing."""
    sigma, most = np.interp(uniform[:, 1:], (0, 1), BLUR_SIGMA), min(BLUR_RADIUS, size - 1)
    radius, taps = np.ceil(3 * sigma) * (uniform[:, :1] < BLUR_CHANCE), np.arange(-most, most + 1)
    kernels = np.exp(-((taps / sigma) ** 2) / 2) * (abs(taps) <= radius)
    return torch.from_numpy(kernels / kernels.sum(axis=1, keepdims=True)).float()


def blurred(views: Tensor, kernels: Tensor) -> Tensor:
    planes = F.pad(views.float().reshape(1, -1, *views.shape[-2:]), [kernels.shape[1] // 2] * 4, mode="reflect")
    count = planes.shape[1]
    across = kernels[:, None].expand(-1, count // len(kernels), -1).reshape(count, 1, 1, -1)
    with torch.autocast(views.device.type, enabled=False):
        result = F.conv2d(F.conv2d(planes, across, groups=count), across.mT, groups=count).reshape(views.shape)
    return result if views.is_floating_point() else result.round_().byte()


def solarized(views: Tensor, chosen: Tensor) -> Tensor:
    """Invert the bright values of the `chosen` (batch,) among 8-bit `views`."""
    return views.where(~chosen.view(-1, *[1] * (views.ndim - 1)) | (views < 128), 255 - views)


COLOUR_STEPS = {"colour_maps": recoloured, "blur_kernels": blurred, "solarized": solarized}
