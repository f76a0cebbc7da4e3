"""Adapt DINOv2-small without labels, and score it beside the frozen download.

python -m benchmarks.adapting TABLES --seeds 0 1 2 --test

Each result adds a line to the file `--out`, and those that it has are not repeated. Nothing else should be running.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.adapting.scoring import Scorer
from benchmarks.protocol import Protocol
from benchmarks.results_file import recorded, with_stolen_share
from hf_jepa.common.machine import keep_freed_memory

PARENT = "facebook/dinov2-small"
BANK = QUERIES = 2000


def adapt(protocol: Protocol, scorer: Scorer, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    run = with_stolen_share(partial(protocol.pretrain, out, {"model.init_from": PARENT} | settings))
    run["patch_cosine"] = scorer.patch_cosine(out, PARENT)
    return run | scorer.export(out, "cls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--minutes", type=float, nargs="+", default=[10.0])
    parser.add_argument("--seeds", type=int, nargs="*", default=[0])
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
        scorer = Scorer(protocol.labelled.take(min(BANK, len(protocol.labelled))), protocol.queries)
        for seed, minutes in itertools.product(given.seeds, given.minutes):
            name = {"images": given.images, "minutes": minutes, "seed": seed}
            out = (given.keep or Path(scratch)) / "-".join(map(str, (task | name).values()))
            record(name, partial(adapt, protocol, scorer, out, {"max_minutes": minutes, "seed": seed}))
        if not given.no_download:
            record({"frozen": PARENT}, partial(scorer.download, PARENT))


if __name__ == "__main__":
    main()
