"""The command line's parser, made from the recipe's keys and each command's options, and `hf-jepa train`."""

import argparse
import os
import shlex
import sys
import time
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from ..common.errors import UsageError
from ..common.version import __version__
from ..recipe.reference_config import is_reference_config, translate
from ..recipe.schema import Recipe
from ..recipe.yaml_file import RECIPE_FILE, read_recipe_file
from .flags import add_setting_flags
from .subcommands import COMMANDS, Command, check_keys

OPTION = "option."  # before an argument's name, which could be that of a recipe's key, such as `seed`


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-jepa", description="Pretrain JEPA encoders and publish them as transformers models.")
    parser.add_argument("--version", action="version", version=f"hf_jepa {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="Pretrain or fine-tune an encoder, align it with text, or train an image generator.",
        usage="%(prog)s [--config FILE] [--key value ...]",
        description="Most runs need only --data.train, --output_dir and --max_minutes, and videos --objective.name "
        'vjepa. Settings left at "auto" are chosen from the data and the machine.',
    )
    train.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML file of settings (a recipe). Flags override it."
    )
    add_setting_flags(train)
    train.set_defaults(run=run_train)

    for command in COMMANDS:
        own = commands.add_parser(command.__name__.lower(), help=command.__doc__, description=command.__doc__)
        for option in fields(command):
            _add_option(own, option)
        add_setting_flags(own, only=command.keys)
        own.set_defaults(run=partial(_run, command))
    return parser


def _add_option(parser: argparse.ArgumentParser, option: Field) -> None:
    kind = option.type if get_origin(option.type) is list else next(iter(get_args(option.type)), option.type)
    shape: dict[str, Any] = {"type": get_args(kind)[0], "nargs": "+"} if get_origin(kind) is list else {"type": kind}
    shape |= option.metadata
    if shape.pop("is_positional", False):
        parser.add_argument(OPTION + option.name, **shape)
    else:
        parser.add_argument(f"--{option.name}", dest=OPTION + option.name, **shape)


def _run(command: type[Command], arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    check_keys(settings, command.keys)
    command(**{option.name: getattr(arguments, OPTION + option.name) for option in fields(command)}).run(settings)
    return 0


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
        flags += [] if skipping else [word]
    file = Path(output_dir, RECIPE_FILE)  # which is not there while a parent is being pretrained
    saved = read_recipe_file(file) if file.exists() else {}
    needed = ["mirror_url"] if saved.get("mirror_url") else []
    if saved.get("hub_strategy", "end") != "end":
        needed += ["push_to_hub", "hub_model_id", "hub_strategy"]
    for key in needed:
        flags += [] if f"--{key}" in flags else [f"--{key}", saved[key]]
    return [*flags, "--output_dir", output_dir, "--resume_from_checkpoint", "auto"]


def _train_command() -> list[str]:
    """Return the command that started this process, without the settings."""
    from ..common.machine import launcher_command

    if (launcher := launcher_command()) is None:
        return ["hf-jepa", "train"]
    settings = [word for word in sys.argv[1:2] if word != "train"] + sys.argv[2:]
    start = next(index for index, word in enumerate(launcher) if word.endswith("launch")) + 1
    return ["accelerate", "launch", *launcher[start : len(launcher) - len(settings)]]
