"""Converting weights and optimiser state between their live, perhaps sharded, form and whole tensors by name."""

import torch
from torch import Tensor, nn

from ...common.errors import UsageError
from ..sharding import shard_like, whole


def copy_weights(module: nn.Module, keep: bool) -> dict[str, Tensor]:
    """Copy the unsharded weights to the CPU. Every process must call this, but only those with `keep` get them."""
    return _copy(module.state_dict(), keep)


def copy_optimizer_state(optimizer: torch.optim.Optimizer, module: nn.Module, keep: bool) -> dict[str, Tensor]:
    named = {
        f"{name}/{key}": value
        for name, parameter in module.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
    }
    return _copy(named, keep)


def restore_weights(module: nn.Module, saved: dict[str, Tensor]) -> None:
    live = module.state_dict()
    if misfits := sorted(live.keys() ^ saved.keys()) or [
        name for name in live if live[name].shape != saved[name].shape
    ]:
        raise UsageError(f"Cannot resume: the checkpoint is of other networks, as {misfits[0]} shows.")
    module.load_state_dict({name: shard_like(tensor, live[name]) for name, tensor in saved.items()})


def restore_optimizer_state(optimizer: torch.optim.Optimizer, module: nn.Module, saved: dict[str, Tensor]) -> None:
    parameters = dict(module.named_parameters())
    for name_and_key, tensor in saved.items():
        name, _, key = name_and_key.rpartition("/")
        parameter = parameters[name]
        if key == "step":
            value = tensor.to(parameter.device if optimizer.defaults.get("fused") else "cpu", copy=True)
        else:
            value = shard_like(tensor, parameter)
        optimizer.state[parameter][key] = value


def _copy(tensors: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    copies = {}
    for name, tensor in tensors.items():
        gathered = whole(tensor)
        if keep:
            copies[name] = gathered.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copies
