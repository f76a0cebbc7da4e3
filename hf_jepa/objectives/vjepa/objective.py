"""V-JEPA's networks, and what they are asked to predict."""

from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import vit_config
from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.transforms import Augmentation
from ...models.video_encoder import JepaVideoEncoder
from ...models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
from ..shared.masked import MaskedPrediction, Task
from . import VJepaSettings
from .batches import MaskedClips, mask_groups

AS_IN_THE_ENCODER = ("image_size", "patch_size", "num_frames", "tubelet_size", "factorized", "scale_init_by_depth")


class VJepa(MaskedPrediction):
    def __init__(self, settings: VJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        encoder = JepaVideoEncoder(vit_config(model, data))
        predictor_config = JepaVideoPredictorConfig(
            **settings.predictor_values(model),
            **{key: getattr(model, key) for key in AS_IN_THE_ENCODER},
            layer_norm_eps=model.layer_norm_eps,
            positions=_predictor_positions(settings, model),
            num_mask_tokens=settings.num_mask_tokens,
            mask_token_per_group=settings.mask_token_per_group,
        )
        super().__init__(settings, data, encoder, JepaVideoPredictor(predictor_config), model.cells)
        self.masked_clips = MaskedClips(Augmentation(model.image_size, settings), mask_groups(settings, model.grid))

    def tasks(self, batch: Batch) -> list[Task]:
        per_group = self.predictor.config.mask_token_per_group
        return [
            Task(context, targets, {"mask_token": group if per_group else 0})
            for group, (context, targets) in enumerate(zip(batch["contexts"], batch["targets"], strict=True))
        ]

    def batch_builder(self) -> BatchBuilder:
        return self.masked_clips

    def describe(self) -> str:
        return self.describe_with("; ".join(group.describe() for group in self.masked_clips.groups))


def _predictor_positions(settings: VJepaSettings, model: ModelSettings) -> str:
    """Choose the predictor's position encoding.

    A 2D table alone would not tell the predictor when a target is, and rotary positions reach only attention.
    """
    if model.factorized:
        return model.positions
    if settings.predictor_mixer == "same" and not model.only_attends:
        return "sincos"
    return "paired_rope" if model.positions == "image" else model.positions
