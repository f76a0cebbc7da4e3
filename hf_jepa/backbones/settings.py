"""The `model.*` settings: the shape of the encoder that every objective trains."""

import json
import re
from typing import Annotated, Any, Literal, NamedTuple, NewType, get_args

from pydantic import BeforeValidator

from ..common.errors import UsageError, did_you_mean
from ..common.settings import auto, setting
from ..data.settings import DataSettings
from .mixer_settings import MIXER_KEYS, MixerSettings

SizeName = Literal["nano", "micro", "tiny", "small", "base", "large", "huge", "giant"]
Architecture = Literal["jepa", "vit", "dinov2", "clip", "dinov3", "siglip", "resnet", "convnext"]
# Neither of these is free text. They cannot name a path, so cards and checkpoints may publish them.
TimmName = NewType("TimmName", str)
ConfigJson = NewType("ConfigJson", str)
TimePooling = Literal["both", "motion", "mean"]
TIME_POOLINGS: tuple[str, ...] = get_args(TimePooling)
TIMM_PREFIX = "timm/"
VIT_KEYS = (  # besides `IMAGE_KEYS` and `VIDEO_KEYS`, those that only our own vision transformer has
    *("num_attention_heads", "intermediate_size", "initializer_range", "patch_initializer_range"),
    *("scale_init_by_depth", "num_register_tokens", "gated_mlp", "hidden_act", "layer_norm_eps"),
    *("learned_positions", "hidden_dropout_prob", *MIXER_KEYS),
)
VIDEO_MODEL_KEYS = ("tubelet_size", "positions", "factorized")
VIDEO_KEYS = ("num_frames", *VIDEO_MODEL_KEYS, "frame_by_frame", "time_pooling")
FRAMES_OF_A_CLIP, LONGEST_CLIP_SECONDS = 8, 8.0  # for an image model, which has no pace of its own
IMAGE_KEYS = ("whiten_patches", "whiten_features")
MAX_WHITENED_VALUES = 2048  # per patch; the cost of whitening grows with the cube of this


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


def _count_or_all(given: Any) -> Any:
    if not (given == "all" or (str(given).isascii() and str(given).isdigit())):
        raise ValueError(f"give a number of blocks, or `all`, not {given!r:.60}")
    return given


def _known_architecture(given: Any) -> Any:
    names, text = get_args(Architecture), str(given)
    if text in names or re.fullmatch(rf"{TIMM_PREFIX}\w{{1,100}}", text, re.ASCII):
        return given
    if text.startswith(TIMM_PREFIX) and "." in text:
        raise ValueError("that names pretrained weights, so give it as model.init_from, or leave out the part from '.'")
    raise ValueError(f"{given!r:.60} is none of {', '.join(names)} or {TIMM_PREFIX}NAME.{did_you_mean(text, names)}")


def _config_json(given: Any) -> str:
    """Write a mapping, or the JSON text of one, in one standard way."""

    def checked(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(checked, value))
        if not re.fullmatch(r"[\w.+-]{0,100}", str(value), re.ASCII):
            raise ValueError(f"takes numbers, words and lists of them, not {value!r:.60}")
        try:
            return json.loads(value) if isinstance(value, str) else value  # A recipe file's values are all text.
        except ValueError:
            return value

    try:
        values = dict(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f'give JSON such as {{"depths": [1, 1]}}, not {given!r:.60}') from error
    return json.dumps({checked(key): checked(value) for key, value in values.items()}, sort_keys=True)


class ModelSettings(MixerSettings):
    init_from: str | None = setting(
        None,
        "Pretrained model to start from, as a folder or a Hub id: I-JEPA, V-JEPA 2, ViT, DINOv2, DINOv3, CLIP, "
        "SigLIP, ResNet, ConvNeXt or a timm model.",
        min_length=1,
    )
    trainable_layers: Annotated[int | Literal["all"], BeforeValidator(_count_or_all)] = auto(
        "all", "Number of a pretrained encoder's blocks to train, counted from the top, or `all` for every weight."
    )
    size: SizeName = auto(
        "base", "Size preset of the encoder, which sets its width, number of layers and number of heads."
    )
    image_size: int = auto(224, "Height and width of the encoder's input, in pixels.", ge=2)
    patch_size: int = auto(
        16, "Side of a ViT's patch, which must divide `model.image_size`, or a convolutional network's stride.", ge=1
    )
    hidden_size: int = auto(768, "Hidden size (width) of the encoder.", ge=4, multiple_of=4)
    num_hidden_layers: int = auto(12, "Number of blocks in the encoder.", ge=1)
    num_attention_heads: int = auto(
        12, "Number of attention heads in each encoder block. Must divide `model.hidden_size`.", ge=1
    )
    intermediate_size: int = auto(3072, "Hidden size of the MLP in each encoder block.", ge=1)
    initializer_range: float = setting(0.02, "Standard deviation of the initial weights of linear layers.", gt=0)
    patch_initializer_range: float = auto(
        0.02, "Standard deviation of the initial weights of the patch embedding. The published runs used 0.02.", gt=0
    )
    whiten_patches: bool = auto(False, "Train the patch embedding on whitened patches, so that fine detail counts.")
    whiten_features: bool = auto(
        False, "Whiten the encoder's mean-pooled features (centre and decorrelate them) for evaluation and export."
    )
    scale_init_by_depth: bool = auto(False, "Initialise deeper blocks with smaller output weights, as V-JEPA 2 does.")
    architecture: Annotated[Architecture | TimmName, BeforeValidator(_known_architecture)] = auto(
        "jepa",
        "The kind of encoder: `resnet`, `convnext`, `timm/NAME`, or a vision transformer. Of those, `jepa` has no "
        "class token. `vit` has one, `dinov2` also has layer scale, and `dinov3` rotary positions too. `clip` has a "
        "class token and a LayerNorm before the first block, and `siglip` an attention pool.",
    )
    backbone_config: Annotated[ConfigJson, BeforeValidator(_config_json)] = auto(
        "{}",
        "The whole shape of a `resnet` or `convnext`, as JSON with the keys of its transformers config. For "
        "`timm/NAME`, further arguments of `timm.create_model`.",
    )
    num_register_tokens: int = auto(0, "Number of register tokens that follow the class token.", ge=0, le=1024)
    gated_mlp: bool = auto(False, "Gate the encoder's MLPs. With `model.hidden_act` silu, that is SwiGLU.")
    hidden_act: Literal["gelu", "quick_gelu", "gelu_pytorch_tanh", "silu"] = auto(
        "gelu", "Activation function of the encoder's MLPs. OpenAI's CLIP uses `quick_gelu`."
    )
    layer_norm_eps: float = auto(1e-6, "Epsilon of the encoder's LayerNorms.", gt=0)
    learned_positions: bool = setting(
        False, "Learn the encoder's position embeddings, instead of using fixed sin-cos ones."
    )
    hidden_dropout_prob: float = setting(
        0.0, "Dropout probability on the outputs of the encoder's token mixers and MLPs.", ge=0, lt=1
    )
    drop_path_rate: float = setting(
        0.0, "Stochastic depth rate of the encoder's last block. The rate rises from 0 in the first block.", ge=0, lt=1
    )

    num_frames: int = auto(1, "Number of frames in a video clip.", ge=1, le=4096)
    tubelet_size: int = auto(
        1, "Number of consecutive video frames in one token. Must divide `model.num_frames`.", ge=1
    )
    positions: Literal["rope", "paired_rope", "sincos", "image"] = auto(
        "image",
        "Position encoding for video. `rope` is V-JEPA 2's rotary encoding, `paired_rope` is that as a true "
        "rotation, `sincos` is V-JEPA's 3D table, and `image` is a 2D table.",
    )
    factorized: bool = auto(
        False, "Factorise attention for video: separate blocks attend within each frame and across time."
    )
    frame_by_frame: bool = auto(
        False,
        "Whether the encoder is an image model that reads each frame of a video. The objective and parent decide.",
    )
    time_pooling: TimePooling = auto(
        "mean",
        "How a clip's features become one vector: their `mean`, their `motion` about it, in order, or `both`.",
    )

    @property
    def has_given_shape(self) -> bool:
        """Whether other keys give the encoder's shape, so that no rule should choose `size`."""
        has_layers = bool(self.mixer_pattern) or len(self.mixer) > 1
        return has_layers or self.is_set("hidden_size") or self.architecture.startswith(TIMM_PREFIX)

    @property
    def grid(self) -> tuple[int, int, int]:
        """The shape of the token grid: (time steps, rows, columns). An image model's is that of one frame."""
        return 1 if self.frame_by_frame else self.num_frames // self.tubelet_size, self.grid_size, self.grid_size

    @property
    def cells(self) -> int:
        return self.grid[0] * self.grid_size**2

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def own_pooling(self) -> str:
        """The pooling by which users of a stock export of this architecture read a whole image."""
        has_class_token = self.architecture in ("vit", "dinov2", "dinov3")
        return "pooler" if self.is_vision_tower else "cls" if has_class_token else "mean"

    @property
    def exports_normed_patches(self) -> bool:
        """Whether the last norm reaches the patches of a stock export. CLIP applies it only to its class token."""
        return self.architecture != "clip"

    @property
    def is_vision_tower(self) -> bool:
        """Whether a stock export also holds a text encoder, whose features are matched with this one's."""
        return self.architecture in ("clip", "siglip")

    @property
    def can_whiten(self) -> bool:
        """Whether whitening fits into the weights. It takes a ViT with no rotary positions or attention pool."""
        return self.architecture in ("jepa", "vit", "dinov2", "clip")

    def is_video_model(self, data: DataSettings) -> bool:
        return data.is_video and not self.frame_by_frame

    def can_whiten_patches(self, channels: int) -> bool:
        return self.can_whiten and not self.init_from and channels * self.patch_size**2 <= MAX_WHITENED_VALUES


def input_side(model: ModelSettings, short_side: int, has_gpu: bool) -> int:
    """The side of a vision transformer's input, before it is rounded to whole patches."""
    return model.image_size if model.is_set("image_size") else min(short_side, 224 if has_gpu else 64)


def nearest_divisor(number: int, wanted: float) -> int:
    divisors = (divisor for divisor in range(1, number + 1) if number % divisor == 0)
    return min(divisors, key=lambda divisor: max(divisor / wanted, wanted / divisor))


def check_heads(width: int, heads: int, prefix: str) -> None:
    if width % heads:
        raise UsageError(
            f"{prefix}num_attention_heads {heads} must divide {prefix}hidden_size {width}. "
            f"Try --{prefix}num_attention_heads {nearest_divisor(width, heads)}."
        )
