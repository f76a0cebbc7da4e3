"""A dual encoder, which of its parts learn, its batches of views with one caption each, and its loss."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.settings import ModelSettings
from ...backbones.stock.convnets import ResNet
from ...backbones.vit.backbone import vit_config
from ...common.errors import UsageError, first_line
from ...common.global_batch import gathered, process_count, process_rank
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...models.dual_encoder import JepaDualEncoder, JepaDualEncoderConfig
from ...pretrained.model_kind import Alignment
from ...pretrained.text_tower import TextTower, tokenized
from ...training.objective import Clock, Loss, Objective, ParameterGroup
from . import ContrastiveSettings


class Contrastive(Objective):
    compares_samples = True

    def __init__(
        self, settings: ContrastiveSettings, model: ModelSettings, data: DataSettings, text: TextTower, pads_fully: bool
    ) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.tokenizer = text.tokenizer(settings.max_text_length)
        self.views = CaptionedViews(
            Augmentation(model.image_size, settings),
            self.tokenizer,
            pads_fully,
            settings.slow_cells(model),
            settings.kept_cells(model),
        )
        config = JepaDualEncoderConfig(
            **text.stored | {"text_pooling": settings.text_pooling},
            vision_config=ResNet.config(model, len(data.image_mean), {})
            if model.architecture == "resnet"
            else vit_config(model, data),
            time_pooling=model.time_pooling if model.frame_by_frame else None,
            projection_dim=settings.projection_dim,
            logit_scale_init_value=-math.log(settings.temperature),
            slow_frames=settings.slow_frames,
            fast_pass_has_own_ends=bool(settings.slow_frames) and not settings.freeze_vision,
        )
        self.model = JepaDualEncoder(config)
        self._freeze()

    def load_alignment(self, alignment: Alignment | None, parent_name: str) -> None:
        """Call this once the vision encoder has its parent's weights. Without `alignment`, the projections stay new."""
        model: Any = self.model
        stored = dict(alignment.tensors) if alignment else {}
        stored.pop("logit_scale", None)  # It has become `temperature`.
        if model.fast and model.fast.embeddings:  # Both passes start alike.
            model.fast.embeddings.load_state_dict(model.vision_model.embeddings.state_dict())
            model.fast.projection.weight.data.copy_(
                stored.get("visual_projection.weight", model.fast.projection.weight)
            )
        own = model.state_dict()
        if misfits := [name for name, tensor in stored.items() if name not in own or own[name].shape != tensor.shape]:
            raise UsageError(
                f"{misfits[0]} of {parent_name} does not fit this run. Keep its model.num_frames, model.image_size and "
                "objective.freeze_vision, or pass --objective.new_projections."
            )
        model.load_state_dict(stored, strict=False)

    def _freeze(self) -> None:
        model, settings = self.model, self.settings
        model.logit_scale.requires_grad_(settings.learn_temperature)
        for parameter in self._unused_text_parameters():  # such as BERT's pooler, for whose gradient DDP would wait
            parameter.requires_grad_(False)
        if settings.freeze_text:
            model.text_model.requires_grad_(False)
        if settings.freeze_vision:
            for name, parameter in model.vision_model.named_parameters():
                parameter.requires_grad_(bool(model.fast) and name.endswith(("cls_token", "time_embeddings")))

    def _unused_text_parameters(self) -> list[nn.Parameter]:
        """Find the text parameters that get no gradient, by a trial pass that also checks that text can be encoded."""
        parameters = [parameter for parameter in self.model.text_model.parameters() if parameter.requires_grad]
        trial = tokenized(self.tokenizer, ["a trial " * self.settings.max_text_length])
        try:
            vector = self.model.embed_text(trial["input_ids"], trial["attention_mask"])
        except Exception as error:
            raise UsageError(
                f"Cannot use {self.settings.text_model} as a text encoder with objective.text_pooling "
                f"{self.settings.text_pooling}: {first_line(error)}"
            ) from error
        gradients = torch.autograd.grad(vector.sum(), parameters, allow_unused=True)
        return [parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is None]

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, but keep a frozen encoder in eval mode, so that it has no dropout."""
        super().train(mode)
        self.model.text_model.train(mode and not self.settings.freeze_text)
        if self.settings.freeze_vision and not self.model.fast:  # Checkpointing the fast pass needs training mode.
            self.model.vision_model.eval()
        return self

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        model, settings = self.model, self.settings
        pixels = model.embed_pixels(self.normalize(batch["images"]), batch.get("kept"))
        texts = model.embed_text(batch["input_ids"], batch["attention_mask"])
        scale = model.logit_scale.exp()
        loss, accuracy = contrastive_loss(pixels, texts, scale, settings.local_loss, settings.gather_with_grad)
        truncated = batch["truncated"].float().mean()
        return Loss(loss, {"train_accuracy": accuracy, "temperature": 1 / scale[0], "truncated_share": truncated})

    def batch_builder(self) -> BatchBuilder:
        return self.views

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.model}

    def parameter_groups(self) -> list[ParameterGroup]:
        settings = self.settings
        factors = {"vision_model": 1.0, "fast.embeddings": 1.0, "text_model": settings.text_learning_rate_factor}

        def factor_of(name: str) -> float:
            own = (factor for part, factor in factors.items() if name.startswith(part))
            return next(own, settings.head_learning_rate_factor)

        named = self.model.named_parameters()
        return ParameterGroup.by_factor((each, factor_of(name)) for name, each in named if each.requires_grad)

    def describe(self) -> str:
        settings = self.settings
        vision, text = ("frozen" if is_on else "trained" for is_on in (settings.freeze_vision, settings.freeze_text))
        parts = [settings.title, f"vision {vision}", f"text {text}, up to {settings.max_text_length} tokens"]
        if settings.slow_frames:
            parts.append(f"a slow pass of {settings.slow_frames} frames beside the fast one")
        if settings.patch_dropout:
            parts.append(f"{self.views.kept_cells} of {self.views.cells} patches")
        return "; ".join(parts)


@dataclass(frozen=True)
class CaptionedViews:
    augment: Augmentation
    tokenizer: Any
    has_fixed_length: bool  # for torch.compile; otherwise a batch is padded to its longest caption
    cells: int
    kept_cells: int

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        captions = [
            sample.captions[int(uniform * len(sample.captions))]
            for sample, uniform in zip(samples, draws.uniform(), strict=True)
        ]
        batch = tokenized(self.tokenizer, captions, self.has_fixed_length)
        batch["images"] = self.augment([sample.image for sample in samples], draws)
        if self.kept_cells < self.cells:
            batch["kept"] = torch.from_numpy(np.sort(draws.uniform(self.cells).argsort()[:, : self.kept_cells]))
        return batch


def contrastive_loss(
    pixels: Tensor, texts: Tensor, scale: Tensor, local_loss: bool = True, gather_with_grad: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the loss and the image-to-text accuracy, given this process's pairs of unit vectors (batch, width).

    With `gather_with_grad`, the processes' mean gradient is that of one process with the whole batch.
    """
    first = process_rank() * len(pixels)
    pairs = torch.cat([pixels, texts], dim=1)
    everyone = gathered(pairs, gather_with_grad or process_count() == 1)
    if not (local_loss or gather_with_grad):  # Or nothing would carry a gradient.
        everyone = everyone.slice_scatter(pairs, start=first, end=first + len(pairs))
    all_pixels, all_texts = everyone.chunk(2, dim=1)

    with torch.autocast(pixels.device.type, enabled=False):  # In bf16, a logit near 100 is rounded to a half.
        if local_loss:
            to_text, to_pixels = scale * pixels @ all_texts.T, scale * texts @ all_pixels.T
        else:
            to_text = scale * all_pixels @ all_texts.T
            to_pixels, first = to_text.T, 0
    partners = torch.arange(first, first + len(to_text), device=pixels.device)
    loss = (F.cross_entropy(to_text, partners) + F.cross_entropy(to_pixels, partners)) / 2
    return loss, (to_text.argmax(dim=1) == partners).float().mean()
