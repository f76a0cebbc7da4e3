"""The slot tokenizer: it encodes an image as ordered latent vectors (slots), and decodes any prefix of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec
from transformers.modeling_layers import GradientCheckpointingLayer

from .encoder import JepaEncoder, JepaEncoderConfig
from .flow import euler_sample, guided, normal_noise
from .generative import GenerativeModel, PrefixAttention, mlp, table
from .predictor import JepaPredictor, JepaPredictorConfig
from .slot_decoder import PixelDecoder
from .standardizer import TargetStandardizer


class JepaSlotTokenizerConfig(PreTrainedConfig):
    model_type = "jepa_slot_tokenizer"
    sub_configs_defaults = {
        "encoder_config": SubConfigSpec(config_class=JepaEncoderConfig),
        "predictor_config": SubConfigSpec(config_class=JepaPredictorConfig, optional=True),
    }

    encoder_config: Any = None
    predictor_config: Any = None
    image_mean: list[float] | tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: list[float] | tuple[float, ...] = (0.5, 0.5, 0.5)
    num_slots: int = 16
    slot_dim: int = 16
    slot_layers: int = 2
    hidden_size: int = 384
    num_hidden_layers: int = 8  # of the decoder
    num_attention_heads: int = 6
    decoded_size: int = 64
    decoder_patch_size: int = 8
    sampling_steps: int = 20


class SlotBlock(GradientCheckpointingLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm_before, self.norm_after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = PrefixAttention(width, heads, is_causal=True)
        self.mlp = mlp(width)

    def forward(self, slots: Tensor, patches: Tensor) -> Tensor:
        slots = slots + self.attention(self.norm_before(slots), self.attention.keys_and_values(patches))[0]
        return slots + self.mlp(self.norm_after(slots))


class SlotCoder(GenerativeModel):
    """The part of the tokenizer that is trained."""

    config_class = JepaSlotTokenizerConfig
    main_input_name = "features"
    table_std = 0.5

    def __init__(self, config: JepaSlotTokenizerConfig) -> None:
        super().__init__(config)
        width, heads, encoder = config.hidden_size, config.num_attention_heads, config.encoder_config
        self.feature_projection = nn.Linear(encoder.hidden_size, width)
        self.positions, self.queries = table(encoder.grid_size**2, width), table(config.num_slots, width)
        self.blocks = nn.ModuleList(SlotBlock(width, heads) for _ in range(config.slot_layers))
        self.norm, self.to_slots = nn.LayerNorm(width), nn.Linear(width, config.slot_dim)
        self.null_slots = table(config.num_slots, config.slot_dim)
        patch = config.decoder_patch_size
        self.decoder = PixelDecoder(
            config.decoded_size // patch,
            patch,
            config.num_slots,
            config.slot_dim,
            width,
            config.num_hidden_layers,
            heads,
        )
        self.post_init()

    def forward(self, features: Tensor) -> Tensor:
        """Slots (batch, slots, channels) from standardised patch features. Each is standardised over its channels."""
        patches = self.feature_projection(features.to(self.positions.dtype)) + self.positions
        slots = self.queries.expand(len(features), -1, -1)
        for block in self.blocks:
            slots = block(slots, patches)
        slots = self.to_slots(self.norm(slots)).float()
        return (slots - slots.mean(dim=-1, keepdim=True)) / slots.std(dim=-1, keepdim=True)

    def with_nulls(self, slots: Tensor, kept: Tensor | int) -> Tensor:
        """Pad `slots` to `num_slots`, and replace those after the first `kept` (batch, 1, 1) with null slots."""
        slots = F.pad(slots, (0, 0, 0, self.config.num_slots - slots.shape[1]))
        return slots.where(torch.arange(self.config.num_slots, device=slots.device)[:, None] < kept, self.null_slots)


class JepaSlotTokenizer(GenerativeModel):
    """Encodes an image, through a frozen encoder, as ordered latent vectors (slots), and decodes them to pixels."""

    config_class = JepaSlotTokenizerConfig
    main_input_name = "pixel_values"

    def __init__(self, config: JepaSlotTokenizerConfig) -> None:
        super().__init__(config)
        self.encoder = JepaEncoder(config.encoder_config)
        self.predictor = JepaPredictor(config.predictor_config) if config.predictor_config else None
        self.standardizer = TargetStandardizer(config.encoder_config.grid_size**2, config.encoder_config.hidden_size)
        self.coder = SlotCoder(config)
        self.post_init()

    @property
    def base_model(self) -> Any:
        return self.encoder

    def features(self, pixel_values: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the standardised patch features that the slots read, and statistics to update the standardiser."""
        tokens = self.encoder(pixel_values).last_hidden_state.float()
        return self.standardizer(F.layer_norm(tokens, tokens.shape[-1:]))

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.encode(pixel_values)

    def encode(self, pixel_values: Tensor) -> Tensor:
        """Encode preprocessed images as slots (batch, `num_slots`, `slot_dim`)."""
        return self.coder(self.features(pixel_values)[0])

    def encode_predicted(self, pixel_values: Tensor, is_hidden: Tensor) -> Tensor:
        """Encode images as slots, with the patches where `is_hidden` (cells,) masked and their features predicted."""
        if self.predictor is None:
            raise ValueError("This tokenizer's encoder came with no predictor.")
        seen, hidden = (mask.nonzero().T.expand(len(pixel_values), -1) for mask in (~is_hidden, is_hidden))
        context = self.encoder(pixel_values, seen).last_hidden_state
        predicted = self.predictor(context, seen, hidden.unsqueeze(1))[:, 0].float()
        features = predicted.new_empty(len(context), len(is_hidden), context.shape[-1])
        features[:, ~is_hidden], features[:, is_hidden] = F.layer_norm(context.float(), context.shape[-1:]), predicted
        features = self.standardizer(features)[0]
        if self.predictor.config.standardized_targets:  # Its predictions are already standardised.
            features[:, is_hidden] = predicted
        return self.coder(features)

    @torch.no_grad()
    def decode(
        self, slots: Tensor, guidance: float = 1.0, steps: int | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Decode any prefix of the slots to images (batch, 3, `decoded_size`, `decoded_size`), from 0 to 1."""
        config, coder = self.config, self.coder
        given = coder.with_nulls(slots, slots.shape[1])
        if guidance == 1:
            velocity: Any = partial(coder.decoder, given)
        else:
            velocity = guided(partial(coder.decoder, torch.cat([given, coder.with_nulls(slots, 0)])), guidance)
        noise = normal_noise((len(slots), 3, config.decoded_size, config.decoded_size), slots.device, generator)
        pixels = euler_sample(velocity, noise, steps or config.sampling_steps)
        mean, std = (pixels.new_tensor(values).view(-1, 1, 1) for values in (config.image_mean, config.image_std))
        return (pixels * std + mean).clamp(0, 1)
