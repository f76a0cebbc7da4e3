"""A new family of encoders needs one class and its rows in the tables. A stock ResNet stands in for one."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, ResNetConfig, ResNetForImageClassification, ResNetModel

from hf_jepa import embed, evaluate
from hf_jepa.backbones.backbone import Memory, TrainableBackbone
from hf_jepa.backbones.kinds import ARCHITECTURES, KINDS
from hf_jepa.backbones.model_kind import ModelKind
from tests.helpers import TINY, assert_same_run, assert_same_weights, losses, run_command, tiny_flags, train_tiny

NAME = "clip"  # borrowed, because the schema's list of names cannot be patched
RESNET = {key: None for key in TINY if key.startswith("model.")} | {"model.architecture": NAME, "save_steps": 2}
LEJEPA = RESNET | {"objective.name": "lejepa"}


class ResNet(TrainableBackbone):
    stride = 8

    @classmethod
    def resolve(cls, model, data, survey, has_gpu, cpu_grid):
        model.fill(image_size=16, patch_size=cls.stride, hidden_size=16, num_hidden_layers=2)

    @classmethod
    def memory(cls, model, gradient_checkpointing):
        return Memory(10_000, 10_000)

    @classmethod
    def build(cls, model, data):
        return cls(ResNetModel(cls.config(model)))

    @classmethod
    def build_classifier(cls, model, data, head):
        return ResNetForImageClassification(cls.config(model, **head))

    @staticmethod
    def config(model, **head):
        return ResNetConfig(embedding_size=8, hidden_sizes=[8, model.hidden_size], depths=[1, 1], **head)

    @property
    def width(self):
        return self.model.config.hidden_sizes[-1]

    def stages(self):
        return [self.model.embedder, *self.model.encoder.stages, self.model.pooler]

    def as_settings(self, data):
        return {"architecture": NAME, "hidden_size": self.width}, {}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, NAME, ResNet)
    monkeypatch.setitem(KINDS, "resnet", ModelKind("ResNetModel", "ResNetForImageClassification", ResNet))


def test_it_pretrains_resumes_and_serves_the_commands(photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", LEJEPA)
    assert_same_run(
        run, train_tiny(photos, tmp_path / "resumed", LEJEPA | {"resume_from_checkpoint": run / "checkpoint-2"})
    )
    assert "stock `ResNetModel`" in (run / "README.md").read_text()

    ours = embed(run, photos)
    inputs = AutoImageProcessor.from_pretrained(run)(Image.open(photos / ours.ids[0]), return_tensors="pt")
    with torch.no_grad():
        np.testing.assert_allclose(
            AutoModel.from_pretrained(run)(**inputs).pooler_output.flatten(), ours.features[0], atol=1e-4
        )
    assert set(evaluate(run, photos, holdout=0.25)["baselines"]) == {"untrained", "pixels"}


def test_it_is_a_parent_and_can_be_fine_tuned(photos, tmp_path):
    parent = train_tiny(photos, tmp_path / "parent", LEJEPA)
    child = RESNET | {"model.init_from": parent, "model.architecture": None}
    assert_same_weights(parent, train_tiny(photos, tmp_path / "same", child | {"objective.name": None, "max_steps": 0}))
    tuned = train_tiny(photos, tmp_path / "tuned", child | {"objective.name": "classify"})
    assert len(losses(tuned)) == 4
    assert json.loads((tuned / "config.json").read_text())["architectures"] == ["ResNetForImageClassification"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.name": "ijepa"}, "needs a vision transformer"),
        ({"objective.patch_dropout": 0.5}, "cannot drop patches"),
        ({"model.whiten_features": True}, "model.whiten_features cannot go with"),
    ],
)
def test_what_needs_a_vit_refuses_it(settings, message, photos, tmp_path):
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", LEJEPA | settings))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
