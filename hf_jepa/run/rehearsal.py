"""Counting the memory and arithmetic of a training step, by taking it on tensors that have shapes and no values."""

import copy
import statistics
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from ..backbones.architectures import backbone_class
from ..common.global_batch import pretending
from ..data.loading import Batch, Sample
from ..data.rng import Draws
from ..objectives.facts import RunFacts
from ..objectives.method import freeze_lower_stages
from ..recipe.schema import Recipe
from ..training.objective import Clock, Objective, tune_layers
from ..training.optim.optimizer import build_optimizer

CPU = torch.device("cpu")
FEW_DRAWS, MANY_DRAWS = 4, 32  # of a batch, to see whether its shapes vary, and how far
LONG_CAPTION = "a " * 512


class StepCost(NamedTuple):
    """What a step takes on one device. Sizes are in bytes, and leave out the libraries and any cache."""

    batch: int
    flop: float  # of one pass forwards and backwards, in matrix products and convolutions
    peak: int  # with the whole model on every device
    state: int  # the part of that which is weights, gradients and the optimiser's moments
    gathered: int  # the whole weights and gradients that FSDP2 holds at a time, beside its shards

    def memory(self, shards: int = 1) -> float:
        return self.peak if shards == 1 else self.peak - self.state + self.state / shards + self.gathered

    def least_memory_at(self, batch: int, shards: int) -> float:
        """What a smaller `batch` would take if all but the state shrank with it."""
        return self.memory(shards) - (self.peak - self.state) * (1 - batch / self.batch)


@dataclass
class Rehearsal:
    """Takes a run's own step, with its masks, teacher and optimiser. Only the batch size may be unresolved."""

    recipe: Recipe
    facts: RunFacts
    _costs: dict[int, StepCost] = field(default_factory=dict)

    def largest_batch(self, sizes: Iterable[int], room: float, shards: int = 1) -> int | None:
        """The first of the falling batch `sizes` that fits in so many bytes."""
        cost = None
        for size in sizes:
            if cost is None or cost.least_memory_at(size, shards) <= room:
                cost = self.cost(size)
                if cost.memory(shards) <= room:
                    return size
        return None

    def cost(self, batch_size: int) -> StepCost:
        """Masks may differ in size from step to step. Then the memory is for the largest, and the rest for the mean."""
        if batch_size not in self._costs:
            draws = [self._shapes(batch_size, number) for number in range(FEW_DRAWS)]
            if len({str(batch) for batch in draws}) == 1:
                self._costs[batch_size] = self._rehearse(draws[0], batch_size)
            else:
                draws += (self._shapes(batch_size, number) for number in range(FEW_DRAWS, MANY_DRAWS))
                largest, usual = (self._rehearse(_merged(draws, pick), batch_size) for pick in (max, statistics.mean))
                self._costs[batch_size] = largest._replace(flop=usual.flop)
        return self._costs[batch_size]

    def _rehearse(self, batch: Batch, size: int) -> StepCost:
        objective = self._objective
        with (
            FakeTensorMode(allow_non_fake_inputs=True),
            _Counter() as counter,
            pretending(self.facts.machine.processes),
        ):
            return self._step(self._fake_copy(objective), batch, size, counter)

    def _shapes(self, size: int, number: int) -> Batch:
        return tree_map_only(Tensor, lambda tensor: tensor.to("meta"), self._batch(size, number))

    @cached_property
    def _objective(self) -> Objective:
        """The run's networks, with no memory behind their weights."""
        facts = self.facts
        if facts.text_model:  # Like a resumed run, it need not load that model's weights.
            facts = replace(facts, files=facts.text_model.files)
        # A text tower and an adapted stock network are tried as they are built, for which they need real weights.
        is_stock = not backbone_class(self.recipe.model).can_drop_tokens
        is_tried = facts.text_model or (is_stock and self.recipe.objective.fits_to_parent)
        # torch warns that loading a parent into empty weights does nothing.
        with (
            nullcontext() if is_tried else init_empty_weights(),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
        ):
            objective = self.recipe.build(facts).objective
        freeze_lower_stages(objective, self.recipe.model)
        tune_layers(objective, self.recipe, self.facts.machine.device)
        return objective.train()

    def _batch(self, size: int, number: int = 0) -> Batch:
        """A real batch of blank samples, since the shapes of masks depend on what is drawn."""
        data, model, targets = self.recipe.data, self.recipe.model, self.facts.targets
        shape = (data.num_channels, model.image_size, model.image_size)
        blank = torch.zeros(shape, dtype=torch.float32 if data.high_precision else torch.uint8)
        label = targets.names[0] if targets.names and targets.label_type != "regression" else "0"
        sample = Sample(blank.expand(model.num_frames, *shape) if data.is_video else blank, label, (LONG_CAPTION,))
        return self._objective.batch_builder()([sample] * size, Draws(self.recipe.seed, number * size, size))

    def _fake_copy(self, objective: Objective) -> Objective:
        teacher = self.facts.teacher
        networks = nn.ModuleList([objective, teacher.encoder.backbone.model] if teacher else [objective])
        fakes: dict[int, Any] = {id(buffer): _fake(buffer) for buffer in networks.buffers()}
        fakes |= {id(weight): nn.Parameter(_fake(weight), weight.requires_grad) for weight in networks.parameters()}
        return copy.deepcopy(objective, fakes)

    def _step(self, objective: Objective, batch: Batch, size: int, counter: "_Counter") -> StepCost:
        recipe, trained = self.recipe, [weight for weight in objective.parameters() if weight.requires_grad]
        for _, average in objective.ema_pairs():
            average.eval()
        if self.facts.machine.processes > 1 or recipe.gradient_accumulation_steps > 1:  # Gradients then outlive a pass.
            for weight in trained:
                weight.grad = torch.zeros_like(weight)
        batch = tree_map_only(Tensor, _fake, batch)
        with torch.autocast("cpu", torch.bfloat16, recipe.mixed_precision != "no"):
            loss = objective(batch, Clock(1, 2)).value
        loss.backward()
        flop, peak_of_the_pass = counter.flop, counter.peak
        optimizer = build_optimizer(objective.parameter_groups(), recipe, CPU)
        optimizer.step()
        moments = _bytes(tree_leaves(list(optimizer.state.values())))  # A later pass finds them there.
        state = _bytes(objective.parameters()) + _bytes(trained) + moments
        return StepCost(size, flop, max(peak_of_the_pass + moments, counter.peak), state, _gathered_bytes(objective))


def _merged(batches: list[Batch], pick: Callable[[Any], float]) -> Batch:
    """A batch whose every length is `pick` of that length in all `batches`."""

    def merge(first: Any, *others: Any) -> Any:
        if not isinstance(first, Tensor):
            return first
        shapes = [each.shape for each in (first, *others)]
        return first.new_empty([round(pick(lengths)) for lengths in zip(*shapes, strict=True)])

    return tree_map(merge, *batches)


def _gathered_bytes(objective: Objective) -> int:
    """FSDP2 holds whole a block, the next one and a block's gradients, and the weights outside blocks with theirs."""
    blocks = [module for module in objective.modules() if type(module).__name__ in objective._no_split_modules]
    sizes = [_bytes(block.parameters()) for block in blocks]
    return 3 * max(sizes, default=0) + 2 * (_bytes(objective.parameters()) - sum(sizes))


def _fake(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _Counter(TorchDispatchMode):
    """Counts floating-point operations, and the bytes of all tensors that are alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.flop = self.live = self.peak = 0
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.flop += _flop(function.overloadpacket, args, kwargs or {}, result)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _flop(operation: Any, args: Any, kwargs: Any, result: Any) -> int:
    """torch has no formula for a CPU's fused attention, and that for a convolution's gradients ignores its groups."""
    if operation is torch.ops.aten.convolution_backward:
        gradient, weight, is_wanted = args[0], args[2], args[-1]
        return 2 * gradient.numel() * weight.shape[1:].numel() * sum(is_wanted[:2])
    if operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
        return sdpa_flop_count(*(each.shape for each in args[:3]))
    if operation is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward:
        return sdpa_backward_flop_count(*(each.shape for each in args[:4]))
    return flop_registry[operation](*args, **kwargs, out_val=result) if operation in flop_registry else 0
