"""Timing contenders in turn, so that a machine's slow minutes hit them alike."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

from benchmarks.speed.workload import IN_BF16

Rates = dict[str, list[float]]  # samples a second, by contender and round


def alternate(contenders: Mapping[str, Iterator[object]], batches: int, batch_size: int, rounds: int) -> Rates:
    """A first round, which fills caches, is not counted."""
    rates: Rates = {name: [] for name in contenders}
    for _, name in itertools.product(range(1 + rounds), contenders):
        started = time.perf_counter()
        for _ in range(batches):
            next(contenders[name])
        rates[name].append(batches * batch_size / (time.perf_counter() - started))
    return {name: values[1:] for name, values in rates.items()}


def ratios(key: str, rates: Rates, peers: Sequence[str], ours: str = "hf_jepa") -> dict[str, float]:
    """Our speed against the fastest of the `peers` as they come, and against the fastest where they may use bf16."""
    in_any_precision = [*peers, *(peer + IN_BF16 for peer in peers if peer + IN_BF16 in rates)]
    return {
        name: median(rates[ours]) / max(median(rates[peer]) for peer in others)
        for name, others in ((key, peers), (f"{key}_same_precision", in_any_precision))
    }


def with_spread(values: list[float]) -> str:
    return "{:.4g} ({:.4g} to {:.4g})".format(*(float(f"{pick(values):.3g}") for pick in (median, min, max)))
