"""MTTT (https://arxiv.org/abs/2310.13807): each head fits a small model to a sample's tokens, then applies it."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .configuration import TransformerConfig
from .mixer import Arrangement, Mixed, Mixer, XavierLinear, join_heads, split_heads

INNER_EXPANSION = 4
EPSILON = 1e-6


class InnerLayer(NamedTuple):
    weight: Tensor  # (batch or 1, heads, inputs, outputs)
    bias: Tensor | None  # (batch or 1, heads, 1, outputs)

    def apply(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight if self.bias is None else inputs @ self.weight + self.bias


class Start(nn.Module):
    """The initial weights of one inner layer. Heads are stacked, so that optimisers see a matrix and a vector."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, config: TransformerConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        # From zero an MLP would have no gradient, and a LayerNorm an enormous one.
        needs_noise = config.mttt_learned_start or config.mttt_inner_model == "mlp" or config.mttt_decoder_norm
        self.bound = (6 / (inputs + outputs)) ** 0.5 if needs_noise else 0.0
        kind = nn.Parameter if config.mttt_learned_start else nn.Buffer
        self.weight = kind(torch.empty(self.heads * inputs, outputs))
        self.bias = kind(torch.empty(self.heads * outputs)) if config.mttt_inner_bias else None

    def initialize(self) -> None:
        init.uniform_(self.weight, -self.bound, self.bound)
        if self.bias is not None:
            init.zeros_(self.bias)

    def forward(self) -> InnerLayer:
        bias = None if self.bias is None else self.bias.view(1, self.heads, 1, -1)
        return InnerLayer(self.weight.unflatten(0, (1, self.heads, -1)), bias)


class Mttt(Mixer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width, self.heads = config.hidden_size, config.num_attention_heads
        head_width = width // self.heads
        sizes = [head_width, *([INNER_EXPANSION * head_width] if config.mttt_inner_model == "mlp" else []), head_width]
        self.qk_proj = XavierLinear(width, 2 * width)
        self.start = nn.ModuleList(Start(config, *shape) for shape in itertools.pairwise(sizes))
        self.decoder_weight = nn.Parameter(torch.empty(width, width))  # each head's (head width, width), stacked
        self.decoder_bias = nn.Parameter(torch.empty(width))
        self.norm_weight = nn.Parameter(torch.empty(self.heads * width)) if config.mttt_decoder_norm else None
        self.norm_bias = nn.Parameter(torch.empty(self.heads * width)) if config.mttt_decoder_norm else None
        self.o_proj = XavierLinear(width, width)

    def initialize(self) -> None:
        bound = (3 / self.config.hidden_size) ** 0.5
        init.uniform_(self.decoder_weight, -bound, bound)
        init.zeros_(self.decoder_bias)
        if self.norm_weight is not None and self.norm_bias is not None:
            init.ones_(self.norm_weight)
            init.zeros_(self.norm_bias)

    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        queries, keys = split_heads(self.qk_proj(tokens), 2, self.heads)
        layers, losses, rate = [start() for start in self.start], [], self.config.mttt_learning_rate
        for own_keys, targets in self._inner_batches(keys, tokens[:, None]):
            errors, gradients = self.inner_gradients(layers, own_keys, targets)
            layers = [_descended(layer, gradient, rate) for layer, gradient in zip(layers, gradients, strict=True)]
            if arrangement.wants_inner_losses:
                losses.append(self.inner_loss(errors.detach()))
        if arrangement.wants_inner_losses:
            with torch.no_grad():
                losses.append(self.inner_loss(self.decode(apply_inner(layers, keys))[0] - tokens[:, None]))
        mixed = self.o_proj(join_heads(apply_inner(layers, queries[:, :, first_row:])))
        return Mixed(mixed, torch.stack(losses, dim=1) if losses else None)

    def decode(self, outputs: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """Return each head's reconstruction (batch, heads, tokens, width), and the LayerNorm's output and 1 / std."""
        decoded = outputs @ self.decoder_weight.unflatten(0, (self.heads, -1)) + self.decoder_bias
        if self.norm_weight is None or self.norm_bias is None:
            return decoded, None
        centred = decoded - decoded.mean(dim=-1, keepdim=True)
        inverse_std = (centred.square().mean(dim=-1, keepdim=True) + EPSILON).rsqrt()
        normalized = centred * inverse_std
        gain, bias = (vector.view(self.heads, 1, -1) for vector in (self.norm_weight, self.norm_bias))
        return bias.addcmul(normalized, gain), (normalized, inverse_std)

    def inner_loss(self, errors: Tensor) -> Tensor:
        """The inner reconstruction loss of each sample (batch,), summed over the heads."""
        return errors.square().sum(dim=(1, 2, 3)) * self.heads / (2 * errors.shape[2] * errors.shape[3])

    def inner_gradients(
        self, layers: list[InnerLayer], keys: Tensor, targets: Tensor
    ) -> tuple[Tensor, list[InnerLayer]]:
        """Return the errors and the gradient of their `inner_loss`, written out because inference has no autograd."""
        hidden = layers[0].apply(keys) if len(layers) > 1 else None
        last_inputs = keys if hidden is None else F.gelu(hidden)
        reconstruction, norm = self.decode(layers[-1].apply(last_inputs))
        slope = errors = reconstruction - targets
        if norm is not None and self.norm_weight is not None:
            normalized, inverse_std = norm
            slope = errors * self.norm_weight.view(self.heads, 1, -1)
            along = (slope * normalized).mean(dim=-1, keepdim=True)
            slope = (slope - slope.mean(dim=-1, keepdim=True)).addcmul(normalized, -along) * inverse_std

        # The loss's factor is applied on both sides of the sum over tokens, so as to stay within fp16's range.
        scale = (keys.shape[2] * keys.shape[3]) ** -0.5
        slope = slope @ self.decoder_weight.unflatten(0, (self.heads, -1)).mT * scale
        gradients = [_gradient(layers[-1], last_inputs, slope, scale)]
        if hidden is not None:
            slope = torch.ops.aten.gelu_backward((slope @ layers[1].weight.mT).to(hidden.dtype), hidden)
            gradients.insert(0, _gradient(layers[0], keys, slope, scale))
        return errors, gradients

    def _inner_batches(self, keys: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
        (batch, heads, count, _), steps = keys.shape, self.config.mttt_steps
        if not self.config.mttt_sgd or not 1 < steps <= count:
            return [(keys, targets)] * steps
        if self.training:
            shuffled = torch.rand(batch, heads, count, device=keys.device).argsort()
        else:  # so that an image always has the same features
            shuffled = _scrambled(torch.arange(heads * count, device=keys.device)).view(1, heads, count).argsort()
        return [
            (_rows(keys, part), _rows(targets.expand(-1, heads, -1, -1), part))
            for part in shuffled.tensor_split(steps, dim=2)
        ]


def apply_inner(layers: list[InnerLayer], inputs: Tensor) -> Tensor:
    return layers[-1].apply(F.gelu(layers[0].apply(inputs)) if len(layers) > 1 else inputs)


def _gradient(layer: InnerLayer, inputs: Tensor, slope: Tensor, scale: float) -> InnerLayer:
    return InnerLayer(inputs.mT @ slope * scale, None if layer.bias is None else slope.sum(2, keepdim=True) * scale)


def _descended(layer: InnerLayer, gradient: InnerLayer, rate: float) -> InnerLayer:
    bias = None if layer.bias is None or gradient.bias is None else layer.bias - rate * gradient.bias
    return InnerLayer(layer.weight - rate * gradient.weight, bias)


def _rows(heads: Tensor, rows: Tensor) -> Tensor:
    return heads.gather(2, rows.unsqueeze(-1).expand(len(heads), -1, -1, heads.shape[-1]))


def _scrambled(numbers: Tensor) -> Tensor:
    """A one-to-one hash of 32 bits, the same on every device."""
    for _ in range(2):
        numbers = (numbers ^ (numbers >> 16)) * 0x45D9F3B % 2**32
    return numbers ^ (numbers >> 16)
