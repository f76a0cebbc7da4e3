"""`hf-jepa convert`: turns a checkpoint of ours, of Meta's I-JEPA code or of TorchWM into a transformers model."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backbones.architectures import backbone_class
from ..backbones.settings import SIZES, check_heads
from ..common.console import say
from ..common.errors import UsageError
from ..common.machine import Machine
from ..common.outputs import Outputs
from ..common.processes import on_main_process
from ..data.resizing import Resizing
from ..data.settings import DataSettings
from ..data.survey import Survey
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CONFIG_FILE, MODEL_PLACEHOLDER
from ..hub.usage import Readout
from ..models import layouts
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from ..models.predictor import JepaPredictor, JepaPredictorConfig
from ..objectives.custom import CustomSettings
from ..objectives.facts import RunFacts
from ..pretrained.export import Export, export_models, export_processor, export_tokenizer
from ..pretrained.kinds import exported_kind
from ..pretrained.loading import load_strictly, read_restricted_pickle
from ..pretrained.text_tower import TextTower
from ..recipe.reference_config import REFERENCE_BEHAVIOUR
from ..recipe.schema import Recipe
from ..run.publish import readout_of
from ..run.record import RunRecord
from ..training.checkpoints import files
from ..training.checkpoints.files import Checkpoint
from ..training.checkpoints.tensors import restore_weights
from ..training.progress import Progress
from .shared import start

ENCODER_KEYS = {"target": "target_encoder", "student": "encoder"}
REFERENCE_SIZES = ("tiny", "small", "base", "large", "huge", "giant")  # those that the other code bases share with us


def convert(checkpoint: Path, out: Path, encoder_name: str, heads: int | None, licence: str) -> None:
    """Convert `checkpoint` to a transformers model in the new folder `out`."""
    outputs, checkpoint = Outputs(), checkpoint.expanduser()
    out = outputs.add_folder(out, "OUT_DIR")
    is_ours = checkpoint.is_dir()
    if is_ours and (encoder_name != "target" or heads):
        raise UsageError("--encoder and --model.num_attention_heads are for other code's checkpoints. Leave them out.")
    start(None, None)

    def write() -> str:
        with outputs.writing_into(out, last=CONFIG_FILE) as staging:
            if is_ours:
                return _convert_ours(checkpoint, staging, licence)
            return _convert_reference(checkpoint, staging, encoder_name, heads, licence)

    say(f"Wrote {on_main_process(write)} to {out}.")


def _convert_ours(folder: Path, staging: Path, licence: str) -> str:
    if not (folder / files.MANIFEST_FILE).exists():
        raise UsageError(f"{folder} is no checkpoint. Give a run's checkpoint-N folder, or a .pth.tar file.")
    files.verify(folder)
    record = RunRecord.from_checkpoint(checkpoint := files.read(folder))
    recipe = Recipe.from_layers(record.settings)
    export, objective = export_of(checkpoint, record, recipe), recipe.objective
    export.write(staging, Progress().run_id, objective.name)
    text = TextTower(record.files) if objective.needs_captions else None
    if text:
        export_tokenizer(
            staging, text.tokenizer_files(record.settings["objective.max_text_length"]), export.data.is_video
        )
    licence = recipe.hub_license if licence == "unknown" else licence
    sources = [source for source in (record.lineage, record.teacher_lineage, text and text.lineage) if source]
    terms = " ".join(source.terms() for source in sources if source.licences)
    origin = f"Step {checkpoint.step:,} of an hf_jepa run with the objective `{objective.name}`."
    usage = export.usage(MODEL_PLACEHOLDER, is_classifier=False)
    body = short_body(f"{origin} These weights have not been scored. {terms}", usage)
    card = card_text("Weights of a checkpoint", body, licence, sources)
    (staging / CARD_FILE).write_text(card, encoding="utf-8")
    return f"the weights of step {checkpoint.step:,} (licence: {licence})"


def _convert_reference(checkpoint: Path, staging: Path, encoder_name: str, heads: int | None, licence: str) -> str:
    stored, key = read_restricted_pickle(checkpoint), ENCODER_KEYS[encoder_name]
    if not isinstance(stored, dict) or stored.get(key) is None:
        found = ", ".join(map(str, list(stored)[:12])) if isinstance(stored, dict) else type(stored).__name__
        advice = " Pass --encoder student." if isinstance(stored, dict) and "encoder" in stored else ""
        raise UsageError(f"{checkpoint} has no {key}, as a checkpoint of I-JEPA would. It holds: {found}.{advice}")

    models = {"": _encoder(_tensors(stored, key), heads, f"{key} in {checkpoint}")}
    config = models[""].config
    if stored.get("predictor") is not None:
        models["predictor"] = _predictor(_tensors(stored, "predictor"), config, f"predictor in {checkpoint}")
    statistics = {name: REFERENCE_BEHAVIOUR[f"data.{name}"] for name in ("image_mean", "image_std")}
    data = DataSettings.model_validate(statistics)
    usage = exported_kind(models).usage(MODEL_PLACEHOLDER, data, Readout(config.image_size))

    export_models(models, staging, Progress().run_id, "ijepa")
    export_processor(staging, config.image_size, data)
    origin = f"The {encoder_name} encoder of an [I-JEPA](https://arxiv.org/abs/2301.08243) training checkpoint"
    body = short_body(f"{origin}, converted by hf_jepa.", usage)
    card = card_text("I-JEPA image encoder", body, licence, pipeline_tag="image-feature-extraction")
    (staging / CARD_FILE).write_text(card, encoding="utf-8")
    return (
        f"the {encoder_name} encoder ({config.hidden_size} wide, {config.num_hidden_layers} deep, "
        f"{config.num_attention_heads} heads; {config.image_size} px in patches of {config.patch_size}; licence: "
        f"{licence}) {'and its predictor' if 'predictor' in models else 'with no predictor'}"
    )


def _tensors(stored: dict[str, Any], key: str) -> dict[str, Tensor]:
    if not isinstance(stored[key], dict) or not all(isinstance(value, Tensor) for value in stored[key].values()):
        raise UsageError(f"The checkpoint's {key} is not a dictionary of tensors.")
    # DDP and torch.compile each add a prefix.
    return {re.sub(r"^((module|_orig_mod)\.)+", "", str(name)): value for name, value in stored[key].items()}


def _encoder(tensors: dict[str, Tensor], heads: int | None, title: str) -> JepaEncoder:
    width, channels, patch, _ = _shape(tensors, "patch_embed.proj.weight", 4, title)
    if channels != 3:
        raise UsageError(f"{title} takes {channels} channels. Only RGB models can be converted.")
    heads = heads or next((SIZES[name].heads for name in REFERENCE_SIZES if SIZES[name].width == width), None)
    if heads is None:
        raise UsageError(f"A width of {width} does not tell the number of heads. Pass --model.num_attention_heads.")
    check_heads(width, heads, "model.")
    config = JepaEncoderConfig(
        **_blocks(tensors, "blocks", title),
        num_attention_heads=heads,
        patch_size=patch,
        image_size=patch * math.isqrt(_shape(tensors, "pos_embed", 3, title)[1]),
    )
    return load_strictly(JepaEncoder, config, layouts.REFERENCE_ENCODER, tensors, title)


def _predictor(tensors: dict[str, Tensor], encoder: JepaEncoderConfig, title: str) -> JepaPredictor:
    config = JepaPredictorConfig(
        **_blocks(tensors, "predictor_blocks", title),
        num_attention_heads=encoder.num_attention_heads,  # as in Meta's code
        encoder_hidden_size=encoder.hidden_size,
        grid_size=encoder.grid_size,
    )
    check_heads(config.hidden_size, config.num_attention_heads, "objective.predictor_")
    return load_strictly(JepaPredictor, config, layouts.REFERENCE_PREDICTOR, tensors, title)


def _blocks(tensors: dict[str, Tensor], prefix: str, title: str) -> dict[str, int]:
    mlp, width = _shape(tensors, f"{prefix}.0.mlp.fc1.weight", 2, title)
    numbers = {match[1] for name in tensors if (match := re.match(rf"{prefix}\.(\d+)\.", name))}
    return {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": len(numbers)}


def _shape(tensors: dict[str, Tensor], name: str, axes: int, title: str) -> tuple[int, ...]:
    if name not in tensors or tensors[name].ndim != axes:
        raise UsageError(f"{title} has no {name} with {axes} axes, so it is not of an I-JEPA image model.")
    return tuple(tensors[name].shape)


def export_of(checkpoint: Checkpoint, record: RunRecord, recipe: Recipe) -> Export:
    """The networks that the run would export. Where they need its labels, teacher or code, only its encoder."""
    settings, model, data = recipe.objective, recipe.model, recipe.data
    if not settings.trains_encoder:
        raise UsageError(f"A {settings.name} run trains no encoder, so its checkpoint is only for resuming.")
    data.resize_like(Resizing(*record.resizing))
    inputs = settings.inputs(model)
    if inputs.teacher or isinstance(settings, CustomSettings) or settings.needs_labels:
        models = {"": _encoder_in(checkpoint.weights, backbone_class(model).build(model, data).model)}
        pooling, config_values = model.own_pooling if inputs.teacher else "mean", dict[str, Any]()
    else:
        machine, survey = (
            Machine.detect(torch.device("cpu"), 1),
            Survey(record.images, 0, data.image_mean, data.image_std),
        )
        text_model = TextTower(record.files) if inputs.text_model else None
        method = recipe.build(RunFacts(machine, survey, files=record.files, text_model=text_model))
        restore_weights(method.objective, checkpoint.weights)
        models, pooling, config_values = method.objective.exports(), method.pooling, dict(method.config_values)
    return Export(models, readout_of(recipe, models[""], pooling), data, config_values)


def _encoder_in(weights: dict[str, Tensor], encoder: Any) -> Any:
    """Load `encoder` from the network among `weights` that has all its tensors, whatever the objective calls it."""
    names = list(encoder.state_dict())
    for prefix in (key.removesuffix(names[0]) for key in sorted(weights) if key.endswith(names[0])):
        if all(prefix + name in weights for name in names):
            encoder.load_state_dict({name: weights[prefix + name] for name in names})
            return encoder
    raise UsageError("The checkpoint holds no encoder that fits its settings.")
