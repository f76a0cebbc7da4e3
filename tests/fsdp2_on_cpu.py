"""`recipes/pretrain.py`, with Accelerate talked into taking its FSDP2 path on CPUs, which it never would."""

import sys

from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hf_jepa.cli import main
from hf_jepa.training.loop import TrainingLoop

construct, train = Accelerator.__init__, TrainingLoop.train


def construct_as_on_gpus(self, **options):
    construct(self, **options)
    self.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def train_and_check_the_sharding(self):
    train(self)
    assert all(isinstance(parameter, DTensor) for parameter in self.objective.parameters())
    for pair in self.objective.ema_pairs():
        student, average = ([isinstance(part, FSDPModule) for part in model.modules()] for model in pair)
        assert any(student) and student == average


Accelerator.__init__, TrainingLoop.train = construct_as_on_gpus, train_and_check_the_sharding
sys.exit(main(["train", *sys.argv[1:]]))
