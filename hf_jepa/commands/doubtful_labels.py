"""`hf-jepa eval --out`: each labelled sample's held-out prediction, from the most doubtful label down."""

import json
from pathlib import Path

from ..common.console import say
from ..common.outputs import Outputs
from ..evaluation.features.labelled_features import Splits
from ..evaluation.features.stored_features import StoredFeatures
from ..evaluation.probes.doubts import doubted_labels
from .answers import decide, label_cell

SHOWN = 5


def write_doubts(outputs: Outputs, path: Path, stored: StoredFeatures, features: Splits) -> None:
    """`features` are those of the `stored` samples, in the form in which the encoder was scored."""
    found, targets, names = doubted_labels(*features), stored.split.targets, stored.rows.names()
    # Beside a test split, each name begins with `train/` or `test/`. That is needed only if two would be the same.
    if features[1] is not None and len(set(own := [name.partition("/")[2] for name in names])) == len(names):
        names = own
    predictions, _ = decide(found.outputs, targets)
    rows = []
    for row, prediction, doubt in zip(found.rows, predictions, found.doubts, strict=True):
        label = stored.rows.label(row) or ""
        given = label if targets.label_type == "multiclass" else json.loads(label)
        rows.append((names[row], label_cell(given), label_cell(prediction), f"{doubt:.4f}"))
    say("\nThe most doubtful labels, by a linear probe that did not see them:")
    for name, label, predicted, _ in rows[:SHOWN]:
        say(f"  {name} is labelled {label}, and looks like {predicted}")
    outputs.write_csv(path, ("id", "label", "prediction", "doubt"), rows)
