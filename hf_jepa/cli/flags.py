"""A command-line flag for every key of the recipe, made from its schema."""

import argparse
from collections.abc import Collection
from functools import cache
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from ..backbones.mixer_settings import MIXER_KEYS
from ..common.settings import AUTO
from ..objectives import OBJECTIVES
from ..recipe.schema import all_settings, text_keys


def add_setting_flags(parser: argparse.ArgumentParser, only: Collection[str] | None = None) -> None:
    """Add a flag for each setting. Values stay strings for the recipe to check, and flags not given stay absent."""
    groups: dict[str, Any] = {}
    for key, field, is_auto in distinct_settings():
        if only is not None and key not in only:
            continue
        if (section := section_of(key)) not in groups:
            groups[section] = parser.add_argument_group(section.replace("`", ""))
        default = default_text(field, is_auto)
        text = str(field.description)
        text = f"{text} Default: {default}." if default and "Default:" not in text else text
        groups[section].add_argument(f"--{key}", default=argparse.SUPPRESS, help=text, **_shape(key, field))


@cache
def distinct_settings() -> list[tuple[str, FieldInfo, bool]]:
    """List the settings section by section, with each key once even if several objectives have it."""
    first: dict[str, tuple[str, FieldInfo, bool]] = {}
    for entry in all_settings():
        first.setdefault(entry[0], entry)
    sections = list(dict.fromkeys(map(section_of, first)))
    return sorted(first.values(), key=lambda entry: sections.index(section_of(entry[0])))


def section_of(key: str) -> str:
    """Return the heading under which a key is listed in `--help` and on the settings page."""
    section, _, name = key.rpartition(".")
    if section == "objective":
        owners = [objective for objective, settings in OBJECTIVES.items() if name in settings.model_fields]
        return "Objective" + (
            f": {', '.join(f'`{owner}`' for owner in owners)}" if len(owners) < len(OBJECTIVES) else ""
        )
    return "Token mixers" if section == "model" and name in MIXER_KEYS else section.capitalize() or "Run"


@cache
def setting_choices() -> dict[str, list[str]]:
    """Return the allowed values of each multiple-choice key, merged over the objectives that have it."""
    choices: dict[str, list[str]] = {}
    for key, field, _ in all_settings():
        if get_origin(kind := _element_type(field.annotation) or field.annotation) is Literal:
            choices[key] = list(dict.fromkeys([*choices.get(key, ()), *get_args(kind)]))
    return choices


def default_text(field: FieldInfo, is_auto: bool) -> str:
    default = AUTO if is_auto else field.default
    if default is None or default == []:
        return ""
    if isinstance(default, list) and isinstance(default[0], tuple):
        return " ".join(":".join(map(str, dict.fromkeys(bounds))) for bounds in default)
    return " ".join(map(str, default)) if isinstance(default, tuple | list) else str(default).lower()


def given_settings(arguments: argparse.Namespace, unrecognised: list[str]) -> dict[str, Any]:
    """Return the settings given as flags, by dotted key. Unknown flags are kept, for the recipe to report."""
    fields = {key: field for key, field, _ in all_settings()}
    free_text = text_keys()
    given = {key: _value(text, fields[key], key in free_text) for key, text in vars(arguments).items() if key in fields}
    return given | {word.lstrip("-").partition("=")[0]: None for word in unrecognised if word.startswith("--")}


def _shape(key: str, field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"nargs": "?", "const": "true", "metavar": "true|false"}
    elements = _element_type(field.annotation)
    return {"nargs": "+" if elements else None, "metavar": "|".join(setting_choices().get(key, ())) or "X"}


def _element_type(annotation: Any) -> Any:
    """Return the element type of a list or tuple annotation, which may be optional, or else None."""
    if get_origin(annotation) in (list, tuple):
        return get_args(annotation)[0]
    return next(filter(None, map(_element_type, get_args(annotation))), None)


def _value(given: str | list[str], field: FieldInfo, is_text: bool) -> Any:
    if isinstance(given, list):
        # "0.3 1", "0.3,1" and "[0.3, 1]" are the same, but a path may hold any of those characters.
        words = given if is_text else " ".join(given).strip("[]() ").replace(",", " ").split()
        if words not in ([AUTO], ["none"]):
            return words
        [given] = words
    return None if given.lower() in ("none", "null") and type(None) in get_args(field.annotation) else given
