"""Time and memory of one block's forward and backward pass, for each mixer, as the tokens grow.

python -m benchmarks.mixer_cost

Nothing else should be running.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from benchmarks.mixers import MIXERS
from hf_jepa import JepaEncoder, JepaEncoderConfig
from hf_jepa.backbones.mixer_settings import MixerSettings
from hf_jepa.common.machine import keep_freed_memory

NAMES = ("attention", "s5", "linear_elu", "mttt_linear", "mttt_mlp")
TOKENS_IN_A_BATCH = 16_384  # at every length, so that a cost that is linear shows as constant
ROUNDS = 3


def one_block(name: str, side: int, device: str) -> JepaEncoder:
    """Of ViT-Ti, on one-pixel patches."""
    settings = MixerSettings(**MIXERS[name])
    settings.resolve_mixers(depth=1)
    shape: dict[str, Any] = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    config = JepaEncoderConfig(**shape, **dict(settings), num_hidden_layers=1, image_size=side, patch_size=1)
    return JepaEncoder(config).to(device)


def seconds_of(model: JepaEncoder, images: Tensor) -> float:
    started = time.perf_counter()
    model(images).pooler_output.square().sum().backward()
    images[0, 0, 0, 0].item()  # waits for a GPU
    return time.perf_counter() - started


def bytes_kept(model: JepaEncoder, images: Tensor) -> int:
    """For the backward pass, which is what adds up over the layers."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    return sum(storage.nbytes() for storage in storages.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", type=int, nargs="+", default=[16, 32, 45, 64, 128], help="of the grid")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    keep_freed_memory()
    print(f"Milliseconds / MB for one sample\n\n| Tokens | {' | '.join(NAMES)} |\n|---|{'---|' * len(NAMES)}")
    for side in given.sides:
        images = torch.randn(max(1, TOKENS_IN_A_BATCH // side**2), 3, side, side, device=given.device)
        models = [one_block(name, side, given.device) for name in NAMES]
        kept = [bytes_kept(model, images) / len(images) for model in models]  # This also warms up.
        rounds = [[seconds_of(model, images) / len(images) for model in models] for _ in range(ROUNDS)]
        seconds = map(statistics.median, zip(*rounds, strict=True))
        cells = [f"{1e3 * own:,.0f} / {size / 1e6:,.1f}" for own, size in zip(seconds, kept, strict=True)]
        print(f"| {side**2:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
