"""Measure the commands that turn features into answers, each in a process of its own, so that its start-up counts.

python -m benchmarks.answers RUNS --scenes camvid --ignore_index 11 --tiles tiles

The folder RUNS keeps the models and `results.jsonl`. Results that it has are not repeated. Nothing else should be
running.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.results_file import Result, recorded, with_stolen_share
from hf_jepa.evaluation.features.feature_files import Columns, write_features

DINOV2 = "facebook/dinov2-small"
VECTORS, WIDTH, AT_ONCE = 1_000_000, 384, 10_000


def timed(*words: object) -> Result:
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "hf_jepa", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"hf-jepa {words[0]} failed.")
    return {"seconds": round(time.monotonic() - started, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}


def scored(runs: Path, *words: object) -> Result:
    return timed(*words, "--json", runs / "scores.json") | json.loads((runs / "scores.json").read_text())


def adapt(out: Path, images: Path, minutes: float) -> Result:
    shutil.rmtree(out, ignore_errors=True)
    cost = timed(
        "train", "--model.init_from", DINOV2, "--data.train", images, "--max_minutes", minutes, "--output_dir", out
    )
    return cost | {"steps": json.loads((out / "results.json").read_text())["steps"]}


def search(suffix: str) -> Result:
    def batches() -> Iterator[tuple[Columns, np.ndarray]]:
        random = np.random.default_rng(0)
        for first in range(0, VECTORS, AT_ONCE):
            ids = [f"photos/{row:07}.jpg" for row in range(first, first + AT_ONCE)]
            yield {"id": ids}, random.standard_normal((AT_ONCE, WIDTH), dtype=np.float32)

    with tempfile.TemporaryDirectory() as scratch:
        write_features(batches(), gallery := Path(scratch, f"features{suffix}"))
        Image.new("RGB", (320, 240), "teal").save(query := Path(scratch, "query.jpg"))
        os.sync()  # or the writing would go on during the search
        return timed("search", DINOV2, gallery, "--like", query, "--out", Path(scratch, "matches.csv"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--scenes", type=Path, help="a folder with train/ and test/, each with images/ and masks/")
    parser.add_argument("--ignore_index", default="255", help="the value of unlabelled pixels in those masks")
    parser.add_argument("--tiles", type=Path, help="a folder in the MVTec layout")
    parser.add_argument("--minutes", type=float, default=10.0, help="of adapting")
    given = parser.parse_args()

    given.runs.mkdir(parents=True, exist_ok=True)
    tasks = {f"search{suffix}": partial(search, suffix) for suffix in (".npy", ".parquet")}
    if given.scenes:
        flags = ["--train", given.scenes, "--probes", "segment", "--data.ignore_index", given.ignore_index]
        adapted = given.runs / "adapted"
        tasks["segment"] = partial(scored, given.runs, "eval", DINOV2, *flags)
        tasks["adapt"] = partial(adapt, adapted, given.scenes / "train/images", given.minutes)
        tasks["segment, adapted"] = partial(scored, given.runs, "eval", adapted, *flags, "--baselines", "none")
    if given.tiles:
        tasks["anomalies"] = partial(
            scored, given.runs, "anomalies", DINOV2, given.tiles, "--maps", given.runs / "maps"
        )
    for name, task in tasks.items():
        print(json.dumps(recorded(given.runs / "results.jsonl", {"task": name}, partial(with_stolen_share, task))))


if __name__ == "__main__":
    main()
