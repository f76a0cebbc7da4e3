"""LeJEPA from a folder of JPEGs to the optimiser's step, beside `lightly`.

python -m benchmarks.speed.lejepa PYTHON_WITH_THE_PEERS
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.lejepa_steps import SHAPES
from benchmarks.speed.loader import write_photos
from benchmarks.speed.timing import ratios, with_spread
from benchmarks.speed.turns import Contender, run_in_turns
from benchmarks.speed.workload import IN_BF16, IN_FP32, has_bf16


def measure(peers_python: str) -> dict[str, float]:
    """Prints a table, and returns the ratios."""
    speeds, pythons = {}, {"lightly": peers_python, "hf_jepa": sys.executable}
    if has_bf16():
        pythons |= {"lightly" + IN_BF16: peers_python, "hf_jepa" + IN_FP32: sys.executable}
    with tempfile.TemporaryDirectory() as scratch:
        for name, shape in SHAPES.items():
            photos = write_photos(Path(scratch, name), shape.batch * max(4, shape.steps_a_turn), shape.file_size)
            runs = run_in_turns({who: Contender(pythons[who], "lejepa_steps", [who, name, photos]) for who in pythons})
            speeds[name] = {who: [run["samples"] / run["seconds"] for run in own] for who, own in runs.items()}

    print(f"| LeJEPA, pictures a second | {' | '.join(SHAPES)} |\n|---|{'---|' * len(SHAPES)}")
    for who in pythons:
        print(f"| {who} | {' | '.join(with_spread(own[who]) for own in speeds.values())} |")
    print()
    return ratios("lejepa", speeds["small"], ["lightly"]) | ratios("lejepa_nano", speeds["default"], ["lightly"])


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
