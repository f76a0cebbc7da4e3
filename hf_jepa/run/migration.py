"""Bringing what an earlier release recorded of a run up to date. Nothing else knows of earlier releases."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.settings import OFF
from ..hub.files import CONFIG_FILE
from ..hub.lineage import Lineage
from ..hub.settings import REPO_ID_PATTERN
from ..pretrained.text_tower import LINEAGE_FILE

# Keys that are `auto` today, with the values that were in force before they existed.
ADDED_KEYS = {"data.label_type": "multiclass", "model.trainable_layers": "all", "model.time_pooling": "mean"}
GROUP_KEY = "data.group_column"  # Without one, the samples that a run held out were in no groups.


def migrated(record: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's record of its run with the fields of today's `RunRecord`."""
    if "contents" in record:
        return record
    added: dict[str, Any] = {"first_per_query": {}, "resizing": [], "baselines": []}
    record = added | {key: value for key, value in record.items() if key != "data_version"}
    return record | {
        "settings": ADDED_KEYS | record["settings"] | {GROUP_KEY: record["settings"].get(GROUP_KEY) or OFF},
        "contents": {},  # Nothing was recorded that could show a replaced picture.
        # The release that kept no result for each query never cross-validated, and later scores must compare.
        "may_cross_validate": bool(record["first_per_query"]),
        "teacher": _teacher_lineage(record["settings"]),
        "files": record["files"] | _text_lineage(record),
    }


def _teacher_lineage(settings: dict[str, Any]) -> dict[str, Any] | None:
    if not (name := settings.get("objective.teacher")):
        return None
    is_on_the_hub = re.fullmatch(REPO_ID_PATTERN, name) and not Path(name).parent.exists()
    return asdict(Lineage.read_if_at_hand(name, "model", name if is_on_the_hub else None))


def _text_lineage(record: dict[str, Any]) -> dict[str, str]:
    """What can still be found of the terms of a run's text model, which were not recorded."""
    if "objective.text_pooling" not in record["settings"]:
        return {}
    hub_id = json.loads(record["files"][CONFIG_FILE]).get("text_model_id")
    name = record["settings"].get("objective.text_model", "")  # A mirror on the Hub does not have it.
    lineage = Lineage.read_if_at_hand(name, "model", hub_id)
    return {LINEAGE_FILE: json.dumps(asdict(lineage))}
