"""A few labels: fine-tuning a pretrained encoder, against the same encoder from random weights.

python -m benchmarks.fine_tuning TABLES PRETRAINED --share 0.01 --seeds 0 1 2 --test

A seed also decides which images have labels. Each run ends with a line of JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.protocol import Protocol

SHAPE_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "image_size",
    "patch_size",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet and test.parquet")
    parser.add_argument("pretrained", type=Path, help="the folder of a run on those training images")
    parser.add_argument("--share", type=float, default=0.01, help="of each class, that keeps its label")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--test", action="store_true", help="score on the test split; never do so to tune")
    given = parser.parse_args()
    config = json.loads((given.pretrained / "config.json").read_text())
    starts = {
        "pretrained": {"model.init_from": given.pretrained},
        "random": {f"model.{key}": config[key] for key in SHAPE_KEYS},
    }
    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), given.test, most_images=1)
        labels = np.array(protocol.labelled.data["label"].to_pylist()[: len(protocol.labelled)])
        for seed in given.seeds:
            by_class = (np.random.default_rng(seed).permutation(np.flatnonzero(labels == each)) for each in set(labels))
            few = protocol.labelled.select(np.concatenate([own[: round(given.share * len(own))] for own in by_class]))
            for name, start in starts.items():
                settings = start | {"max_steps": given.steps, "seed": seed, "eval_steps": 0, "save_steps": 0}
                scores = protocol.classify(Path(scratch, f"{name}-{seed}"), settings, few)
                print(json.dumps({"start": name, "seed": seed, "labels": len(few), **scores}), flush=True)


if __name__ == "__main__":
    main()
