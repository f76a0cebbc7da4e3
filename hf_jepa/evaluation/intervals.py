"""Confidence intervals for accuracies."""

import math

Z_95 = 1.959964


def wilson_interval(accuracy: float, images: int) -> list[float]:
    """Return the 95% Wilson interval of an accuracy. It covers the choice of test images, not the training seed."""
    spread = Z_95**2 / images
    half = math.sqrt(spread * (accuracy * (1 - accuracy) + spread / 4))
    return [round((accuracy + spread / 2 + sign * half) / (1 + spread), 4) + 0.0 for sign in (-1, 1)]
