"""What a table's columns mean, and turning one of its records into a row of the sample table."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import UsageError, did_you_mean
from ..settings import OFF, DataSettings
from ..table import TRAIN, Description, Item, Span, label_name
from .source import HELD_OUT, OTHER_HELD_OUT_WORDS, MissingColumn, split_in_cell

IMAGE_NAMES = ("image", "img", "path", "filepath", "imagepath", "file", "filename", "imagefile", "url", "imageurl")
ID_NAMES = ("imageid", "imagename", "imgid", "fileid", "id")  # which may hold the names of files, without suffixes
VIDEO_NAMES = ("video", "videopath", "videofile", "videourl", "clip", "mp4", "frames", "framedir")
LABEL_NAMES = ("label", "class", "cls", "classname", "labelname", "category", "target")
MASK_NAMES = ("mask", "maskpath", "maskfile", "segmentation", "segmentationmask", "annotation")
OTHER_SPLIT_NAMES = r"(sub|data)?set|partition|phase|stage|usage|datasplit|splitname|fold"
CAPTION_NAMES = (
    "text",
    "caption",
    "captions",
    "texts",
    "narration",
    "sentence",
    "sentences",
    "description",
    "txt",
    "comment",
)
VERB_NAMES = ("verbclass", "verb")
NOUN_NAMES = ("allnounclasses", "nounclasses", "allnouns", "nouns", "nounclass", "noun")
# Such as `start`, `Start (s)`, `time_start`, `segment_begin_ms` and `onset`
TIME_NAME = (
    r"(t|ts|time|timestamp|frame)?({})(time|timestamp|ts|t)?(in)?"
    r"(s|secs?|seconds?|ms|msecs?|millis|milliseconds?|mins?|minutes?|frames?|frameidx|frameindex)?"
)
TIME_WORDS = [
    (r"\w*(start|begin|beginning)", r"\w*(end|stop|finish)"),
    (r"\w*onset", r"\w*offset"),
    *(("from", "to"), ("in", "out"), ("tmin", "tmax"), ("t0", "t1"), ("t1", "t2")),
]
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""
NAMED_COLUMNS = 8
FLAGS = {**dict.fromkeys(("1", "true", "yes", "y", "x"), True), **dict.fromkeys(("0", "false", "no", "n", ""), False)}


@dataclass(frozen=True)
class Columns:
    """The names of the columns that say something about a sample. Its file or pixels are the source's own matter."""

    labels: tuple[str, ...] = ()  # the one of labels, or one of 0 and 1 for each tag
    group: str | None = None
    split: str | None = None
    captions: tuple[str, ...] = ()
    verb: str | None = None
    nouns: str | None = None
    start: str | None = None
    end: str | None = None
    duration: str | None = None  # in place of `end`

    @classmethod
    def find(
        cls,
        names: Collection[str],
        settings: DataSettings,
        note: Callable[[str], object],
        split_cells: Callable[[str], Iterable[Any]] | None = None,
    ) -> "Columns":
        """Find the columns by the settings or by their `names`. Only with `split_cells` is a split looked for."""
        flags = flag_columns(names, settings)
        label = None if flags else find_column(names, settings.label_column, LABEL_NAMES, "label_column")
        return replace(
            cls.of_captions(names, settings)._with_times(names, settings, note),
            labels=(label,) if label else tuple(flags),
            group=find_column(names, settings.group_column, (), "group_column"),
            split=_split_column(names, split_cells) if split_cells else None,
        )

    @classmethod
    def of_captions(cls, names: Collection[str], settings: DataSettings) -> "Columns":
        if not settings.reads_captions:
            return cls()
        stems = {name: plain_name(name).rstrip("0123456789") for name in names}
        usual = next((name for name in CAPTION_NAMES if name in stems.values()), None)
        named = find_column(names, settings.caption_column, (), "caption_column")
        return cls(
            captions=(named,) if named else tuple(name for name, stem in stems.items() if stem == usual),
            verb=find_column(names, settings.verb_column, VERB_NAMES, "verb_column"),
            nouns=find_column(names, settings.noun_column, NOUN_NAMES, "noun_column"),
        )

    def _with_times(self, names: Collection[str], settings: DataSettings, note: Callable[[str], object]) -> "Columns":
        pairs = [[_time_column(names, words) for words in pair] for pair in TIME_WORDS]
        start, end = next((pair for pair in pairs if all(pair)), pairs[0])
        if not settings.is_video or not (start or end):
            return self
        duration = None if end else _time_column(names, r"\w*(duration|dur|length)")
        if not (start and (end or duration)) and not settings.spans and not settings.reads_captions:
            note(f"The column {start or end} is not used alone. If it is a time in each video, pass --data.spans.")
            return self
        if not settings.reads_spans:
            note(f"The times in {' and '.join(filter(None, (start, end)))} are not used, because data.spans is false.")
            return self
        if "frame" in plain_name(column := str(start or end)):
            raise UsageError(
                f"The column {column!r} counts frames, and spans are read in seconds. Add `start` and `end` columns, "
                "or pass --data.spans false if each file is already cut to its span."
            )
        return replace(self, start=start, end=end, duration=duration)

    @property
    def used(self) -> list[str]:
        single = (self.group, self.split, self.verb, self.nouns, self.start, self.end, self.duration)
        return list(dict.fromkeys(filter(None, (*self.labels, *self.captions, *single))))

    def item(self, id: str | int, fetch: Callable[[], Any], record: Mapping[str, Any], mask: Any = None) -> Item:
        """The row of the sample that `record` is about. Its label must already be text."""
        if len(self.labels) > 1:
            label = _tags_in({column: record.get(column) for column in self.labels})
        else:
            label = record.get(self.labels[0]) if self.labels else None
        group = class_name(record.get(self.group)) if self.group else None
        split = split_in_cell(record.get(self.split)) if self.split else TRAIN
        try:
            return Item(id, label, fetch, self.span(record), self.description(record), mask, group, split)
        except UsageError as error:
            raise UsageError(f"The row of {id}: {error}") from None

    def span(self, record: Mapping[str, Any]) -> Span | None:
        if not (self.start or self.end):
            return None
        start, end, duration = (_seconds(record, column) for column in (self.start, self.end, self.duration))
        if duration is not None:
            end = (start or 0.0) + duration
        return None if start is None and end is None else (start or 0.0, math.inf if end is None else end)

    def description(self, record: Mapping[str, Any]) -> Description | None:
        if not self.captions:
            return None
        captions = captions_in([caption for column in self.captions for caption in listed(record.get(column))])
        nouns = listed(record.get(self.nouns or ""))
        if len(nouns) == 1 and isinstance(nouns[0], str):
            nouns = re.split("[,;|]", nouns[0])
        verb = class_name(record.get(self.verb or ""))
        return Description(captions, verb, frozenset(filter(None, map(class_name, nouns))))

    def note_unused(self, place: str, names: Iterable[str], settings: DataSettings) -> list[str]:
        """A note on the columns among `names` that could hold the labels of `place`, if none is known to."""
        others = [name for name in names if name not in self.used]
        if self.labels or not others or settings.ignores_labels or settings.reads_captions:
            return []
        advice = f"{others[0]}."
        if len(others) > 1:
            advice = f"and one of {', '.join(others[:NAMED_COLUMNS])}. Join columns of 0 and 1 by commas."
        return [
            f"The columns of {place} are not used, because none is known to hold labels. If one does, pass "
            f"--data.label_column {advice}"
        ]


def has_times(names: Collection[str]) -> bool:
    return any(all(_time_column(names, words) for words in pair) for pair in TIME_WORDS)


def media_names(settings: DataSettings) -> tuple[str, ...]:
    return (*VIDEO_NAMES, *IMAGE_NAMES, "videoid") if settings.is_video else IMAGE_NAMES


def names_only_videos(columns: Collection[str]) -> bool:
    plain = set(map(plain_name, columns))
    return not plain.isdisjoint((*VIDEO_NAMES, "videoid")) and plain.isdisjoint(IMAGE_NAMES)


def plain_name(name: str) -> str:
    """Normalise a column name, so that `File Name`, `file_name` and `filename` match."""
    return re.sub(r"[\W_]", "", name.lower())


def find_column(columns: Collection[str], named: str | None, usual: Collection[str], setting: str) -> str | None:
    """The column that the user `named`, which must exist, or else the first with one of the `usual` names."""
    if (setting, named) == ("label_column", OFF) or (setting, named) == ("group_column", OFF):
        return None
    if named in columns:
        return named
    by_plain_name = {plain_name(column): column for column in reversed(list(columns))}
    if named is None:
        return next((by_plain_name[name] for name in usual if name in by_plain_name), None)
    if plain_name(named) not in by_plain_name:
        hint = did_you_mean(named, columns) or f" The columns are {', '.join(columns) or 'only the files'}."
        raise MissingColumn(f"data.{setting}: there is no column {named!r}.{hint}", setting, has_columns=bool(columns))
    return by_plain_name[plain_name(named)]


def flag_columns(columns: Collection[str], settings: DataSettings) -> list[str]:
    """The columns, one for each tag, if `data.label_column` joins several names by commas."""
    named = settings.named_label_column or ""
    if "," not in named or plain_name(named) in map(plain_name, columns):
        return []
    return [str(find_column(columns, name.strip(), (), "label_column")) for name in named.split(",") if name.strip()]


def _tags_in(row: Mapping[str, Any]) -> str | None:
    """The label of a row of `flag_columns`, as a JSON list. A row with every cell empty has none."""
    cells = {column: re.sub(r"[.,]0+$", "", (label_name(cell) or "").lower()) for column, cell in row.items()}
    if odd := [column for column, cell in cells.items() if cell not in FLAGS]:
        raise UsageError(f"The column {odd[0]} holds {cells[odd[0]][:30]!r}. Joined columns must hold 0 or 1.")
    return json.dumps([column for column, cell in cells.items() if FLAGS[cell]]) if any(cells.values()) else None


def _split_column(names: Collection[str], cells_of: Callable[[str], Iterable[Any]]) -> str | None:
    """The column named `split`, or one with a name like `subset` whose cells name a held-out split."""
    others = (
        name
        for name in names
        if re.fullmatch(OTHER_SPLIT_NAMES, plain_name(name))
        and any(split_in_cell(cell) in (*HELD_OUT, *OTHER_HELD_OUT_WORDS) for cell in set(map(str, cells_of(name))))
    )
    return find_column(names, None, ("split",), "split") or next(others, None)


def _time_column(names: Collection[str], words: str) -> str | None:
    """The column that is named for one of `words`. One in seconds comes before one in frames."""
    found = [name for name in names if re.fullmatch(TIME_NAME.format(words), plain_name(name))]
    return min(
        found, key=lambda name: ("frame" in plain_name(name), "sec" not in plain_name(name), len(name)), default=None
    )


def _seconds(record: Mapping[str, Any], column: str | None) -> float | None:
    """Parse a time such as 83.5, "83,5", "83.5 s" or "00:01:23.5"."""
    if column is None or (text := label_name(record.get(column))) is None:
        return None
    number = re.sub(r"[\s']|s(ec)?$", "", text).replace(",", ".")
    with suppress(ValueError):
        parts = [float(part) for part in number.split(":")]
        if len(parts) <= 3 and all(map(math.isfinite, parts)):
            seconds = sum(part * 60**place for place, part in enumerate(reversed(parts)))
            if ":" not in text and re.search("ms(ecs?)?$|milli", plain_name(column)):
                return seconds / 1000
            return seconds * 60 if ":" not in text and re.search(r"\w{3}min(ute)?s?$", plain_name(column)) else seconds
    raise UsageError(
        f"The column {column!r} holds {text[:40]!r}, which is no time in a video. Give seconds or HH:MM:SS.ff, or pass "
        "--data.spans false to read whole files."
    )


def without_thousands(table: dict[str, list[Any]], columns: Columns) -> dict[str, list[Any]]:
    """The columns of times, without marks for thousands. Only other cells can show whether 1,200 has one."""
    times = {name: table[name] for name in (columns.start, columns.end, columns.duration) if name}
    texts = {cell for cells in times.values() for cell in cells if isinstance(cell, str)}
    unclear = {text for text in texts if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text)}
    decimal_marks = {mark for text in texts - unclear for mark in re.findall(r"([.,])\d+\D*$", text)}
    if not decimal_marks and (example := min((text for text in unclear if "," in text), default=None)):
        raise UsageError(f"The comma in the time {example} may mark thousands or decimals. Write times like 1234.5.")
    thousands = "." if decimal_marks == {","} else "," if decimal_marks == {"."} else None
    return {
        name: [cell.replace(thousands, "") if thousands and isinstance(cell, str) else cell for cell in cells]
        for name, cells in times.items()
    }


def class_name(cell: Any) -> str | None:
    """Normalise a class name. A spreadsheet writes the class 3 as 3.0 or 3,00 once its column has a gap or a format."""
    name = label_name(cell)
    return name and re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", name)


def captions_in(cell: Any) -> tuple[str, ...]:
    """The distinct non-empty captions in a cell that holds one or a list, with their white space normalised."""
    texts = (
        label_name(each.get("raw") or each.get("text") if isinstance(each, dict) else each) for each in listed(cell)
    )
    return tuple(dict.fromkeys(" ".join(text.encode(errors="replace").decode().split()) for text in texts if text))


def listed(cell: Any) -> list[Any]:
    """Parse a cell as a list: JSON, or as Python or NumPy (with no commas) prints it. Any other value is one item."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        if re.fullmatch(r"[\d\s.,]*", cell[1:-1]):
            return cell[1:-1].replace(",", " ").split()
        if not re.sub(QUOTED, "", cell[1:-1]).replace(",", "").strip():
            with suppress(ValueError, SyntaxError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of stray backslashes
                return [ast.literal_eval(text) for text in re.findall(QUOTED, cell)]
    return list(cell) if isinstance(cell, list | tuple) else [cell]
