"""The model card. It takes no free text from the user, so no local path can reach it."""

from dataclasses import dataclass
from typing import Any

import yaml
from huggingface_hub import ModelCardData

from .files import MODEL_PLACEHOLDER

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

{steps:,} steps on {images:,} images from {data}.

## Scores

{scores}

## Settings

```yaml
{settings}```

## Licence

{licence} The terms of the training data may apply as well.
"""

USAGE = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name)  # last_hidden_state: one vector for each patch

embed = pipeline("image-feature-extraction", model=name, trust_remote_code=True)
vector = embed("photo.jpg", pool=True)[0]  # the mean of those vectors"""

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
    data: str
    dataset_id: str | None
    images: int
    results: dict[str, Any]
    settings: dict[str, Any]
    licence: str

    def render(self) -> str:
        metadata = ModelCardData(
            library_name="transformers",
            pipeline_tag="image-feature-extraction",
            license=self.licence,
            datasets=self.dataset_id and [self.dataset_id],
            tags=["hf_jepa", "jepa", "self-supervised-learning"],
        )
        return TEMPLATE.format(
            metadata=metadata.to_yaml(),
            method=self.method,
            parameters=self.parameters,
            summary=self.summary,
            usage=USAGE.format(model=MODEL_PLACEHOLDER),
            steps=self.results["steps"],
            images=self.images,
            data=f"`{self.dataset_id}`" if self.dataset_id else self.data,
            scores=SCORES.format(**self.results) if "knn" in self.results else NO_SCORES,
            settings=yaml.safe_dump(self.settings, sort_keys=False, default_flow_style=None),
            licence="The author has not chosen one." if self.licence == "unknown" else f"`{self.licence}`.",
        )
