"""Timing contenders in turn, so that a machine's slow minutes hit them alike."""

import itertools
import time
from collections.abc import Iterator, Mapping
from statistics import median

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


def with_spread(values: list[float]) -> str:
    return "{:.4g} ({:.4g} to {:.4g})".format(*(float(f"{pick(values):.3g}") for pick in (median, min, max)))
