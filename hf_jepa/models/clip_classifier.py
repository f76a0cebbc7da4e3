"""A video classifier that is a linear layer on any encoder's features of a clip."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.configuration_utils import SubConfigSpec
from transformers.modeling_outputs import ImageClassifierOutput

from .encoder import JepaEncoder, JepaEncoderConfig
from .time_pooling import by_frame, pool_time
from .video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig

OWN_ENCODERS: dict[str, Any] = {
    JepaEncoderConfig.model_type: JepaEncoder,
    JepaVideoEncoderConfig.model_type: JepaVideoEncoder,
}


class JepaClipClassifierConfig(PreTrainedConfig):
    model_type = "jepa_clip_classifier"
    sub_configs_defaults = {"vision_config": SubConfigSpec(config_class=AutoConfig, model_type="resnet")}

    vision_config: Any = None  # of one of our encoders, or of a convolutional network
    pooling: str = "mean"  # of a frame's tokens; or "cls", or "pooler"
    time_pooling: str = "both"  # or "motion", or "mean"
    feature_size: int = 1  # the width of what those two give
    num_frames: int = 8

    def __post_init__(self, **options: Any) -> None:
        vision = self.vision_config
        if isinstance(vision, dict) and vision.get("model_type") in OWN_ENCODERS:
            self.vision_config = OWN_ENCODERS[vision["model_type"]].config_class(**vision)
        super().__post_init__(**options)


class JepaClipClassifier(PreTrainedModel):
    """Classifies clips (batch, frames, channels, height, width). An image encoder reads their frames one by one."""

    config_class = JepaClipClassifierConfig
    main_input_name = "pixel_values_videos"
    _supports_sdpa = True

    def __init__(self, config: JepaClipClassifierConfig) -> None:
        super().__init__(config)
        self.vision_model = OWN_ENCODERS.get(config.vision_config.model_type, AutoModel.from_config)(
            config.vision_config
        )
        self.classifier = nn.Linear(config.feature_size, config.num_labels)
        self.post_init()

    @property
    def base_model(self) -> Any:
        return self.vision_model

    def forward(self, pixel_values_videos: Tensor, labels: Tensor | None = None) -> ImageClassifierOutput:
        logits = self.classifier(pool_time(self._steps(pixel_values_videos), self.config.time_pooling))
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return ImageClassifierOutput(loss, logits)

    def _steps(self, clips: Tensor) -> Tensor:
        if not isinstance(self.vision_model, JepaVideoEncoder):
            return by_frame(self._frame_features, clips)
        steps = max(1, clips.shape[1] // self.vision_model.config.tubelet_size)
        return self.vision_model(clips).last_hidden_state.unflatten(1, (steps, -1)).mean(dim=2)

    def _frame_features(self, frames: Tensor) -> Tensor:
        output = self.vision_model(frames)
        if not isinstance(self.vision_model, JepaEncoder):
            return output.last_hidden_state.mean(dim=(2, 3))
        if self.config.pooling == "pooler" and self.vision_model.head:
            return self.vision_model.head(output.last_hidden_state)
        return output.pooler_output if self.config.pooling == "mean" else output.class_token
