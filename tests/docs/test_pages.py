import argparse
import re

import pytest

import hf_jepa
from hf_jepa.cli.parser import build_parser
from hf_jepa.objectives import OBJECTIVES
from hf_jepa.recipe.schema import all_settings
from scripts.write_settings_page import PAGE, page_text
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
KEY = r"(?:--|`)((?:data|model|objective)\.(?!safetensors|py|onnx)\w+)(?![\w*])"
WITHOUT_A_TASK = {"glossary.md"}
CODE_THEN_OUTPUT = re.compile(r"^```(?:bash|python)\n(?:(?!```).*\n)+```\n\n```text\n(?!```)", re.MULTILINE)


def test_the_settings_page_is_up_to_date():
    assert PAGE.read_text() == page_text(), "run `make format`"


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                assert anchor in anchors_in(target), f"{page.name}: {file}#{anchor}"


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize(
    "page", sorted(page for page in PAGES if page.name not in WITHOUT_A_TASK), ids=lambda page: page.name
)
def test_a_page_opens_with_code_and_what_it_prints(page):
    opening = page.read_text().partition("\n## ")[0]
    assert CODE_THEN_OUTPUT.search(opening), "put a bash or python block, then a text block, before the first ##"


def test_the_manual_names_every_command_objective_and_public_name():
    text = "".join(page.read_text() for page in PAGES if page.name not in ("settings.md", "architecture.md"))
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    names = [*(f"hf-jepa {command}" for command in commands.choices), *OBJECTIVES, *hf_jepa.__all__]
    assert not [name for name in names if not re.search(rf"\b{name}\b", text)]


def test_a_key_means_one_thing_under_every_objective():
    meanings = {(key, field.description) for key, field, _ in all_settings()}
    assert len(meanings) == len(dict(meanings))


def test_dotted_keys_exist():
    named = {flag for page in PAGES for flag in re.findall(KEY, page.read_text())}
    assert named and named <= {key for key, _, _ in all_settings()}
