"""Parents whose vision encoder is aligned with text: CLIP, and our own dual encoders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import CLIPConfig

from ..hub.files import DUAL_TYPE
from ..models import layouts
from ..models.dual_encoder import JepaDualEncoder
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from .weights import load_whole, read_weights, strictly

ALIGNED_CLASSES = {"clip": "CLIPModel", DUAL_TYPE: JepaDualEncoder.__name__}  # by model type
TOWERS = ("vision_model.", "text_model.")
_SHARED_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "layer_norm_eps", "image_size", "patch_size", "num_channels"),
)


@dataclass(frozen=True)
class Alignment:
    """What joins the two towers."""

    tensors: dict[str, Tensor]  # by their names in a `JepaDualEncoder`
    slow_frames: int = 0


def open_aligned(folder: Path, stored_config: dict[str, Any], title: str) -> tuple[Any, Alignment]:
    """With the vision tower as one of our encoders."""
    if stored_config["model_type"] == DUAL_TYPE:
        model = load_whole(JepaDualEncoder, str(folder))
        return model.vision_model, Alignment(_outside_towers(model.state_dict()), model.config.slow_frames)

    vision = CLIPConfig(**stored_config).vision_config
    if vision.hidden_act not in ("gelu", "quick_gelu"):
        raise ValueError(f"hf_jepa's models have no blocks with hidden_act={vision.hidden_act!r}.")
    values = {key: getattr(vision, key) for key in _SHARED_KEYS}
    config = JepaEncoderConfig(**values, class_token=True, clip_embeddings=True, learned_positions=True)
    stored = read_weights(folder)
    tower = {name.removeprefix(TOWERS[0]): tensor for name, tensor in stored.items() if name.startswith(TOWERS[0])}
    tower.pop("embeddings.position_ids", None)  # in older files
    for name in tower.keys() & {"embeddings.class_embedding", "embeddings.position_embedding.weight"}:
        tower[name] = tower[name].view(1, -1, config.hidden_size)
    joins = {name: stored[name].float() for name in ("visual_projection.weight", "text_projection.weight")}
    encoder = strictly(JepaEncoder, config, layouts.CLIP, tower, title)
    return encoder, Alignment(joins | {"logit_scale": stored["logit_scale"].float().view(1)})


def _outside_towers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(TOWERS)}
