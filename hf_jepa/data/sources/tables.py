"""CSV, TSV and JSON Lines files as people save them, read into columns."""

import csv
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...common.errors import UsageError
from ...common.text_files import decode_text, read_text

Table = dict[str, list[Any]]
Rows = list[tuple[int, list[str]]]  # with their line numbers

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"
SNIFFED_CHARACTERS = 20_000
SNIFFED_LINES = 20


def read_table(
    path: Path,
    is_heading: Callable[[str], bool],
    is_value: Callable[[str], bool],
    is_one_cell: Callable[[str], bool],
    content: bytes | None = None,
) -> Table:
    """Read a CSV, TSV or JSON Lines file into columns.

    `is_heading` and `is_value` recognise a cell of the header and of a data row, which tells them from titles above.
    `is_one_cell` recognises a line that must not be split, although it holds a comma.
    Without a header the columns are named "1", "2" and so on. `content` is the file's, if it is already read.
    """
    text = read_text(path) if content is None else decode_text(content, path)
    if text.lstrip().startswith("{") or path.suffix.lower() in (".jsonl", ".ndjson"):
        return _read_json_lines(path, text)
    try:
        whole = any(map(is_one_cell, text[:SNIFFED_CHARACTERS].split("\n")[:SNIFFED_LINES]))
        delimiter = NO_DELIMITER if whole else _delimiter(text, lambda cell: is_heading(cell) or is_value(cell))
        rows = _split(text, delimiter, strict=True)
    except csv.Error as error:
        raise UsageError(f"{path} is not a valid table: {error}. Check its quotation marks.") from error
    header, body = _find_header(rows, is_heading, is_value)

    width = len(header) or max((len(cells) for _, cells in body), default=0)
    names = [header[index] if header and header[index] else str(index + 1) for index in range(width)]
    table: Table = {name: [] for name in names}
    if len(table) < width:
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"{path} has two columns named {twice!r}. Rename one.")
    for line, cells in body:
        if len(cells) > width:
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under {width} headings. Quote cells that hold the separator."
            )
        if cells != header:  # repeated where files were joined
            for index, name in enumerate(names):
                table[name].append(cells[index] if index < len(cells) else "")
    return table


def _delimiter(text: str, is_known: Callable[[str], bool]) -> str:
    if declared := re.match(r'"?sep=(.)"?\n', text):
        return declared[1]

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [cells for _, cells in _split(text[:SNIFFED_CHARACTERS], delimiter, strict=False)]
        return sum(len(cells) > 1 and any(map(is_known, cells)) for cells in rows), -len({len(cells) for cells in rows})

    return max((NO_DELIMITER, *DELIMITERS), key=fit)


def _split(text: str, delimiter: str, strict: bool) -> Rows:
    # Spaces may stand around quoted cells, which a strict reader would refuse.
    text = re.sub(rf'" +(?=[{re.escape(delimiter)}\n]|\Z)', '"', text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    rows = []
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows.append((reader.line_num, cells))
    return rows


def _find_header(
    rows: Rows, is_heading: Callable[[str], bool], is_value: Callable[[str], bool]
) -> tuple[list[str], Rows]:
    first_value = len(rows)
    for index, (_, cells) in enumerate(rows):
        if any(map(is_value, cells)):
            first_value = index
            break
        if any(map(is_heading, cells)):
            return cells, rows[index + 1 :]
    if 0 < first_value < len(rows) and len(rows[first_value - 1][1]) >= len(rows[first_value][1]):
        return rows[first_value - 1][1], rows[first_value:]
    return [], rows[first_value:] or rows


def _read_json_lines(path: Path, text: str) -> Table:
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
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}
