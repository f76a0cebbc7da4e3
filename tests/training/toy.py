"""An objective small enough to work out by hand."""

import numpy as np
import torch
from torch import nn

from hf_jepa import Loss, Objective, Recipe, Trainer
from hf_jepa.training.optim.ema import frozen_copy


class Toy(Objective):
    """One weight and one bias, both starting at 1. The loss is `shape(weight + bias, step)`."""

    def __init__(self, shape=lambda output, step: output):
        super().__init__()
        self.shape = shape
        self.model = nn.Linear(1, 1)
        for parameter in self.model.parameters():
            nn.init.ones_(parameter)
        self.average = frozen_copy(self.model)

    def forward(self, batch, clock):
        output = self.model(batch["ones"])
        self.dtype_seen = output.dtype
        return Loss(self.shape(output.float().mean(), clock.step))

    def batch_builder(self):
        return lambda samples, draws: {"ones": torch.ones(len(samples), 1)}

    def ema_pairs(self):
        return [(self.model, self.average)]


def toy_trainer(objective, folder, **settings):
    defaults = {
        "max_steps": 1,
        "warmup_steps": 0,
        "lr_scheduler_type": "constant",
        "weight_decay": 0,
        "logging_steps": 1,
    }
    settings = Recipe(output_dir=str(folder), per_device_train_batch_size=2, **defaults | settings)
    return Trainer(objective, np.zeros((4, 2, 2), np.uint8), settings)
