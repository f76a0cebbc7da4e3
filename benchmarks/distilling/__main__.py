"""Adapt two downloads without labels, distil one of them, and compare all by accuracy and by time per image.

python -m benchmarks.distilling TABLES RUNS --test

The folder RUNS keeps the models, `results.jsonl` and the plot. Results that it has are not repeated. Nothing else
should be running.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.adapting.scoring import Scorer
from benchmarks.distilling.plot import plot
from benchmarks.distilling.timing import time_models
from benchmarks.protocol import Protocol
from benchmarks.results_file import Result, recorded, with_stolen_share
from hf_jepa import export
from hf_jepa.common.machine import keep_freed_memory

DINOV2, RESNET = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
DOWNLOADS = {"DINOv2-S": (DINOV2, (112, 224)), "ResNet-18": (RESNET, (64, 128, 224))}  # with sizes; its own is last
TITLES = {"teacher": "DINOv2-S, adapted", "student": "Student ResNet", "resnet18": "ResNet-18, adapted"}
BANK = QUERIES = 2000


def train(protocol: Protocol, scorer: Scorer, out: Path, settings: dict[str, Any], pooling: str) -> Result:
    shutil.rmtree(out, ignore_errors=True)  # A timed run that was cut short cannot be resumed.
    return with_stolen_share(partial(protocol.pretrain, out, settings)) | scorer.export(out, pooling)


def best_at(download: Result, size: int, is_own: bool) -> Result:
    """A download's best scores at one resolution. At its own, its processor's crop is among the ways."""
    views = (f"{size} px", *["its own crop"] * is_own)
    ways = [way for name, way in download["ways"].items() if name.startswith(views)]
    return {probe: max(way.get(probe, 0) for way in ways) for probe in ("knn", "linear")}


def table(rows: dict[str, Result]) -> str:
    lines = ["| Model | Parameters | px | kNN | Linear | ms in torch | ms in ONNX Runtime | Difference |"]
    lines.append("|---" * 8 + "|")
    for title, row in rows.items():
        lines.append(
            f"| {title} | {row['parameters'] / 1e6:.1f}M | {row['image_size']} | {100 * row['knn']:.1f} "
            f"| {100 * row['linear']:.1f} | {row['torch']:.3g} | {row['onnx']:.3g} | {row['difference']:.0e} |"
        )
    ratio = rows["DINOv2-S, frozen, 224 px"]["torch"] / rows[TITLES["student"]]["onnx"]
    return "\n".join([*lines, "", f"The student in ONNX Runtime is {ratio:.0f} times as fast as {DINOV2} in torch."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--minutes", type=float, default=10.0, help="for each run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--test", action="store_true", help="score on the test split; never do so to tune")
    given = parser.parse_args()

    keep_freed_memory()
    given.runs.mkdir(parents=True, exist_ok=True)
    task = {"data": given.tables.resolve().name, "queries": "test" if given.test else "holdout"}
    budget = {"max_minutes": given.minutes, "seed": given.seed}
    folder = given.runs / "-".join(map(str, (task | budget).values()))
    runs = {
        "teacher": ({"model.init_from": DINOV2}, "cls"),
        "student": ({"objective.teacher": folder / "teacher"}, "mean"),
        "resnet18": ({"model.init_from": RESNET}, "mean"),
    }

    def record(name: Result, measure: Callable[[], Result]) -> Result:
        return recorded(given.runs / "results.jsonl", task | name, measure)

    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), given.test, count=QUERIES)
        scorer, rows = Scorer(protocol.labelled.take(BANK), protocol.queries), {}
        models: dict[str, tuple[str, int | None]] = {}
        for name, (settings, pooling) in runs.items():
            run = partial(train, protocol, scorer, folder / name, settings | budget, pooling)
            rows[TITLES[name]] = record(budget | {"model": name}, run)
            models[TITLES[name]] = (str(folder / name), None)
        for name, (hub_id, sizes) in DOWNLOADS.items():
            download = record({"model": hub_id}, partial(scorer.download, hub_id, sizes))
            for size in sizes:
                title = f"{name}, frozen, {size} px"
                rows[title], models[title] = best_at(download, size, size == sizes[-1]), (hub_id, size)
        timed = {}
        for title, (model, image_size) in models.items():
            graph = export(model, Path(scratch, title), image_size=image_size)
            rows[title]["difference"], timed[title] = max(graph["differences"].values()), (model, graph["path"])
        costs = record(budget | {"model": "all"}, partial(with_stolen_share, partial(time_models, timed)))
    rows = {title: row | costs[title] for title, row in rows.items()}
    print(table(rows))
    points = {title: (row["torch"], row["onnx"], row["knn"]) for title, row in rows.items()}
    plot(points, task["data"], folder / "distilling.png")


if __name__ == "__main__":
    main()
