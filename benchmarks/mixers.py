"""Every token mixer for the same steps, with LeJEPA and with labels, scored on held-out training images.

python -m benchmarks.mixers TABLES --steps 400

Each run ends with a line of JSON.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.protocol import Protocol

MIXERS: dict[str, dict[str, Any]] = {
    "attention": {},
    "s5": {"mixer": "s5"},
    "s5_hilbert": {"mixer": "s5", "scan_order": "hilbert"},
    "s5_fusion": {"mixer": "s5", "s5_fusion": True},
    "s5_hybrid": {"mixer": "s5", "mixer_pattern": "1:1"},
    "linear_elu": {"mixer": "linear"},
    "linear_identity": {"mixer": "linear", "linear_feature_map": "identity"},
    "mttt_linear": {"mixer": "mttt", "mttt_inner_model": "linear"},
    "mttt_mlp": {"mixer": "mttt"},
    "mttt_mlp_sgd": {"mixer": "mttt", "mttt_steps": 4, "mttt_sgd": True},
}
# Only attention's features could be whitened.
SHARED = {"model.size": "nano", "model.patch_size": 4, "model.whiten_features": False, "eval_steps": 0, "save_steps": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path, help="a folder with train.parquet")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mixers", nargs="+", choices=MIXERS, default=list(MIXERS))
    parser.add_argument("--objectives", nargs="+", choices=("lejepa", "classify"), default=["lejepa", "classify"])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        protocol = Protocol.prepare(given.tables, Path(scratch, "images"), on_test=False)
        for objective, name in itertools.product(given.objectives, given.mixers):
            out = Path(scratch, objective, name)
            settings = SHARED | {f"model.{key}": value for key, value in MIXERS[name].items()}
            settings |= {"max_steps": given.steps, "seed": given.seed}
            if objective == "classify":
                scores = protocol.classify(out, settings, protocol.labelled)
            else:
                scores = protocol.pretrain(out, settings) | protocol.score(out)
            print(json.dumps({"objective": objective, "mixer": name, **scores}), flush=True)


if __name__ == "__main__":
    main()
