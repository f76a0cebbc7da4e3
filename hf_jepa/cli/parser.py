"""The parser of the command line, whose flags are made from the recipe's keys and from each command's options."""

import argparse
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, get_args, get_origin

from ..common.errors import UsageError
from ..common.version import __version__
from .flags import add_setting_flags
from .subcommands import COMMANDS, Command, check_keys
from .training import run_train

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
    kind = get_args(option.type)[0] if isinstance(option.type, UnionType) else option.type  # without its None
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
