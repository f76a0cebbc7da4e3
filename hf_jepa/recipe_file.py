"""Recipes as YAML files."""

from pathlib import Path
from typing import Any

import yaml

from .errors import UsageError
from .recipe import SECTIONS, Recipe


def read_recipe_file(path: Path) -> dict[str, Any]:
    """The file's settings by dotted key."""
    try:
        document = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise UsageError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict):
        raise UsageError(f"{path} must hold settings, as lines of `key: value`.")
    settings: dict[str, Any] = {}
    for key, value in document.items():
        if isinstance(value, dict):
            settings |= {f"{key}.{name}": inner for name, inner in value.items()}
        elif not (key in SECTIONS and value is None):
            settings[str(key)] = value
    return settings


def recipe_text(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
