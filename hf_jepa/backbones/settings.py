"""The `model.*` settings: the shape of the encoder that every objective trains."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from ..common.errors import UsageError
from ..common.settings import auto, setting
from .mixer_settings import MixerSettings

if TYPE_CHECKING:
    from .backbone import TrainableBackbone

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
    def backbone(self) -> "type[TrainableBackbone]":
        """The family of encoders that `architecture` names."""
        from .kinds import ARCHITECTURES

        return ARCHITECTURES[self.architecture]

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

    def can_whiten_patches(self, channels: int) -> bool:
        return self.backbone.can_whiten and not self.init_from and channels * self.patch_size**2 <= MOST_WHITENED_VALUES


def nearest_divisor(number: int, wanted: float) -> int:
    divisors = (divisor for divisor in range(1, number + 1) if number % divisor == 0)
    return min(divisors, key=lambda divisor: max(divisor / wanted, wanted / divisor))


def check_heads(width: int, heads: int, prefix: str) -> None:
    if width % heads:
        raise UsageError(
            f"{prefix}num_attention_heads {heads} must divide {prefix}hidden_size {width}. "
            f"Try --{prefix}num_attention_heads {nearest_divisor(width, heads)}."
        )
