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
from benchmarks.speed.timing import Rates, ratios, with_spread
from benchmarks.speed.turns import Contender, run_in_turns
from benchmarks.speed.workload import IN_BF16, IN_FP32, ROUNDS, has_bf16
from hf_jepa.common.fast_linear import onednn_product, prefers_onednn

PEERS = ("lightly", "stable_pretraining")
WITHOUT_PEERS = ("video", "image_sample", "video_sample")


def contenders(names: Sequence[str], peers_python: str) -> dict[str, Contender]:
    return {
        name: Contender(peers_python, "peers", [name])
        if name.startswith(PEERS)
        else Contender(sys.executable, "ours", [name])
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


def measure_steps(peers_python: str) -> Rates:
    """Prints a table, and returns each contender's speeds."""
    names = [*PEERS, "default", "same_maths"]
    if prefers_onednn():
        names.append("same_maths_without_onednn")
    if has_bf16():
        names += ["default" + IN_FP32, *(peer + IN_BF16 for peer in PEERS)]
    runs = run_in_turns(contenders(names, peers_python))
    for name in WITHOUT_PEERS:
        runs |= run_in_turns(contenders([name], peers_python))

    most_flop = ceiling()
    print(f"{torch.get_num_threads()} threads; a large matrix product in fp32 runs at {most_flop / 1e9:.0f} GFLOP/s\n")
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
    return speeds


def main(peers_python: str) -> None:
    found = lejepa.measure(peers_python)
    speeds = measure_steps(peers_python)
    embedded, started = embedding.measure(ROUNDS), embedding.measure_with_start_up(ROUNDS)
    loaded = loader.measure(2 * ROUNDS + 1)
    print("\n| Samples a second | Plain | Plain in bf16 | hf_jepa | From its cache |\n|---|---|---|---|---|")
    for name, rates in (loaded | {"`embed`": embedded, "`embed` of ten, with start-up": started}).items():
        keys = ("plain", "plain" + IN_BF16, "hf_jepa", "cached")
        print(f"| {name} | {' | '.join(with_spread(rates[key]) if key in rates else '' for key in keys)} |")

    found |= ratios("ijepa", speeds, PEERS, "default") | ratios("embed", embedded, ["plain"])
    found["ijepa_same_maths"] = median(speeds["same_maths"]) / max(median(speeds[peer]) for peer in PEERS)
    compared = {"loader": loaded["500x375 JPEGs"], "lejepa_loader": loaded[loader.VIEWS], "embed_of_ten": started}
    for name, rates in compared.items():
        found[name] = median(rates["hf_jepa"]) / median(rates["plain"])
    print(f"\n{json.dumps({name: round(ratio, 2) for name, ratio in found.items()})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
