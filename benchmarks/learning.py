"""Accuracy against time: the default, published I-JEPA and LeJEPA, the untrained encoder and raw pixels.

python -m benchmarks.learning TABLES --minutes 2.5 10 --seeds 0 1 2 --test --out results

Each run adds a line to `results.jsonl`, and `results.png` shows them all. Runs that the file has are not repeated.
Nothing else should be running.
"""

import argparse
import itertools
import json
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol
from benchmarks.results_file import with_stolen_share

# The published methods, on an encoder and batch that two cores can train.
SMALL = {"model.size": "micro", "per_device_train_batch_size": 128}
METHODS: dict[str, dict[str, Any]] = {
    "default": {},
    "two_views": {"objective.name": "ijepa"},
    "whitened": {"objective.name": "ijepa", "max_steps": 0, "model.whiten_features": True},  # and not trained
    "ijepa": SMALL
    | {
        "objective.name": "ijepa",
        "objective.masks": "reference",
        "objective.standardize_targets": False,
        "model.patch_size": 4,
        "model.patch_initializer_range": 0.02,
        "ema_momentum": 0.996,
        "final_weight_decay": 0.4,
    },
    "lejepa": SMALL
    | {
        "objective.name": "lejepa",
        "objective.num_global_views": 4,
        "objective.patch_dropout": 0,
        "objective.crop_scale": "0.08 1",
        "objective.horizontal_flip": True,
        "objective.color_distortion": 1,
        "objective.gaussian_blur": True,
        "objective.solarize": True,
        "objective.projector_output_size": 16,
        "objective.sigreg_slices": 256,
        "model.whiten_patches": False,
        "model.whiten_features": False,
        "optim": "adamw",
        "learning_rate": 2e-3,
        "weight_decay": 0.05,
    },
}
TITLES = {
    "default": "hf_jepa's default",
    "two_views": "I-JEPA with hf_jepa's defaults",
    "ijepa": "I-JEPA as published",
    "lejepa": "LeJEPA as published",
}


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure(figsize=(max(6.5, 5 * len(tasks)), 3.8), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        own = sorted((run for run in runs if run["task"] == task), key=lambda run: run["minutes"])
        for number, (method, title) in enumerate(TITLES.items()):
            points = [(run["minutes"], 100 * run["knn"]) for run in own if run["method"] == method]
            means = {at: statistics.mean(knn for minutes, knn in points if minutes == at) for at, _ in points}
            axes.plot(list(means), list(means.values()), color=f"C{number}", label=title)
            axes.scatter([at for at, _ in points], [knn for _, knn in points], color=f"C{number}", s=14)
        baselines = min(own, key=lambda run: run["method"] != "default")["baselines"]
        axes.axhline(100 * baselines["pixels"]["knn"], color="black", linestyle="--", label="Raw pixels")
        axes.axhline(100 * baselines["untrained"]["knn"], color="grey", linestyle=":", label="Untrained encoder")
        budgets = sorted({run["minutes"] for run in own})
        axes.set(title=task, xlabel="Minutes", ylabel="kNN accuracy, %", xscale="log")
        axes.set_xticks(budgets, [f"{minutes:g}" for minutes in budgets])
        axes.minorticks_off()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("--minutes", type=float, nargs="+", default=[10.0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--probes", nargs="+", choices=("knn", "linear"), default=["knn"])
    parser.add_argument("--images", type=int, help="pretrain on only so many")
    parser.add_argument("--test", action="store_true", help="score on the test split; never do so to tune")
    parser.add_argument("--out", type=Path, default=Path("learning"))
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    given = parser.parse_args()

    log = given.out.with_suffix(".jsonl")
    runs = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    task = f"{given.tables.resolve().name}, {'test' if given.test else 'holdout'}"
    task += f", {given.images:,} images" if given.images else ""
    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), given.test, given.images)
        for seed, minutes, method in itertools.product(given.seeds, given.minutes, given.methods):
            run = {"task": task, "method": method, "minutes": minutes, "seed": seed}
            if any(run.items() <= done.items() for done in runs):
                continue
            out = (given.keep or Path(scratch)).absolute() / re.sub(r"[^\w.]+", "-", " ".join(map(str, run.values())))
            settings = METHODS[method] | {"max_minutes": minutes, "seed": seed}
            run |= with_stolen_share(partial(protocol.pretrain, out, settings))
            runs.append(run | protocol.score(out, given.probes))
            with log.open("a") as file:
                print(json.dumps(runs[-1]), file=file)
    plot(runs, given.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
