"""What keeps a GPU busy, as far as a CPU can show it."""

from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode

from hf_jepa.training import loop
from hf_jepa.training.loop import TrainingLoop
from hf_jepa.training.optim.ema import CastWeights
from tests.helpers import assert_same_run, losses

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique"}
READS |= {"__bool__", "__float__", "__int__", "__index__"}


class ReadsOfValues(TorchFunctionMode):
    """Notes the calls with which a host would wait for its device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        indices = torch.utils._pytree.tree_leaves(args[1]) if name == "__getitem__" else []
        if name in READS or any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices):
            self.seen.append(name)
        return function(*args, **kwargs or {})


def test_a_step_never_reads_a_value(case, tmp_path, monkeypatch):
    reads, take_step, steps = ReadsOfValues(), TrainingLoop._take_step, []

    def watched(self, batches, clock, rates):
        loaded = iter([next(batches) for _ in range(self.layout.accumulation)])
        with reads:
            steps.append(take_step(self, loaded, clock, rates))
        return steps[-1]

    monkeypatch.setattr(TrainingLoop, "_take_step", watched)
    case.train(tmp_path, {"gradient_accumulation_steps": 2, "bf16": True})
    assert (len(steps), reads.seen) == (6, [])
    with reads:
        assert steps[0].applied
    assert reads.seen == ["__bool__"]


def test_reading_step_results_late_changes_nothing(case, tmp_path, monkeypatch):
    settings = {"logging_steps": 4, "max_steps": 9}
    at_once = case.train(tmp_path / "at once", settings)
    counted, record_steps = [], loop.record_steps

    def counting(results, *rest):
        counted.append(len(results))
        return record_steps(results, *rest)

    monkeypatch.setattr(loop, "seconds_between_checks", lambda device: 1e9)
    monkeypatch.setattr(loop, "record_steps", counting)
    assert_same_run(at_once, case.train(tmp_path / "late", settings))
    assert counted == [1, 2, 1, 2, 2, 1]


@pytest.mark.parametrize("case", ["ijepa", "vjepa", "classify", "slots", "prior"], indirect=True)  # with an average
def test_the_average_is_cast_once_for_all_passes(case, tmp_path, monkeypatch):
    settings = {"gradient_accumulation_steps": 2, "bf16": True}
    types_in_passes, accumulate = set(), TrainingLoop._accumulate_gradients

    def noting(self, batches, clock):
        layers = [layer for _, average in self.objective.ema_pairs() for layer in average.modules()]
        types_in_passes.update(layer.weight.dtype for layer in layers if isinstance(layer, nn.Linear))
        return accumulate(self, batches, clock)

    monkeypatch.setattr(TrainingLoop, "_accumulate_gradients", noting)
    cast_once = case.train(tmp_path / "once", settings)
    assert types_in_passes == {torch.bfloat16}

    types_in_passes.clear()
    monkeypatch.setattr(CastWeights, "for_run", lambda *_: CastWeights([], torch.bfloat16))
    every_pass = case.train(tmp_path / "every pass", settings)
    assert types_in_passes == {torch.float32}
    assert_same_run(cast_once, every_pass)


def test_one_graph_is_compiled_once(case, unbroken, tmp_path, monkeypatch):
    """Through accumulation, evaluations and checkpoints. Only the code generator is left out, for time."""
    compiler = CompileCounterWithBackend("aot_eager")
    compile_strictly = partial(torch.compile, backend=compiler, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda model, **_: compile_strictly(model))
    torch.compiler.reset()
    case.train(tmp_path, {"torch_compile": True} | case.split())
    assert compiler.frame_count == 1
    assert losses(tmp_path) == pytest.approx(losses(unbroken), abs=1e-5)
