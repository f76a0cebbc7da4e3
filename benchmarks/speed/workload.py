"""What every contender trains: ViT-S/16 at 224 px with a 384 x 6 predictor, in fp32."""

import json
import statistics

BATCH = 16
IMAGE_SIZE, PATCH_SIZE = 224, 16
WIDTH, DEPTH, HEADS = 384, 12, 6
PREDICTOR_DEPTH = 6
WARM_UP_STEPS, TIMED_STEPS = 2, 6
CELLS = (IMAGE_SIZE // PATCH_SIZE) ** 2


def report(seconds: list[float], context: list[float], predictor: list[float], peak_bytes: float) -> None:
    """For each step: its time, an image's context tokens, and the tokens of all its predictor sequences."""
    means = (statistics.mean(values[WARM_UP_STEPS:]) for values in (seconds, context, predictor))
    result = dict(zip(("seconds", "context_tokens", "predictor_tokens"), means, strict=True))
    print(json.dumps(result | {"peak_memory_gb": peak_bytes / 1e9}))


def nominal_flop(context_tokens: float, predictor_tokens: float) -> float:
    """For one image, of the blocks' linear layers alone, if every layer computed every token."""
    forward_per_token_and_layer = 24 * WIDTH**2
    return forward_per_token_and_layer * (DEPTH * (CELLS + 3 * context_tokens) + 3 * PREDICTOR_DEPTH * predictor_tokens)
