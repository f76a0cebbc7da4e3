"""The image encoder: a vision transformer that can leave patches out."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .configuration import TransformerConfig, check_plain_blocks
from .layouts import VIT
from .mixer import Arrangement, take_tokens
from .positions import resize_table, rotation_2d, sincos_table
from .transformer import EncoderOutput, Mlp, Transformer


class JepaEncoderConfig(TransformerConfig):
    """The configuration of a `JepaEncoder`. It also loads the `config.json` of a stock I-JEPA model."""

    model_type = "jepa_encoder"

    image_size: int = 224
    patch_size: int = 16
    num_channels: int = 3
    patch_initializer_range: float = 0.02
    whiten_patches: bool = False  # A fixed matrix comes before the projection. A stock export has their product.
    learned_positions: bool = False
    class_token: bool = False  # in a model that began as a ViT, DINO or CLIP
    num_register_tokens: int = 0  # They follow the class token.
    rotary_positions: bool = False  # As in DINOv3: no position table, and no bias on the keys.
    attention_pool: bool = False  # SigLIP's head, which it has in place of a class token

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def leading_tokens(self) -> int:
        """The number of tokens that come before the patches."""
        return self.class_token + self.num_register_tokens

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values, rest = super().get_config_dict(*args, **kwargs)
        if values.get("model_type") == "ijepa":
            check_plain_blocks(values)
            values.pop("auto_map", None)
            values = {"layer_norm_eps": 1e-12, **values, "model_type": cls.model_type}
        return values, rest


class Embeddings(nn.Module):
    position_embeddings: Tensor | None
    whitener: Tensor | None

    def __init__(self, config: JepaEncoderConfig) -> None:
        super().__init__()
        self.patch_size, self.grid_size = config.patch_size, config.grid_size
        # Stored as the convolution that stock models have, applied as a matrix to the kept patches alone.
        self.projection = nn.Conv2d(
            config.num_channels, config.hidden_size, self.patch_size, self.patch_size, bias=not config.clip_embeddings
        )
        self.pre_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps) if config.clip_embeddings else None
        self.cls_token = nn.Parameter(torch.empty(1, 1, config.hidden_size)) if config.class_token else None
        registers = torch.empty(1, config.num_register_tokens, config.hidden_size)
        self.register_tokens = nn.Parameter(registers) if config.num_register_tokens else None
        rows = config.class_token + config.grid_size**2
        kind = nn.Parameter if config.learned_positions else nn.Buffer
        self.position_embeddings = None if config.rotary_positions else kind(torch.empty(1, rows, config.hidden_size))
        values = config.num_channels * self.patch_size**2
        self.register_buffer("whitener", torch.empty(values, values) if config.whiten_patches else None)

    def patches_of(self, pixel_values: Tensor) -> Tensor:
        """Cut images into flattened patches: (batch, rows, columns, channels * patch_size**2)."""
        size = self.patch_size
        return pixel_values.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3)

    def grid_of(self, pixel_values: Tensor) -> tuple[int, int]:
        if pixel_values.ndim == 5:  # patches that are already cut out
            return self.grid_size, self.grid_size
        return pixel_values.shape[-2] // self.patch_size, pixel_values.shape[-1] // self.patch_size

    def matrix(self) -> Tensor:
        """The matrix that projects a flattened patch to its token, including any whitening."""
        weight = self.projection.weight.flatten(1)
        return weight if self.whitener is None else weight @ self.whitener

    def table(self, rows: int, columns: int) -> Tensor | None:
        """The position table for a grid of this size. As in the stock classes, only registers bring antialiasing."""
        stored = self.position_embeddings
        return None if stored is None else resize_table(stored, rows, columns, self.register_tokens is not None)

    def forward(self, pixel_values: Tensor, keep: Tensor | None) -> Tensor:
        (rows, columns), weight = self.grid_of(pixel_values), self.matrix()
        table = self.table(rows, columns)
        if pixel_values.ndim == 5:
            kept = pixel_values.flatten(2)
        else:
            patches = self.patches_of(pixel_values).flatten(1, 2)
            kept = patches if keep is None else take_tokens(patches, keep)
        tokens = F.linear(kept.to(weight.dtype), weight, self.projection.bias)
        if table is not None:
            positions = table[:, -rows * columns :]
            tokens = tokens + (positions if keep is None else positions[0, keep])
        if self.cls_token is not None:
            leading = [self.cls_token if table is None else self.cls_token + table[:, :1], self.register_tokens]
            tokens = torch.cat(
                [*(each.expand(tokens.shape[0], -1, -1) for each in leading if each is not None), tokens], 1
            )
        return self.pre_norm(tokens) if self.pre_norm else tokens


class AttentionPool(nn.Module):
    """SigLIP's head, in which one learned query reads all patches. It is frozen, since most losses never reach it."""

    def __init__(self, config: JepaEncoderConfig) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.empty(1, 1, config.hidden_size))
        self.attention = nn.MultiheadAttention(config.hidden_size, config.num_attention_heads, batch_first=True)
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = Mlp(config)
        self.requires_grad_(False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Pool `tokens` (batch, count, width) to (batch, width)."""
        read = self.attention(self.probe.expand(tokens.shape[0], -1, -1), tokens, tokens, need_weights=False)[0][:, 0]
        return read + self.mlp(self.layernorm(read))


class JepaEncoder(Transformer):
    """A ViT image encoder. It loads and saves the weights of a stock `IJepaModel`, and gives the same features."""

    config_class = JepaEncoderConfig
    base_model_prefix = "ijepa"
    main_input_name = "pixel_values"
    _input_embed_layer = "embeddings"
    _keys_to_ignore_on_load_unexpected = [r"^(classifier|pre_logits)\."]

    def __init__(self, config: JepaEncoderConfig) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.add_layers()
        self.head = AttentionPool(config) if config.attention_pool else None
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Conv2d):
            init.normal_(module.weight, std=self.config.patch_initializer_range)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, Embeddings):
            self._init_embeddings(module)
        elif isinstance(module, AttentionPool):
            init.normal_(module.probe, std=self.config.hidden_size**-0.5)
        elif isinstance(module, nn.MultiheadAttention):
            init.normal_(module.in_proj_weight, std=self.config.initializer_range)
            init.zeros_(module.in_proj_bias)

    def _init_embeddings(self, module: Embeddings) -> None:
        config = self.config
        if module.position_embeddings is not None and config.learned_positions:
            init.normal_(module.position_embeddings, std=config.hidden_size**-0.5)
        elif module.position_embeddings is not None:
            table = sincos_table(config.grid_size, config.hidden_size)
            init.copy_(module.position_embeddings, F.pad(table, (0, 0, int(config.class_token), 0)))
        for tokens in (module.cls_token, module.register_tokens):
            if tokens is not None:  # At zero, a LayerNorm would magnify their gradient a thousandfold.
                init.normal_(tokens, std=config.hidden_size**-0.5)
        if module.whitener is not None:
            init.eye_(module.whitener)

    def forward(
        self,
        pixel_values: Tensor,
        keep: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_inner_losses: bool = False,
    ) -> EncoderOutput:
        """Encode `pixel_values` (batch, channels, height, width), or only the patches `keep` (batch, kept).

        For an image of the configured size, `pixel_values` may be just those (batch, kept, channels, patch, patch).
        """
        if pixel_values.ndim == 5 and keep is None:
            raise ValueError("An image encoder takes pixel_values of shape (batch, channels, height, width).")
        rows, columns = self.embeddings.grid_of(pixel_values)
        cells = torch.arange(rows * columns, device=pixel_values.device).unsqueeze(0) if keep is None else keep
        every_token = F.pad(cells, (self.config.leading_tokens, 0), value=-1)
        arrangement = self.arrange(every_token, rows, columns)._replace(wants_inner_losses=output_inner_losses)
        embedded = self.embeddings(pixel_values, keep)
        layers = self.through_blocks(embedded, arrangement)
        return self.encoder_output(embedded, layers, cells.shape[1], output_hidden_states)

    def arrange(self, cells: Tensor, rows: int, columns: int) -> Arrangement:
        """The `Arrangement` of tokens at `cells` (batch or 1, count), where -1 stands for a token that is no patch."""
        config = self.config
        if not config.rotary_positions:
            return self.arrangement_of(cells, (1, rows, columns))
        return Arrangement(rotation_2d(cells, rows, columns, config.hidden_size // config.num_attention_heads))


VIT.register(JepaEncoder)
