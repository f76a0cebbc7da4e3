"""The few places where tensors sharded by FSDP2 differ from plain ones."""

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """Every process must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy of `tensor`, which every process holds whole, placed as `model` is."""
    tensor = tensor.to(model.device, copy=True)
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor


def reshard(module: nn.Module) -> None:
    """A block that had no backward pass, such as an EMA encoder's, may still hold its gathered weights."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()
