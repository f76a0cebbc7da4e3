"""Which step `best/` holds."""

import json
from pathlib import Path
from typing import Any

from ...evaluation.health import COLLAPSED
from ...hub.files import RESULTS_FILE


def is_best(results: dict[str, Any], folder: Path) -> bool:
    """Compared with what is on the disk, which a resumed run may or may not have."""
    if "selection_score" not in results or any(text.startswith(COLLAPSED) for text in results["warnings"]):
        return False
    try:
        return results["selection_score"] > json.loads((folder / RESULTS_FILE).read_bytes())["selection_score"]
    except (OSError, ValueError, KeyError):
        return True


def with_caveat(results: dict[str, Any]) -> dict[str, Any]:
    caveat = "This step was chosen by these very scores, so they are a little optimistic."
    return results | {"warnings": [*results["warnings"], caveat]}
