"""The training steps, the loader and `embed` beside their peers. The last line is JSON with the ratios.

python -m benchmarks.speed PYTHON_WITH_THE_PEERS
"""

import json
import sys
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from benchmarks.speed import embedding, lejepa, loader
from benchmarks.speed.timing import with_spread
from benchmarks.speed.turns import Contender, run_in_turns
from benchmarks.speed.workload import ROUNDS
from hf_jepa.common.fast_linear import onednn_product, prefers_onednn

PEERS = ("lightly", "stable_pretraining")
OURS = ("default", "same_maths", *["same_maths_without_onednn"] * prefers_onednn())
WITHOUT_PEERS = ("video", "image_sample", "video_sample")


def contenders(names: Sequence[str], peers_python: str) -> dict[str, Contender]:
    return {
        name: Contender(peers_python, "peers", [name]) if name in PEERS else Contender(sys.executable, "ours", [name])
        for name in names
    }


def ceiling() -> float:
    """FLOP a second of a large matrix product, by the faster of torch's two libraries."""
    side, times = 2048, []
    left, right = torch.randn(2, side, side)
    products: list[Any] = [torch.matmul, onednn_product] if torch.backends.mkldnn.is_available() else [torch.matmul]
    for product in products * 10:
        started = time.perf_counter()
        product(left, right)
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)


def measure_steps(peers_python: str) -> dict[str, float]:
    """Prints a table, and returns each contender's median speed."""
    runs = run_in_turns(contenders((*PEERS, *OURS), peers_python))
    for name in WITHOUT_PEERS:
        runs |= run_in_turns(contenders([name], peers_python))

    most_flop = ceiling()
    print(f"{torch.get_num_threads()} threads; a large matrix product runs at {most_flop / 1e9:.0f} GFLOP/s\n")
    columns = ("Samples a second", "Context tokens", "Predictor tokens", "GFLOP", "Share of the ceiling", "Peak GB")
    print(f"| Step | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    speeds = {name: [run["samples"] / run["seconds"] for run in own] for name, own in runs.items()}
    for name, own in runs.items():
        middle = {key: median(run[key] for run in own) for key in own[0]}
        print(
            f"| {name} | {with_spread(speeds[name])} | {middle['context_tokens']:.0f} | "
            f"{middle['predictor_tokens']:.0f} | {middle['flop'] / middle['samples'] / 1e9:.3g} | "
            f"{middle['flop'] / middle['seconds'] / most_flop:.0%} | {middle['peak_memory_gb']:.2f} |"
        )
    return {name: median(values) for name, values in speeds.items()}


def main(peers_python: str) -> None:
    ratios = lejepa.measure(peers_python)
    speeds = measure_steps(peers_python)
    embedded, loaded = embedding.measure(ROUNDS), loader.measure(2 * ROUNDS + 1)
    print("\n| Samples a second | Plain | hf_jepa | From its cache |\n|---|---|---|---|")
    for name, rates in (loaded | {"`embed`": embedded}).items():
        cells = (with_spread(rates[key]) if key in rates else "" for key in ("plain", "hf_jepa", "cached"))
        print(f"| {name} | {' | '.join(cells)} |")

    ratios |= {name: speeds[name] / max(speeds[peer] for peer in PEERS) for name in OURS}
    compared = {"loader": loaded["500x375 JPEGs"], "lejepa_loader": loaded[loader.VIEWS], "embed": embedded}
    for name, rates in compared.items():
        ratios[name] = median(rates["hf_jepa"]) / median(rates["plain"])
    print(f"\n{json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
