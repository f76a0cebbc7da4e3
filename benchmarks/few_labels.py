"""Measure what `select` gains over random labels, and how well `eval --out` finds wrong ones.

python -m benchmarks.few_labels MODEL TABLES

Each of five draws takes its own training images. The wrong labels are generated, by giving a random other class.
"""

import argparse
import csv
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from sys import stderr

import datasets
import numpy as np

from hf_jepa import embed, evaluate, predict, select

DRAWS, LABELS = 5, 30
POOL, IN_A_DRAW, QUERIES = 3000, 2000, 2000
CHECKED, WRONG, LOOKED_AT = 1000, 50, 75


def with_labels(features: Path, rows: np.ndarray, labels: np.ndarray, path: Path) -> Path:
    """Write some `rows` of a file of features as another, whose ids are those row numbers."""
    np.save(path, np.load(features)[rows])
    Path(f"{path}.spec.json").write_bytes(Path(f"{features}.spec.json").read_bytes())
    lines = (f"{row},class {label}\n" for row, label in zip(rows, labels, strict=True))
    Path(f"{path}.ids.csv").write_text("id,label\n" + "".join(lines))
    return path


def one_draw(model: str, folder: Path, labels: np.ndarray, test_labels: np.ndarray, seed: int) -> dict[str, float]:
    random, train = np.random.default_rng(seed), folder / "train.npy"
    rows = random.permutation(len(labels))[:IN_A_DRAW]

    def accuracy(labelled: np.ndarray) -> float:
        found = predict(
            model, folder / "test.npy", train=with_labels(train, labelled, labels[labelled], folder / "a.npy")
        )
        return float(np.mean(np.array(found.labels) == [f"class {label}" for label in test_labels]))

    chosen = select(model, with_labels(train, rows, labels[rows], folder / "a.npy"), count=LABELS)
    scores = {"selected": accuracy(np.array(chosen, dtype=int)), "random": accuracy(rows[:LABELS])}

    checked, classes = rows[:CHECKED], labels.max() + 1
    planted = labels[checked]
    planted[:WRONG] = (planted[:WRONG] + random.integers(1, classes, WRONG)) % classes
    evaluate(model, with_labels(train, checked, planted, folder / "a.npy"), out=folder / "doubts.csv")
    doubted = [int(row["id"]) for row in csv.DictReader((folder / "doubts.csv").read_text().splitlines())]
    return scores | {"wrong_found": float(np.isin(checked[:WRONG], doubted[:LOOKED_AT]).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(stderr):
        labels = []
        for split, count in (("train", POOL), ("test", QUERIES)):
            images = datasets.Dataset.from_parquet(str(given.tables / f"{split}.parquet"))
            embed(given.model, images := images.take(min(count, len(images))), Path(scratch, f"{split}.npy"))
            labels.append(np.array(images["label"]))
        draws = [one_draw(given.model, Path(scratch), labels[0], labels[1], seed) for seed in range(DRAWS)]
    for key in draws[0]:
        scores = [draw[key] for draw in draws]
        print(json.dumps({"score": key, "mean": round(float(np.mean(scores)), 4), "draws": scores}))


if __name__ == "__main__":
    main()
