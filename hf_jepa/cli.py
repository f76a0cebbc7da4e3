"""The `hf-jepa` command: arguments in, exit code out."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .errors import JepaError, UsageError
from .flags import add_setting_flags, given_settings
from .recipe import Recipe
from .recipe_file import RECIPE_FILE, read_recipe_file
from .reference_config import is_reference_config, translate

PUSH_FLAGS = ("hub_private_repo", "hub_overwrite")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments, unrecognised = _parser().parse_known_args(words, argparse.Namespace(words=words))
        if unrecognised and not unrecognised[0].startswith("--"):
            raise UsageError(f"Unexpected argument {unrecognised[0]!r}. Settings are given as --key value.")
        return arguments.run(arguments, given_settings(arguments, unrecognised))
    except JepaError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130


def _train(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    started = time.monotonic()  # before the heavy imports, which count towards `max_minutes`
    recipe = Recipe.from_layers(_read_config(arguments.config) if arguments.config else {}, flags)

    from .run import train
    from .training.interruption import Interrupted
    from .training.processes import leave_process_group
    from .training.reporting import say

    command = _train_command()  # now, while the launcher is certainly alive
    try:
        train(recipe, started=started)
    except Interrupted as stop:
        resume = command + _resume_flags(arguments.words[1:], stop.output_dir)
        say(f"{stop} To go on:\n  {shlex.join(resume)}")
        return stop.exit_code
    finally:
        leave_process_group()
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
    """The flags as they were given, and those that find the mirrors again if the disk is lost."""
    flags, skipping = [], False
    for word in words:
        if word.startswith("--"):
            skipping = word.partition("=")[0] in ("--output_dir", "--resume_from_checkpoint")
        flags += [] if skipping else [word]
    saved = read_recipe_file(Path(output_dir, RECIPE_FILE))
    needed = ["mirror_url"] * bool(saved["mirror_url"])
    needed += ["push_to_hub", "hub_model_id", "hub_strategy"] * (saved["hub_strategy"] != "end")
    for key in needed:
        flags += [] if f"--{key}" in flags else [f"--{key}", saved[key]]
    return [*flags, "--output_dir", output_dir, "--resume_from_checkpoint", "auto"]


def _train_command() -> list[str]:
    """How this process was started, up to its settings."""
    from .machine import launcher_command

    if (launcher := launcher_command()) is None:
        return ["hf-jepa", "train"]
    settings = [word for word in sys.argv[1:2] if word != "train"] + sys.argv[2:]
    start = next(index for index, word in enumerate(launcher) if word.endswith("launch")) + 1
    return ["accelerate", "launch", *launcher[start : len(launcher) - len(settings)]]


def _push(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    if unknown := sorted(flags.keys() - set(PUSH_FLAGS)):
        raise UsageError(f"push has no flag --{unknown[0]}. It takes --{' and --'.join(PUSH_FLAGS)}.")
    settings = Recipe.from_layers(flags)

    from .hub.push import push

    address = push(
        arguments.folder,
        arguments.repo_id,
        private=settings.hub_private_repo,
        overwrite=settings.hub_overwrite,
    )
    print(f"Pushed to {address}")
    return 0


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-jepa", description="Pretrain JEPA encoders and publish them as transformers models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="Pretrain an encoder.", usage="%(prog)s [--config FILE] [--key value ...]"
    )
    train.add_argument("--config", type=Path, metavar="FILE", help="A YAML recipe. Flags override it.")
    add_setting_flags(train)
    train.set_defaults(run=_train)

    push = commands.add_parser("push", help="Upload a finished run's model to the Hub.")
    push.add_argument("folder", type=Path, metavar="DIR", help="The run's output folder.")
    push.add_argument("repo_id", metavar="REPO_ID", help="The repository, as org/name.")
    add_setting_flags(push, only=PUSH_FLAGS)
    push.set_defaults(run=_push)
    return parser
