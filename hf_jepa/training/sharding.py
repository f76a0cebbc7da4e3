"""The few places where tensors sharded by FSDP2 differ from plain ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """The unsharded tensor. Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Copy `tensor`, which every process holds whole, to the device and sharding of the tensor `model`."""
    tensor = tensor.to(model.device, copy=True)
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor


def reshard(module: nn.Module) -> None:
    """Free gathered weights. A block that had no backward pass, such as an EMA encoder's, may still hold them."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def whole_model(model: Any) -> nn.Module:
    """An unsharded copy of a transformers model, in evaluation mode. Every process must call this."""
    with torch.device("meta"):
        copy = type(model)(model.config).eval()
    copy.load_state_dict({key: whole(value) for key, value in model.state_dict().items()}, assign=True)
    for key, buffer in model.named_buffers():  # including unsaved ones, such as a text model's positions
        owner, _, attribute = key.rpartition(".")
        setattr(copy.get_submodule(owner), attribute, buffer)
    return copy
