"""What the latent cache saves a prior's training step, and the key-value cache its sampling.

python -m benchmarks.generation TOKENIZER

TOKENIZER is the export of `recipes/slots/sample.yaml`. Nothing else should be running.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from hf_jepa import JepaSlotPrior, Recipe, train
from hf_jepa.models.slot_prior import JepaSlotPriorConfig
from hf_jepa.models.slot_tokenizer import JepaSlotTokenizerConfig

ROUNDS = 3
QUICK = {"max_steps": 12, "logging_steps": 1, "eval_steps": 0, "disable_tqdm": True, "objective.eval_samples": 10}
QUICK |= {"objective.sampling_steps": 2, "data.knn_bank_size": 50, "data.knn_query_size": 50}


def step_seconds(tokenizer: Path, out: Path, cache: Path | None) -> float:
    own = {"objective.name": "prior", "objective.tokenizer": tokenizer, "objective.latent_cache": cache}
    train(Recipe.from_layers(QUICK, own, {"output_dir": out}))
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return statistics.median(line["step_seconds"] for line in lines if "step_seconds" in line)


def sampling_seconds(prior: Any, use_cache: bool) -> float:
    started = time.perf_counter()
    prior.sample_slots([0] * 8, guidance=2, use_cache=use_cache)
    return time.perf_counter() - started


def summary(name: str, pairs: list[tuple[float, float]]) -> str:
    ratios = sorted(plain / cached for plain, cached in pairs)
    plain, cached = map(statistics.median, zip(*pairs, strict=True))
    return f"{name}: {plain:.3g} s, and {cached:.3g} s with the cache; ratios {ratios[0]:.2f} to {ratios[-1]:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer", type=Path)
    tokenizer, lines = parser.parse_args().tokenizer, []

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pairs = [
            (
                step_seconds(tokenizer, scratch / f"a{n}", None),
                step_seconds(tokenizer, scratch / f"b{n}", scratch / "c"),
            )
            for n in range(ROUNDS)
        ]
    lines.append(summary("A step of the sample prior", pairs))

    # Random weights take as long as trained ones.
    for slots, width, depth in ((8, 128, 3), (32, 384, 8)):
        torch.manual_seed(0)
        config = JepaSlotPriorConfig(
            tokenizer_config=JepaSlotTokenizerConfig.from_pretrained(tokenizer),
            **{"num_slots": slots, "hidden_size": width, "num_hidden_layers": depth, "head_hidden_size": 128},
        )
        prior = JepaSlotPrior(config).eval()
        pairs = [(sampling_seconds(prior, False), sampling_seconds(prior, True)) for _ in range(ROUNDS)]
        lines.append(summary(f"8 samples of {slots} slots, {width} wide and {depth} deep", pairs))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
