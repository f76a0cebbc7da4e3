"""A command-line flag for every key of the recipe, made from its schema."""

import argparse
from collections.abc import Collection
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from .recipe import all_settings
from .settings import AUTO


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Values stay text, and a flag that is not given stays absent. The recipe converts and checks them."""
    groups: dict[str, Any] = {}
    for key, (field, is_auto) in {key: (field, is_auto) for key, field, is_auto in all_settings()}.items():
        if only is not None and key not in only:
            continue
        section = key.rpartition(".")[0] or "run"
        if section not in groups:
            groups[section] = parser.add_argument_group(f"{section} settings")
        default = default_text(field, is_auto)
        text = f"{field.description} Default: {default}." if default else str(field.description)
        groups[section].add_argument(f"--{key}", default=argparse.SUPPRESS, help=text, **_shape(field))


def default_text(field: FieldInfo, is_auto: bool) -> str:
    default = AUTO if is_auto else field.default
    if default is None or default == []:
        return ""
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default).lower()


def given_settings(arguments: argparse.Namespace, unrecognised: list[str]) -> dict[str, Any]:
    """Settings by dotted key. Unknown flags are passed on, for the recipe to name with a suggestion."""
    fields = {key: field for key, field, _ in all_settings()}
    given = {key: _value(text, fields[key]) for key, text in vars(arguments).items() if key in fields}
    return given | {word.lstrip("-").partition("=")[0]: None for word in unrecognised if word.startswith("--")}


def _shape(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"nargs": "?", "const": "true", "metavar": "true|false"}
    many = get_origin(field.annotation) in (list, tuple)
    kind = get_args(field.annotation)[0] if many else field.annotation
    metavar = "|".join(get_args(kind)) if get_origin(kind) is Literal else "X"
    return {"nargs": "+" if many else None, "metavar": metavar}


def _value(given: str | list[str], field: FieldInfo) -> Any:
    if isinstance(given, list):
        # "0.3 1", "0.3,1" and "[0.3, 1]" are the same.
        words = " ".join(given).strip("[]() ").replace(",", " ").split()
        return AUTO if words == [AUTO] else words
    return None if given.lower() in ("none", "null") and type(None) in get_args(field.annotation) else given
