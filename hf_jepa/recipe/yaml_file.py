"""Recipes as YAML files."""

import re
import warnings
from pathlib import Path
from typing import Any

import yaml

from ..common.errors import UsageError
from ..common.text_files import decode_text
from .schema import SECTIONS, Recipe

RECIPE_FILE = "recipe.yaml"  # in a run's folder

MAX_BYTES = 64 * 1024
MAX_DEPTH = 8
MAX_VALUES = 20_000  # with aliases written out


def read_recipe_file(path: Path) -> dict[str, Any]:
    """Read a YAML recipe, and return its settings by dotted key.

    Values stay text, like those of flags, so that the schema decides their type. YAML's own guesses would
    read 1e-3 as text, 010 as 8 and a folder named 2026-01-01 as a date.
    """
    text = _read(path)
    try:
        _check_depth(text, path)
        documents = [node for node in yaml.compose_all(text, yaml.SafeLoader) if node.value not in ("", [])]
    except yaml.YAMLError as error:
        raise UsageError(_explain(error, path)) from error
    if not documents:
        raise UsageError(f"{path} holds no settings.")
    if len(documents) > 1 or not isinstance(documents[0], yaml.MappingNode):
        raise UsageError(
            f"{path} must hold one set of settings, as lines of `key: value` with a space after the colon."
        )

    settings: dict[str, Any] = {}
    for key, value in _Converter(path).convert(documents[0]).items():
        if value is None and key in SECTIONS:
            continue
        inner = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        if twice := sorted(inner.keys() & settings.keys()):
            raise UsageError(f"{path} sets {twice[0]} twice.")
        settings |= inner
    return settings


def recipe_text(recipe: Recipe | dict[str, Any]) -> str:
    """A whole recipe as YAML, or some settings by dotted key."""
    return yaml.safe_dump(
        recipe if isinstance(recipe, dict) else recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True
    )


def _read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the recipe {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for a recipe.")
    text = decode_text(content, path, warnings.warn).replace("\xa0", " ")  # as pasted from a web page
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), text)
    return re.sub(r"(?m)[ \t]+$|(?<=:)\t+|\t+(?=#)", " ", text)


def _check_depth(text: str, path: Path) -> None:
    """Reject deeply nested YAML before it is composed, which is recursive."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")


def _explain(error: yaml.YAMLError, path: Path) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f"{path} is not YAML text."
    hint = (
        " Put Windows paths in single quotes."
        if "escape" in str(error.problem) or "hexadecimal" in str(error.problem)
        else ""
    )
    return f"{path}, line {error.problem_mark.line + 1}: not valid YAML ({error.problem}).{hint}"


class _Converter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = 0

    def convert(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        where = f"{self.path}, line {node.start_mark.line + 1}"
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(f"{where}: aliases expand past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels.")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(element, depth + 1) for element in node.value]
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for key, value in node.value:
                name = str(self.convert(key, depth + 1))
                if name in mapping:
                    raise UsageError(f"{self.path}, line {key.start_mark.line + 1}: {name} is set twice.")
                mapping[name] = self.convert(value, depth + 1)
            return mapping
        assert isinstance(node, yaml.ScalarNode)
        if node.style == '"' and re.search(r"[\x00-\x1f]", node.value):
            raise UsageError(f"{where}: a backslash in double quotes is an escape. Put Windows paths in single quotes.")
        if node.style is None and re.fullmatch("[\u201c\u2018].*[\u201d\u2019]", node.value):
            return node.value[1:-1]  # quotation marks that an editor has curled
        return None if node.style is None and node.value.lower() in ("", "~", "null") else node.value
