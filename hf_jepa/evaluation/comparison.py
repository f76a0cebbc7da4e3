"""Whether one model's score is really above another's, by a paired test on the same queries."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch

SIGNIFICANCE = 0.05
# Cross-validated queries vote for each other, so the test's p is too small. This bar keeps false claims under 5%.
CROSS_VALIDATED_SIGNIFICANCE = 0.01
# With fewer, leaving a query out of its class tips the neighbours' vote, and luck looks like a difference.
MIN_QUERIES = 30
NOTABLE_GAP = 0.05  # A larger gap that the test cannot confirm is not called level.


class Standing(StrEnum):
    ABOVE = "above"
    BELOW = "below"
    LEVEL = "level"
    UNKNOWN = "too few labels to tell"


class Comparison(NamedTuple):
    standing: Standing
    p_value: float

    def to_json(self) -> dict[str, str | float]:
        return {"standing": self.standing.value, "p_value": self.p_value}

    def against(self, baseline: str) -> str:
        """Put it in words, such as "above raw pixels"."""
        if self.standing is Standing.UNKNOWN:
            return f"too few labels to tell it from {baseline}"
        return f"level with {baseline}" if self.standing is Standing.LEVEL else f"{self.standing} {baseline}"


def compare(
    score: float,
    other: float,
    per_query: np.ndarray,
    others_per_query: np.ndarray | None,
    is_cross_validated: bool = False,
    groups: np.ndarray | None = None,
) -> Comparison:
    """Compare two mean scores by the queries, or groups, on which they differ.

    For accuracies this is McNemar's exact test. If the other's result for each query is not known, the two are taken to
    differ on as many as they could.
    """
    distinct, numbers = np.unique(np.arange(len(per_query)) if groups is None else groups, return_inverse=True)
    queries = len(distinct)
    if others_per_query is not None and len(others_per_query) == len(per_query):
        leads = np.bincount(numbers, per_query.astype(float) - others_per_query)
        wins, losses = int((leads > 0).sum()), int((leads < 0).sum())
    else:
        wins, losses = round(queries * min(score, 1 - other)), round(queries * min(other, 1 - score))
    p_value = sign_test(wins, losses)
    if queries < MIN_QUERIES:
        return Comparison(Standing.UNKNOWN, p_value)
    significance = CROSS_VALIDATED_SIGNIFICANCE if is_cross_validated else SIGNIFICANCE
    if p_value < significance and (wins - losses) * (score - other) > 0:
        return Comparison(Standing.ABOVE if wins > losses else Standing.BELOW, p_value)
    return Comparison(Standing.UNKNOWN if abs(score - other) > NOTABLE_GAP else Standing.LEVEL, p_value)


def sign_test(wins: int, losses: int) -> float:
    """The chance that a fair coin splits this unevenly, either way."""
    coin = torch.distributions.Binomial(wins + losses, torch.tensor(0.5, dtype=torch.float64))
    return min(1.0, 2 * float(coin.log_prob(torch.arange(min(wins, losses) + 1, dtype=torch.float64)).exp().sum()))
