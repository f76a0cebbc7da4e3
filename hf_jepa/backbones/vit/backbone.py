"""Our vision transformer as a backbone."""

import copy
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...common.errors import UsageError
from ...data.settings import DataSettings
from ...data.survey import Survey
from ...models.classifiers import JepaForImageClassification, JepaForVideoClassification
from ...models.encoder import JepaEncoder, JepaEncoderConfig
from ...models.positions import resize_table
from ...models.time_pooling import by_frame
from ...models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ..backbone import JOINED_LAYERS, NO_CLASS_TOKEN, Output, TrainableBackbone, side_by_side, stem_for_bands
from ..mixer_settings import MIXER_KEYS
from ..settings import IMAGE_KEYS, SIZES, VIDEO_KEYS, ModelSettings
from . import rules
from .stock_formats import PARTS, architecture_of

FIXED_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "patch_size")
MAX_INHERITED_FRAMES = 16  # The released models' 64 frames would need a cluster.


class Vit(TrainableBackbone):
    """Wraps a `JepaEncoder`. For video data, `build` returns a `VideoVit`."""

    can_drop_tokens = can_whiten = True

    @classmethod
    def resolve(cls, model: ModelSettings, data: DataSettings, survey: Survey, has_gpu: bool, cpu_grid: int) -> None:
        if model.changed(["backbone_config"]):
            raise UsageError("model.backbone_config is for model.architecture resnet, convnext or timm/NAME.")
        model.fill(backbone_config=model.backbone_config)
        if model.is_video_model(data):
            rules.resolve_time(model, survey, has_gpu)
        rules.resolve_shape(model, survey, has_gpu, cpu_grid)

    @classmethod
    def build(cls, model: ModelSettings, data: DataSettings) -> "Vit":
        config = vit_config(model, data)
        return VideoVit(JepaVideoEncoder(config)) if model.is_video_model(data) else Vit(JepaEncoder(config))

    @classmethod
    def build_classifier(cls, model: ModelSettings, data: DataSettings, head: dict[str, Any]) -> Any:
        config = vit_config(model, data)
        config.update(head)
        return JepaForVideoClassification(config) if data.is_video else JepaForImageClassification(config)

    @property
    def width(self) -> int:
        return self.model.config.hidden_size

    @property
    def stride(self) -> int:
        return self.model.config.patch_size

    def stages(self) -> list[nn.Module]:
        head = getattr(self.model, "head", None)
        return [self.model.embeddings, *self.model.layers, self.model.layernorm, *([head] if head else [])]

    def blocks(self) -> list[nn.Module]:
        return list(self.model.layers)

    @property
    def own_pooling(self) -> str:
        architecture = architecture_of(self.model.config)
        return "pooler" if architecture in ("clip", "siglip") else "mean" if architecture == "jepa" else "cls"

    @property
    def leading_tokens(self) -> int:
        return getattr(self.model.config, "leading_tokens", 0)

    def pool(self, output: Any, pixel_values: Tensor, pooling: str) -> Tensor:
        if pooling == "pooler" == self.own_pooling:
            return self.model.head(output.last_hidden_state) if self.model.head else output.class_token
        if pooling == "cls" and output.class_token is None:
            raise UsageError(NO_CLASS_TOKEN)
        return output.class_token if pooling == "cls" else super().pool(output, pixel_values, pooling)

    def encode(self, pixel_values: Tensor, keep: Tensor | None = None) -> Output:
        output = self.model(pixel_values, keep, output_inner_losses=True)
        return Output(output.pooler_output, inner_loss_metrics(output.inner_losses))

    def classify(self, classifier: Any, pixel_values: Tensor) -> Output:
        output = classifier(pixel_values, output_inner_losses=True)
        return Output(output.logits, inner_loss_metrics(output.inner_losses))

    def output_biases(self) -> list[nn.Parameter]:
        return [self.model.layernorm.bias]

    def validation_metrics(self, outputs: Any) -> dict[str, float]:
        layers = [number for number, mixer in enumerate(self.model.config.layer_mixers) if mixer == "mttt"]
        if not layers:
            return {}
        losses = outputs(
            lambda pixels: torch.stack([*self.model(pixels, output_inner_losses=True).inner_losses.values()], 1)
        )
        metrics = inner_loss_metrics(dict(zip(layers, losses.unbind(1), strict=True)))
        return {f"validation_{name}": float(loss) for name, loss in metrics.items()}

    def as_settings(self, data: DataSettings) -> tuple[dict[str, Any], dict[str, Any]]:
        config = self.model.config
        width, depth = config.hidden_size, config.num_hidden_layers
        size = min(SIZES, key=lambda name: (abs(SIZES[name].width - width), abs(SIZES[name].depth - depth)))
        fixed = {key: getattr(config, key) for key in (*FIXED_KEYS, "layer_norm_eps", "gated_mlp")}
        fixed |= {"size": size, "architecture": architecture_of(config)}
        fixed["num_register_tokens"] = getattr(config, "num_register_tokens", 0)
        fixed |= {key: getattr(config, key) for key in MIXER_KEYS} | {"mixer": list(config.mixer)}
        defaults = {"hidden_act": config.hidden_act, "learned_positions": config.clip_embeddings}
        if self.is_video:
            fixed |= {key: getattr(config, key) for key in ("tubelet_size", "positions", "factorized")}
            most = max(1, MAX_INHERITED_FRAMES // config.tubelet_size) * config.tubelet_size
            defaults["num_frames"] = min(config.num_frames, most)
        elif data.is_video:
            fixed |= {"positions": "image", "factorized": False}
        return fixed, defaults | {"image_size": config.image_size}

    def load_parent(self, parent: Any) -> None:
        load_resized(parent, self.model)

    def with_head(self, head: dict[str, Any]) -> Any:
        config = copy.deepcopy(self.model.config)
        config.update(head | {"pre_logits": False})
        classifier = JepaForImageClassification(config)
        classifier.base_model.load_state_dict(self.model.state_dict())
        return classifier.eval()

    def with_bands(self, bands: int, starts_with_rgb: bool) -> Any:
        weight = stem_for_bands(self.model.embeddings.projection.weight, bands, starts_with_rgb)
        return self._copy({"num_channels": bands}, {"embeddings.projection.weight": weight})

    def first_blocks(self, count: int) -> Any:
        return self._copy({"num_hidden_layers": count}, {})

    def at_size(self, image_size: int) -> Any:
        if image_size == self.model.config.image_size:
            return self.model
        table = self.model.embeddings.table(image_size // self.stride, image_size // self.stride)
        resized = {} if table is None else {"embeddings.position_embeddings": table.detach()}
        return self._copy({"image_size": image_size}, resized)

    def shifted(self, offset: Tensor, pooling: str) -> Any:
        """Copy the encoder, with `offset` (width,) added to the features that `pooling` gives."""
        name = "head.mlp.fc2.bias" if pooling == "pooler" and self.model.head else "layernorm.bias"
        bias = self.model.get_parameter(name).detach()
        return self._copy({}, {name: bias + offset.to(bias.device)})

    def _copy(self, config_changes: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
        """An encoder that takes its tensors from `tensors`, or else shares them with this one."""
        config = copy.deepcopy(self.model.config)
        config.update(config_changes)
        with torch.device("meta"):
            twin = type(self.model)(config).eval()
        own = self.model.state_dict()
        twin.load_state_dict({name: own[name] for name in twin.state_dict()} | tensors, assign=True)
        return twin

    def describe(self, model: ModelSettings) -> dict[str, str]:
        config, shape = self.model.config, f"{super().describe(model)['Encoder']} in patches of {self.stride}"
        if self.is_video:
            shape += f" x {model.tubelet_size} frames, {model.cells:,} tokens"
        runs = [(mixer, len(list(layers))) for mixer, layers in groupby(config.layer_mixers)]
        mixers = ", ".join(f"{count} x {mixer}" if count > 1 else mixer for mixer, count in runs)
        scan = f"; {config.scan_order} scan" if "s5" in config.mixer else ""
        return {"Encoder": shape, "Mixers": "" if config.only_attends else mixers + scan}


class VideoVit(Vit):
    """Wraps a `JepaVideoEncoder`."""

    is_video = True

    def features(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """Return pooled features (batch, width), or for `dense` a grid (batch, time steps, rows, columns, width)."""
        steps = self.steps(pixel_values, pooling)
        return steps if pooling == "dense" else steps.mean(dim=1)

    def steps(self, clips: Tensor, pooling: str = "mean") -> Tensor:
        if pooling in ("cls", "pooler"):
            raise UsageError("No class token is read from a video model. Use --pooling mean.")
        output = self.model(clips, output_hidden_states=pooling == "last4")
        tokens = output.last_hidden_state
        if pooling == "last4":
            tokens = torch.cat(list(map(self.model.layernorm, output.hidden_states[1:][-JOINED_LAYERS:])), dim=-1)
        grids = tokens.unflatten(1, (-1, *(side // self.stride for side in clips.shape[-2:])))

        def pooled(grid: Tensor) -> Tensor:
            return side_by_side([grid if name == "dense" else grid.mean(dim=(1, 2)) for name in pooling.split("+")])

        return by_frame(pooled, grids)

    def at_size(self, image_size: int) -> Any:
        config, table = self.model.config, self.model.embeddings.position_embeddings
        if image_size == config.image_size:
            return self.model
        grid = (config.grid[0], image_size // self.stride, image_size // self.stride)
        resized = {} if table is None else {"embeddings.position_embeddings": config.resized(table, grid).detach()}
        return self._copy({"image_size": image_size}, resized)


def vit_config(model: ModelSettings, data: DataSettings) -> Any:
    """The config of the image or video encoder that `model` describes, for a method that works on a ViT's tokens."""
    is_video = model.is_video_model(data)
    config_class = JepaVideoEncoderConfig if is_video else JepaEncoderConfig
    left_out = (
        "init_from",
        "size",
        "architecture",
        "trainable_layers",
        "backbone_config",
        "frame_by_frame",
        "time_pooling",
        *((*IMAGE_KEYS, "num_register_tokens") if is_video else ("whiten_features", *VIDEO_KEYS)),
    )
    return config_class(
        **{key: value for key, value in model if key not in left_out},
        **({} if is_video else {"num_channels": len(data.image_mean)}),
        **dict.fromkeys(PARTS[model.architecture], True),
    )


def load_resized(source: Any, model: Any) -> None:
    """Give an encoder or a predictor the weights of `source`, adapted to its resolution, its length and to video."""
    tensors, config = dict(source.state_dict()), model.config
    for name, wanted in model.state_dict().items():
        stored, is_table = tensors.get(name), name.endswith("position_embeddings")
        if is_table and hasattr(source.config, "grid"):
            tensors[name] = source.config.resized(stored, config.grid)
        elif is_table and isinstance(source, JepaEncoder):
            tensors[name] = source.embeddings.table(config.grid_size, config.grid_size)
        elif is_table:
            tensors[name] = resize_table(tensors[name], config.grid_size, config.grid_size)
        elif name.endswith("time_embeddings"):
            times = torch.zeros_like(wanted) if stored is None else stored
            tensors[name] = F.interpolate(times.transpose(1, 2), wanted.shape[1], mode="linear").transpose(1, 2)
        elif wanted.ndim == 5 and tensors[name].ndim == 4:  # A tubelet is then read as the mean of its frames.
            tensors[name] = tensors[name].unsqueeze(2).expand_as(wanted) / config.tubelet_size
    model.load_state_dict(tensors)


def inner_loss_metrics(inner_losses: Mapping[int, Tensor] | None) -> dict[str, Tensor]:
    """The mean inner losses of MTTT layers, as `inner_loss_<layer>_<inner steps taken>`."""
    return {
        f"inner_loss_{layer}_{steps}": loss
        for layer, losses in (inner_losses or {}).items()
        for steps, loss in enumerate(losses.float().mean(dim=0))
    }
