"""How far a score could be from the one on endless test images."""

import math

Z_95 = 1.959964


def wilson_interval(accuracy: float, images: int) -> list[float]:
    """The 95% interval. It covers the choice of test images, and not that of the training seed."""
    spread = Z_95**2 / images
    half = math.sqrt(spread * (accuracy * (1 - accuracy) + spread / 4))
    return [round((accuracy + spread / 2 + sign * half) / (1 + spread), 4) + 0.0 for sign in (-1, 1)]
