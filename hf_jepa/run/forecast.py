"""`plan_for`: what a run would need on GPUs that are not here. Nothing in it is measured."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..common.cards import Cards
from ..common.console import say
from ..common.errors import UsageError, first_line
from ..common.machine import Machine
from ..data.survey import Survey
from ..data.targets import Targets
from ..objectives.facts import RunFacts
from ..recipe.schema import Recipe
from ..training.devices import join_processes
from . import plan
from .inputs import open_inputs, open_models, open_run_data
from .rehearsal import Rehearsal

UTILISATION = 0.35  # of a card's peak speed
USABLE_SHARE = 0.9  # of a card's memory; CUDA itself and the gaps between tensors take the rest
CORES_FOR_A_CARD = 12
BYTES_TO_BUILD_A_PIXEL = 4
LARGEST_NODE_BYTES = 4 * 10**12  # so that absurd sizes are still refused at once
ASSUMED_SAMPLES, ASSUMED_CLASSES = 1_000_000, 1000
ASSUMED = Survey(ASSUMED_SAMPLES, 384, [0.5] * 3, [0.25] * 3, 10.0, 30.0, ASSUMED_SAMPLES)


def forecast(given: Recipe, dataset: Any, eval_dataset: Any) -> dict[str, Any]:
    """Print and return the memory, arithmetic and hours that `given` would take on the cards of its `plan_for`."""
    if given.max_minutes or given.resume_from_checkpoint:
        raise UsageError(
            "plan_for computes the hours of a new run from its length in steps or epochs. Leave max_minutes and "
            "resume_from_checkpoint out."
        )
    cards, here = Cards.named(str(given.plan_for)), Machine.detect(join_processes().device, 1)
    memory = cards.gigabytes * 10**9
    machine = Machine("cuda", cards.name, CORES_FOR_A_CARD, memory, cards.number, cards.has_bf16, 1, LARGEST_NODE_BYTES)
    is_named = given.data.is_set("train")
    if has_data := dataset is not None or (is_named and all(map(_is_here, given.data.train))):
        facts = open_inputs(given, open_run_data(given, dataset, eval_dataset, None), machine, None, here).facts
    else:
        facts = _with_assumed_data(given, machine)
    recipe = plan.resolve(given, facts)
    _check(recipe, cards, here)
    grows_with_data = not has_data and not recipe.is_set("max_steps")
    plan.resolve_length(recipe, facts.survey, machine)
    try:
        found = _figures(Rehearsal(recipe, facts), cards)
    except RuntimeError as error:
        raise UsageError(f"This step cannot be taken on tensors without values: {first_line(error)}") from error

    rows = _rows(recipe, cards, found, grows_with_data)
    if not has_data:
        lack = f"{', '.join(recipe.data.train)} is not here" if is_named else "none is named"
        rows = {"Data": f"{lack}, so it is taken to be a million RGB {recipe.data.noun} of 1,000 classes", **rows}
    say(f"Plan for {cards.number} x {cards.name} with {cards.gigabytes} GB. All figures are computed, not measured.")
    say("\n".join(f"  {name:8} {text}" for name, text in rows.items()))
    if getattr(recipe.objective, "num_images", 0) or getattr(recipe.objective, "latent_cache", None):
        say("The run's cache is left out. It will take more memory, and make the steps faster.")
    return found


def _check(recipe: Recipe, cards: Cards, here: Machine) -> None:
    if recipe.bf16 and not cards.has_bf16:
        raise UsageError(f"A {cards.name} has no bf16, which this run asks for. Pass --fp16.")
    batch, model = recipe.per_device_train_batch_size, recipe.model
    pixels = batch * model.num_frames * recipe.data.num_channels * model.image_size**2
    if BYTES_TO_BUILD_A_PIXEL * pixels > here.memory:
        raise UsageError(f"This machine cannot make a batch of {batch:,} to rehearse. Lower its size.")


def _is_here(place: str) -> bool:
    """Whether data opens with no download."""
    return place.startswith("sample:") or Path(place).expanduser().exists()


def _with_assumed_data(recipe: Recipe, machine: Machine) -> RunFacts:
    data = recipe.data
    data.expect_captions(recipe.objective.needs_captions, recipe.objective.title)
    if recipe.objective.media:
        data.expect(recipe.objective.media, recipe.objective.title)
    data.fill(num_channels=3, high_precision=False)
    models, _ = open_models(recipe, None, None)
    if recipe.objective.fits_to_parent:
        raise UsageError("Adapting is planned from the pictures themselves. Give some of them as --data.train.")
    survey = replace(ASSUMED, mean=[0.5] * data.num_channels, std=[0.25] * data.num_channels)
    names = getattr(recipe.objective, "labels", None) or list(map(str, range(ASSUMED_CLASSES)))
    return RunFacts(machine, survey, Targets("multiclass", names), **models)


def _figures(rehearsal: Rehearsal, cards: Cards) -> dict[str, Any]:
    recipe, room = rehearsal.recipe, USABLE_SHARE * cards.gigabytes * 1e9
    cost = rehearsal.cost(recipe.per_device_train_batch_size)
    share = cost.batch * recipe.gradient_accumulation_steps  # of the global batch, on each card
    sizes = [size for size in range(cost.batch, 0, -1) if share % size == 0]
    flop = cost.flop / cost.batch * share * cards.number * recipe.max_steps
    speed = UTILISATION * cards.teraflops * 1e12 * cards.number
    engines: dict[str, Any] = {}
    for engine, shards in {"ddp": 1, "fsdp2": cards.number}.items():
        batch = rehearsal.largest_batch(sizes, room, shards)
        engines[engine] = {
            "memory_gb": cost.memory(shards) / 1e9,
            "fits": batch == cost.batch,
            "per_device_train_batch_size": batch,
            "gradient_accumulation_steps": batch and share // batch,
        }
    hours = None if recipe.mixed_precision == "no" else flop / speed / 3600
    work = {"steps": recipe.max_steps, "global_batch": share * cards.number, "flop_per_sample": cost.flop / cost.batch}
    return {"is_computed": True, **engines, **work, "flop": flop, "hours": hours, "utilisation": UTILISATION}


def _rows(recipe: Recipe, cards: Cards, found: dict[str, Any], grows_with_data: bool) -> dict[str, str]:
    model, precision = recipe.model, recipe.mixed_precision.replace("no", "fp32")
    split = f"{recipe.per_device_train_batch_size} x {recipe.gradient_accumulation_steps} accumulated x {cards.number}"
    rows = {
        "Method": f"{recipe.objective.title}; {model.hidden_size} wide, {model.num_hidden_layers} deep; "
        f"{model.image_size} px; {precision}",
        "Batch": f"{found['global_batch']:,} ({split})",
    }
    engines = {"DDP": found["ddp"], "FSDP2": found["fsdp2"]} if cards.number > 1 else {"Memory": found["ddp"]}
    rows |= {title: _memory(recipe, engine) for title, engine in engines.items()}
    rows["Work"] = (
        f"{found['flop_per_sample'] / 1e9:,.4g} GFLOP a sample; {found['flop']:.2e} in {found['steps']:,} steps"
    )
    if (hours := found["hours"]) is None:
        return rows | {"Time": "not computed, as fp32 is many times slower than the cards' peak in half precision"}
    decimals = max(0, 1 - math.floor(math.log10(hours))) if hours else 0
    each = " for each million samples in the data," if grows_with_data else ""
    speed = f"{UTILISATION:.0%} of {cards.teraflops:,} TFLOP/s on each card"
    return rows | {"Time": f"{hours:,.{decimals}f} hours{each} at {speed}, if loading keeps up"}


def _memory(recipe: Recipe, engine: dict[str, Any]) -> str:
    text, batch = f"{engine['memory_gb']:,.3g} GB on each card", engine["per_device_train_batch_size"]
    if engine["fits"]:
        return f"{text}, which fits"
    if batch is None:
        return f"{text}, which does not fit, and nor would a batch of 1"
    flags = (
        f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {engine['gradient_accumulation_steps']}"
    )
    text += f", which does not fit. This would: {flags}"
    if recipe.compares_samples:
        text += ". But this run compares the samples of a pass, so that changes what it learns"
    return text if recipe.gradient_checkpointing else f"{text}. Or try --gradient_checkpointing"
