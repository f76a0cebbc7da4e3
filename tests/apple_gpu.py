"""A pretended Apple GPU: the work runs on the CPU, and whatever MPS would refuse is noted.

The device is called `cpu:1`. Torch drops that index, so this module remembers which tensors would be on the device.
"""

import traceback
import weakref
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from unittest import mock

import torch
import yaml
from accelerate import PartialState
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cpu", 1)
LACKING_TYPES = (torch.float64, torch.complex128)
# Decompositions reached MPS late or not at all, so they are refused whatever this release of torch has.
DECOMPOSITIONS = ("linalg_eig", "linalg_svd", "linalg_qr", "linalg_lstsq")
CHOSEN_ONLY_FOR_A_CPU = "_for_cpu"


@cache
def operations_without_a_kernel():
    """The operations for which torch's own table has neither an MPS kernel nor one for all devices."""
    table = yaml.load((files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(), yaml.CSafeLoader)
    rows = {row["func"].partition("(")[0]: row for row in table}

    def has_kernel(row):
        backends = {name.strip() for names in row.get("dispatch", ()) for name in names.split(",")}
        if "MPS" in backends or any(name.startswith("Composite") for name in backends):
            return True
        return has_kernel(rows[row["structured_delegate"]]) if "structured_delegate" in row else not backends

    return {name for name, row in rows.items() if not has_kernel(row) and CHOSEN_ONLY_FOR_A_CPU not in name}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class AppleGpu:
    def __init__(self):
        self.faults = set()
        self.operations = 0
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self._storages

    def take(self, result):
        for tensor in tensors_in(result):
            with torch._C.DisableTorchFunction():
                self._storages.add(tensor.untyped_storage())
                if tensor.dtype in LACKING_TYPES:
                    self.note(str(tensor.dtype))
        return result

    def note(self, fault):
        ours = [frame for frame in traceback.extract_stack() if "/hf_jepa/" in frame.filename]
        self.faults.add(f"{fault} at {ours[-1].filename}:{ours[-1].lineno}" if ours else fault)


class _Transfers(TorchFunctionMode):
    """Follows tensors to the device and back."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = self.gpu, kwargs or {}
        if function == Tensor.device.__get__ and gpu.holds(args[0]):
            return DEVICE
        if function is Tensor.cpu and gpu.holds(args[0]):
            return self.move(args[0], torch.device("cpu"), None, False)
        if function is Tensor.to and not tensors_in(args[1:]):
            options = {name: value for name, value in kwargs.items() if name != "copy"}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **options)
            if device is not None and (device == DEVICE) != gpu.holds(args[0]):
                return self.move(args[0], device, dtype, non_blocking)
            if device is not None:
                return args[0].to(dtype or args[0].dtype, copy=kwargs.get("copy", False))
        if function is Tensor.copy_ and kwargs.get("non_blocking") and gpu.holds(args[0]) != gpu.holds(args[1]):
            gpu.note("a copy that does not block")
        if function in (Tensor.numpy, Tensor.__array__) and gpu.holds(args[0]):
            gpu.note("numpy")
        result = function(*args, **kwargs)
        if kwargs.get("device") in (DEVICE, str(DEVICE)) and isinstance(result, Tensor):
            return gpu.take(result.clone() if function is torch.as_tensor else result)
        return result

    def move(self, tensor, device, dtype, non_blocking):
        if non_blocking:
            self.gpu.note("a copy that does not block")
        with torch.utils._python_dispatch._disable_current_modes():
            copy = tensor.to(dtype or tensor.dtype, copy=True)
        return self.gpu.take(copy) if device == DEVICE else copy


class _Operations(TorchDispatchMode):
    """Checks each operation that has an input on the device, also in backward passes."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operation(*args, **kwargs or {})
        inputs = tensors_in(args, kwargs)
        if not any(map(self.gpu.holds, inputs)):
            return result
        self.gpu.operations += 1
        name = operation.name().removeprefix("aten::")
        if name in operations_without_a_kernel() or name.lstrip("_").startswith(DECOMPOSITIONS):
            self.gpu.note(name)
        if name == "copy_":  # Its destination stays where it is.
            return result
        return self.gpu.take(result)


@contextmanager
def apple_gpu():
    gpu = AppleGpu()
    PartialState()
    with (
        mock.patch.dict(PartialState._shared_state, device=DEVICE),
        mock.patch.dict("os.environ", HF_JEPA_ONEDNN="0"),
        mock.patch("hf_jepa.training.optim.optimizer.FUSED_DEVICES", ()),
        _Transfers(gpu),
        _Operations(gpu),
    ):
        try:
            yield gpu
        finally:
            AcceleratorState._reset_state()
