"""`hf-jepa train`: builds a recipe from a file and flags, runs it, and says how to resume an interrupted run."""

import argparse
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from ..recipe.reference_config import is_reference_config, translate
from ..recipe.schema import Recipe
from ..recipe.yaml_file import RECIPE_FILE, read_recipe_file


def run_train(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    started = time.monotonic()  # before the heavy imports, which count towards `max_minutes`
    recipe = Recipe.from_layers(_read_config(arguments.config) if arguments.config else {}, flags)

    from ..common.console import say
    from ..run.train import train_since
    from ..training.interruption import Interrupted

    command = _train_command()  # now, while the launcher is certainly alive
    try:
        train_since(started, recipe)
    except Interrupted as stop:
        resume = command + _resume_flags(arguments.words[1:], stop.output_dir)
        say(f"{stop} To go on:\n  {shlex.join(resume)}")
        return stop.exit_code
    return 0


def _read_config(path: Path) -> dict[str, Any]:
    settings = read_recipe_file(path)
    if not is_reference_config(settings):
        return settings
    translation = translate(settings)
    if os.environ.get("RANK", "0") == "0":
        print(translation.report())
    return translation.settings


def _resume_flags(words: list[str], output_dir: str) -> list[str]:
    """Return the flags that resume a run: the given ones, and those that find its mirrors if the disk is lost."""
    flags, skipping = [], False
    for word in words:
        if word.startswith("--"):
            skipping = word.partition("=")[0] in ("--output_dir", "--resume_from_checkpoint")
        if not skipping:
            flags.append(word)
    file = Path(output_dir, RECIPE_FILE)  # which is not there while a parent is being pretrained
    saved = read_recipe_file(file) if file.exists() else {}
    needed = ["mirror_url"] if saved.get("mirror_url") else []
    if saved.get("hub_strategy", "end") != "end":
        needed += ["push_to_hub", "hub_model_id", "hub_strategy"]
    for key in needed:
        if f"--{key}" not in flags:
            flags += [f"--{key}", saved[key]]
    return [*flags, "--output_dir", output_dir, "--resume_from_checkpoint", "auto"]


def _train_command() -> list[str]:
    """Return the command that started this process, without the settings."""
    from ..common.machine import launcher_command

    if (launcher := launcher_command()) is None:
        return ["hf-jepa", "train"]
    settings = [word for word in sys.argv[1:2] if word != "train"] + sys.argv[2:]
    start = next(index for index, word in enumerate(launcher) if word.endswith("launch")) + 1
    return ["accelerate", "launch", *launcher[start : len(launcher) - len(settings)]]
