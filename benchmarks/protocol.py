"""How the learning benchmarks lay out a data set and score an encoder on it."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets

from hf_jepa import Recipe, evaluate, train

BANK, QUERIES = 10_000, 5_000


def timed_run(out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Run `hf-jepa train` in a process of its own, so that its start-up counts."""
    settings = {"output_dir": out, "disable_tqdm": True, **settings}
    words = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "hf_jepa", "train", *words], stdout=sys.stderr, check=True)
    results = json.loads((out / "results.json").read_text())
    return {"seconds": round(time.monotonic() - started), "steps": results["steps"], "warnings": results["warnings"]}


@dataclass(frozen=True)
class Protocol:
    folder: Path  # the images to pretrain on, without their labels
    labelled: datasets.Dataset  # the training images
    queries: datasets.Dataset

    @classmethod
    def prepare(
        cls, tables: Path, folder: Path, on_test: bool, most_images: int | None = None, count: int = QUERIES
    ) -> "Protocol":
        """`tables` has `train.parquet` and `test.parquet`. Unless `on_test`, the queries are training images."""
        known = datasets.Dataset.from_parquet(str(tables / "train.parquet"))
        if on_test:
            test = datasets.Dataset.from_parquet(str(tables / "test.parquet"))
            queries = test.take(min(count, len(test)))
        else:
            known, queries = known.take(len(known) - count), known.skip(len(known) - count)
        return cls(folder, known, queries).first(most_images or len(known), folder)

    def first(self, count: int, folder: Path) -> "Protocol":
        """Write the first `count` training images to `folder`, and pretrain on those."""
        [column] = set(self.labelled.column_names) - {"label"}
        folder.mkdir(parents=True)
        for number, image in enumerate(self.labelled.data[column].to_pylist()[: min(count, len(self.labelled))]):
            suffix = "png" if image["bytes"].startswith(b"\x89PNG") else "jpg"
            (folder / f"{number:06}.{suffix}").write_bytes(image["bytes"])
        return replace(self, folder=folder)

    def pretrain(self, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
        return timed_run(out, {"data.train": self.folder, **settings})

    def classify(self, out: Path, settings: dict[str, Any], images: datasets.Dataset) -> dict[str, Any]:
        shared = {"objective.name": "classify", "objective.horizontal_flip": True, "disable_tqdm": True}
        shared |= {"data.knn_query_size": QUERIES, "data.knn_bank_size": 500}
        recipe = Recipe.from_layers(shared, settings, {"output_dir": out})
        results = train(recipe, dataset=images, eval_dataset=self.queries)
        return {key: results[key] for key in ("accuracy", "validation_loss", "baselines")}

    def score(self, model: Path, probes: Sequence[str] = ("knn",)) -> dict[str, Any]:
        scores = evaluate(model, self.labelled.take(min(BANK, len(self.labelled))), self.queries, probes=probes)
        return {key: scores[key] for key in (*probes, "baselines")}
