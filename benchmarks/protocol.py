"""How the learning benchmarks lay out a data set and score an encoder on it."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from hf_jepa import evaluate

BANK, QUERIES = 10_000, 5_000


@dataclass(frozen=True)
class Protocol:
    folder: Path  # the images to pretrain on, without their labels
    bank: datasets.Dataset
    queries: datasets.Dataset

    @classmethod
    def prepare(cls, tables: Path, folder: Path, on_test: bool, most_images: int | None = None) -> "Protocol":
        """`tables` has `train.parquet` and `test.parquet`. Unless `on_test`, the queries are training images."""
        train = datasets.Dataset.from_parquet(str(tables / "train.parquet"))
        if on_test:
            queries = datasets.Dataset.from_parquet(str(tables / "test.parquet")).take(QUERIES)
        else:
            train, queries = train.take(len(train) - QUERIES), train.skip(len(train) - QUERIES)
        [column] = set(train.column_names) - {"label"}
        folder.mkdir()
        for number, image in enumerate(train.data[column].to_pylist()[: min(len(train), most_images or len(train))]):
            suffix = "png" if image["bytes"].startswith(b"\x89PNG") else "jpg"
            (folder / f"{number:06}.{suffix}").write_bytes(image["bytes"])
        return cls(folder, train.take(BANK), queries)

    def pretrain(self, out: Path, settings: dict[str, Any]) -> dict[str, Any]:
        """In a process of its own, so that its start-up counts."""
        settings = {"data.train": self.folder, "output_dir": out, "disable_tqdm": True, **settings}
        words = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "hf_jepa", "train", *words], stdout=sys.stderr, check=True)
        results = json.loads((out / "results.json").read_text())
        return {
            "seconds": round(time.monotonic() - started),
            "steps": results["steps"],
            "warnings": results["warnings"],
        }

    def score(self, model: Path, probes: Sequence[str] = ("knn",)) -> dict[str, Any]:
        scores = evaluate(model, self.bank, self.queries, probes=probes)
        return {key: scores[key] for key in (*probes, "baselines")}
