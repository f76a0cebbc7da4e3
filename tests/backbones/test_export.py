import json
import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor

from hf_jepa import JepaEncoder, JepaPredictor, Recipe, train
from hf_jepa.data.transforms import Normalize, evaluation_view
from hf_jepa.training.loop import TrainingLoop
from tests.helpers import TINY, picture, read_file, run_command, run_python, run_script
from tests.hub_stand_in import TOKEN

WITHOUT_HF_JEPA = """
import json, sys
sys.modules["hf_jepa"] = None
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, pipeline

name, image = sys.argv[1:]
model, report = AutoModel.from_pretrained(name, output_loading_info=True)
assert type(model).__name__ == "IJepaModel" and not any(report.values()), report
inputs = AutoImageProcessor.from_pretrained(name)(Image.open(image), return_tensors="pt")
print(json.dumps({
    "model": model(**inputs).last_hidden_state.tolist(),
    "pipeline": pipeline("image-feature-extraction", model=name)(image),
    "pooled": pipeline("image-feature-extraction", model=name, trust_remote_code=True)(image, pool=True),
}))
"""


def our_pixel_values(folder, image):
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    return Normalize(processor["image_mean"], processor["image_std"])(evaluation_view(read_file(image), 16)[None])


@pytest.mark.parametrize("through_the_hub", [False, True])
def test_plain_transformers_gives_the_features_of_the_trained_encoder(
    through_the_hub, photos, hub, tmp_path, monkeypatch
):
    trainers, train_for_real = [], TrainingLoop.train
    monkeypatch.setattr(TrainingLoop, "train", lambda self: (trainers.append(self), train_for_real(self)))
    folder, image = tmp_path / "run", photos / "cat/0.png"
    train(Recipe.from_layers(TINY, {"data.train": str(photos), "output_dir": str(folder), "learning_rate": 0.05}))
    expected = trainers[0].objective.target_encoder(our_pixel_values(folder, image))

    if through_the_hub:
        assert run_command("push", folder, "org/model").returncode == 0
        shutil.rmtree(folder)
    done = run_python("-c", WITHOUT_HF_JEPA, "org/model" if through_the_hub else folder, image)
    assert done.returncode == 0, done.stderr
    assert TOKEN not in done.stdout + done.stderr
    features = {name: torch.tensor(values) for name, values in json.loads(done.stdout).items()}
    wanted = {
        "model": expected.last_hidden_state,
        "pipeline": expected.last_hidden_state,
        "pooled": expected.pooler_output,
    }
    torch.testing.assert_close(features, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(16, 16), (16, 21), (33, 17), (7, 12), (301, 200)])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_the_processor_matches_evaluation(size, mode, finished_run, tmp_path):
    picture(0, *size).convert(mode).save(image := tmp_path / "image.png")
    theirs = AutoImageProcessor.from_pretrained(finished_run)(Image.open(image), return_tensors="pt").pixel_values
    torch.testing.assert_close(our_pixel_values(finished_run, image), theirs, atol=1e-5, rtol=0)


def test_our_classes_load_the_export(finished_run):
    for kind, folder in ((JepaEncoder, finished_run), (JepaPredictor, finished_run / "predictor")):
        assert not any(kind.from_pretrained(folder, output_loading_info=True)[1].values())


def test_the_example_runs(finished_run, photos):
    output = run_script("examples/use_a_model.py", finished_run, photos / "cat/0.png")
    assert "16 patch vectors of 16 numbers" in output and "One vector" in output
