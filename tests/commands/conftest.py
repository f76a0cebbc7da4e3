import pytest
import torch
import transformers

from tests.helpers import picture

SIZES = [(16, 16), (17, 33), (40, 23), (9, 7), (101, 64), (24, 20), (31, 31)]


@pytest.fixture(scope="session")
def odd_photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("odd")
    for number, size in enumerate(SIZES):
        (folder := root / ("cat" if number < 4 else "dog")).mkdir(exist_ok=True)
        picture(number, *size).convert(("RGB", "L", "RGBA")[number % 3]).save(folder / f"{number}.png")
    return root


@pytest.fixture(scope="session")
def stock_models(tmp_path_factory):
    body = {
        "hidden_size": 16,
        "num_hidden_layers": 5,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "image_size": 16,
        "patch_size": 4,
    }
    text = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "vocab_size": 4,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 2,
    }
    torch.manual_seed(0)
    models = {
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(**body)),
        "vit": transformers.ViTForImageClassification(transformers.ViTConfig(**body)),
        "mae": transformers.ViTMAEModel(transformers.ViTMAEConfig(**body)),
        "clip": transformers.CLIPModel(transformers.CLIPConfig(vision_config=body, text_config=text)),
        "resnet": transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
    }
    root = tmp_path_factory.mktemp("stock")
    for name, model in models.items():
        model.save_pretrained(root / name)
        transformers.BitImageProcessor(
            size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16}
        ).save_pretrained(root / name)
    return root
