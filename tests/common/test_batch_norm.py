import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from hf_jepa.common.batch_norm import share_batch_norms
from tests.backbones.makers import STOCK, scrambled
from tests.helpers import train_tiny

STEM = "resnet.embedder.embedder.normalization"


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("kind", ["torch", "timm"])
def test_it_computes_what_the_layer_did_and_changes_nothing(kind, is_training):
    from timm.layers import BatchNormAct2d

    theirs = scrambled(nn.BatchNorm2d(3) if kind == "torch" else BatchNormAct2d(3)).train(is_training)
    share_batch_norms(ours := copy.deepcopy(theirs))
    before, inputs = copy.deepcopy(theirs.state_dict()), torch.randn(4, 3, 5, 5)
    torch.testing.assert_close(ours(inputs), theirs(inputs))
    torch.testing.assert_close(ours.state_dict(), before, atol=0, rtol=0)


def one_step(photos, out, more):
    settings = STOCK["resnet"] | {"objective.name": "classify", "max_steps": 1, "learning_rate": 0}
    return load_file(train_tiny(photos, out, settings | more) / "model.safetensors")


def test_running_statistics_are_of_the_whole_step_however_it_is_split(photos, tmp_path):
    whole = one_step(photos, tmp_path / "whole", {})
    halves = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    split = one_step(photos, tmp_path / "split", halves)
    assert whole[f"{STEM}.running_mean"].all() and split[f"{STEM}.num_batches_tracked"] == 1
    for name in (f"{STEM}.running_mean", f"{STEM}.running_var"):
        torch.testing.assert_close(split[name], whole[name])


def test_an_average_follows_the_running_statistics(photos, tmp_path):
    plain = one_step(photos, tmp_path / "plain", {})
    halfway = {"objective.ema": True, "ema_momentum": 0.5, "final_ema_momentum": 0.5}
    average = one_step(photos, tmp_path / "average", halfway)
    torch.testing.assert_close(average[f"{STEM}.running_mean"], plain[f"{STEM}.running_mean"] / 2)
