"""The model card. It takes no free text from the user, so no local path can reach it."""

from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import ModelCardData

TEMPLATE = """\
---
{metadata}
---

# {method} image encoder

A vision transformer with {parameters:,} parameters, pretrained without labels by hf_jepa. {summary}

## Use

It is a stock `IJepaModel`, so plain transformers loads it.

```python
{usage}
```

## Data

{steps:,} steps on {images} from {data}.

## Scores

{scores}

## Settings

```yaml
{settings}```

## Licence

{licence} The terms of the training data may apply as well.
"""

SCORES = """\
| Features | Accuracy |
|---|---|
| This encoder | {knn:.1%} |
| The same encoder before training | {baselines[untrained][knn]:.1%} |
| Raw pixels | {baselines[pixels][knn]:.1%} |

{protocol}, on the mean token (cosine similarity, k = 20, weighted votes)."""

NO_SCORES = "None: the data had no labels. A falling loss does not show that the features are useful."


@dataclass(frozen=True)
class ModelCard:
    method: str
    summary: str
    parameters: int
    usage: str
    data: list[str]  # by names that are safe to publish
    dataset_ids: list[str]
    images: int | None
    results: dict[str, Any]
    settings: dict[str, Any]
    licence: str

    def render(self) -> str:
        metadata = ModelCardData(
            library_name="transformers",
            pipeline_tag="image-feature-extraction",
            license=self.licence,
            datasets=self.dataset_ids or None,
            tags=["hf_jepa", "jepa", "self-supervised-learning"],
        )
        return TEMPLATE.format(
            metadata=metadata.to_yaml(),
            method=self.method,
            parameters=self.parameters,
            summary=self.summary,
            usage=self.usage,
            steps=self.results["steps"],
            images=f"{self.images:,} images" if self.images else "a stream of images",
            data=" and ".join(f"`{name}`" if name in self.dataset_ids else name for name in dict.fromkeys(self.data)),
            scores=SCORES.format(**self.results) if "knn" in self.results else NO_SCORES,
            settings=yaml.safe_dump(self.settings, sort_keys=False, default_flow_style=None),
            licence="The author has not chosen one." if self.licence == "unknown" else f"`{self.licence}`.",
        )
