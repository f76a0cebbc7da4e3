"""What only a CUDA GPU can show. `make bench-gpu` runs these."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_jepa.training.loop import TrainingLoop
from tests.helpers import TINY_PRIOR, TINY_SLOTS, assert_same_run, losses, read_metrics, train_tiny
from tests.objectives.contrastive.makers import contrastive, save_text_model, write_table
from tests.training.toy import Toy, toy_trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SETTINGS = {"model.hidden_size": 64, "max_steps": 8, "dataloader_num_workers": 1}
OBJECTIVES = pytest.mark.parametrize(
    "objective",
    [
        {"objective.name": "lejepa", "objective.patch_dropout": 0.5, "model.whiten_features": True},
        {"objective.name": "ijepa", "objective.masks": "blocks"},
        {"objective.name": "vjepa", "objective.masks": "blocks", "data.frame_folders": False},
        {"objective.name": "classify", "model.mixer": "s5 mttt", "objective.mixup_alpha": 0.2, "optim": "lamb"},
    ],
)


@OBJECTIVES
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_steps_use_fused_attention_and_never_wait_for_the_device(precision, objective, photos, tmp_path, monkeypatch):
    take_step = TrainingLoop._take_step

    def strictly(self, batches, clock, rates):
        torch.cuda.set_sync_debug_mode("error" if clock.step > 1 else "default")
        try:
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]):
                return take_step(self, batches, clock, rates)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(TrainingLoop, "_take_step", strictly)
    train_tiny(photos, tmp_path, SETTINGS | objective | {precision: True, "gradient_accumulation_steps": 2})
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_text_and_generators_train(precision, photos, tmp_path):
    settings = SETTINGS | {precision: True}
    captions = write_table(
        tmp_path / "captions.csv", [["image", "text"], *([path, path.parent.name] for path in photos.glob("*/*"))]
    )
    runs = [train_tiny(captions, tmp_path / "dual", settings | contrastive(save_text_model(tmp_path / "text")))]
    runs.append(train_tiny(photos, tmp_path / "slots", settings | TINY_SLOTS | {"objective.encoder_steps": 4}))
    runs.append(train_tiny(photos, tmp_path / "prior", settings | TINY_PRIOR | {"objective.tokenizer": runs[-1]}))
    assert all(losses(run) and read_metrics(run)[-1]["step"] == 8 for run in runs)


def test_cuda_graphs_compile_once_and_follow_the_eager_run(photos, tmp_path):
    eager = train_tiny(photos, tmp_path / "eager", SETTINGS | {"bf16": True})
    with torch._dynamo.config.patch(error_on_recompile=True):
        compiling = {"bf16": True, "torch_compile_mode": "reduce-overhead", "eval_steps": 4}
        compiled = train_tiny(photos, tmp_path / "compiled", SETTINGS | compiling)
    assert losses(compiled) == pytest.approx(losses(eager), rel=0.02)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_resumed_run_follows_the_unbroken_one(photos, tmp_path):
    settings = SETTINGS | {"bf16": False, "milestone_steps": 4}
    unbroken = train_tiny(photos, tmp_path / "unbroken", settings)
    fork = settings | {"resume_from_checkpoint": unbroken / "checkpoint-4"}
    assert_same_run(unbroken, train_tiny(photos, tmp_path / "resumed", fork), tolerance=1e-3)


def test_the_device_skips_a_step_that_is_not_finite(tmp_path):
    toy = Toy(lambda output, step: output * (torch.nan if step == 3 else 1))
    toy_trainer(toy, tmp_path, max_steps=5, logging_steps=5, learning_rate=0.1).train()
    assert read_metrics(tmp_path)[0]["skipped_steps"] == 1
    assert toy.model.weight.item() == pytest.approx(0.6)
