"""Does I-JEPA's cheaper task with `blocks` masks learn as much in a step as the published one?

python -m benchmarks.masks DATA --steps 1500 --seeds 0 1 2

It scores on a tenth of the training images, which is held out, and prints one line of JSON for each run.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from typing import Any

from hf_jepa import Recipe, train

TASKS: dict[str, dict[str, Any]] = {
    "default": {},
    "published": {"objective.masks": "reference"},
    "standardized": {"objective.standardize_targets": True},
    "lighter": {"objective.num_targets": 2, "objective.context_ratio": 0.2},
}
SHARED: dict[str, Any] = {
    "objective.name": "ijepa",
    "objective.two_views": False,
    "model.size": "micro",
    "model.patch_size": 4,
    "per_device_train_batch_size": 32,
    "data.holdout": 0.1,
    "data.knn_query_size": 3000,
    "data.knn_bank_size": 3000,
    "eval_steps": 0,
    "save_steps": 0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--grid", type=int, default=8, help="patches along a side; images are resized to fit")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["default", "published"])
    given = parser.parse_args()
    for seed, task in itertools.product(given.seeds, given.tasks):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            run = {"data.train": given.data, "max_steps": given.steps, "seed": seed, "output_dir": folder}
            grid = {"model.image_size": given.grid * SHARED["model.patch_size"]}
            results = train(Recipe.from_layers(SHARED, grid, TASKS[task], run))
        scores = {key: results[key] for key in ("knn", "linear", "baselines")}
        print(json.dumps({"task": task, "seed": seed, **scores}), flush=True)


if __name__ == "__main__":
    main()
