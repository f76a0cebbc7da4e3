"""One contender's LeJEPA steps, with their loading: python -m benchmarks.speed.lejepa_steps CONTENDER SHAPE FOLDER

None has loader workers, which would work during the others' turns.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.speed import workload


class Shape(NamedTuple):
    size: str
    file_size: tuple[int, int]
    image_size: int
    patch_size: int
    width: int
    depth: int
    heads: int
    mlp_ratio: int
    embedding: int
    batch: int
    steps_a_turn: int


SHAPES = {
    "default": Shape("nano", (64, 64), 64, 8, 96, 3, 3, 2, 32, 128, 8),
    "small": Shape("small", (500, 375), 224, 16, 384, 12, 6, 4, 64, 32, 1),
}


def take_turns(step: Callable[[], object], shape: Shape) -> None:
    turns = []
    for _ in range(workload.WARM_UP_STEPS + workload.TIMED_STEPS):
        workload.wait_for_turn()
        started = time.perf_counter()
        for _ in range(shape.steps_a_turn):
            step()
        turns.append({"seconds": time.perf_counter() - started, "samples": shape.batch * shape.steps_a_turn})
    workload.wait_for_turn()
    workload.report(turns, 0)


def ours(in_fp32: bool, shape: Shape, folder: str) -> None:
    from hf_jepa import Clock, Recipe, train
    from hf_jepa.training.loop import TrainingLoop

    take_step = TrainingLoop._take_step

    def in_turns(trainer: TrainingLoop, batches: Any, clock: Clock, rates: Any) -> None:
        take_turns(lambda: take_step(trainer, batches, clock, rates), shape)
        sys.exit()

    settings = {"data.train": folder, "model.size": shape.size, "model.image_size": shape.image_size}
    settings |= {"model.num_hidden_layers": shape.depth, "model.intermediate_size": shape.mlp_ratio * shape.width}
    settings |= {"per_device_train_batch_size": shape.batch, "dataloader_num_workers": 0}
    if in_fp32:
        settings["bf16"] = False
    unscored = {"max_steps": 99, "data.knn_bank_size": 16, "data.knn_query_size": 16}
    with tempfile.TemporaryDirectory() as out, mock.patch.object(TrainingLoop, "_take_step", in_turns):
        train(Recipe.from_layers(settings, unscored, {"output_dir": out}))


def lightly(in_bf16: bool, shape: Shape, folder: str) -> None:
    """With our default's views, kept patches, projector and loss weights.

    It gets our Muon too, in its own precision, since torch's works only in bf16.
    """
    from lightly.data import LightlyDataset
    from lightly.loss import LeJEPALoss
    from lightly.models.modules import LeJEPAProjectionHead, MaskedVisionTransformerTIMM
    from lightly.transforms import SimCLRTransform
    from timm.models.vision_transformer import VisionTransformer

    from hf_jepa.training.optim.muon import Muon

    views = SimCLRTransform(shape.image_size, cj_strength=0.5, min_scale=0.3, gaussian_blur=0, hf_prob=0)
    loader = torch.utils.data.DataLoader(LightlyDataset(folder, views), shape.batch, shuffle=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    sizes: dict[str, Any] = {"embed_dim": shape.width, "depth": shape.depth, "num_heads": shape.heads}
    sizes["mlp_ratio"] = shape.mlp_ratio
    encoder = MaskedVisionTransformerTIMM(VisionTransformer(shape.image_size, shape.patch_size, num_classes=0, **sizes))
    projector = LeJEPAProjectionHead(shape.width, 8 * shape.width // 3, shape.embedding)
    loss = LeJEPALoss(0.02, sigreg_num_vectors=4 * shape.embedding)
    weights = [weight for weight in (*encoder.parameters(), *projector.parameters()) if weight.requires_grad]
    groups = [
        {"params": [weight for weight in weights if (weight.ndim > 1) == decays], "decays": decays}
        for decays in (True, False)
    ]
    optimizer = Muon(groups, 1e-4, fused=True)
    optimizer.in_bf16 = in_bf16
    cells = (shape.image_size // shape.patch_size) ** 2

    def step() -> None:
        images = torch.cat(next(batches)[0])
        kept = 1 + torch.rand(len(images), cells).argsort()[:, : round(cells / 3)]  # Token 0 is a class token.
        with torch.autocast("cpu", torch.bfloat16, in_bf16):
            embeddings = projector(encoder.encode(images, idx_keep=kept).mean(dim=1)).float().unflatten(0, (2, -1))
        loss(local_proj=embeddings, global_proj=embeddings).backward()
        optimizer.step()
        optimizer.zero_grad()

    take_turns(step, shape)


if __name__ == "__main__":
    contender, name, photos = sys.argv[1:]
    if contender.startswith("lightly"):
        lightly(contender.endswith(workload.IN_BF16), SHAPES[name], photos)
    else:
        ours(contender.endswith(workload.IN_FP32), SHAPES[name], photos)
