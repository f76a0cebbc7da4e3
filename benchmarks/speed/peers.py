"""Steps of other libraries' I-JEPA, on a batch that is ready in memory: python -m benchmarks.speed.peers NAME"""

import copy
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.speed import workload

# From a step's number and its images to its loss, context tokens and predictor tokens
Forward = Callable[[int, Tensor], tuple[Tensor, int, int]]
Peer = tuple[list[Any], Forward, Callable[[], None]]  # the trained parameters, that function, and the EMA update

TIMM_MODEL = "vit_small_patch16_224"


def lightly() -> Peer:
    """With the very masks that our `same_maths` run draws."""
    import timm
    from lightly.models import utils
    from lightly.models.modules import IJEPAPredictorTIMM, MaskedVisionTransformerTIMM

    from hf_jepa.data.rng import Draws
    from hf_jepa.objectives.jepa.masks import ReferenceMasks

    encoder = MaskedVisionTransformerTIMM(timm.create_model(TIMM_MODEL, num_classes=0))
    teacher = copy.deepcopy(encoder).requires_grad_(False)
    width = workload.WIDTH
    predictor = IJEPAPredictorTIMM(workload.CELLS, workload.PREDICTOR_DEPTH, width, width, workload.HEADS)

    def forward(step: int, images: Tensor) -> tuple[Tensor, int, int]:
        draws = Draws(0, step * workload.BATCH, workload.BATCH)
        draws.uniform()  # as our crop does, which draws first
        contexts, targets = map(torch.from_numpy, ReferenceMasks(workload.IMAGE_SIZE // workload.PATCH_SIZE)(draws))
        context, blocks = contexts[:, 0], list(targets.unbind(1))
        with torch.no_grad():  # Token 0 is a class token, which the context leaves out.
            wanted = utils.apply_masks(F.layer_norm(teacher.encode(images)[:, 1:], (width,)), blocks)
        predicted = predictor(encoder.encode(images, idx_keep=context + 1), [context], blocks)
        return (
            F.smooth_l1_loss(predicted, wanted),
            context.shape[1],
            len(blocks) * (context.shape[1] + targets.shape[2]),
        )

    return (
        [*encoder.parameters(), *predictor.parameters()],
        forward,
        lambda: utils.update_momentum(encoder, teacher, 0.996),
    )


def stable_pretraining() -> Peer:
    """With its own masks. Its token counts are read from the inputs of its first MLPs."""
    from stable_pretraining.methods.ijepa import IJEPA

    model = IJEPA(TIMM_MODEL, workload.WIDTH, workload.PREDICTOR_DEPTH).train()
    tokens = {"encoder": 0, "predictor": 0}
    for name, network in (("encoder", model.encoder.student), ("predictor", model.predictor)):

        def count(_: Any, inputs: tuple[Tensor, ...], name: str = name) -> None:
            tokens[name] += inputs[0].shape[:-1].numel() // workload.BATCH

        next(module for path, module in network.named_modules() if path.endswith("mlp")).register_forward_pre_hook(
            count
        )

    def forward(step: int, images: Tensor) -> tuple[Tensor, int, int]:
        tokens.update(encoder=0, predictor=0)
        return model(images).loss, tokens["encoder"], tokens["predictor"]

    return list(model.parameters()), forward, model.encoder.update_teacher


def main(name: str) -> None:
    torch.manual_seed(0)
    parameters, forward, update_average = {"lightly": lightly, "stable_pretraining": stable_pretraining}[
        name.removesuffix(workload.IN_BF16)
    ]()
    optimizer = torch.optim.AdamW([each for each in parameters if each.requires_grad], lr=1e-4, fused=True)
    images = torch.randn(workload.BATCH, 3, workload.IMAGE_SIZE, workload.IMAGE_SIZE)
    steps, flop = [], workload.LinearFlop()
    for step in range(workload.WARM_UP_STEPS + workload.TIMED_STEPS):
        workload.wait_for_turn()
        started = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, name.endswith(workload.IN_BF16)):
            loss, context, predictor = forward(step, images)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        update_average()
        work = {"seconds": time.perf_counter() - started, "flop": flop.take(), "samples": workload.BATCH}
        steps.append(work | {"context_tokens": context, "predictor_tokens": predictor})
    workload.wait_for_turn()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    workload.report(steps, peak)


if __name__ == "__main__":
    main(sys.argv[1])
