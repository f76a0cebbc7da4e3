"""The rows of a folder or an archive: its images or videos, with their masks and the small files beside each."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from ...common.errors import UsageError
from ...common.text_files import decode_text
from ..decoding import open_file
from ..formats import ARCHIVE_SUFFIXES, HEADER_BYTES, UnreadableImage, format_of, has_image_suffix, has_video_suffix
from ..reading import as_unreadable
from ..settings import OFF, DataSettings
from ..table import TRAIN, Description, Item, SampleTable, label_name
from ..video.files import is_video
from ..video.frames import OTHER_SERIES, Frames, in_natural_order, main_series
from .annotations import AnnotationFiles
from .columns import Columns, captions_in, has_times
from .feature_files import FEATURE_FILES, feature_files
from .files import Listing
from .label_tables import TablesAmongFiles, is_metadata
from .masks import MASKS, find_masks, masks_note, with_masks
from .matching import folded
from .source import NOT_IMAGES, VIDEOS, Parts, Source, split_in_cell

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
ANNOTATION_SUFFIXES = (".json", ".geojson", ".xml", ".mat", ".parquet", *SPREADSHEET_SUFFIXES)
SIDECAR_SUFFIXES = (*ANNOTATION_SUFFIXES, ".txt", ".csv", ".cls")
MAX_SIDECAR_BYTES = 2**20
NAMED_FILES = 3
UNUSED_TIMES = "The times in .json files are not used, so each video is read whole. Spans go in a metadata.csv."


@dataclass
class Files:
    """The files of a listing, by what they are."""

    listing: Listing
    media: list[str] = field(default_factory=list)
    masks: set[str] = field(default_factory=set)
    others: list[str] = field(default_factory=list)

    @classmethod
    def sort(cls, listing: Listing, source: Source) -> "Files":
        files, settings, skipped, is_archive = (
            cls(listing),
            source.settings,
            source.skipped,
            listing.members is not None,
        )
        features = feature_files(listing.names, None if is_archive else listing.root)
        skipped.update(listing.skipped)
        for name in listing.names:
            if name in features:
                skipped[FEATURE_FILES] += 1
            elif has_image_suffix(name):  # first, since a million may be
                files.media.append(name)
            elif has_video_suffix(name) and not settings.is_video:
                skipped[VIDEOS] += 1
            elif has_video_suffix(name) or _looks_like_an_image(listing, name):
                files.media.append(name)
            else:
                files.others.append(name)
        if settings.is_video or not files.media:  # Asking FFmpeg takes far longer than reading a header.
            videos = {name for name in files.others if _opens_as_a_video(listing, name, settings)}
            files.others = [name for name in files.others if name not in videos]
            if settings.is_video:
                files.media = sorted([*files.media, *videos]) if videos else files.media
            else:
                skipped[VIDEOS] += len(videos)
        if not is_archive:
            source.opened_from.append((listing.root, [name for name in listing.names if name not in features]))
        elif extension := settings.image_column:  # In a shard, a column is an extension.
            chosen = [name for name in files.media if name.lower() == f"{sample_key(name)}.{extension}".lower()]
            skipped[f"images that are not .{extension}"] += len(files.media) - len(chosen)
            files.media = chosen
        if settings.mask_name != OFF:
            files.masks = find_masks(files.media, lambda name: listing.fetcher(name)())
        files.media = [name for name in files.media if name not in files.masks]
        return files

    def table(self, source: Source) -> SampleTable:
        """A row for each image or video file, with what its sidecars say."""
        if not self._sidecars(source.settings):
            return SampleTable.of_files(self.media, map(self.listing.fetcher, self.media))
        table = SampleTable.of(self.rows(source))
        if table.has("description"):
            return table.with_columns(description=(each or Description(()) for each in table.columns["description"]))
        return table

    def rows(self, source: Source) -> Iterator[Item]:
        """Yield the rows of `table`. The sidecars that they use are then no longer among `others`."""
        settings, listing, sidecars = source.settings, self.listing, self._sidecars(source.settings)
        used: set[str] = set()

        def read(name: str, extension: str | None) -> str | None:
            """The text of `a.b.cls` or else `a.cls`, for the image `a.b.jpg`."""
            folder, slash, stem = name.lower().rpartition("/")
            while stem and extension:
                if sidecar := sidecars.get(f"{folder}{slash}{stem}.{extension.lower()}"):
                    if _uses_json(settings) or extension != "json":
                        used.add(sidecar)
                    content = listing.read(sidecar, MAX_SIDECAR_BYTES)
                    return decode_text(content, f"A .{extension} file beside the samples", source.notes.append)
                stem = stem.rpartition(".")[0]
            return None

        for name in self.media:
            record: dict[str, Any] = {}
            with suppress(ValueError, TypeError, RecursionError):
                record = dict(json.loads(read(name, "json") or "{}"))
            description = Columns.of_captions(record, settings).description(record) if record else None
            if settings.reads_captions and (text := read(name, settings.caption_column or "txt")) is not None:
                description = Description(captions_in(text.splitlines()))
            if settings.is_video and has_times(record) and UNUSED_TIMES not in source.notes:
                source.notes.append(UNUSED_TIMES)
            label = read(name, settings.named_label_column or "cls") or record.get(settings.named_label_column or "")
            group = read(name, settings.named_group_column) or record.get(settings.named_group_column or "")
            split = split_in_cell(record.get("split")) if listing.members is not None else None
            fetch = listing.fetcher(name)
            yield Item(name, label_name(label), fetch, None, description, None, label_name(group), split or TRAIN)
        self.others = [name for name in self.others if name not in used]

    def _sidecars(self, settings: DataSettings) -> dict[str, str]:
        """The files whose extensions the settings make columns of, by their names in lower case."""
        wanted = [settings.named_label_column or "cls", settings.named_group_column]
        if settings.reads_captions:
            wanted.append(settings.caption_column or "txt")
        if _uses_json(settings) or self.listing.members is not None:  # A shard's may name a split.
            wanted.append("json")
        extensions = tuple(f".{extension.lower()}" for extension in wanted if extension)
        return {name.lower(): name for name in self.others if name.lower().endswith(extensions)}


def listing_rows(files: Files, source: Source, join_lists: Callable[[dict[str, SampleTable]], Parts]) -> Parts:
    """The samples among `files`. `join_lists` makes splits of the rows of lists that are named for them."""
    listing, settings = files.listing, source.settings
    samples = files.table(source)
    if files.masks:
        samples = with_masks(samples, files.media, files.masks, listing, settings)
        source.skipped[MASKS] += len(files.masks)
        count = sum(map(bool, samples.columns["mask"]))
        source.notes += [masks_note(files.masks), f"{count:,} of the {len(samples):,} images have a mask."]
    frames: dict[str, int] = {}
    if settings.is_video and settings.frame_folders:
        samples, frames = _as_videos(samples, files, source)

    sidecars = beside_samples(samples.columns["id"].tolist(), [name for name in files.others if not is_metadata(name)])
    annotations = AnnotationFiles(listing, samples, files.others, source)
    samples = annotations.annotated(sidecars)
    files.others = [name for name in files.others if name not in annotations.used]
    among = TablesAmongFiles(listing, samples, frames, [name for name in files.others if name not in sidecars], source)
    among.check_label_column()
    if (lists := among.as_lists()) is not None:
        parts = join_lists(lists)
        splits = {name for part in parts if isinstance(part, SampleTable) for name in part.columns["split"]}
        parts += among.unlisted([table for table in among.tables if table.name in lists], splits)
    else:
        parts = among.as_described() or among.as_files()
    read = {table.name for table in among.tables}
    unread = [name for name in files.others if name not in read]
    source.skipped[NOT_IMAGES] += len(unread)
    source.notes += unread_annotations(unread, sidecars)
    return parts


def sample_key(name: str) -> str:
    """A file's path without its extensions, which the files of one sample share. A dot before a digit is no such."""
    folder, slash, file = name.rpartition("/")
    parts = file.split(".")
    while len(parts) > 1 and not parts[-1][:1].isdecimal():
        parts.pop()
    return folder + slash + ".".join(parts)


def beside_samples(samples: Sequence[str], others: Sequence[str]) -> set[str]:
    """The `others` that each annotate one sample and share its name, as `labels/a.txt` does with `images/a.jpg`."""
    candidates = [name for name in others if name.lower().endswith(SIDECAR_SUFFIXES)]
    keys = {folded(sample_key(name.rpartition("/")[2])) for name in samples} if candidates else set()
    sidecars = {name for name in candidates if folded(sample_key(name.rpartition("/")[2])) in keys}
    if len(sidecars) == 1 and (len(samples) > 1 or min(sidecars).lower().endswith(".csv")):
        return set()  # `test.csv` may lie beside a `test.png`.
    return sidecars


def unread_annotations(others: Sequence[str], sidecars: Collection[str] = ()) -> list[str]:
    """A note for each kind of file among `others` that may hold labels, in a format that is not read."""
    by_suffix: dict[str, list[str]] = {}
    for name in others:
        if name in sidecars or name.lower().endswith(ANNOTATION_SUFFIXES):
            by_suffix.setdefault(PurePosixPath(name).suffix.lower(), []).append(name)
    notes = []
    for suffix, names in by_suffix.items():
        reason = "Of annotations, only COCO, YOLO and Pascal VOC are read. A metadata.csv can give each sample a class."
        if suffix in SPREADSHEET_SUFFIXES:
            reason = "Spreadsheets are not read. If there are labels in it, save it as CSV."
        elif suffix == ".json":
            reason += " If each sample has one, --data.label_column can name a key."
        more = f" and {len(names) - NAMED_FILES:,} more" if len(names) > NAMED_FILES else ""
        notes.append(f"Not used: {', '.join(names[:NAMED_FILES])}{more}. {reason}")
    return notes


def _uses_json(settings: DataSettings) -> bool:
    return bool(settings.named_label_column or settings.named_group_column or settings.reads_captions)


def _looks_like_an_image(listing: Listing, name: str) -> bool:
    with suppress(UsageError):
        return not name.lower().endswith(SIDECAR_SUFFIXES) and bool(format_of(listing.read(name, HEADER_BYTES)))
    return False


def _opens_as_a_video(listing: Listing, name: str, settings: DataSettings) -> bool:
    if name.lower().endswith((*SIDECAR_SUFFIXES, *ARCHIVE_SUFFIXES)):
        return False
    with suppress(UnreadableImage), as_unreadable(), open_file(listing.fetcher(name)()) as file:
        return is_video(file, settings.max_pixels)
    return False


def _as_videos(table: SampleTable, files: Files, source: Source) -> tuple[SampleTable, dict[str, int]]:
    """Make one row of each folder of images, with the label of its first. Also returns each frame's row."""
    videos: dict[str, list[int]] = {}
    frames: dict[str, list[int]] = {}
    names = files.media
    for row, name in enumerate(names):
        if has_image_suffix(name) and not name.lower().endswith(".gif"):
            frames.setdefault(name.rpartition("/")[0], []).append(row)
        else:
            videos[name] = [row]
    for name in [name for name in videos if name.lower().endswith(".gif")]:
        if len(frames.get(name.rpartition("/")[0], ())) > 1:
            del videos[name]
            source.skipped["GIFs among a video's frames"] += 1
    folders = {name.rpartition("/")[0] for name in (*videos, *filter(None, frames))}
    not_leaves = {"/".join(folder.split("/")[:depth]) for folder in folders for depth in range(folder.count("/") + 2)}
    for folder, rows in frames.items():
        if folder in not_leaves:
            source.skipped["images beside videos or folders of frames"] += len(rows)
            continue
        played = set(main_series([names[row] for row in rows]))
        source.skipped[OTHER_SERIES] += len(rows) - len(played)
        videos[folder or (names[rows[0]] if len(rows) == 1 else ".")] = [row for row in rows if names[row] in played]

    videos, fetchers = dict(sorted(videos.items())), table.columns["fetch"]

    def fetcher(name: str, rows: list[int]) -> Callable[[], Any]:
        in_order = fetchers[sorted(rows, key=lambda row: in_natural_order(names[row]))].tolist()
        file = None if files.listing.members else f"{files.listing.root}/{name}"
        return Frames(in_order, file) if len(rows) > 1 else in_order[0]

    gathered = table.take([rows[0] for rows in videos.values()])
    gathered = gathered.with_columns(id=videos, fetch=(fetcher(*video) for video in videos.items()))
    if source.settings.reads_captions and frames:  # A folder's caption lies beside it.
        beside = Files(files.listing, list(videos), others=files.others)
        described = beside.table(source).columns["description"]
        if any(described):
            gathered, files.others = gathered.with_columns(description=described), beside.others
    return gathered, {names[frame]: row for row, rows in enumerate(videos.values()) for frame in rows}
