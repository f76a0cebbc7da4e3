"""Add a column of features to a `datasets` data set, with plain transformers.

Usage: python examples/map_a_dataset.py MODEL FOLDER
"""

import sys
from typing import Any

import torch
from datasets import load_dataset
from transformers import AutoImageProcessor, AutoModel

name, folder = sys.argv[1:]
processor, model = AutoImageProcessor.from_pretrained(name), AutoModel.from_pretrained(name)


@torch.no_grad()
def add_features(batch: dict[str, Any]) -> dict[str, Any]:
    tokens = model(**processor(batch["image"], return_tensors="pt")).last_hidden_state
    return {"embedding": tokens.mean(dim=1).numpy()}


# With `data_dir`, a file whose name looks like a split would hide all the others.
images = load_dataset("imagefolder", data_files={"train": f"{folder}/**"}, split="train")
images = images.map(add_features, batched=True, batch_size=64)
print(f"{len(images)} rows with {len(images[0]['embedding'])} features each")
