"""Write `docs/settings.md` from the recipe's schema. A test fails when the page is out of date."""

from itertools import groupby
from pathlib import Path

from hf_jepa.cli.flags import default_text, distinct_settings, setting_choices
from hf_jepa.objectives import OBJECTIVES
from hf_jepa.objectives.mixer_settings import MIXER_KEYS

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

Every key is both a flag (`--model.size tiny`) and a key of a [recipe](recipes.md). [Defaults](defaults.md) says how
"auto" values are chosen. `make format` writes this page from the schema.
"""


def page_text() -> str:
    lines = [INTRODUCTION]
    sections = list(dict.fromkeys(_section(key) for key, _, _ in distinct_settings()))
    settings_in_order = sorted(distinct_settings(), key=lambda setting: sections.index(_section(setting[0])))
    for section, settings in groupby(settings_in_order, lambda setting: _section(setting[0])):
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field, is_auto in settings:
            choices = () if key == "report_to" else setting_choices().get(key, ())
            one_of = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if len(choices) > 1 else ""
            lines.append(f"| `{key}` | {default_text(field, is_auto)} | {field.description}{one_of} |")
        lines.append("")
    return "\n".join(lines)


def _section(key: str) -> str:
    section, _, name = key.rpartition(".")
    owners = [objective for objective, settings in OBJECTIVES.items() if name in settings.model_fields]
    if section == "objective" and len(owners) < len(OBJECTIVES):
        return f"Objective: {', '.join(f'`{owner}`' for owner in owners)}"
    if section == "model" and name in MIXER_KEYS:
        return "Token mixers"
    return section.capitalize() or "Run"


if __name__ == "__main__":
    PAGE.write_text(page_text())
