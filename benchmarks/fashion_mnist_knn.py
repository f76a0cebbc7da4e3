"""Score an export on Fashion-MNIST beside its untrained twin and raw pixels, with plain transformers.

The first 10,000 training images vote on the first 5,000 test images.
Usage: python -m benchmarks.fashion_mnist_knn MODEL FOLDER, where FOLDER holds the four `*-ubyte.gz` files.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from hf_jepa import JepaEncoder
from hf_jepa.evaluation.knn import knn_accuracy
from hf_jepa.evaluation.pixels import pixel_features
from hf_jepa.recipe import Recipe
from hf_jepa.recipe_file import read_recipe_file
from scripts.make_sample import read_split


@torch.no_grad()
def main(model: Path, folder: Path) -> None:
    splits = [
        [torch.tensor(array[:size]) for array in read_split(folder, name)]
        for name, size in (("train", 10_000), ("t10k", 5_000))
    ]
    processor = AutoImageProcessor.from_pretrained(model)
    recipe = Recipe.from_layers(read_recipe_file(model / "recipe.yaml"))
    torch.manual_seed(recipe.seed)
    untrained = JepaEncoder(recipe.model.encoder_config(channels=3))

    def mean_token(encoder: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
        def embed(images: torch.Tensor) -> torch.Tensor:
            inputs = processor([Image.fromarray(image.numpy()) for image in images], return_tensors="pt")
            return encoder(**inputs).last_hidden_state.mean(dim=1)

        return embed

    def score(embed: Callable[[torch.Tensor], torch.Tensor]) -> float:
        bank, queries = (torch.cat([embed(batch) for batch in images.split(500)]) for images, _ in splits)
        return knn_accuracy(bank, splits[0][1].long(), queries, splits[1][1].long())

    trained = AutoModel.from_pretrained(model)
    embeds = {"knn": mean_token(trained), "untrained": mean_token(untrained), "pixels": pixel_features}
    print(json.dumps({name: score(embed) for name, embed in embeds.items()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
