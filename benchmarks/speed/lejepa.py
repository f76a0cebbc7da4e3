"""LeJEPA from a folder of JPEGs to the optimiser's step, beside `lightly`.

python -m benchmarks.speed.lejepa PYTHON_WITH_THE_PEERS
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed.lejepa_steps import SHAPES
from benchmarks.speed.loader import write_photos
from benchmarks.speed.timing import with_spread
from benchmarks.speed.turns import Contender, run_in_turns
from hf_jepa.common.machine import Machine


def measure(peers_python: str) -> dict[str, float]:
    """Prints a table, and returns the ratios in fp32."""
    speeds = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, shape in SHAPES.items():
            photos = write_photos(Path(scratch, name), shape.batch * max(4, shape.steps_a_turn), shape.file_size)
            contenders = {
                "lightly": Contender(peers_python, "lejepa_steps", ["lightly", name, photos]),
                "hf_jepa": Contender(sys.executable, "lejepa_steps", ["fp32", name, photos]),
            }
            if Machine.detect(torch.device("cpu"), 1).fast_bf16:
                contenders["hf_jepa in bf16"] = Contender(sys.executable, "lejepa_steps", ["bf16", name, photos])
            runs = run_in_turns(contenders)
            speeds[name] = {who: [run["samples"] / run["seconds"] for run in own] for who, own in runs.items()}

    print(f"| LeJEPA, pictures a second | {' | '.join(SHAPES)} |\n|---|{'---|' * len(SHAPES)}")
    for who in contenders:
        print(f"| {who} | {' | '.join(with_spread(own[who]) for own in speeds.values())} |")
    print()

    return {"lejepa": min(median(own["hf_jepa"]) / median(own["lightly"]) for own in speeds.values())}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
