"""Write `docs/settings.md` from the recipe's schema. A test fails when the page is out of date."""

from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from hf_jepa.flags import default_text
from hf_jepa.recipe import all_settings

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

Every key is both a flag (`--model.size tiny`) and a key of a [recipe](recipes.md). [Defaults](defaults.md) says how
"auto" values are chosen. `make format` writes this page from the schema.
"""


def page_text() -> str:
    lines = [INTRODUCTION]
    for section, settings in groupby(all_settings(), lambda setting: setting[0].rpartition(".")[0] or "run"):
        lines += [f"## {section.capitalize()}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field, is_auto in settings:
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
            lines.append(f"| `{key}` | {default_text(field, is_auto)} | {field.description}{one_of} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page_text())
