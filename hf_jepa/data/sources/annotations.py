"""Giving images the labels and masks that COCO, YOLO or Pascal VOC files have for them."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from ...common.errors import UsageError
from ...common.text_files import decode_text
from ..outlines import Outlines
from ..settings import OFF
from ..table import SampleTable
from .annotation_formats import (
    MAX_COCO_BYTES,
    YoloClasses,
    holds_coco_objects,
    read_coco,
    read_voc,
    read_yolo,
    read_yolo_classes,
)
from .files import File, Listing, files_root, is_url
from .lists import join, located
from .matching import IMAGE_WORD, FileIndex, masks_of_images
from .source import Source, divide_by_folders, splits_of_files

CLASS_LIST = re.compile(r"(?i).*\.(ya?ml|names)|(.*/)?_?(classes|labels)\.txt")
ANNOTATION_FOLDERS = ("labels", "annotations", "Annotations")
MAX_COCO_FILES, FILES_TRIED, NAMED_FAULTS = 50, 20, 3
BOXES = "Where an object has only a box, its mask fills that box."


def coco_rows(path: Path, source: Source) -> SampleTable | None:
    """The images of a COCO file that is given as the data. None if it is another kind of file."""
    if path.suffix.lower() != ".json" or source.settings.reads_captions:
        return None
    if not (text := _coco_text(Listing(path.parent, []), path.name, source)):
        return None
    root, images = files_root(source.settings, path.parent), read_coco(text, path)
    table = SampleTable.of_files([name for name, _ in images], (File(root, name) for name, _ in images))
    found = {row: outlines for row, (_, outlines) in enumerate(images)}
    table = located(_with_outlines(table, found, path.name, source), path, source)
    if len(table) and not any(is_url(file) or os.path.lexists(file) for file in filter(None, table.files())):
        raise UsageError(f"The images of {path} are not in {root}. Give their folder as --data.root.")
    return table


class AnnotationFiles:
    """Finds annotations among the `others` of a listing. `used` are then the files that it has dealt with."""

    def __init__(self, listing: Listing, samples: SampleTable, others: list[str], source: Source) -> None:
        self.listing, self.samples, self.others, self.source = listing, samples, others, source
        self.paths: list[str] = samples.columns["id"].tolist()
        self.used: set[str] = set()

    def annotated(self, sidecars: Collection[str]) -> SampleTable:
        """The samples with their labels, masks and splits. `sidecars` are the `others` that share a sample's name."""
        settings = self.source.settings
        if settings.is_video or settings.reads_captions or (settings.ignores_labels and settings.mask_name == OFF):
            return self.samples
        by_format = {
            "COCO": self._coco([name for name in self.others if name not in sidecars]),
            "Pascal VOC": self._voc(sidecars),
            "YOLO": self._yolo(sidecars),
        }
        if not (formats := [format for format, found in by_format.items() if found]):
            self._note_annotations_outside()
            return self.samples
        self.source.notes += [
            f"The {other} files are not used, because {formats[0]} comes first." for other in formats[1:]
        ]
        classes = set().union(*(part.class_names() for _, part in divide_by_folders(self.samples)))
        return _with_outlines(self.samples, by_format[formats[0]], f"{formats[0]} files", self.source, len(classes) > 1)

    def _note_annotations_outside(self) -> None:
        """Point out annotations that lie beside a folder such as `images` or `images/train`."""
        folder = self.listing.root.absolute()
        for inner in (folder, folder.parent):
            if self.listing.members is None and re.search(rf"(?i){IMAGE_WORD}|^(train|val)\d{{4}}$", inner.name):
                for beside in (inner.parent / name for name in ANNOTATION_FOLDERS):
                    own = beside / folder.name if inner != folder and (beside / folder.name).is_dir() else beside
                    if any(file.suffix in (".txt", ".xml", ".json") for file in own.glob("*")):
                        note = f"The annotations in {own} lie outside {folder}. To use them, give {inner.parent}."
                        self.source.lost_annotations.append(note)
                        return

    def _coco(self, others: list[str]) -> dict[int, Outlines]:
        files = [name for name in others if name.lower().endswith(".json")]
        found: dict[int, Outlines] = {}
        if not 0 < len(files) <= MAX_COCO_FILES:
            return found
        index, splits = FileIndex(self.paths), self.samples.columns["split"].tolist()
        for name in sorted(files, key=lambda name: "instances" not in name):
            try:
                own = self._coco_file(name, index)
            except UsageError as error:
                self.source.lost_annotations.append(f"{name} is not used. {error}")
                self.used.add(name)
                continue
            if repeated := own.keys() & found.keys():
                self.source.notes.append(f"{name} is not used for {len(repeated):,} images that an earlier file has.")
            if split := splits_of_files(files)[name]:
                for row in own.keys() - repeated:
                    splits[row] = split
            found = own | found
        self.samples = self.samples.with_columns(split=splits)
        return found

    def _coco_file(self, name: str, index: FileIndex) -> dict[int, Outlines]:
        if not (text := _coco_text(self.listing, name, self.source)):
            return {}
        images, folder = read_coco(text, name), name[: name.rfind("/") + 1]
        listed = SampleTable.of_files([path for path, _ in images], [bytes] * len(images))
        listed = listed.with_columns(split=[splits_of_files([name])[name]] * len(images))  # It breaks ties.
        rows = join(listed, index, self.listing.root / name, folder)
        self.source.skipped[f"images in {name} that match no file"] += rows.count(None)
        self.used.add(name)
        return {row: outlines for row, (_, outlines) in zip(rows, images, strict=True) if row is not None}

    def _voc(self, sidecars: Collection[str]) -> dict[int, Outlines]:
        def read(name: str) -> Outlines:
            return read_voc(self._text(name), name)

        if not self._are_in_format(sidecars, ".xml", read):
            return {}
        return self._read_each(self._paired(sidecars, ".xml"), ".xml", read)

    def _yolo(self, sidecars: Collection[str]) -> dict[int, Outlines]:
        def read(name: str, classes: YoloClasses) -> Outlines:
            return read_yolo(self._text(name), name, classes)

        if not self._are_in_format(sidecars, ".txt", lambda name: read(name, YoloClasses(has_keypoints=True))):
            return {}
        lists = {}
        for name in filter(CLASS_LIST.fullmatch, self.others):
            if name not in sidecars and (own := read_yolo_classes(self._text(name), name)).names:
                lists[name] = own
        first = min(lists, key=lambda name: not name.lower().endswith((".yaml", ".yml")), default="")
        classes = lists.get(first, YoloClasses())
        if other := next((name for name in lists if lists[name].names != classes.names), None):
            raise UsageError(f"{first} and {other} name YOLO's classes differently. Keep the right one.")
        self.used.update(lists)
        paired = self._paired(sidecars, ".txt")
        found = self._read_each(paired, ".txt", lambda name: read(name, classes))
        if not classes.names:
            self.source.notes.append(
                "No YAML file or classes.txt among the data names YOLO's classes, so they are numbers."
            )
        places = {PurePosixPath(name).parent for name in self.used if name in sidecars} - {PurePosixPath()}
        texts = _with_suffix([name for name in self.others if name not in self.used], ".txt")
        if strays := [name for name in texts if PurePosixPath(name).parent in places]:
            self.source.lost_annotations.append(f"{len(strays):,} YOLO files, such as {strays[0]}, match no image.")
        # A finished data set has no file for an image without objects. In a folder that is still being labelled, an
        # image without a file has not been looked at.
        if first.lower().endswith((".yaml", ".yml")):
            folders = {PurePosixPath(self.paths[row]).parent for row in found}
            for row, path in enumerate(self.paths):
                if row not in paired and PurePosixPath(path).parent in folders:
                    found[row] = Outlines(())
        return found

    def _read_each(self, paired: dict[int, str], suffix: str, read: Callable[[str], Outlines]) -> dict[int, Outlines]:
        """Read the files with `suffix` that each annotate one image."""
        found, faults = dict[int, Outlines](), list[UsageError]()
        for row, name in paired.items():
            self.used.add(name)
            try:
                found[row] = read(name)
            except UsageError as error:
                faults.append(error)
        if faults:
            named = " ".join(map(str, faults[:NAMED_FAULTS]))
            self.source.notes.append(
                f"{len(faults):,} {suffix} files are not used, so their images have no label. {named}"
            )
        return found

    def _paired(self, sidecars: Collection[str], suffix: str) -> dict[int, str]:
        files = _with_suffix(sidecars, suffix)
        as_masks = [f"{name[: -len(suffix)]}.png" for name in files]
        return {row: files[own[0]] for row, own in masks_of_images(self.paths, as_masks).items() if len(own) == 1}

    def _are_in_format(self, sidecars: Collection[str], suffix: str, read: Callable[[str], Outlines]) -> bool:
        """Whether the first files that say anything are mostly annotations. They may be captions or other records."""
        valid = invalid = 0
        for name in _with_suffix(sidecars, suffix):
            try:
                valid += bool(read(name).objects)
            except UsageError:
                invalid += 1
            if valid + invalid == FILES_TRIED:
                break
        return valid >= max(1, invalid)

    def _text(self, name: str) -> str:
        return decode_text(self.listing.read(name), name, self.source.notes.append)


def _with_suffix(names: Collection[str], suffix: str) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(suffix))


def _coco_text(listing: Listing, name: str, source: Source) -> str:
    """The text of a file with COCO's objects, or nothing."""
    content = listing.read(name, MAX_COCO_BYTES + 1)
    if len(content) > MAX_COCO_BYTES:
        if b'"images"' not in content:  # It is a plain list.
            return ""
        raise UsageError(f"{name} is larger than the {MAX_COCO_BYTES >> 20} MB that a COCO file may have.")
    text = decode_text(content, name, source.notes.append)
    return text if holds_coco_objects(text) else ""


def _with_outlines(
    table: SampleTable, found: dict[int, Outlines], origin: str, source: Source, keeps_labels: bool = False
) -> SampleTable:
    """Give the rows of `table` what was `found` for them. Masks that they already have come first."""
    notes, settings = source.notes, source.settings
    empty = sum(not outlines.objects for outlines in found.values())
    notes.append(
        f"By {origin}, {len(found) - empty:,} of the {len(table):,} images have objects, and {empty:,} have none."
    )
    if table.has("mask"):
        notes.append(f"The outlines in {origin} are not used as masks, because there are images of masks.")
    elif settings.mask_name != OFF:
        table = table.with_columns(mask=map(found.get, range(len(table))))
        if any(each.is_box for outlines in found.values() for each in outlines.objects):
            notes.append(BOXES)
    if keeps_labels and not settings.ignores_labels:
        notes.append(f"The objects in {origin} are not the labels, because the folders or sidecars are the classes.")
    if keeps_labels:
        return table
    return table.with_labels(found[row].label if row in found else None for row in range(len(table)))
