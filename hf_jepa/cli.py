"""The `hf-jepa` command: arguments in, exit code out."""

import argparse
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
        arguments.run(arguments, given_settings(arguments, unrecognised))
    except JepaError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


def _train(arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
    started = time.monotonic()  # before the heavy imports, which count towards `max_minutes`
    recipe = Recipe.from_layers(read_recipe_file(arguments.config) if arguments.config else {}, flags)

    from .run import train

    train(recipe, started=started)


def _push(arguments: argparse.Namespace, flags: dict[str, Any]) -> None:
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
