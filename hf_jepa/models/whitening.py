"""Whitening an image encoder's patches and features, without changing its architecture."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .encoder import JepaEncoder

# Shares of the mean variance that are added to each, so that directions with only noise stay weak.
PATCH_FLOOR = 0.02
FEATURE_FLOOR = 0.1
TINY = 1e-12  # for images that are all alike


def patch_whitener(patches: Tensor) -> Tensor:
    """A symmetric matrix that evens out the spectrum of `patches` (count, values), and keeps their mean square."""
    powers, axes = torch.linalg.eigh((patches.T @ patches).double() / len(patches))
    powers = powers.clamp(min=0) + TINY
    gains = (powers + PATCH_FLOOR * powers.mean()).rsqrt()
    gains *= (powers.mean() / (powers * gains.square()).mean()).sqrt()
    return ((axes * gains) @ axes.T).float()


def unscaled_features(encoder: JepaEncoder, pixel_values: Tensor) -> Tensor:
    """The mean token without the gain and bias of the last LayerNorm."""
    tokens = encoder(pixel_values, output_hidden_states=True).hidden_states[-1]
    return F.layer_norm(tokens.float(), tokens.shape[-1:], eps=encoder.config.layer_norm_eps).mean(dim=1)


@torch.no_grad()
def with_white_features(encoder: JepaEncoder, unscaled: Tensor) -> JepaEncoder:
    """Copy `encoder` so that its mean token is centred and nearly white on the images with features `unscaled`.

    After its last LayerNorm a stock model has only a gain for each channel. But a LayerNorm commutes with any rotation
    that keeps the all-ones vector, so the whole network can be turned until its channels are the principal axes.
    """
    unscaled = unscaled.cpu().double()
    rotation = _onto_principal_axes(unscaled)
    variance, mean = torch.var_mean(unscaled @ rotation.T, dim=0, correction=0)
    gain = (variance + FEATURE_FLOOR * variance.mean() + TINY).rsqrt()
    gain[:2] /= 2**0.5  # These two channels share the first axis.
    rotation, gain, mean = (tensor.float().to(encoder.device) for tensor in (rotation, gain, mean))

    white, norm = copy.deepcopy(encoder).eval(), encoder.layernorm
    _rotate(white, rotation)
    white.layernorm.weight.copy_(gain)
    white.layernorm.bias.copy_(-gain * mean)
    white.way_back = (norm.weight[:, None] * rotation.T / gain, norm.weight * (mean @ rotation) + norm.bias)
    return white


def unwhitened(encoder: Any, tokens: Tensor) -> Tensor:
    """Map the tokens of a `with_white_features` copy back to the original's. Other encoders' are unchanged."""
    return F.linear(tokens, *encoder.way_back) if hasattr(encoder, "way_back") else tokens


def _onto_principal_axes(features: Tensor) -> Tensor:
    """The rotation that turns channels into the principal axes of `features`.

    Channels must sum to zero, so axis k cannot be a channel alone. It becomes Helmert's k-th contrast.
    That is channel k + 1 less a share of those before it, so no axis leaks into the channel of a weaker one.
    """
    width = features.shape[1]
    contrasts = features.new_ones(width, width).tril(-1) - torch.arange(width).diag()
    contrasts[0] = 1
    contrasts = F.normalize(contrasts)
    axes = torch.linalg.eigh(contrasts[1:] @ features.T.cov(correction=0) @ contrasts[1:].T).eigenvectors.flip(1)
    axes *= axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()  # A solver may return either sign.
    return contrasts.T @ torch.block_diag(features.new_ones(1, 1), axes.T) @ contrasts


def _rotate(encoder: Any, rotation: Tensor) -> None:
    """Change the weights so that every token up to the last LayerNorm becomes `rotation @ token`."""

    def read(norm: nn.LayerNorm, layer: nn.Linear) -> None:
        layer.bias.add_(layer.weight @ norm.bias)
        layer.weight.copy_(layer.weight * norm.weight @ rotation.T)
        norm.reset_parameters()

    def write(layer: nn.Linear | nn.Conv2d, scale: Tensor | None = None) -> None:
        turn = rotation if scale is None else rotation * scale
        layer.weight.copy_((turn @ layer.weight.flatten(1)).view_as(layer.weight))
        assert layer.bias is not None
        layer.bias.copy_(turn @ layer.bias)
        if scale is not None:
            scale.fill_(1)

    embeddings = encoder.embeddings
    write(embeddings.projection)
    for table in (embeddings.position_embeddings, embeddings.cls_token, embeddings.register_tokens):
        if table is not None:
            table.copy_(table @ rotation.T)
    for block in encoder.layers:
        read(block.layernorm_before, block.attention.qkv_proj)
        write(block.attention.o_proj, block.attention_scale)
        read(block.layernorm_after, block.mlp.fc1)
        write(block.mlp.fc2, block.mlp_scale)
