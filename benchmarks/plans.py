"""What `plan_for` computes for the full-size recipes, and how its count of memory compares with real runs on a CPU.

python -m benchmarks.plans recipes [NAME ...] | measured
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from transformers import (
    AutoTokenizer,
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    IJepaConfig,
    IJepaModel,
    ViTImageProcessor,
)

from hf_jepa import Recipe, train
from hf_jepa.common.machine import peak_memory
from hf_jepa.objectives.contrastive import SMALL_TEXT_MODEL
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run.rehearsal import Rehearsal

RECIPES = Path(__file__).parents[1] / "recipes"
CARDS = {  # as many as each recipe's comment names, or else one
    "ijepa/vitb16": 16,
    "ijepa/vitl16": 16,
    "ijepa/vith14": 16,
    "lejepa/vitl14": 8,
    "vjepa/vitl16_v1": 128,
    "vjepa/vitg16_v2": 128,
    "vjepa/cooldown_v2": 512,
    "classify/mttt_patches": 8,
    "classify/mttt_pixels": 8,
    "contrastive/clip_b16": 16,
    "contrastive/clip_l14_336": 16,
    "prior/semanticist_l": 8,
    "ijepa/continue": 1,
    "vjepa/continue": 1,
    "ijepa/cifar10": 1,
    "ijepa/hybrid_s5": 1,
    "vjepa/factorized": 1,
}
# The vision and the text tower of each of OpenAI's models, as width and depth, and then its patches and resolution
CLIP_SHAPES = {"clip_b16": ((768, 12), (512, 12), 16, 224), "clip_l14_336": ((1024, 24), (768, 12), 14, 336)}
MEASURED = {
    "I-JEPA, ViT-S/16, fp32": {"objective.name": "ijepa", "model.size": "small", "bf16": False},
    "LeJEPA, ViT-B/16, bf16": {"objective.name": "lejepa", "model.size": "base", "bf16": True},
}


def stand_ins(name: str, folder: Path) -> dict[str, Any]:
    """Settings that give a recipe its parent's shape with random weights, since only shapes are counted."""
    if shape := CLIP_SHAPES.get(name.partition("/")[2]):
        vision, text = (
            {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
            | {"num_attention_heads": width // 64}
            for width, depth in shape[:2]
        )
        vision |= {"patch_size": shape[2], "image_size": shape[3]}
        CLIPModel(CLIPConfig(vision_config=vision, text_config=text, projection_dim=shape[1][0])).save_pretrained(
            folder
        )
        CLIPImageProcessor(size=shape[3], crop_size=shape[3]).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL_TEXT_MODEL).save_pretrained(folder)
        return {"model.init_from": folder}
    if name == "ijepa/continue":
        huge = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
        IJepaModel(IJepaConfig(**huge, patch_size=14)).save_pretrained(folder)
        ViTImageProcessor().save_pretrained(folder)
        return {"model.init_from": folder}
    if name.startswith("prior/"):  # The smallest tokenizer, as the recipe trains on cached slots.
        slots = {"objective.name": "slots", "objective.num_slots": 32, "objective.encoder_steps": 1}
        train(Recipe.from_layers(slots, {"max_steps": 0, "output_dir": folder}))
        return {"objective.tokenizer": folder}
    if name.startswith("vjepa/cooldown"):  # Its parent is the main phase.
        main_phase = read_recipe_file(RECIPES / "vjepa/vitg16_v2.yaml")
        own = read_recipe_file(RECIPES / f"{name}.yaml")
        shaping = {key: value for key, value in main_phase.items() if key.startswith(("model.", "objective."))}
        return shaping | own | {"model.init_from": None}
    return {}


def recipe_row(name: str, cards: int) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        settings = read_recipe_file(RECIPES / f"{name}.yaml") | stand_ins(name, Path(folder, "parent"))
        found = train(Recipe.from_layers(settings, {"plan_for": f"{cards}xA100-80GB"}))
    memory = [f"{found[engine]['memory_gb']:.0f}" for engine in ("ddp", "fsdp2")]
    hours = f"{found['hours']:,.0f}" + ("" if "max_steps" in settings else " per million")
    return f"| `{name}` | {cards} | {' | '.join(memory)} | {found['flop_per_sample'] / 1e9:,.0f} | {hours} |"


def measured_gigabytes(settings: dict[str, Any], is_profiled: bool) -> dict[str, float]:
    """The peak in torch's allocator, or without the profiler, which takes memory too, how far the process grew."""
    build, noted = Recipe.build, []

    def note_and_build(recipe: Recipe, facts: RunFacts) -> Any:
        noted.append((recipe, facts, psutil.Process().memory_info().rss))
        return build(recipe, facts)

    shared = {"model.image_size": 224, "per_device_train_batch_size": 32, "max_steps": 3, "dry_run": True}
    shared |= {"data.knn_bank_size": 16, "data.knn_query_size": 16}
    images = list(np.random.default_rng(0).integers(256, size=(64, 224, 224, 3), dtype="u1"))
    profiler: Any = torch.profiler.profile(profile_memory=True) if is_profiled else contextlib.nullcontext()
    with profiler, mock.patch.object(Recipe, "build", note_and_build), contextlib.redirect_stdout(io.StringIO()):
        train(Recipe.from_layers(shared, settings), dataset=images)
    recipe, facts, before = noted[-1]
    if not is_profiled:
        return {"process": (peak_memory(torch.device("cpu")) - before) / 1e9}
    changes = sorted((event.start_ns(), event.nbytes()) for event in profiler.profiler.kineto_results.events())
    allocated = max(itertools.accumulate(size for _, size in changes))
    return {"computed": Rehearsal(recipe, facts).cost(32).peak / 1e9, "allocated": allocated / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["recipes", "measured"])
    parser.add_argument("names", nargs="*", help="only these recipes, such as ijepa/vith14")
    given = parser.parse_args()
    if given.table == "recipes":
        for name in given.names or CARDS:
            print(recipe_row(name, CARDS[name]), flush=True)
        return
    for name, settings in MEASURED.items():
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # A peak is a whole process's.
            profiled, plain = pool.map(measured_gigabytes, [settings] * 2, [True, False])
        print(name, json.dumps(profiled | plain), flush=True)


if __name__ == "__main__":
    main()
