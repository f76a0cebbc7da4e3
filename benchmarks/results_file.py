"""A file of results, one on each line, which lets a long benchmark go on where it stopped."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

Result = dict[str, Any]


def recorded(path: Path, name: Result, measure: Callable[[], Result]) -> Result:
    """Return the result in `path` that has the values in `name`. If there is none, measure it and add it."""
    done = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    if (result := next((each for each in done if name.items() <= each.items()), None)) is None:
        result = name | measure()
        with path.open("a") as file:
            print(json.dumps(result), file=file)
    return result


def with_stolen_share(measure: Callable[[], Result]) -> Result:
    """Add the share of the machine that its neighbours took meanwhile."""
    before = psutil.cpu_times()
    result, after = measure(), psutil.cpu_times()
    stolen = (getattr(after, "steal", 0) - getattr(before, "steal", 0)) / (sum(after) - sum(before))
    return result | {"stolen_share": round(stolen, 3)}
