"""Reading segmentation masks as class numbers. Their form is found over a whole set, and never image by image."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from ..common.errors import UsageError
from .decoding import decode, is_file, open_file
from .formats import HEADER_BYTES, UnreadableImage, check_pixels, format_of
from .metadata import orientation_of, upright
from .outlines import BACKGROUND, Outlines
from .pictures import open_picture
from .reading import as_unreadable
from .settings import OFF, DataSettings
from .table import Item

IGNORED = -1
USUAL_IGNORE_INDEX, MAX_CLASSES = 255, 255
COLOURED = 1 << 24  # is added to a packed colour, to tell it from a grey value
SMALL_VALUE = 32  # Below it, greys look alike, so they were meant as class numbers and not to be looked at.
WHITES = (255, 65535)
FEW_VALUES = 16  # With more, of which most lie only along edges, the masks have been smoothed.
MID_GREYS, MID_GREY_SHARE = range(32, 224), 0.2  # Areas of these are further classes, and not a soft edge.
FORMS = {
    "palette": "palette images, whose indices are the classes",
    "grey": "grey images, whose values are the classes",
    "binary": "black and white, with white as the object",
    "mixed": "of one object, which some store as 1 and others as 255",
    "soft": "black and white with soft edges, which are cut at 128",
    "colour": "colour images, with a class for each colour",
    "drawn": "drawn from the objects' outlines or boxes",
}


Form = Literal["palette", "grey", "binary", "mixed", "soft", "colour", "drawn"]


class StoredMask(NamedTuple):
    shades: np.ndarray  # (height, width): each pixel's grey value, or its packed colour
    indices: np.ndarray | None  # into its palette, if it has one
    is_lossy: bool

    @classmethod
    def read(cls, item: Item, max_pixels: int) -> "StoredMask":
        """Raises `UsageError` for a damaged mask, because leaving it out would change the score."""
        assert item.mask is not None
        try:
            with as_unreadable():
                stored = item.mask()
                if not isinstance(stored, list):
                    return cls._decode(stored, max_pixels)
                parts = [cls._decode(part, max_pixels) for part in stored]
                return cls(np.max([part.shades for part in parts], axis=0), None, any(part.is_lossy for part in parts))
        except UnreadableImage as error:
            raise UsageError(f"Cannot read the mask of {item.name}: {error}. Mend or remove that mask.") from error

    @classmethod
    def _decode(cls, stored: Any, max_pixels: int) -> "StoredMask":
        with ExitStack() as files:
            kind = indices = None
            if is_file(stored):
                kind = format_of((file := files.enter_context(open_file(stored))).read(HEADER_BYTES))
                picture = open_picture(file, kind) if kind and kind != "NPY" else None
                stored = picture if picture and picture.mode == "P" else stored
            if isinstance(stored, Image.Image) and stored.mode == "P":
                check_pixels(3 * stored.width * stored.height, max_pixels)
                indices = upright(np.array(stored), orientation_of(stored))
            return cls(_shades(np.asarray(decode(stored, max_pixels))), indices, kind == "JPEG")


@dataclass(frozen=True)
class MaskFormat:
    form: Form
    values: list[int]  # as they are stored, one for each class
    ignored: list[int]
    max_pixels: int

    @classmethod
    def find(cls, items: Sequence[Item], settings: DataSettings, marks_faults: bool = False) -> "MaskFormat":
        """Look at the masks of all `items`. Where they mark faults, no value is ignored unless the settings say so."""
        if any(isinstance(item.mask, Outlines) for item in items):
            return DrawnMasks.of(items, settings)
        shades_by_mask, indices_by_mask = list[dict[int, int]](), list[dict[int, int]]()
        pixels, in_areas = Counter[int](), Counter[int]()
        palette: set[tuple[int, int]] = set()
        have_palettes, is_lossy = True, False
        for item in items:
            mask = StoredMask.read(item, settings.max_pixels)
            shades_by_mask.append(_counts(mask.shades))
            pixels.update(shades_by_mask[-1])
            in_areas.update(_counts(_inside_areas(mask.shades)))
            have_palettes, is_lossy = have_palettes and mask.indices is not None, is_lossy or mask.is_lossy
            if mask.indices is not None:
                indices_by_mask.append(_counts(mask.indices))
                indices, places = np.unique(mask.indices, return_index=True)
                palette |= set(zip(indices.tolist(), mask.shades.ravel()[places].tolist(), strict=True))
            if len(pixels) > 2**16:
                break

        on_edges = {value for value in pixels if 2 * in_areas[value] < pixels[value]}
        is_smoothed = is_lossy or len(pixels) > max(FEW_VALUES, 2 * (len(pixels) - len(on_edges)))
        form: Form
        if len(pixels) <= 2 and max(pixels) in WHITES and pixels.keys() <= {0, *WHITES} and len(dict(palette)) <= 2:
            form, values = "binary", [0, max(pixels)]
        elif is_smoothed:
            _check_black_and_white(pixels, on_edges)
            form, values = "soft", [0, 255]
        elif have_palettes and len(dict(palette)) == len(palette):  # An optimiser gives each file a palette of its own.
            form, values = "palette", sorted(dict(palette))
        else:
            form, values = "colour" if max(pixels) >= COLOURED else "grey", sorted(pixels)

        by_mask = indices_by_mask if form == "palette" else shades_by_mask
        if settings.ignore_index or marks_faults:
            by_shade = {shade: index for index, shade in palette} if form == "palette" else None
            asked = [_value_of(text, by_shade) for text in settings.ignore_index if text != OFF]
            ignored = [value for value in values if value in asked]
        elif form == "grey" and values == [0, 1, 255] and not any(1 in own and 255 in own for own in by_mask):
            form, values, ignored = "mixed", [0, 1], []
        else:
            ignored = [USUAL_IGNORE_INDEX] if form in ("palette", "grey") and _is_unlabelled(values, by_mask) else []
        if len(values) - len(ignored) > MAX_CLASSES:
            raise UsageError(
                f"The masks have {len(values):,} different values, and {MAX_CLASSES} classes is the limit."
            )
        return cls(form, [value for value in values if value not in ignored], ignored, settings.max_pixels)

    @property
    def names(self) -> list[str]:
        return ["background", "object"] if self._is_binary and not self.ignored else list(map(self._name, self.values))

    @property
    def written_values(self) -> list[int]:
        """The value of each class in a mask that we write: its own, if all fit in a byte, and otherwise its number."""
        return self.values if 0 <= min(self.values) <= max(self.values) <= 255 else list(range(len(self.values)))

    def describe(self) -> str:
        text = f"{FORMS[self.form]}; {len(self.values)} classes"
        if not self.ignored:
            return f"{text}, and every pixel is scored"
        return f"{text}, and {' and '.join(map(self._name, self.ignored))} is not scored (see --data.ignore_index)"

    def read(self, item: Item) -> np.ndarray:
        """Return each pixel's class number or `IGNORED`, as (height, width)."""
        mask = StoredMask.read(item, self.max_pixels)
        stored = mask.indices if self.form == "palette" and mask.indices is not None else mask.shades
        stored = 255 * (stored >= 128) if self.form == "soft" else stored
        stored = stored.clip(max=1) if self.form == "mixed" else stored
        numbers = np.searchsorted(self.values, stored).clip(max=len(self.values) - 1)
        return np.where(np.array(self.values)[numbers] == stored, numbers, IGNORED)

    @property
    def _is_binary(self) -> bool:
        return self.form in ("binary", "mixed", "soft")

    def _name(self, value: int) -> str:
        return (
            f"#{value - COLOURED if value >= COLOURED else value * 0x010101:06x}"
            if self.form == "colour"
            else str(value)
        )


@dataclass(frozen=True)
class DrawnMasks(MaskFormat):
    """Masks from annotation files. Their classes are matched by name, since each file may number them anew."""

    classes: list[str]

    @classmethod
    def of(cls, items: Sequence[Item], settings: DataSettings) -> "DrawnMasks":
        masks = [item.mask for item in items if isinstance(item.mask, Outlines)]
        if len(masks) < len(items):
            raise UsageError("Some masks are images, and others are in annotation files. Give all in one form.")
        if set(settings.ignore_index) - {OFF}:
            raise UsageError("data.ignore_index is for images of masks, and these are drawn from annotation files.")
        classes = [BACKGROUND, *sorted({name for mask in masks for name in mask.names} - {BACKGROUND})]
        if len(classes) > MAX_CLASSES:
            raise UsageError(f"The objects have {len(classes):,} classes, and {MAX_CLASSES} is the limit for masks.")
        return cls("drawn", list(range(len(classes))), [], settings.max_pixels, classes)

    @property
    def names(self) -> list[str]:
        return self.classes

    def read(self, item: Item) -> np.ndarray:
        assert isinstance(item.mask, Outlines)
        try:
            with as_unreadable():
                height, width = item.mask.shape or decode(item.fetch(), self.max_pixels).shape[:2]
                check_pixels(height * width, self.max_pixels)
                return item.mask.draw(height, width, self.classes)
        except UnreadableImage as error:
            raise UsageError(f"Cannot draw the mask of {item.name}: {error}. Mend its annotation.") from error


def check_fit(item: Item, image_shape: Sequence[int], mask_shape: Sequence[int]) -> None:
    """A mask may have another size than its image, but not another shape."""
    (height, width), (rows, columns) = image_shape[-2:], mask_shape
    if abs(height * columns - width * rows) > 0.02 * height * columns + max(height, width):
        raise UsageError(
            f"{item.name} is {width} x {height} pixels, and its mask {columns} x {rows}. If the photograph is stored "
            "turned, save both upright."
        )


def _is_unlabelled(values: list[int], by_mask: list[dict[int, int]]) -> bool:
    """Whether 255 stands for no label. It does beside class numbers, and not beside greys such as 128."""
    others = [value for value in values if value != USUAL_IGNORE_INDEX]
    if not 2 <= len(others) < len(values) or max(others) > USUAL_IGNORE_INDEX:
        return False
    if max(others) >= SMALL_VALUE and min(np.diff(others)) > 1:
        return False
    holders = [own for own in by_mask if USUAL_IGNORE_INDEX in own]
    share = sum(own[USUAL_IGNORE_INDEX] for own in holders) / sum(sum(own.values()) for own in by_mask)
    if share > 0.5 or all(own.keys() <= {0, USUAL_IGNORE_INDEX} for own in holders):
        raise UsageError(
            f"In the masks, 255 covers {share:.0%} of the pixels, and may be a class or mean unlabelled. Say which: "
            f"--data.ignore_index {OFF} or --data.ignore_index 255."
        )
    return True


def _shades(pixels: np.ndarray) -> np.ndarray:
    """Reduce `pixels` (height, width, channels) to one whole number each."""
    if pixels.shape[-1] not in (1, 3) or (pixels != pixels.astype(np.int64)).any():
        raise UnreadableImage("it must hold whole numbers, in one channel or three")
    pixels = pixels.astype(np.int64)
    if pixels.shape[-1] == 1:
        return pixels[..., 0]
    red, green, blue = pixels.transpose(2, 0, 1)
    return np.where((red == green) & (green == blue), red, COLOURED + (red << 16 | green << 8 | blue))


def _inside_areas(shades: np.ndarray) -> np.ndarray:
    """The pixels that equal their neighbours to the right and below."""
    inner = shades[:-1, :-1]
    return inner[(inner == shades[1:, :-1]) & (inner == shades[:-1, 1:])]


def _counts(values: np.ndarray) -> dict[int, int]:
    return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))


def _check_black_and_white(pixels: Counter[int], on_edges: set[int]) -> None:
    greys = sum(pixels[value] for value in MID_GREYS if value not in on_edges)
    whites = sum(count for value, count in pixels.items() if value >= MID_GREYS.stop)
    if max(pixels) > 255 or not whites or greys > MID_GREY_SHARE * whites:
        raise UsageError(
            f"The masks have {len(pixels):,} different values, as if they were smoothed or saved as JPEG. Only black "
            "and white masks survive that. Save them as PNG, and resize them by nearest neighbour."
        )


def _value_of(text: str, index_of_shade: dict[int, int] | None) -> int | None:
    """The stored value that a number or a colour stands for. `index_of_shade` is for masks with a palette."""
    if not text.startswith("#"):
        return int(text)
    shade = int(_shades(np.array(list(bytes.fromhex(text[1:]))).reshape(1, 1, 3))[0, 0])
    return shade if index_of_shade is None else index_of_shade.get(shade)
