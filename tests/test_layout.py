"""The rules of docs/architecture.md that import-linter cannot hold."""

import ast
import pkgutil

from hf_jepa.objectives import OBJECTIVES
from tests.helpers import ROOT

PACKAGE = ROOT / "hf_jepa"


def nodes_outside(*folders):
    for path in sorted(PACKAGE.rglob("*.py")):
        if (name := path.relative_to(PACKAGE)).parts[0] not in folders:
            yield from (
                (f"{name}:{getattr(node, 'lineno', 0)}", node) for node in ast.walk(ast.parse(path.read_text()))
            )


def words_in(node):
    return {getattr(part, key, None) for part in ast.walk(node) for key in ("id", "attr")} | {
        part.value for part in ast.walk(node) if isinstance(part, ast.Constant)
    }


def test_every_module_is_in_a_layer():
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


def test_only_the_folders_of_models_know_model_types():
    assert not [
        place
        for place, node in nodes_outside("pretrained", "backbones", "models")
        if isinstance(node, ast.Compare | ast.Subscript | ast.Attribute) and "model_type" in words_in(node)
    ]


def test_only_objectives_compare_an_objectives_name():
    compared = [
        (place, node)
        for place, node in nodes_outside("objectives", "pretrained", "backbones", "models")
        if isinstance(node, ast.Compare)
    ]
    assert compared and not [place for place, node in compared if words_in(node) & OBJECTIVES.keys()]


def test_checks_and_benchmarks_import_names_that_exist():
    # They are too slow for this suite, so nothing else would notice that a name has moved.
    files = [path for folder in ("checks", "benchmarks", "scripts") for path in (ROOT / folder).rglob("*.py")]
    imports = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    ours = [node for node in imports if isinstance(node, ast.ImportFrom) and node.module.startswith("hf_jepa")]
    assert ours
    for node in ours:
        for alias in node.names:
            pkgutil.resolve_name(f"{node.module}.{alias.name}")
