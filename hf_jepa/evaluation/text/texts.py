"""Sentences through a dual encoder's text tower."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backbones.text_tower import tokenized

TEXTS_AT_ONCE = 128


@torch.no_grad()
def embed_texts(model: Any, tokenizer: Any, texts: Sequence[str]) -> Tensor:
    """Unit vectors (texts, width), on the CPU."""
    vectors = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = tokenized(tokenizer, texts[start : start + TEXTS_AT_ONCE])
        vectors.append(
            model.embed_text(*(batch[key].to(model.device) for key in ("input_ids", "attention_mask"))).cpu()
        )
    return torch.cat(vectors)
