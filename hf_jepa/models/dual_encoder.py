"""A vision encoder and a text encoder, projected into one space."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
    ResNetConfig,
    ResNetModel,
)
from transformers import initialization as init
from transformers.configuration_utils import SubConfigSpec
from transformers.utils import ModelOutput

from .encoder import JepaEncoder, JepaEncoderConfig
from .slow_fast import FastPass, MotionAdapter
from .time_pooling import PARTS, by_frame, pool_time
from .transformer import EncoderOutput
from .video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig, TubeletEmbeddings

# These models accept a prepared 4D attention mask. Given a 2D one they read its values, which synchronises the GPU.
TAKE_A_4D_MASK = ("bert", "roberta", "xlm-roberta", "distilbert", "electra")
VISION_TOWERS: dict[str, Any] = {
    JepaEncoderConfig.model_type: JepaEncoder,
    JepaVideoEncoderConfig.model_type: JepaVideoEncoder,
    ResNetConfig.model_type: ResNetModel,
}


class JepaDualEncoderConfig(PreTrainedConfig):
    model_type = "jepa_dual_encoder"
    sub_configs_defaults = {
        "vision_config": SubConfigSpec(config_class=JepaEncoderConfig),
        "text_config": SubConfigSpec(config_class=AutoConfig, model_type="bert"),
    }

    vision_config: Any = None
    text_config: Any = None
    projection_dim: int = 512
    logit_scale_init_value: float = 2.6593
    text_pooling: str = "mean"  # or "first", or "own" for the text model's `pooler_output`
    slow_frames: int = 0  # Above 0, a slow pass sees this many frames of a clip, and a fast pass sees all.
    fast_pass_has_own_ends: bool = False
    time_pooling: str | None = None  # With one, an image encoder reads each frame of a clip.
    text_model_id: str | None = None  # the Hub id of the model that the text encoder was initialised from

    def __post_init__(self, **options: Any) -> None:
        vision = self.vision_config
        if isinstance(vision, dict) and vision.get("model_type") == JepaVideoEncoderConfig.model_type:
            self.vision_config = JepaVideoEncoderConfig(**vision)
        elif isinstance(vision, dict) and vision.get("model_type") == ResNetConfig.model_type:
            self.vision_config = ResNetConfig(**vision)
        super().__post_init__(**options)

    @property
    def is_video(self) -> bool:
        return self.time_pooling is not None or self.vision_config.model_type == JepaVideoEncoderConfig.model_type

    @property
    def vision_size(self) -> int:
        """The width of what the visual projection reads."""
        vision = self.vision_config
        width = vision.hidden_sizes[-1] if isinstance(vision, ResNetConfig) else vision.hidden_size
        return width if self.time_pooling in (None, "mean") else PARTS * width


@dataclass
class DualEncoderOutput(ModelOutput):
    """The output of `JepaDualEncoder`, with CLIP's field names. For a video model, "image" stands for a clip."""

    loss: Tensor | None = None
    logits_per_image: Tensor | None = None
    logits_per_text: Tensor | None = None
    text_embeds: Tensor | None = None
    image_embeds: Tensor | None = None


def text_model_class(config: Any) -> Any:
    """The auto class that loads a text model. For an encoder-decoder such as T5, it loads only the encoder."""
    return AutoModelForTextEncoding if config.model_type in ("t5", "mt5", "umt5") else AutoModel


class JepaDualEncoder(PreTrainedModel):
    """A CLIP-style model that embeds text, and images or video clips, in one space."""

    config_class = JepaDualEncoderConfig
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: JepaDualEncoderConfig) -> None:
        super().__init__(config)
        vision, width = config.vision_config, config.projection_dim
        self.vision_model = VISION_TOWERS[vision.model_type](vision)
        self.text_model = text_model_class(config.text_config).from_config(config.text_config)
        self.visual_projection = nn.Linear(config.vision_size, width, bias=False)
        self.text_projection = nn.Linear(config.text_config.hidden_size, width, bias=False)
        self.logit_scale = nn.Parameter(torch.empty(1))
        self.fast = FastPass(vision, width, config.fast_pass_has_own_ends) if config.slow_frames else None
        self.post_init()

    @property
    def base_model(self) -> Any:
        return self.vision_model

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if module is self:
            init.constant_(self.logit_scale, self.config.logit_scale_init_value)
        elif isinstance(module, nn.Linear) and module.bias is None:
            init.normal_(module.weight, std=module.in_features**-0.5)
        elif isinstance(module, MotionAdapter):
            module.initialize()
        elif isinstance(module, TubeletEmbeddings | nn.Conv3d | nn.LayerNorm):
            self.vision_model._init_weights(module)

    def embed_pixels(self, pixel_values: Tensor, keep: Tensor | None = None) -> Tensor:
        """Embed images or clips, or only their patches `keep`, as unit vectors (batch, `projection_dim`)."""
        if self.config.time_pooling:
            clips = pool_time(by_frame(self._features, pixel_values), self.config.time_pooling)
            return _unit(self.visual_projection(clips.to(self.visual_projection.weight.dtype)))
        if self.fast is None:
            return _unit(self.visual_projection(self._features(pixel_values, keep)))
        frames, wanted = pixel_values.shape[1], self.config.slow_frames
        middles = (2 * torch.arange(wanted, device=pixel_values.device) + 1) * frames // (2 * wanted)
        slow = self.visual_projection(self._features(pixel_values[:, middles], keep))
        fast = self._pooled(self.fast(self.vision_model, pixel_values))
        fast = (self.fast.projection or self.visual_projection)(fast)
        return _unit(self.fast.fusion(torch.cat([slow, fast], dim=1)))

    def embed_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Embed right-padded texts as unit vectors (batch, `projection_dim`)."""
        is_token = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        output = self.text_model(input_ids=input_ids, attention_mask=self._text_mask(is_token))
        if self.config.text_pooling == "mean":
            weights = is_token / is_token.sum(dim=1, keepdim=True).clamp(min=1)
            pooled = (output.last_hidden_state * weights.unsqueeze(-1)).sum(dim=1)
        else:
            pooled = output.last_hidden_state[:, 0] if self.config.text_pooling == "first" else output.pooler_output
        return _unit(self.text_projection(pooled.to(self.text_projection.weight.dtype)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        return_loss: bool = False,
    ) -> DualEncoderOutput:
        """Embed the texts and pixels given. With both, also return their logits. `token_type_ids` are ignored."""
        pixels = pixel_values if pixel_values_videos is None else pixel_values_videos
        images = None if pixels is None else self.embed_pixels(pixels)
        texts = None if input_ids is None else self.embed_text(input_ids, attention_mask)
        if images is None or texts is None:
            return DualEncoderOutput(text_embeds=texts, image_embeds=images)
        logits, loss = self.logit_scale.exp() * images @ texts.T, None
        if return_loss:
            pairs = torch.arange(len(logits), device=logits.device)
            loss = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
        return DualEncoderOutput(loss, logits, logits.T, texts, images)

    def _features(self, pixel_values: Tensor, keep: Tensor | None = None) -> Tensor:
        if isinstance(self.vision_model, ResNetModel):  # Convolutions are faster with the channels last.
            return self.vision_model(pixel_values.contiguous(memory_format=torch.channels_last)).pooler_output.flatten(
                1
            )
        return self._pooled(self.vision_model(pixel_values, keep))

    def _pooled(self, encoded: EncoderOutput) -> Tensor:
        reads_class_token = self.config.vision_config.clip_embeddings
        return encoded["class_token" if reads_class_token else "pooler_output"]

    def _text_mask(self, is_token: Tensor) -> Tensor | None:
        config = self.text_model.config
        if config.model_type == "clip_text_model":
            return None  # No token sees those after it.
        is_bidirectional = config.model_type in TAKE_A_4D_MASK and not getattr(config, "is_decoder", False)
        if is_bidirectional and config._attn_implementation == "sdpa":
            return is_token[:, None, None].expand(-1, 1, is_token.shape[1], -1)
        return is_token.long()


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)
