"""Exports with other mixers, and classifiers: what is loaded computes what was trained."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoVideoProcessor, pipeline

from hf_jepa import JepaEncoder, JepaEncoderConfig, Recipe, UsageError, embed, train
from hf_jepa.models.classifiers import JepaForImageClassification
from hf_jepa.pretrained.export import export_models
from hf_jepa.run.publish import Publisher
from tests.helpers import TINY, read_metrics, run_python, train_tiny

HYBRID = {"model.mixer": "s5 mttt", "model.scan_order": "hilbert", "model.s5_fusion": True, "model.s5_state_size": 8}
VIDEO = {"model.num_frames": 4, "data.frame_rate": 5}
CLASSIFY = {"objective.name": "classify"}


@pytest.fixture
def train_and_keep(monkeypatch, tmp_path):
    """Also gives the model that was exported, as it was in memory."""
    models, write = [], Publisher.write
    monkeypatch.setattr(Publisher, "write", lambda *given: (models.append(given[2].models[""]), write(*given)))
    return lambda data, settings: (train_tiny(data, tmp_path / "run", settings), models[-1].eval())


@pytest.mark.parametrize(
    ("settings", "is_video", "wanted"),
    [
        (HYBRID, False, "JepaEncoder"),
        ({"objective.name": "lejepa", "model.mixer": "mttt", "model.mttt_inner_model": "linear"}, False, "JepaEncoder"),
        ({"model.mixer": "linear", "model.mixer_pattern": "1:1", "objective.masks": "blocks"}, False, "JepaEncoder"),
        (HYBRID | VIDEO | {"objective.name": "vjepa"}, True, "JepaVideoEncoder"),
        (HYBRID | VIDEO | {"objective.name": "vjepa", "model.factorized": True}, True, "JepaVideoEncoder"),
        (CLASSIFY | {"model.whiten_patches": True}, False, "IJepaForImageClassification"),
        (CLASSIFY | {"objective.pre_logits": True}, False, "JepaForImageClassification"),
        (CLASSIFY | HYBRID, False, "JepaForImageClassification"),
        (CLASSIFY | {"model.architecture": "vit"}, False, "ViTForImageClassification"),
        (CLASSIFY | {"model.architecture": "dinov2"}, False, "Dinov2ForImageClassification"),
        (CLASSIFY | VIDEO, True, "VJEPA2ForVideoClassification"),
        (CLASSIFY | VIDEO | HYBRID | {"model.learned_positions": True}, True, "JepaForVideoClassification"),
    ],
)
def test_the_export_is_the_trained_model(train_and_keep, photos, videos, tmp_path, settings, is_video, wanted):
    data = videos if is_video else photos
    folder, trained = train_and_keep(data, settings)
    auto_class = getattr(transformers, "AutoModel" + "".join(wanted.partition("For")[1:]))
    loaded, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert type(loaded).__name__ == wanted and not any(report.values())
    inputs = torch.randn(2, *[4] * is_video, 3, 16, 16)
    torch.testing.assert_close(loaded(inputs)[0], trained(inputs)[0])

    # The other ways in: our commands, and a run that goes on from it
    features = embed(folder, data).features
    going_on = {"objective.name": settings.get("objective.name", "ijepa"), "model.init_from": folder, "max_steps": 0}
    child = train_tiny(data, tmp_path / "child", going_on)
    np.testing.assert_allclose(embed(child, data).features, features, atol=1e-5)
    if is_video and "For" in wanted:
        guesses = pipeline("video-classification", model=folder)(str(videos / "left" / "0.mp4"))
        stock = transformers.VideoClassificationPipeline(
            loaded, video_processor=AutoVideoProcessor.from_pretrained(folder)
        )
        for answer in (guesses, stock(np.zeros((9, 20, 24, 3), dtype=np.uint8))):  # Files would need torchcodec.
            assert {guess["label"] for guess in answer} == {"left", "right"}


LOADING = """
import json, sys
{first}
from transformers import AutoModel, pipeline
name, picture = sys.argv[1:]
model = AutoModel.from_pretrained(name, **{trust})
vector = pipeline("image-feature-extraction", model=name, **{trust})(picture, pool=True)[0]
guesses = pipeline("image-classification", model=name, **{trust})(picture)
print(json.dumps([type(model).__module__, vector, guesses]))
"""


def test_they_load_after_importing_the_package_or_without_it(photos, tmp_path):
    folder, answers = train_tiny(photos, tmp_path / "run", CLASSIFY | HYBRID), []
    for first, trust in (("import hf_jepa", {}), ("sys.modules['hf_jepa'] = None", {"trust_remote_code": True})):
        done = run_python(
            "-c", LOADING.format(first=first, trust=trust), folder, photos / "cat" / "0.png", cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        answers.append(json.loads(done.stdout))
    assert [answer.pop(0).partition(".")[0] for answer in answers] == ["hf_jepa", "transformers_modules"]
    assert answers[0] == answers[1]
    assert answers[0][0] == pytest.approx(embed(folder, photos).features[0], abs=1e-5)


@pytest.mark.parametrize("model_class", [JepaEncoder, JepaForImageClassification])
def test_a_loaded_model_can_be_saved_again(tmp_path, model_class):
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4, "intermediate_size": 8}
    model = model_class(JepaEncoderConfig(**shape, mixer=["s5", "mttt", "linear", "attention"]))
    export_models({"": model}, tmp_path / "first", "id", "classify")
    model_class.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    torch.testing.assert_close(model_class.from_pretrained(tmp_path / "second").state_dict(), model.state_dict())
    torch.testing.assert_close(
        AutoModel.from_pretrained(tmp_path / "second").state_dict(), model.base_model.state_dict()
    )


@pytest.mark.parametrize("name", ["ijepa", "lejepa", "classify"])
def test_inner_losses_are_logged_for_each_layer(photos, tmp_path, name):
    settings = {"objective.name": name, "model.mixer": "attention mttt", "model.mttt_steps": 2}
    folder = train_tiny(photos, tmp_path, settings)
    for prefix, having in (("inner_loss", "loss"), ("validation_inner_loss", "knn")):
        logged = {key for key in read_metrics(folder, having)[-1] if key.startswith(prefix)}
        assert logged == {f"{prefix}_1_{steps}" for steps in range(3)}


@pytest.mark.parametrize(("choice", "wanted"), [("same", ["s5", "mttt"]), ("attention", ["attention"])])
def test_the_predictor_s_mixers(photos, tmp_path, choice, wanted):
    folder = train_tiny(photos, tmp_path, HYBRID | {"objective.predictor_mixer": choice, "max_steps": 0})
    assert json.loads((folder / "predictor" / "config.json").read_text())["mixer"] == wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.scan_order": "hilbert"}, "no effect without --model.mixer s5"),
        ({"model.mixer": "s5", "model.mttt_steps": 2}, "no effect without --model.mixer mttt"),
        ({"model.mixer_pattern": "1:1"}, "Name it"),
        ({"model.mixer": "s5", "model.mixer_pattern": "3"}, "such as 3:1"),
        ({"model.mixer": "s5", "model.mixer_pattern": "3:1"}, "leaves no attention in 2 layers"),
        ({"model.mixer": ["s5"] * 3}, "names 3 layers"),
        ({"model.mixer": "mttt", "model.mttt_sgd": True}, "one inner step"),
        ({"model.mixer": "s5", "model.architecture": "vit"}, "vit needs model.mixer attention"),
        ({"model.mixer": "s5", "model.whiten_features": True}, "needs attention"),
    ],
)
def test_mistakes_are_refused(photos, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        train(Recipe.from_layers(TINY, {"data.train": photos, "output_dir": tmp_path}, settings))
