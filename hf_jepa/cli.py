"""The `hf-jepa` command: arguments in, exit code out."""

import argparse
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .errors import JepaError, UsageError
from .flags import add_setting_flags, given_settings
from .recipe import Recipe
from .recipe_file import read_recipe_file

PUSH_FLAGS = ("hub_private_repo", "hub_overwrite")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments, unrecognised = _parser().parse_known_args(argv)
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
    recipe = Recipe.from_layers(read_recipe_file(arguments.config) if arguments.config else {}, flags)

    from .run import train
    from .training.interruption import Interrupted
    from .training.processes import leave_process_group
    from .training.reporting import say

    command = _train_command()  # now, while the launcher is certainly alive
    try:
        train(recipe, started=started)
    except Interrupted as stop:
        # The checkpoint holds every other setting.
        resume = [*command, "--output_dir", stop.output_dir, "--resume_from_checkpoint", "auto"]
        say(f"{stop} To go on:\n  {shlex.join(resume)}")
        return stop.exit_code
    finally:
        leave_process_group()
    return 0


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
