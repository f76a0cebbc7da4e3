"""Write `docs/settings.md` from the recipe's schema. A test fails when the page is out of date."""

from itertools import groupby
from pathlib import Path

from hf_jepa.cli.flags import default_text, distinct_settings, section_of, setting_choices

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

Every setting is both a flag of `hf-jepa train` and a key in a [recipe](runs.md). To see its effect, add
`--dry_run`:

```bash
hf-jepa train --model.size tiny --dry_run
```

```text
Plan
...
  Encoder  192 wide, 12 deep, 5,348,160 parameters; 28 px in patches of 4
...
```

[Defaults](defaults.md) explains the `auto` values, and the [glossary](glossary.md) the terms. `make format` generates
this page.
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
