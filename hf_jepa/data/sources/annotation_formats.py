"""Reading the objects in COCO, YOLO and Pascal VOC files. A file that is damaged raises `UsageError`."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from ...common.errors import UsageError, first_line
from ..outlines import Outline, Outlines
from .columns import class_name

MAX_COCO_BYTES = 2**29
PACKED_RUNS = re.compile("[0-o]*[0-O]")
LARGEST_SHARE = 1.5  # An object may stick out of its image, but larger numbers are pixels.


class YoloClasses(NamedTuple):
    """What a YOLO data set says of all its files."""

    names: Mapping[int, str] = {}  # Without any, a class is named by its number.
    has_keypoints: bool = False  # They follow each box, and would look like a polygon.


def holds_coco_objects(text: str) -> bool:
    """Whether a JSON text has COCO's boxes or outlines, and not only its captions."""
    has_lists = all(f'"{key}"' in text for key in ("images", "annotations", "categories"))
    return has_lists and ('"category_id"' in text or '"caption"' not in text)


def read_coco(text: str, file: object) -> list[tuple[str, Outlines]]:
    """The path of each image that the file lists, with its objects."""
    with _reading(file, "COCO"):
        whole = json.loads(text)
        names = {each["id"]: _name(each["name"]) for each in whole["categories"]}
        shapes = {image["id"]: _shape(image.get("height"), image.get("width")) for image in whole["images"]}
        if len(shapes) < len(whole["images"]):
            raise ValueError("two images have the same id")
        objects: dict[Any, list[Outline]] = {id: [] for id in shapes}
        for each in whole["annotations"]:
            for key, known in (("image_id", shapes), ("category_id", names)):
                if each[key] not in known:
                    raise ValueError(f"an annotation has the {key} {each[key]!r}, which the file does not list")
            objects[each["image_id"]].append(_coco_object(each, names[each["category_id"]], shapes[each["image_id"]]))
        return [
            (image["file_name"].replace("\\", "/"), Outlines(objects[image["id"]], shapes[image["id"]]))
            for image in whole["images"]
        ]


def _coco_object(annotation: dict[str, Any], name: str, shape: tuple[int, int] | None) -> Outline:
    drawn = annotation.get("segmentation") or []
    if isinstance(drawn, dict):
        counts, size = drawn["counts"], tuple(drawn["size"])
        if isinstance(counts, list):
            is_whole = sum(counts) == math.prod(size) and min(counts) >= 0
        else:
            is_whole = bool(PACKED_RUNS.fullmatch(counts))
        if size != shape or not is_whole:
            raise ValueError(f"the run lengths of annotation {annotation.get('id')} do not fit its image")
        return Outline(name, runs={"counts": counts, "size": list(size)})
    if polygons := [_points(polygon) for polygon in drawn if len(polygon) >= 6]:
        return Outline(name, polygons)
    left, top, width, height = _points(annotation["bbox"])
    return Outline.box(name, left, top, left + width, top + height)


def read_voc(text: str, file: object) -> Outlines:
    with _reading(file, "Pascal VOC"):
        root = ElementTree.fromstring(text.strip())
        if root.tag != "annotation":
            raise ValueError(f"it begins with <{root.tag}>, and not <annotation>")
        objects = []
        for each in root.findall("object"):
            corners = [each.findtext(f"bndbox/{key}") for key in ("xmin", "ymin", "xmax", "ymax")]
            if None in corners:
                raise ValueError("an object lacks a corner of its <bndbox>")
            left, top, right, bottom = _points(corners)
            # VOC counts pixels from 1, and a box includes its last one.
            objects.append(Outline.box(_name(each.findtext("name")), left - 1, top - 1, right, bottom))
        return Outlines(objects, _shape(root.findtext("size/height"), root.findtext("size/width")))


def read_yolo(text: str, file: object, classes: YoloClasses) -> Outlines:
    objects = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            with _reading(f"{file}, line {number},", "YOLO"):
                objects.append(_yolo_object(line.split(), classes))
    return Outlines(objects, are_shares=True)


def _yolo_object(words: list[str], classes: YoloClasses) -> Outline:
    first, *values = words
    if not (written := _name(first)).isdecimal() or len(values) < 4:
        raise ValueError("it must hold a class's number and four or more coordinates, between spaces")
    if classes.names and int(written) not in classes.names:
        raise ValueError(f"the class {written} is not among the {len(classes.names)} that are named")
    name = classes.names.get(int(written), written)
    is_box = len(values) <= 5 or classes.has_keypoints  # A fifth number is a confidence.
    points = _points(values[:4] if is_box else values)
    if max(map(abs, points)) > LARGEST_SHARE:
        raise ValueError("coordinates must be shares of the image, from 0 to 1")
    if not is_box:
        return Outline(name, [points])
    x, y, width, height = points
    return Outline.box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def read_yolo_classes(text: str, file: str) -> YoloClasses:
    """Read a `data.yaml`, or a list with a name on each line. The result has no names if the file has none."""
    with _reading(file, "YOLO"):
        if not file.lower().endswith((".yaml", ".yml")):
            return YoloClasses(dict(enumerate(map(_name, text.strip().split("\n")))))
        settings = yaml.load(text, yaml.BaseLoader)  # It keeps a class named `no` or `007` as text.
        if not isinstance(settings, dict) or not isinstance(names := settings.get("names"), list | dict):
            return YoloClasses()
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return YoloClasses({int(number): _name(name) for number, name in numbered}, "kpt_shape" in settings)


def _name(written: Any) -> str:
    if isinstance(written, list | dict) or not (name := class_name(written)):
        raise ValueError("a class has no name")
    return name


def _points(values: Sequence[Any]) -> list[float]:
    numbers = list(map(float, values))
    if len(numbers) % 2 or not all(map(math.isfinite, numbers)):
        raise ValueError("coordinates must be pairs of numbers")
    return numbers


def _shape(height: Any, width: Any) -> tuple[int, int] | None:
    """Some tools write 0 for a size that they do not know."""
    rows, columns = (int(float(side or 0)) for side in (height, width))
    return (rows, columns) if min(rows, columns) > 0 else None


@contextmanager
def _reading(place: object, format: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UsageError(f"{place} is not valid {format}: {error} is missing.") from error
    except Exception as error:  # Any value of the wrong type ends here, as do the parsers' own errors.
        raise UsageError(f"{place} is not valid {format}: {first_line(error).rstrip('.')}.") from error
