"""The configuration that encoders and predictors share."""

from typing import Any

from transformers import PreTrainedConfig


class TransformerConfig(PreTrainedConfig):
    """The config of a stack of blocks. Keys are named as in `IJepaConfig`, so a stock `config.json` loads as it is."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"  # or "quick_gelu", "gelu_pytorch_tanh" or "silu"
    gated_mlp: bool = False  # The activation gates a second projection. With "silu", that is SwiGLU.
    layer_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    scale_init_by_depth: bool = False  # Block l's two output matrices start sqrt(2 l) times smaller.
    layer_scale: bool = False  # a learned factor for each channel of each branch, as in DINOv2
    clip_embeddings: bool = False  # As in CLIP: no bias, one class token for a whole clip, and then a LayerNorm.
    hidden_dropout_prob: float = 0.0
    drop_path_rate: float = 0.0  # of the last block; it rises from 0 in the first

    mixer: list[str] | tuple[str, ...] = ("attention",)  # each layer's token mixer; the list repeats
    mixer_pattern: str | None = None  # "3:1" is three layers of `mixer`, then one of attention
    scan_order: str = "raster"
    s5_state_size: int = 64
    s5_bidirectional: bool = True
    s5_fusion: bool = False
    linear_feature_map: str = "elu"
    linear_normalizer: bool = True
    mttt_inner_model: str = "mlp"
    mttt_inner_bias: bool = True
    mttt_decoder_norm: bool = True
    mttt_learned_start: bool = True
    mttt_steps: int = 1
    mttt_learning_rate: float = 1.0
    mttt_sgd: bool = False

    pre_logits: bool = False  # A classifier has a hidden layer with tanh.
    head_bias: float = 0.0  # the initial value of a classifier's bias

    @property
    def stock_mlp_ratio(self) -> float:
        """The `mlp_ratio` for transformers' classes, nudged up because they round `mlp_ratio * hidden_size` down."""
        whole, rest = divmod(self.intermediate_size, self.hidden_size)
        return (self.intermediate_size + 1e-6) / self.hidden_size if rest else whole

    @property
    def layer_mixers(self) -> list[str]:
        cycle = list(self.mixer)
        if self.mixer_pattern:
            own, attention = map(int, self.mixer_pattern.split(":"))
            cycle = cycle * own + ["attention"] * attention
        return [cycle[layer % len(cycle)] for layer in range(self.num_hidden_layers)]

    @property
    def block_mixers(self) -> list[str]:
        return self.layer_mixers

    @property
    def only_attends(self) -> bool:
        return set(self.mixer) == {"attention"}

    @property
    def is_stock(self) -> bool:
        """Whether a built-in class of transformers can represent this model."""
        has_other_parts = self.pre_logits or self.clip_embeddings or self.gated_mlp
        return self.only_attends and self.hidden_act == "gelu" and not has_other_parts


def check_plain_blocks(stock_config: dict[str, Any], **others_wanted: Any) -> None:
    """Refuse a stock config that has a value for which our blocks have no option."""
    wanted = {"hidden_act": "gelu", "qkv_bias": True, **others_wanted}
    if others := [
        f"{key}={stock_config[key]!r}" for key in wanted if stock_config.get(key, wanted[key]) != wanted[key]
    ]:
        raise ValueError(f"hf_jepa's models have no blocks with {', '.join(others)}.")
