"""A short LeJEPA run with one choice changed, scored on training images that were held out.

python -m benchmarks.ablations TABLES --steps 800

Each run ends with a line of JSON. A change that makes a step dearer gets fewer steps, for about the same time.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol

BASE = {"model.size": "nano", "objective.horizontal_flip": True}  # two layers, and flips as in most recipes
# Settings, and the share of the steps
CHANGES: dict[str, tuple[dict[str, Any], float]] = {
    "base": ({}, 1),
    "adamw": ({"optim": "adamw", "learning_rate": 2e-3}, 1.1),
    "plain_patches": ({"model.whiten_patches": False}, 1),
    "plain_features": ({"model.whiten_features": False}, 1),
    "all_patches": ({"objective.patch_dropout": 0}, 0.45),
    "four_layers": ({"model.size": "micro"}, 0.6),
    "local_views": ({"objective.num_local_views": 4}, 0.55),
    "no_colour": ({"objective.color_distortion": 0}, 1),
    "no_flip": ({"objective.horizontal_flip": False}, 1),
    "no_crop": ({"objective.crop_scale": "1 1"}, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), on_test=False)
        for name in given.changes:
            settings, share = CHANGES[name]
            length = {"max_steps": round(share * given.steps), "eval_steps": 0, "save_steps": 0, "seed": given.seed}
            run = protocol.pretrain(Path(scratch, name), BASE | settings | length)
            print(json.dumps({"change": name, **run, **protocol.score(Path(scratch, name))}), flush=True)


if __name__ == "__main__":
    main()
