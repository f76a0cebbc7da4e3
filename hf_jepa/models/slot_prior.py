"""A causal transformer that samples an image's slots one by one, given its class."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec
from transformers.modeling_layers import GradientCheckpointingLayer

from .flow import SmallLinear, guided, normal_noise, stochastic_sample
from .generative import GenerativeModel, KeysAndValues, PrefixAttention, table
from .prior_head import FlowHead
from .slot_tokenizer import JepaSlotTokenizer, JepaSlotTokenizerConfig

RMS_EPSILON = 1e-5


class JepaSlotPriorConfig(PreTrainedConfig):
    """The configuration of a `JepaSlotPrior`.

    `guidance`, `guidance_schedule`, `temperature` and `sampling_steps` are the defaults for sampling.
    """

    model_type = "jepa_slot_prior"
    sub_configs_defaults = {"tokenizer_config": SubConfigSpec(config_class=JepaSlotTokenizerConfig)}

    tokenizer_config: Any = None
    num_slots: int = 16  # how many of the tokenizer's first slots it models
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    dropout: float = 0.1
    label_dropout: float = 0.1  # At 0, the null class was never trained.
    head_hidden_size: int = 256
    head_layers: int = 3
    head_conditioning: str = "concat"
    guidance: float = 1.0
    guidance_schedule: str = "linear"
    temperature: float = 1.0
    sampling_steps: int = 25


def swiglu_width(width: int) -> int:
    return 256 * math.ceil(8 * width // 3 / 256)


def guidance_of_slots(guidance: float, schedule: str, slots: int) -> list[float]:
    if schedule not in ("constant", "linear"):
        raise ValueError(f"guidance_schedule must be constant or linear, not {schedule!r}.")
    return [guidance if schedule == "constant" else 1 + (guidance - 1) * (slot + 1) / slots for slot in range(slots)]


class PriorBlock(GradientCheckpointingLayer):
    def __init__(self, config: JepaSlotPriorConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, swiglu_width(config.hidden_size)
        self.norm_before, self.norm_after = nn.RMSNorm(width, RMS_EPSILON), nn.RMSNorm(width, RMS_EPSILON)
        self.attention = PrefixAttention(width, config.num_attention_heads, is_causal=True, linear=SmallLinear)
        self.up, self.down = SmallLinear(width, 2 * inner, bias=False), SmallLinear(inner, width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, tokens: Tensor, earlier: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        mixed, so_far = self.attention(self.norm_before(tokens), earlier)
        tokens = tokens + self.dropout(mixed)
        gate, value = self.up(self.norm_after(tokens)).chunk(2, dim=-1)
        return tokens + self.dropout(self.down(F.silu(gate) * value)), so_far


class SlotTransformer(GenerativeModel):
    """The part of the prior that is trained. The label `num_labels` stands for no class."""

    config_class = JepaSlotPriorConfig
    main_input_name = "slots"

    def __init__(self, config: JepaSlotPriorConfig) -> None:
        super().__init__(config)
        width, slot_dim = config.hidden_size, config.tokenizer_config.slot_dim
        self.classes, self.slot_projection = table(config.num_labels + 1, width), SmallLinear(slot_dim, width)
        self.positions, self.condition_positions = table(config.num_slots, width), table(config.num_slots, width)
        self.first_norm, self.last_norm = nn.RMSNorm(width, RMS_EPSILON), nn.RMSNorm(width, RMS_EPSILON)
        self.blocks = nn.ModuleList(PriorBlock(config) for _ in range(config.num_hidden_layers))
        self.head = FlowHead(slot_dim, width, config.head_hidden_size, config.head_layers, config.head_conditioning)
        self.post_init()

    def forward(self, labels: Tensor, slots: Tensor, cache: list[KeysAndValues] | None = None) -> Tensor:
        """The head's condition for each of `slots` (batch, count, channels) and for the one after them.

        A `cache`, at first an empty list, is updated, and the conditions that it has already given are left out.
        """
        first, end = cache[0][0].shape[2] if cache else 0, slots.shape[1] + 1
        tokens = torch.cat(
            [self.classes[0, labels].unsqueeze(1), self.slot_projection(slots.to(self.classes.dtype))], dim=1
        )
        tokens, so_far = self.first_norm((tokens + self.positions[:, :end])[:, first:]), []
        for number, block in enumerate(self.blocks):
            tokens, keys_and_values = block(tokens, cache[number] if cache else None)
            so_far.append(keys_and_values)
        if cache is not None:
            cache[:] = so_far
        return self.last_norm(tokens) + self.condition_positions[:, first:end]


class JepaSlotPrior(GenerativeModel):
    """A class-conditional image generator. It samples slots, and includes the tokenizer that decodes them."""

    config_class = JepaSlotPriorConfig
    main_input_name = "labels"

    def __init__(self, config: JepaSlotPriorConfig) -> None:
        super().__init__(config)
        self.tokenizer = JepaSlotTokenizer(config.tokenizer_config)
        self.transformer = SlotTransformer(config)
        self.post_init()

    @property
    def base_model(self) -> Any:
        return self.tokenizer.encoder

    def forward(self, labels: Tensor, **options: Any) -> Tensor:
        return self.generate(labels, **options)

    def generate(self, labels: Tensor | list[int], generator: torch.Generator | None = None, **options: Any) -> Tensor:
        """Generate images (batch, 3, side, side) from 0 to 1, of the classes `labels`. Options go to `sample_slots`."""
        return self.tokenizer.decode(self.sample_slots(labels, generator, **options), generator=generator)

    @torch.no_grad()
    def sample_slots(
        self,
        labels: Tensor | list[int],
        generator: torch.Generator | None = None,
        *,
        num_slots: int | None = None,
        guidance: float | None = None,
        guidance_schedule: str | None = None,
        temperature: float | None = None,
        use_cache: bool = True,
    ) -> Tensor:
        """Sample slots (batch, `num_slots`, channels) for the classes `labels`. Options default to the config's."""
        config, labels = self.config, torch.as_tensor(labels, device=self.device)
        count = config.num_slots if num_slots is None else num_slots
        if not 1 <= count <= config.num_slots:
            raise ValueError(f"num_slots must be from 1 to {config.num_slots}, which the prior was trained on.")
        guidance = config.guidance if guidance is None else guidance
        if guidance != 1 and not config.label_dropout:
            raise ValueError("This prior was trained with no label dropout, so its guidance must be 1.")
        if labels.min() < 0 or labels.max() > config.num_labels:
            raise ValueError(f"labels must be from 0 to {config.num_labels - 1}, or {config.num_labels} for no class.")
        temperature = config.temperature if temperature is None else temperature
        asked = labels if guidance == 1 else torch.cat([labels, torch.full_like(labels, config.num_labels)])

        shape = (len(labels), config.tokenizer_config.slot_dim)
        slots = torch.empty(len(labels), 0, shape[1], device=self.device)
        cache: list[KeysAndValues] | None = [] if use_cache else None
        for weight in guidance_of_slots(guidance, guidance_schedule or config.guidance_schedule, count):
            conditions = self.transformer(asked, slots.repeat(len(asked) // len(labels), 1, 1), cache)[:, -1]
            velocity: Any = partial(self.transformer.head, conditions)
            velocity = velocity if guidance == 1 else guided(velocity, weight)
            noise = normal_noise(shape, self.device, generator)
            slot = stochastic_sample(velocity, noise, config.sampling_steps, temperature, generator)
            slots = torch.cat([slots, slot.unsqueeze(1)], dim=1)
        return slots
