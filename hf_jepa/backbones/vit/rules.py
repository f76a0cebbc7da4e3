"""The rules that choose a ViT's "auto" shape, and the shapes that are refused."""

import math

from ...common.errors import UsageError
from ...data.survey import Survey
from ..settings import IMAGE_KEYS, MAX_WHITENED_VALUES, SIZES, ModelSettings, check_heads, input_side, nearest_divisor


def resolve_time(model: ModelSettings, survey: Survey, has_gpu: bool) -> None:
    """Choose the length of a clip, and how its frames become tokens."""
    model.fill(factorized=False)
    positions = "rope" if model.only_attends and not model.learned_positions else "sincos"
    by_frame = (
        model.factorized or model.architecture == "clip" or (model.is_set("num_frames") and model.num_frames == 1)
    )
    model.fill(
        tubelet_size=1 if by_frame else 2,
        positions="image" if model.factorized or model.architecture != "jepa" else positions,
    )
    wanted = min(16 if has_gpu or model.init_from else 8, round(survey.seconds * survey.frame_rate))
    model.fill(
        num_frames=max(1, wanted // model.tubelet_size) * model.tubelet_size,
        scale_init_by_depth=model.positions.endswith("rope"),
    )
    _check_video(model)


def resolve_shape(model: ModelSettings, survey: Survey, has_gpu: bool, cpu_grid: int) -> None:
    """Choose the resolution, the patch size, the width and the depth."""
    side = input_side(model, survey.short_side, has_gpu)
    patch = 16 if side >= 112 else max(1, round(side / (8 if has_gpu else cpu_grid)))
    if model.is_set("image_size"):
        model.fill(patch_size=nearest_divisor(side, patch))
    model.fill(patch_size=patch)
    model.fill(image_size=max(2, round(side / model.patch_size)) * model.patch_size)

    images, channels = survey.images or math.inf, len(survey.mean)
    gpu_size = "tiny" if images < 20_000 else "small" if images < 500_000 else "base"
    model.fill(size=gpu_size if has_gpu else "micro", architecture="jepa", layer_norm_eps=1e-6, hidden_act="gelu")
    model.fill(num_register_tokens=0, gated_mlp=False)
    size = SIZES[model.size]
    model.fill(hidden_size=size.width, num_hidden_layers=size.depth)
    model.fill(
        num_attention_heads=nearest_divisor(model.hidden_size, model.hidden_size * size.heads / size.width),
        intermediate_size=round(model.hidden_size * size.mlp_ratio),
        # With 0.02, a small patch's content is lost beside its position vector.
        patch_initializer_range=round((channels * model.tubelet_size * model.patch_size**2) ** -0.5, 4),
    )
    _check(model, channels)


def _check(model: ModelSettings, channels: int) -> None:
    if model.image_size % model.patch_size or model.grid_size < 2:
        advice = f"patch_size {nearest_divisor(model.image_size, min(model.patch_size, model.image_size / 2))}"
        if model.init_from:  # which fixes the patch size
            advice = f"image_size {max(2, round(model.image_size / model.patch_size)) * model.patch_size}"
        raise UsageError(
            f"model.patch_size {model.patch_size} must divide model.image_size {model.image_size}, "
            f"at least twice. Try --model.{advice}."
        )
    check_heads(model.hidden_size, model.num_attention_heads, "model.")
    if model.whiten_patches and model.init_from:
        raise UsageError("model.whiten_patches would change what the weights of model.init_from mean. Turn it off.")
    if model.whiten_patches and not model.can_whiten_patches(channels):
        raise UsageError(f"model.whiten_patches takes patches of up to {MAX_WHITENED_VALUES:,} values. Turn it off.")
    model.resolve_mixers(model.num_hidden_layers)
    if model.mttt_sgd and model.mttt_steps > model.cells:
        raise UsageError(f"model.mttt_sgd cannot share {model.cells} tokens among {model.mttt_steps} inner steps.")
    if not model.only_attends and model.architecture != "jepa":
        raise UsageError(f"model.architecture {model.architecture} needs model.mixer attention.")
    if model.num_register_tokens and model.architecture in ("jepa", "siglip"):
        raise UsageError(f"model.num_register_tokens needs a class token, and {model.architecture} has none.")
    if model.architecture == "dinov3" and (
        model.learned_positions or model.hidden_size // model.num_attention_heads % 4
    ):
        raise UsageError("model.architecture dinov3 has no positions to learn, and needs heads of 4, 8, ... channels.")
    if model.whiten_features and not model.only_attends:
        raise UsageError("model.whiten_features needs attention in every layer. Turn it off.")


def _check_video(model: ModelSettings) -> None:
    if asked := model.changed(IMAGE_KEYS):
        raise UsageError(f"model.{asked[0]} is for images only.")
    if model.architecture in ("dinov3", "siglip") or model.num_register_tokens:
        raise UsageError("A model with registers, a DINOv3 or a SigLIP can be trained on images only.")
    if model.num_frames % model.tubelet_size:
        raise UsageError(
            f"model.tubelet_size {model.tubelet_size} must divide model.num_frames {model.num_frames}. "
            f"Try --model.num_frames {(model.grid[0] + 1) * model.tubelet_size}."
        )
    if model.factorized and (model.positions, model.architecture) != ("image", "jepa"):
        raise UsageError("model.factorized needs model.positions image and model.architecture jepa.")
    if model.architecture != "jepa" and model.positions != "image":
        raise UsageError(f"model.architecture {model.architecture} needs model.positions image.")
    if model.positions.endswith("rope") and model.learned_positions:
        raise UsageError("model.learned_positions needs a table: model.positions sincos or image.")
    if model.positions.endswith("rope") and not ("attention" in model.mixer or model.mixer_pattern):
        raise UsageError("Rotary positions reach only attention layers. Use --model.positions sincos.")
