"""The training step and the loader beside their peers, in alternating runs. The last line is JSON with the ratios.

python -m benchmarks.speed PYTHON_WITH_THE_PEERS [ROUNDS]
"""

import json
import os
import subprocess
import sys
import time
from statistics import median
from typing import Any

import torch

from hf_jepa.fast_linear import onednn_product

from . import loader, workload
from .ours import VARIANTS

PEERS = ("lightly", "stable_pretraining")
# The peers must neither download nor report anything.
OFFLINE = {"HF_HUB_OFFLINE": "1", "LIGHTLY_DID_VERSION_CHECK": "True", "WANDB_MODE": "disabled"}


def run_once(name: str, peers_python: str) -> dict[str, float]:
    python, module = (peers_python, "peers") if name in PEERS else (sys.executable, "ours")
    environment = os.environ | OFFLINE | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    done = subprocess.run(
        [python, "-m", f"{__package__}.{module}", name], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr}")
    return json.loads(next(line for line in reversed(done.stdout.splitlines()) if line.startswith("{")))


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


def with_spread(values: list[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def main(peers_python: str, rounds: str = "3") -> None:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in (*PEERS, *VARIANTS)}
    for number in range(int(rounds)):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            runs[name].append(run_once(name, peers_python))
            print(f"Round {number + 1}, {name}: {runs[name][-1]['seconds']:.2f} s a step", file=sys.stderr)

    most_flop = ceiling()
    print(f"{torch.get_num_threads()} threads; a large matrix product runs at {most_flop / 1e9:.0f} GFLOP/s\n")
    print("| Step | Images a second | Context tokens | Predictor tokens | Peak memory, GB | Share of that ceiling |")
    print("|---|---|---|---|---|---|")
    speeds = {name: [workload.BATCH / run["seconds"] for run in own] for name, own in runs.items()}
    for name, own in runs.items():
        context, predictor, memory = (
            median(run[key] for run in own) for key in ("context_tokens", "predictor_tokens", "peak_memory_gb")
        )
        share = median(speeds[name]) * workload.nominal_flop(context, predictor) / most_flop
        print(
            f"| {name} | {with_spread(speeds[name])} | {context:.0f} | {predictor:.0f} | {memory:.2f} | {share:.0%} |"
        )

    rates = loader.measure(2 * int(rounds) + 1)
    print("\n| Loader | Images a second on one core |\n|---|---|")
    print("\n".join(f"| {name} | {with_spread(values)} |" for name, values in rates.items()), end="\n\n")

    faster_peer = max(median(speeds[name]) for name in PEERS)
    ratios = {name: median(speeds[name]) / faster_peer for name in VARIANTS}
    ratios["loader"] = median(rates["hf_jepa"]) / median(rates["pillow"])
    print(json.dumps({name: round(ratio, 2) for name, ratio in ratios.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
