"""The real trainer against ten steps computed by the official I-JEPA code."""

import json
import re

import numpy as np
import pytest
import torch

from hf_jepa import Recipe, Trainer
from tests.helpers import FIXTURES, objective_of, read_metrics

EXPECTED = json.loads((FIXTURES / "ijepa_trajectory.json").read_text())
OUR_NAMES = {
    r"(predictor_)?blocks": "layers",
    r"attn\.qkv": "attention.qkv_proj",
    r"attn\.proj": "attention.o_proj",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    r"^(predictor_)?norm\.": "layernorm.",
    r"patch_embed\.proj": "embeddings.projection",
    "predictor_embed": "input_projection",
    "predictor_proj": "output_projection",
}


def draw_weights(model, shapes, random):
    parameters = dict(model.named_parameters())
    for name, shape in shapes.items():
        values = 0.2 * random.standard_normal(shape) + ("norm" in name and name.endswith("weight"))
        for pattern, replacement in OUR_NAMES.items():
            name = re.sub(pattern, replacement, name)
        parameters.pop(name).data.copy_(torch.from_numpy(values))
    assert not parameters


def test_ten_steps_match_the_official_code(tmp_path):
    recipe = Recipe(
        output_dir=str(tmp_path),
        max_steps=10,
        warmup_steps=3,
        start_learning_rate=0.002,
        learning_rate=0.01,
        final_learning_rate=0.0001,
        weight_decay=0.04,
        final_weight_decay=0.4,
        ema_momentum=0.9,
        per_device_train_batch_size=4,
        logging_steps=1,
        data={"image_mean": [0] * 3, "image_std": [1] * 3},
        model={
            "image_size": 32,
            "patch_size": 4,
            "hidden_size": 32,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
        objective={
            "standardize_targets": False,
            "predictor_hidden_size": 16,
            "predictor_intermediate_size": 64,
            "predictor_num_hidden_layers": 2,
            "predictor_num_attention_heads": 2,
        },
    )
    objective = objective_of(recipe)
    random = np.random.RandomState(0)
    draw_weights(objective.encoder, EXPECTED["tensors"]["encoder"], random)
    draw_weights(objective.predictor, EXPECTED["tensors"]["predictor"], random)
    objective.target_encoder.load_state_dict(objective.encoder.state_dict())
    batch = {
        "images": torch.from_numpy(np.random.RandomState(1).standard_normal((4, 3, 32, 32))).float(),
        "context": torch.tensor(EXPECTED["context_indices"]).unsqueeze(1),
        "targets": torch.tensor(EXPECTED["target_indices"]),
    }
    objective.batch_builder = lambda: lambda samples, draws: batch

    def features():
        return objective.target_encoder(batch["images"]).pooler_output[0].tolist()

    assert features() == pytest.approx(EXPECTED["target_encoder_mean_token_image0"]["before"], abs=1e-5)
    Trainer(objective, np.zeros((4, 32, 32), np.uint8), recipe).train()

    for line, expected in zip(read_metrics(tmp_path), EXPECTED["steps"], strict=True):
        line["momentum"] = line["ema_momentum"]
        assert {key: line[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert features() == pytest.approx(EXPECTED["target_encoder_mean_token_image0"]["after"], abs=1e-5)
