"""What every contender trains: ViT-S/16 at 224 px with a 384 x 6 predictor."""

import json
import statistics
import sys

import torch
from torch import Tensor, nn

BATCH = 16
IMAGE_SIZE, PATCH_SIZE = 224, 16
WIDTH, HEADS = 384, 6
PREDICTOR_DEPTH = 6
WARM_UP_STEPS, TIMED_STEPS, ROUNDS = 2, 9, 3
IN_BF16, IN_FP32 = "_in_bf16", "_in_fp32"  # after the name of a contender that is not left to its default
WAITING = "waiting for a turn"
CELLS = (IMAGE_SIZE // PATCH_SIZE) ** 2


class LinearFlop:
    """Counts the work of every linear layer in this process, with its backward pass where it will have one."""

    def __init__(self) -> None:
        self.count = 0
        nn.modules.module.register_module_forward_hook(self._note)

    def take(self) -> int:
        count, self.count = self.count, 0
        return count

    def _note(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Linear):
            self.count += 2 * inputs[0].numel() * module.out_features * (3 if output.requires_grad else 1)


def has_bf16() -> bool:
    from hf_jepa.common.machine import Machine

    return Machine.detect(torch.device("cpu"), 1).fast_bf16


def wait_for_turn() -> None:
    """Until a line comes, or standard input ends."""
    print(WAITING, flush=True)
    sys.stdin.readline()


def report(steps: list[dict[str, float]], peak_bytes: float) -> None:
    """Each step has its `seconds`, `flop` and `samples`, and a sample's `context_tokens` and `predictor_tokens`."""
    timed = steps[WARM_UP_STEPS:]
    length = len(timed) // ROUNDS
    rounds = (timed[number * length : (number + 1) * length] for number in range(ROUNDS))
    means = [{key: statistics.mean(step[key] for step in part) for key in part[0]} for part in rounds]
    print(json.dumps([each | {"peak_memory_gb": peak_bytes / 1e9} for each in means]), flush=True)
