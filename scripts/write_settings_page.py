"""Write `docs/settings.md` from the recipe's schema. A test fails when the page is out of date."""

from itertools import groupby
from pathlib import Path

from hf_jepa.cli.flags import default_text, distinct_settings, section_of, setting_choices

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

Every key is both a flag (`--model.size tiny`) and a key of a [recipe](recipes.md). [Defaults](defaults.md) says how
"auto" values are chosen. `make format` writes this page from the schema.
"""


def page_text() -> str:
    lines = [INTRODUCTION]
    for section, settings in groupby(distinct_settings(), lambda setting: section_of(setting[0])):
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field, is_auto in settings:
            choices = () if key == "report_to" else setting_choices().get(key, ())
            one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
            lines.append(f"| `{key}` | {default_text(field, is_auto)} | {field.description}{one_of} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page_text())
