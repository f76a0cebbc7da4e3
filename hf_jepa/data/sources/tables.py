"""The one reader of tables: CSV, TSV, text and JSON files as people save them, read into columns."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import UsageError
from ...common.text_files import decode_text

Table = dict[str, list[Any]]
Rows = list[tuple[int, list[str]]]  # with their line numbers

DELIMITERS = ",;\t|"
OFTEN_UNQUOTED = "\t|"  # Programs join cells by these without minding quotation marks.
NO_DELIMITER = "\0"
SNIFFED_CHARACTERS, SNIFFED_LINES = 20_000, 20
MAX_SPACED_COLUMNS = 4
# What keeps a cell from being changed or run by a spreadsheet
ESCAPED = re.compile(r"""="(.*)"|'([-=+@'\d].*)(?<!')""")


class Cues(NamedTuple):
    """How to know a table's parts from each other, and from any titles above it."""

    is_heading: Callable[[str], bool]
    is_value: Callable[[str], bool] = lambda cell: False  # a cell of a data row, such as a file's name
    is_one_cell: Callable[[str], bool] = lambda line: False  # a line that must not be split, although it holds a comma


def read_table(path: Path, content: bytes, cues: Cues, note: Callable[[str], object]) -> Table:
    """Read the file `path`, which holds `content`. Without a header the columns are named "1", "2" and so on."""
    text = re.sub(r"(?m)^```\w*$", "", decode_text(content, path, note))  # as pasted from Markdown
    if re.match(r"\s*(\[\s*)?\{", text) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        records = _records(path, text)
        names = dict.fromkeys(name for record in records for name in record)
        return {name: [record.get(name) for record in records] for name in names}
    delimiter = _delimiter(text, cues)
    rows = _rows(path, text, delimiter, cues)
    header, start = _find_header(rows := _split_at_spaces(rows, cues) if delimiter == NO_DELIMITER else rows, cues)
    width = len(header) or max((len(cells) for _, cells in rows[start:]), default=0)
    if above := [line for line, cells in rows[:start] if cells is not header and len(cells) == width > 1]:
        note(f"{path}, line {above[0]}: this is taken for a title, and not for a row.")
    table: Table = {name or str(index + 1): [] for index, name in enumerate(header or [""] * width)}
    if len(table) < width:
        raise UsageError(
            f"{path} has two columns named {Counter(filter(None, header)).most_common(1)[0][0]!r}. Rename one."
        )
    for line, cells in rows[start:]:
        if len(cells) > width:
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under {width} headings. Quote cells that hold the separator."
            )
        if cells != header:  # repeated where files were joined
            for column, cell in zip(table.values(), chain(cells, repeat("")), strict=False):
                column.append(cell)
    return table


def _delimiter(text: str, cues: Cues) -> str:
    """The one that sets known cells apart in most rows, or else that gives all rows the same number of cells."""
    if declared := re.match(r'"?sep=(.)"?\n', text):
        return declared[1]
    start = text if len(text) < SNIFFED_CHARACTERS else text[:SNIFFED_CHARACTERS].rpartition("\n")[0]
    if any(map(cues.is_one_cell, start.split("\n")[:SNIFFED_LINES])):
        return NO_DELIMITER

    def fit(delimiter: str) -> tuple[int, bool, int]:
        rows = [cells for _, cells in _split(start, delimiter)]
        known = sum(
            len(cells) > 1 and any(cues.is_heading(cell) or cues.is_value(cell) for cell in cells) for cells in rows
        )
        widths = {len(cells) for cells in rows}
        is_whole_line_known = any(cues.is_value(delimiter.join(cells)) for cells in rows[:SNIFFED_LINES])
        return known, len(widths) == 1 and widths != {1} and not is_whole_line_known, -len(widths)

    return max((NO_DELIMITER, *DELIMITERS), key=fit)


def _rows(path: Path, text: str, delimiter: str, cues: Cues) -> Rows:
    """Split `text` into rows. A quotation mark that would join rows is text, or is refused."""
    try:
        rows = _split(text, delimiter, strict=True)
        line = next((line for line, cells in rows if any(_holds_a_row(cell, delimiter, cues) for cell in cells)), 0)
        if not line:
            return rows
        problem = f"line {line}: a quoted cell runs on over further rows"
    except csv.Error as error:
        problem = str(error)
    plain = _split(text, delimiter, quoting=csv.QUOTE_NONE)
    if delimiter in OFTEN_UNQUOTED or (delimiter == NO_DELIMITER and plain):
        return plain
    raise UsageError(f"{path}, {problem}. Check its quotation marks: one inside a quoted cell is written twice.")


def _holds_a_row(cell: str, delimiter: str, cues: Cues) -> bool:
    """Whether a later line of a quoted cell is a row of its own, and not more of a caption."""
    lines = cell.split("\n")[1:] if "\n" in cell else ()
    return any(
        (delimiter == "\t" and "\t" in line) or any(cues.is_value(part.strip()) for part in line.split(delimiter))
        for line in lines
    )


def _split(text: str, delimiter: str, **dialect: Any) -> Rows:
    # Spaces may stand around quoted cells, which a strict reader would refuse.
    text = re.sub(rf'" +(?=[{re.escape(delimiter)}\n]|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect)
    rows, line = [], 1
    try:
        for raw in reader:
            cells = [_unescaped(cell.strip()) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if dialect.get("strict"):
            raise csv.Error(f"line {line}: {error}") from error
    return rows


def _unescaped(cell: str) -> str:
    match = ESCAPED.fullmatch(cell) if cell.startswith(("=", "'")) else None
    return (match[1] or match[2] or "") if match else cell


def _split_at_spaces(rows: Rows, cues: Cues) -> Rows:
    """Read lines such as `path label`. A path may hold spaces, so the columns after it are counted from the end."""
    first = [cells[0] for _, cells in rows[:SNIFFED_LINES]]

    def paths_found(columns: int) -> int:
        paths = [line.rsplit(maxsplit=columns)[0] for line in first]
        return sum(cues.is_value(path) and not ("://" in path and " " in path) for path in paths)

    columns = max(range(MAX_SPACED_COLUMNS + 1), key=paths_found)
    if not paths_found(columns):  # They are ids.
        widths = {len(cells[0].split()) for _, cells in rows}
        columns = min(widths, default=1) - 1 if len(widths) == 1 else min(1, min(widths, default=1) - 1)

    def split(line: str) -> list[str]:
        cells = line.rsplit(maxsplit=columns)
        if columns and not cues.is_value(cells[0]) and (named := re.fullmatch(r"(.+?\.\w{3,4})\s+(.*)", line)):
            return [named[1], named[2]]  # This label has more words than most.
        return cells

    spaced = [(line, split(cells[0])) for line, cells in rows]
    # Several words after a path are one label or caption, unless they hold numbers.
    if columns > 1 and not all(re.search(r"\d", "".join(cells[1:])) for _, cells in spaced[1:SNIFFED_LINES]):
        matches = ((line, re.fullmatch(r"(.+?\.\w{3,4})\s+(.*)", cells[0]), cells) for line, cells in rows)
        return [(line, list(match.groups()) if match else cells) for line, match, cells in matches]
    return spaced


def _find_header(rows: Rows, cues: Cues) -> tuple[list[str], int]:
    """The header, which may be empty, and the index of the first row of data."""
    for index, (_, cells) in enumerate(rows):
        if any(map(cues.is_value, cells)):
            above = rows[index - 1][1] if index else []
            # A row whose file has an unknown suffix is still a row.
            if not any(re.search(r"\w\.\w{2,4}$", cell) for cell in above):
                return above if len(above) >= len(cells) else [], index
            return [], next(start for start, (_, own) in enumerate(rows) if len(own) >= len(above))
        if any(map(cues.is_heading, cells)):
            return cells, index + 1
    return [], 0


def _records(path: Path, text: str) -> list[dict[str, Any]]:
    """The rows of a JSON list, of COCO's captions, or of JSON Lines."""
    with suppress(json.JSONDecodeError, RecursionError):
        whole = json.loads(text)
        if isinstance(whole, dict) and isinstance(whole.get("images"), list):
            whole = _with_captions(path, whole["images"], whole.get("annotations") or [])
        if isinstance(whole, list) and all(isinstance(record, dict) for record in whole):
            return whole
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep")
            raise UsageError(f"{path}, line {number}: not valid JSON ({cause}). Write one object a line.") from error
        if not isinstance(record, dict):
            raise UsageError(f'{path}, line {number}: expected an object such as {{"path": "a.jpg"}}.')
        records.append(record)
    return records


def _with_captions(path: Path, images: list[Any], annotations: list[Any]) -> list[Any]:
    if not all(isinstance(each, dict) for each in (*images, *annotations)):
        return images
    if any("caption" not in each for each in annotations):
        raise UsageError(f"{path} has annotations that are neither COCO's captions nor its objects.")
    captions: dict[Any, list[Any]] = {image.get("id"): [] for image in images}
    for each in annotations:
        if each.get("image_id") not in captions:
            raise UsageError(f"{path} has a caption for the image {each.get('image_id')!r}, which it does not list.")
        captions[each["image_id"]].append(each["caption"])
    return [image | {"captions": captions[image.get("id")]} for image in images] if annotations else images
