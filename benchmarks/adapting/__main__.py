"""Adapt DINOv2-small without labels, and score it beside the frozen download.

python -m benchmarks.adapting TABLES --seeds 0 1 2 --test
python -m benchmarks.adapting TABLES --minutes 3 --changes all

Each result adds a line to the file `--out`, and those that it has are not repeated. Nothing else should be running.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.adapting import diet
from benchmarks.adapting.scoring import Scorer, has_bf16
from benchmarks.protocol import TRAIN, Protocol
from benchmarks.results_file import recorded, with_stolen_share
from hf_jepa.common.machine import keep_freed_memory

PARENT = "facebook/dinov2-small"
BANK = QUERIES = 2000
# What the other methods are given in place of the rules of `adapt`
OTHER_METHOD = {
    "model.image_size": 112,
    "model.trainable_layers": 2,
    "per_device_train_batch_size": 32,
    "objective.horizontal_flip": True,
    "learning_rate": 3e-4,
    "eval_steps": 0,
    "bf16": has_bf16(),
}
CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "lejepa": OTHER_METHOD | {"objective.name": "lejepa"},
    "diet": OTHER_METHOD | {"dataloader_num_workers": 0},
    "two_blocks": {"model.trainable_layers": 2},
    "four_blocks": {"model.trainable_layers": 4},
    "low_rate": {"learning_rate": 1e-4},
    "112_px": {"model.image_size": 112},
    "168_px": {"model.image_size": 168},
    "224_px": {"model.image_size": 224},
    "two_views": {"objective.num_views": 2},
    "mean_pooling": {"objective.pooling": "mean"},
    "no_anchor": {"objective.anchor_weight": 0},
    "always": {"model.trainable_layers": 6},  # whatever the risk
}


def adapt(protocol: Protocol, scorer: Scorer, out: Path, change: str, settings: dict[str, Any]) -> dict[str, Any]:
    settings = {"model.init_from": PARENT} | CHANGES[change] | settings
    module: Sequence[str] = TRAIN
    if change == "diet":
        protocol, module = protocol.first(diet.IMAGES, out.with_name(f"{out.name}-images")), (diet.__name__,)
    run = with_stolen_share(partial(protocol.pretrain, out, settings, module))
    run["patch_cosine"] = scorer.patch_cosine(out, PARENT)
    return run | scorer.export(out, settings.get("objective.pooling", "cls"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--minutes", type=float, nargs="+", default=[10.0])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
    parser.add_argument("--changes", nargs="+", choices=[*CHANGES, "all"], default=["none"])
    parser.add_argument("--images", type=int, help="adapt to only so many")
    parser.add_argument("--test", action="store_true", help="score on the test split; never do so to tune")
    parser.add_argument("--no_download", action="store_true", help="do not score the frozen download")
    parser.add_argument("--out", type=Path, default=Path("adapting.jsonl"))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    given = parser.parse_args()

    keep_freed_memory()
    task = {"data": given.tables.resolve().name, "queries": "test" if given.test else "holdout"}

    def record(name: dict[str, Any], measure: Callable[[], dict[str, Any]]) -> None:
        result = recorded(given.out, task | name, measure)
        print(f"{json.dumps(task | name)}: kNN {result['knn']:.2%}, linear {result['linear']:.2%}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), given.test, given.images, QUERIES)
        scorer = Scorer(protocol.labelled.take(BANK), protocol.queries)
        changes = list(CHANGES) if "all" in given.changes else given.changes
        for seed, minutes, change in itertools.product(given.seeds, given.minutes, changes):
            name = {"change": change, "images": given.images, "minutes": minutes, "seed": seed}
            out = (given.keep or Path(scratch)) / "-".join(map(str, (task | name).values()))
            record(name, partial(adapt, protocol, scorer, out, change, {"max_minutes": minutes, "seed": seed}))
        if not given.no_download:
            record({"frozen": PARENT}, partial(scorer.download, PARENT))


if __name__ == "__main__":
    main()
