"""The video encoder: a transformer over tubelets that can leave some of them out."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .configuration import check_plain_blocks
from .layouts import VJEPA2_ENCODER
from .mixer import take_tokens
from .positions import Grid
from .transformer import EncoderOutput
from .video_transformer import VideoTransformer, VideoTransformerConfig


class JepaVideoEncoderConfig(VideoTransformerConfig):
    """The configuration of a `JepaVideoEncoder`. It also loads the `config.json` of a stock V-JEPA 2 model."""

    model_type = "jepa_video_encoder"

    num_channels: int = 3
    patch_initializer_range: float = 0.02
    learned_positions: bool = False
    num_pooler_layers: int = 0  # of self-attention, in a stock classifier's pooler
    class_token: bool = False  # one for each time step, in a model that began as an image encoder

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values, rest = super().get_config_dict(*args, **kwargs)
        if values.get("model_type") == "vjepa2":
            values = {**values, **cls.values_from_stock(values), "model_type": cls.model_type}
        return values, rest

    @staticmethod
    def values_from_stock(values: dict[str, Any]) -> dict[str, Any]:
        """Translate the `VJEPA2Config` values whose keys differ from ours."""
        check_plain_blocks(values)
        return {
            "image_size": values["crop_size"],
            "num_frames": values["frames_per_clip"],
            "num_channels": values["in_chans"],
            "intermediate_size": int(values["hidden_size"] * values["mlp_ratio"]),
        }


class TubeletEmbeddings(nn.Module):
    position_embeddings: Tensor | None

    def __init__(self, config: JepaVideoEncoderConfig) -> None:
        super().__init__()
        self.config = config
        width, kernel = config.hidden_size, (config.tubelet_size, config.patch_size, config.patch_size)
        self.projection = nn.Conv3d(config.num_channels, width, kernel, kernel, bias=not config.clip_embeddings)
        self.pre_norm = nn.LayerNorm(width, config.layer_norm_eps) if config.clip_embeddings else None
        table, kind = config.new_table(), nn.Parameter if config.learned_positions else nn.Buffer
        rows = 0 if table is None else config.class_token + table.shape[1]
        self.position_embeddings = kind(torch.empty(1, rows, width)) if rows else None
        self.cls_token = nn.Parameter(torch.empty(1, 1, width)) if config.class_token else None
        # It starts at zero, so that an image encoder's weights give their own features for a still clip.
        needs_time = config.positions == "image" and not config.factorized
        self.time_embeddings = nn.Parameter(torch.empty(1, config.grid[0], width)) if needs_time else None

    def forward(self, clips: Tensor, keep: Tensor | None, cells: Tensor, grid: Grid) -> Tensor:
        """Embed `clips` as any class tokens, then the kept tubelets, which are at `cells` (batch or 1, count)."""
        tokens = self._content(clips.to(self.projection.weight.dtype), keep)
        if self.position_embeddings is None:
            return tokens

        table = self.config.resized(self.position_embeddings, grid)[0]
        if self.config.positions == "sincos":
            return tokens + table[cells]
        places = grid[1] * grid[2]
        tokens = tokens + table[-places:][cells % places]
        if self.time_embeddings is None:
            return tokens
        times = F.interpolate(self.time_embeddings.transpose(1, 2), grid[0], mode="linear").transpose(1, 2)
        tokens = tokens + times[0, cells // places]
        if self.cls_token is None:
            return tokens
        class_tokens = self.cls_token + table[0] + (0 if self.config.clip_embeddings else times)
        tokens = torch.cat([class_tokens.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        return self.pre_norm(tokens) if self.pre_norm else tokens

    def _content(self, clips: Tensor, keep: Tensor | None) -> Tensor:
        if keep is None:  # in the stock model's own arithmetic, since V-JEPA 2 magnifies rounding a hundredfold
            return self.projection(clips.transpose(1, 2)).flatten(2).transpose(1, 2)
        length, size = self.config.tubelet_size, self.config.patch_size
        # (batch, steps, channels, rows, columns, length, size, size)
        tubelets = clips.unfold(1, length, length).unfold(3, size, size).unfold(4, size, size)
        kept = take_tokens(tubelets.permute(0, 1, 3, 4, 2, 5, 6, 7).flatten(4).flatten(1, 3), keep)
        return F.linear(kept, self.projection.weight.flatten(1), self.projection.bias)


class JepaVideoEncoder(VideoTransformer):
    """A ViT video encoder. It loads the encoder of a stock `VJEPA2Model`, and gives the same features."""

    config_class = JepaVideoEncoderConfig
    base_model_prefix = "vjepa2"
    main_input_name = "pixel_values_videos"
    _input_embed_layer = "embeddings"
    _keys_to_ignore_on_load_unexpected = [r"(^|\.)predictor\.", r"^(classifier|pre_logits|pooler)\."]

    def __init__(self, config: JepaVideoEncoderConfig) -> None:
        super().__init__(config)
        self.embeddings = TubeletEmbeddings(config)
        self.add_layers()
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Conv3d):
            init.normal_(module.weight, std=self.config.patch_initializer_range)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, TubeletEmbeddings):
            if module.time_embeddings is not None:
                init.zeros_(module.time_embeddings)
            if module.cls_token is not None:
                init.normal_(module.cls_token, std=self.config.hidden_size**-0.5)
            if module.position_embeddings is not None and self.config.learned_positions:
                init.normal_(module.position_embeddings, std=self.config.hidden_size**-0.5)
            elif module.position_embeddings is not None:
                table = F.pad(self.config.new_table(), (0, 0, int(self.config.class_token), 0))
                init.copy_(module.position_embeddings, table)

    def forward(
        self,
        pixel_values_videos: Tensor,
        keep: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_inner_losses: bool = False,
    ) -> EncoderOutput:
        """Encode clips (batch, frames, channels, height, width), or only the tubelets `keep` (batch, kept).

        As in the stock model, a single frame is repeated, and frames that fill no tubelet are dropped.
        """
        config, clips = self.config, pixel_values_videos
        if clips.shape[1] < config.tubelet_size:
            clips = clips.repeat(1, config.tubelet_size, 1, 1, 1)
        height, width = clips.shape[-2:]
        grid = (clips.shape[1] // config.tubelet_size, height // config.patch_size, width // config.patch_size)
        cells = torch.arange(math.prod(grid), device=clips.device).unsqueeze(0) if keep is None else keep

        embedded = self.embeddings(clips, keep, cells, grid)
        layers = self.through_layers(embedded, cells, grid, wants_inner_losses=output_inner_losses)
        return self.encoder_output(embedded, layers, cells.shape[1], output_hidden_states)


VJEPA2_ENCODER.register(JepaVideoEncoder)
