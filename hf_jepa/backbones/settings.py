"""The `model.*` settings: the shape of the encoder that every objective trains."""

from typing import Any, Literal, NamedTuple

from ..common.errors import UsageError
from ..common.settings import auto, setting
from ..data.settings import DataSettings
from .mixer_settings import MixerSettings

SizeName = Literal["nano", "micro", "tiny", "small", "base", "large", "huge", "giant"]
Architecture = Literal["jepa", "vit", "dinov2", "clip"]
VIDEO_KEYS = ("num_frames", "tubelet_size", "positions", "factorized")
IMAGE_KEYS = ("whiten_patches", "whiten_features")
MOST_WHITENED_VALUES = 2048  # in a patch; the work grows with their cube


class Size(NamedTuple):
    width: int
    depth: int
    heads: int
    mlp_ratio: float = 4


SIZES = {
    "nano": Size(96, 2, 3),  # This and the next are ours, for CPUs.
    "micro": Size(96, 4, 3),
    "tiny": Size(192, 12, 3),
    "small": Size(384, 12, 6),
    "base": Size(768, 12, 12),
    "large": Size(1024, 24, 16),
    "huge": Size(1280, 32, 16),
    "giant": Size(1408, 40, 16, 48 / 11),
}


class ModelSettings(MixerSettings):
    init_from: str | None = setting(
        None, "Start from this I-JEPA, V-JEPA 2, ViT, DINOv2 or CLIP model: a folder or a Hub id.", min_length=1
    )
    size: SizeName = auto("base", "A named encoder, which sets the width, depth and heads.")
    image_size: int = auto(224, "Side of the square input, in pixels.", ge=2)
    patch_size: int = auto(16, "Side of a patch, in pixels. Must divide `image_size`.", ge=1)
    hidden_size: int = auto(768, "Width of the encoder.", ge=4, multiple_of=4)
    num_hidden_layers: int = auto(12, "Blocks in the encoder.", ge=1)
    num_attention_heads: int = auto(12, "Heads in each block. Must divide `hidden_size`.", ge=1)
    intermediate_size: int = auto(3072, "Width of each block's MLP.", ge=1)
    initializer_range: float = setting(0.02, "Standard deviation of the first weights of linear layers.", gt=0)
    patch_initializer_range: float = auto(
        0.02, "Standard deviation of the first patch weights. The published runs used 0.02.", gt=0
    )
    whiten_patches: bool = auto(False, "Train the patch embedding on whitened patches, so that fine detail counts.")
    whiten_features: bool = auto(False, "Score and export the encoder with its mean token centred and decorrelated.")
    scale_init_by_depth: bool = auto(False, "Start deeper blocks with smaller outputs, as V-JEPA 2 does.")
    architecture: Architecture = auto(
        "jepa", "`vit` adds a class token, `dinov2` layer scale too, and `clip` a first norm."
    )
    hidden_act: Literal["gelu", "quick_gelu"] = auto("gelu", "The MLPs' activation. OpenAI's CLIP has `quick_gelu`.")
    layer_norm_eps: float = auto(1e-6, "Epsilon of the encoder's LayerNorms.", gt=0)
    learned_positions: bool = setting(False, "Learn the encoder's table of positions. Otherwise it is sin-cos.")
    hidden_dropout_prob: float = setting(0.0, "Dropout on the output of the encoder's mixers and MLPs.", ge=0, lt=1)
    drop_path_rate: float = setting(0.0, "Stochastic depth of the encoder's last block; 0 in its first.", ge=0, lt=1)

    num_frames: int = auto(1, "Frames in a clip of video.", ge=1, le=4096)
    tubelet_size: int = auto(1, "Frames in a token. Must divide `num_frames`.", ge=1)
    positions: Literal["rope", "paired_rope", "sincos", "image"] = auto(
        "image", "For video: V-JEPA 2's rotary positions, those as a true rotation, V-JEPA's 3D table, or a 2D table."
    )
    factorized: bool = auto(False, "For video: attend within each frame and through time in separate blocks.")

    @property
    def grid(self) -> tuple[int, int, int]:
        """Time steps, rows and columns of tokens."""
        return self.num_frames // self.tubelet_size, self.grid_size, self.grid_size

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid_size**2

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def kept_per_token(self) -> int:
        """Roughly the values that the costliest block keeps for its backward pass."""
        width = self.hidden_size
        own = {
            "attention": 0,
            "linear": 4 * width,
            "s5": 6 * width + 12 * self.s5_state_size,
            "mttt": (8 * self.num_attention_heads + 16) * width * (1 if self.mttt_sgd else self.mttt_steps),
        }
        return 10 * width + 2 * self.intermediate_size + max(own[mixer] for mixer in self.mixer)

    def fill_from_size(self, channels: int) -> None:
        size = SIZES[self.size]
        self.fill(hidden_size=size.width, num_hidden_layers=size.depth)
        self.fill(
            num_attention_heads=nearest_divisor(self.hidden_size, self.hidden_size * size.heads / size.width),
            intermediate_size=round(self.hidden_size * size.mlp_ratio),
            # With 0.02, a small patch's content is lost beside its position vector.
            patch_initializer_range=round((channels * self.tubelet_size * self.patch_size**2) ** -0.5, 4),
        )

    def can_whiten_patches(self, channels: int) -> bool:
        return not self.init_from and channels * self.patch_size**2 <= MOST_WHITENED_VALUES

    def check(self, channels: int) -> None:
        if self.image_size % self.patch_size or self.grid_size < 2:
            advice = f"patch_size {nearest_divisor(self.image_size, min(self.patch_size, self.image_size / 2))}"
            if self.init_from:  # which fixes the patch size
                advice = f"image_size {max(2, round(self.image_size / self.patch_size)) * self.patch_size}"
            raise UsageError(
                f"model.patch_size {self.patch_size} must divide model.image_size {self.image_size}, "
                f"at least twice. Try --model.{advice}."
            )
        check_heads(self.hidden_size, self.num_attention_heads, "model.")
        if self.whiten_patches and self.init_from:
            raise UsageError("model.whiten_patches would change what the weights of model.init_from mean. Turn it off.")
        if self.whiten_patches and not self.can_whiten_patches(channels):
            raise UsageError(
                f"model.whiten_patches takes patches of up to {MOST_WHITENED_VALUES:,} values. Turn it off."
            )
        self.resolve_mixers(self.num_hidden_layers)
        if self.mttt_sgd and self.mttt_steps > self.cells:
            raise UsageError(f"model.mttt_sgd cannot share {self.cells} tokens among {self.mttt_steps} inner steps.")
        if not self.only_attends and self.architecture != "jepa":
            raise UsageError(f"The class token of model.architecture {self.architecture} needs model.mixer attention.")
        if self.whiten_features and not self.only_attends:
            raise UsageError("model.whiten_features needs attention in every layer. Turn it off.")

    def check_for_video(self) -> None:
        if asked := self.changed(IMAGE_KEYS):
            raise UsageError(f"model.{asked[0]} is for images only.")
        if self.num_frames % self.tubelet_size:
            raise UsageError(
                f"model.tubelet_size {self.tubelet_size} must divide model.num_frames {self.num_frames}. "
                f"Try --model.num_frames {(self.grid[0] + 1) * self.tubelet_size}."
            )
        if self.factorized and (self.positions, self.architecture) != ("image", "jepa"):
            raise UsageError("model.factorized needs model.positions image and model.architecture jepa.")
        if self.architecture != "jepa" and self.positions != "image":
            raise UsageError(f"model.architecture {self.architecture} needs model.positions image.")
        if self.positions.endswith("rope") and self.learned_positions:
            raise UsageError("model.learned_positions needs a table: model.positions sincos or image.")
        if self.positions.endswith("rope") and not ("attention" in self.mixer or self.mixer_pattern):
            raise UsageError("Rotary positions reach only attention layers. Use --model.positions sincos.")

    def encoder_config(self, data: DataSettings) -> Any:
        """For images or for video, as the data is."""
        from ..models.encoder import JepaEncoderConfig
        from ..models.video_encoder import JepaVideoEncoderConfig

        if data.is_video:
            return JepaVideoEncoderConfig(**self._config_values(*IMAGE_KEYS))
        values = self._config_values("whiten_features", *VIDEO_KEYS)
        return JepaEncoderConfig(num_channels=len(data.image_mean), **values)

    def _config_values(self, *left_out: str) -> dict[str, Any]:
        values = {key: value for key, value in self if key not in ("init_from", "size", "architecture", *left_out)}
        kind = self.architecture
        return values | {
            "class_token": kind != "jepa",
            "layer_scale": kind == "dinov2",
            "clip_embeddings": kind == "clip",
        }


def nearest_divisor(number: int, wanted: float) -> int:
    divisors = (divisor for divisor in range(1, number + 1) if number % divisor == 0)
    return min(divisors, key=lambda divisor: max(divisor / wanted, wanted / divisor))


def check_heads(width: int, heads: int, prefix: str) -> None:
    if width % heads:
        raise UsageError(
            f"{prefix}num_attention_heads {heads} must divide {prefix}hidden_size {width}. "
            f"Try --{prefix}num_attention_heads {nearest_divisor(width, heads)}."
        )
