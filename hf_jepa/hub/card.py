"""The model card. It takes no free text from the user, so no local path can reach it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml
from huggingface_hub import EvalResult, ModelCardData

from .lineage import Lineage, lineage_metadata
from .settings import REPO_ID_PATTERN

CARD = """\
---
{metadata}
---

# {title}

{body}
"""

RUN_BODY = """\
{subject} with {parameters:,} parameters, {trained} by hf_jepa. {summary}

## Use

{loading}

```python
{usage}
```

## Data

{steps:,} steps on {images} from {data}.{parent}

## Scores

{scores}

## Settings

```yaml
{settings}```

## Licence

{licence}{parent_terms} The terms of the training data may apply as well."""

NO_SCORES = "No scores: the data had no labels. A falling loss does not show that the features are useful."


def card_text(title: str, body: str, licence: str, sources: Sequence[Lineage] = (), **metadata: Any) -> str:
    """The text of any model's card. `sources` are the models that its weights owe something to."""
    data = ModelCardData(
        library_name="transformers", license=licence, **metadata, **lineage_metadata(list(sources), licence)
    )
    return CARD.format(metadata=data.to_yaml(), title=title, body=body)


def short_body(introduction: str, usage: str, terms: str = "") -> str:
    """The body of a card for weights that no run has scored."""
    body = f"{introduction}\n\n```python\n{usage}\n```"
    return f"{body}\n\n## Licence\n\n{terms}" if terms else body


class CardIntro(NamedTuple):
    """How a card introduces a kind of model."""

    name: str  # such as "image encoder"
    subject: str  # such as "A vision transformer"
    trained: str  # such as "trained on labels"
    task: str  # its pipeline tag
    tags: tuple[str, ...] = ()
    caveat: str = ""  # a sentence about what the model cannot do


@dataclass(frozen=True)
class ModelCard:
    method: str
    media: str
    card_intro: CardIntro
    stock_class: str | None  # None if it loads through remote code
    summary: str
    parameters: int
    usage: str
    data: list[str]  # the data sources, by names that are safe to publish
    dataset_ids: list[str]
    scored_on_id: str | None
    images: int | None
    results: dict[str, Any]
    score_table: str
    settings: dict[str, Any]
    licence: str
    lineage: Lineage | None
    teacher: Lineage | None
    text_model: Lineage | None
    parent_role: str  # such as "Training went on from"
    text_model_id: str | None
    alignment_table: str  # empty unless it has a text encoder
    segmentation_table: str = ""  # empty unless the data had masks

    def render(self) -> str:
        card_intro = self.card_intro
        title = f"{self.method} {card_intro.name}"
        body = RUN_BODY.format(
            subject=card_intro.subject,
            trained=card_intro.trained,
            loading=self._loading(),
            parent=(f" {self.lineage.sentence(self.parent_role)}" if self.lineage else "")
            + (f" {self.teacher.sentence('Its teacher was')}" if self.teacher else "")
            + self._text_tower(),
            parent_terms=(f" {self.lineage.terms()}" if self.lineage else "")
            + (f" {self.teacher.terms_as_teacher()}" if self.teacher else "")
            + (f" {self.text_model.terms_as_text_model()}" if self.text_model else ""),
            parameters=self.parameters,
            summary=f"{self.summary} {card_intro.caveat}".strip(),
            usage=self.usage,
            steps=self.results["steps"],
            images=f"{self.images:,} {self.media}s" if self.images else f"a stream of {self.media}s",
            data=" and ".join(f"`{name}`" if name in self.dataset_ids else name for name in dict.fromkeys(self.data)),
            scores=self._scores(),
            settings=yaml.safe_dump(self.settings, sort_keys=False, default_flow_style=None),
            licence="The author has not chosen one." if self.licence == "unknown" else f"`{self.licence}`.",
        )
        return card_text(
            title,
            body,
            self.licence,
            [each for each in (self.lineage, self.teacher, self.text_model) if each],
            pipeline_tag=card_intro.task,
            datasets=self.dataset_ids or None,
            model_name=title,
            eval_results=self._eval_results() or None,
            tags=["hf_jepa", *card_intro.tags],
        )

    def _text_tower(self) -> str:
        if not self.alignment_table:
            return ""
        name = self.text_model_id
        is_an_id = name and re.fullmatch(REPO_ID_PATTERN, name)
        start = f"[`{name}`](https://huggingface.co/{name})" if is_an_id else "a local model"
        return f" The text encoder began as {start}."

    def _loading(self) -> str:
        if self.stock_class is None:
            return (
                "No stock class has this architecture. Its code is in the repository, for transformers 5.27 or later."
            )
        return f"It is a stock `{self.stock_class}`, so plain transformers loads it."

    def _scores(self) -> str:
        warnings = [f"**Warning:** {warning}" for warning in self.results["warnings"]]
        if "scoring" in self.results:
            return "\n\n".join([self.results["verdict"], f"Scores: {self.results['scoring']}.", *warnings])
        protocols = "\n".join(f"- {probe}: {text}." for probe, text in self.results.get("protocols", {}).items())
        scores = [f"{self.score_table}\n\nIn brackets are 95% intervals.\n\n{protocols}" if protocols else NO_SCORES]
        if self.segmentation_table:
            scores = [*(scores if protocols else []), self.segmentation_table]
        if self.alignment_table:
            scores = [self.results["verdict"], self.alignment_table, *(scores if protocols else [])]
        if self._metric in self.results:
            scores.insert(0, f"{self.results['verdict']} Probes on the encoder's features:")
        elif not self.alignment_table and self.results.keys() & {"recommendation", "risk"}:
            scores.insert(0, self.results["verdict"])
        return "\n\n".join(scores + warnings)

    @property
    def _metric(self) -> str:
        return self.results.get("metric", "accuracy")

    def _eval_results(self) -> list[EvalResult]:
        names = {self._metric: self._metric} if self._metric in self.results else {}
        names |= {probe: f"{probe} probe {self._metric}" for probe in self.results.get("protocols", {})}
        return [
            EvalResult(
                task_type=f"{self.media}-classification",
                dataset_type=self.scored_on_id or "custom",
                dataset_name=self.scored_on_id or "custom",
                metric_type=self._metric,
                metric_value=self.results[key],
                metric_name=name,
            )
            for key, name in names.items()
        ]
