"""The pre-norm transformer that encoder and predictor are both made of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .attention import Attention, LinearAttention
from .configuration import TransformerConfig
from .mixer import Arrangement, Mixed, Mixer, XavierLinear
from .mttt import Mttt, Start
from .positions import Grid
from .s5 import S5, Fusion, StateSpace
from .scan_orders import scan_ranks

MIXERS = {"attention": Attention, "s5": S5, "linear": LinearAttention, "mttt": Mttt}
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "quick_gelu": lambda hidden: hidden * torch.sigmoid(1.702 * hidden),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


@dataclass
class EncoderOutput(BaseModelOutputWithPooling):
    """An encoder's output. `pooler_output` is the mean token; `hidden_states` are the embeddings and layer outputs.

    A class token is in none of them. `inner_losses` has (batch, inner steps + 1) for each MTTT layer, by its number.
    """

    class_token: Tensor | None = None
    inner_losses: dict[int, Tensor] | None = None


class Mlp(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size * (2 if config.gated_mlp else 1))
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)
        self.activation, self.is_gated = config.hidden_act, config.gated_mlp

    def forward(self, tokens: Tensor, recomputes: bool = False) -> Tensor:
        hidden, activate = self.fc1(tokens), ACTIVATIONS[self.activation]
        if self.is_gated:
            gate, values = hidden.chunk(2, dim=-1)
            return self.fc2(activate(gate) * values)
        return _chained(activate, self.fc2, hidden, recomputes)


def _chained(
    cheap: Callable[[Tensor], Tensor], layer: Callable[[Tensor], Any], values: Tensor, recomputes: bool
) -> Any:
    """Return `layer(cheap(values))`. To save memory, if it `recomputes`, autograd drops the tensor between them."""
    between = cheap(values)
    if not (recomputes and between.requires_grad):
        return layer(between)
    place, values = _place_of(between), values.detach()
    with saved_tensors_hooks(
        lambda saved: (saved.shape, saved.stride()) if _place_of(saved) == place else saved.detach(),
        lambda kept: kept if isinstance(kept, Tensor) else cheap(values).as_strided(*kept),
    ):
        return layer(between)


def _place_of(tensor: Tensor) -> tuple[int, int]:
    """Where a tensor starts in memory. Unlike its address, that is also known in a rehearsal on fake tensors."""
    return id(tensor.untyped_storage()), int(tensor.storage_offset())


class Block(GradientCheckpointingLayer):
    def __init__(self, config: TransformerConfig, number: int) -> None:
        super().__init__()
        self.layernorm_before = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.attention = MIXERS[config.block_mixers[number]](config)  # under its stock name, whatever its kind
        self.layernorm_after = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = Mlp(config)
        self.attention_scale = nn.Parameter(torch.empty(config.hidden_size)) if config.layer_scale else None
        self.mlp_scale = nn.Parameter(torch.empty(config.hidden_size)) if config.layer_scale else None
        self.dropout = config.hidden_dropout_prob
        self.drop_path = config.drop_path_rate * number / max(1, len(config.block_mixers) - 1)
        self.narrowest_to_recompute: int | None = None  # A block this wide repeats its norms and activation function.

    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        """Apply the block to `tokens`. Those before `first_row` are read, but get no output."""
        parts: list[Any] = [self.layernorm_before, self.attention, self.layernorm_after, self.mlp]
        scales: list[Any] = [self.attention_scale, self.mlp_scale]
        if arrangement.holds_weights:  # Detached here, because FSDP2 gathers the weights only inside `forward`.
            parts = [_with_constant_weights(part) for part in parts]
            scales = [None if scale is None else scale.detach() for scale in scales]
        norm_before, mix, norm_after, mlp = parts

        again = self.narrowest_to_recompute is not None and tokens.shape[-1] >= self.narrowest_to_recompute
        mixed, inner_losses = _chained(norm_before, lambda normed: mix(normed, arrangement, first_row), tokens, again)
        tokens = self._added(tokens[:, first_row:] if first_row else tokens, mixed, scales[0])
        branch = _chained(norm_after, lambda normed: mlp(normed, again), tokens, again)
        return Mixed(self._added(tokens, branch, scales[1]), inner_losses)

    def _added(self, tokens: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
        if self.training and self.dropout:
            branch = F.dropout(branch, self.dropout)
        if self.training and self.drop_path:
            branch = branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)
        return tokens + (branch if scale is None else branch * scale)


def _with_constant_weights(module: nn.Module) -> Callable[..., Any]:
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return lambda *inputs: torch.func.functional_call(module, weights, inputs)


class Transformer(PreTrainedModel):
    """A stack of blocks and its final norm. Subclasses add the input and output layers, then call `post_init`."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]

    def add_layers(self) -> None:
        self.layers = nn.ModuleList(Block(self.config, number) for number in range(len(self.config.block_mixers)))
        self.layernorm = nn.LayerNorm(self.config.hidden_size, eps=self.config.layer_norm_eps)
        self.scans = "s5" in self.config.block_mixers

    def post_init(self) -> None:
        super().post_init()
        # Not in `_init_weights`, which never sees a block, and which also runs on weights that were loaded.
        for depth, block in enumerate(self.layers if self.config.scale_init_by_depth else (), start=1):
            for name, weight in block.named_parameters():
                if name in ("attention.o_proj.weight", "mlp.fc2.weight"):
                    weight.data /= (2 * depth) ** 0.5

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            if isinstance(module, XavierLinear):
                init.uniform_(module.weight, -(bound := (3 / module.in_features) ** 0.5), bound)
            else:
                init.normal_(module.weight, std=self.config.initializer_range)
            init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, Block):
            for scale in module.parameters(recurse=False):
                init.ones_(scale)
        elif isinstance(module, Mixer | StateSpace | Fusion | Start):
            module.initialize()

    def arrangement_of(self, cells: Tensor, grid: Grid, first_target: int = 0) -> Arrangement:
        """The `Arrangement` of tokens at `cells` (batch or 1, count). Those before `first_target` are scanned first."""
        if not self.scans:
            return Arrangement()
        ranks = scan_ranks(cells, grid, self.config.scan_order)
        order = torch.cat([ranks[:, :first_target].argsort(), first_target + ranks[:, first_target:].argsort()], dim=1)
        return Arrangement(None, order, cells, grid)

    def through_blocks(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Iterator[Mixed]:
        """Yield each block's output. The last leaves out the tokens before `first_row`."""
        for block in self.layers:
            yield (mixed := block(tokens, arrangement, first_row if block is self.layers[-1] else 0))
            tokens = mixed.tokens

    def encoder_output(
        self, embedded: Tensor, layers: Iterable[Mixed], patches: int, output_hidden_states: bool | None
    ) -> EncoderOutput:
        """Build the `EncoderOutput` from each layer's output. A class token and registers come before the `patches`."""
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        tokens, hidden_states, inner_losses = embedded, [embedded[:, -patches:]], {}
        for number, (tokens, losses) in enumerate(layers):
            if output_hidden_states:
                hidden_states.append(tokens[:, -patches:])
            if losses is not None:
                inner_losses[number] = losses
        features = self.layernorm(tokens[:, -patches:])
        return EncoderOutput(
            last_hidden_state=features,
            pooler_output=features.mean(dim=1),
            hidden_states=tuple(hidden_states) if output_hidden_states else None,
            class_token=self.layernorm(tokens[:, 0]) if tokens.shape[1] > patches else None,
            inner_losses=inner_losses or None,
        )
