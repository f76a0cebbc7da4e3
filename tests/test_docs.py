import re

from hf_jepa.recipe import all_settings
from scripts.write_settings_page import PAGE, page_text
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_settings_page_is_up_to_date():
    assert PAGE.read_text() == page_text(), "run `make format`"


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_dotted_flags_exist():
    named = {flag for page in PAGES for flag in re.findall(r"--(\w+\.\w+)", page.read_text())}
    assert named and named <= {key for key, _, _ in all_settings()}
