"""Write tiny runs, features and a classifier for every later release to open. Run it with a release's own code.

Usage: python -m tests.promises.write_runs FOLDER [RUN ...]

FOLDER is a new one in tests/fixtures, such as format-2. Without RUN, every kind of run is written.
"""

import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import transformers

from hf_jepa import Recipe, embed, predict, train
from tests.backbones.makers import save_parent
from tests.helpers import FIXTURES, picture
from tests.objectives.contrastive.makers import save_text_model, write_table
from tests.promises.test_stored_files import FORMATS, answers_in
from tests.promises.test_stored_runs import OWN, outputs_of
from tests.training.toy import Toy, toy_trainer

RUN = {"max_steps": 4, "save_steps": 2, "eval_steps": 0, "logging_steps": 1, "per_device_train_batch_size": 4}
RUN |= {"data.knn_bank_size": 20, "data.knn_query_size": 10}
# No image is resized, because processors round that differently.
UNRESIZED = {"model.image_size": 28, "objective.crop_scale": (1, 1)}
ENCODER = {"model.hidden_size": 8, "model.num_hidden_layers": 1, "model.num_attention_heads": 1}
ENCODER |= UNRESIZED | {"model.intermediate_size": 8, "model.patch_size": 4}
CLIPS = ENCODER | {"data.train": "sample:moving-fashion", "model.num_frames": 4, "model.patch_size": 7}
GENERATOR = {"objective.hidden_size": 4, "objective.num_hidden_layers": 1, "objective.sampling_steps": 2}
CONVNET = UNRESIZED | {"model.architecture": "resnet", "model.hidden_size": 8, "model.patch_size": 4, "optim": "adamw"}
RUNS = {
    "lejepa": ENCODER | {"model.whiten_features": True},
    "ijepa": ENCODER,
    "vjepa": CLIPS,
    "classify": ENCODER | {"model.mixer": "s5", "model.s5_state_size": 2},
    "contrastive": CLIPS | {"objective.text_model": "text_model"},
    "slots": GENERATOR | {"model.init_from": "ijepa", "objective.num_slots": 2},
    "prior": GENERATOR | {"objective.tokenizer": "slots", "objective.head_layers": 1, "objective.eval_samples": 2},
    "custom": ENCODER,
    "stream": ENCODER | {"objective.name": "ijepa", "data.train": "shard.tar", "data.streaming": True},
    "adapt": UNRESIZED
    | {"model.init_from": "parent", "data.train": "photos", "objective.keep_parent_if_better": False},
    "distill": ENCODER | {"objective.teacher": "parent", "data.train": "photos"},
    "resnet": CONVNET | {"objective.name": "lejepa", "data.train": "photos"},
    "table": ENCODER | {"objective.name": "classify", "data.train": "photos.csv", "data.group_column": "patient"},
    "mixture": ENCODER | {"objective.name": "lejepa", "data.train": ["photos", "shard.tar"], "data.weights": [2, 1]},
}
RUNS["prior"] |= {"objective.latent_cache": "latents", "data.train": "shard.tar"}
RUNS["table"] |= {"data.holdout": 0.3}
NOT_READ_AGAIN = ("best", "checkpoint-4", "report.html", ".lock", "*.py")


def write_inputs():
    save_text_model(Path("text_model"))
    shape = {"image_size": 28, "hidden_size": 8, "num_attention_heads": 1}
    save_parent(Path("parent"), "dinov2", **shape)
    transformers.ViTImageProcessor(size=28).save_pretrained("parent")
    with tarfile.open("shard.tar", "w") as shard:
        for number in range(10):
            picture(number, 28, 28).save(content := io.BytesIO(), "PNG")
            entry = tarfile.TarInfo(f"{'ab'[number % 2]}/{number}.png")
            entry.size = content.tell()
            shard.addfile(entry, io.BytesIO(content.getvalue()))
    rows = [["file", "label", "patient"]]
    for number in range(12):
        path = Path("photos", label := "ab"[number % 2], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(100 + number, 28, 28).save(path)
        rows.append([path.as_posix(), label, number // 3])
    write_table(Path("photos.csv"), rows)


def write_runs(names):
    toy_trainer(Toy(), "trainer", max_steps=2, learning_rate=0.1).train()
    for name in names:
        recipe = Recipe.from_layers(RUN, {"objective.name": name, "output_dir": name}, RUNS[name])
        train(recipe, objective=OWN.get(name))
        for path in [path for pattern in NOT_READ_AGAIN for path in Path(name).glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    Path("outputs.json").write_text(json.dumps({name: outputs_of(Path(name)).tolist() for name in names}) + "\n")


def write_files():
    for suffix in FORMATS:
        embed("parent", "photos", f"features/photos{suffix}")
    predict("parent", "photos", train="photos", save="classifier")
    Path("answers.json").write_text(json.dumps(answers_in(Path())) + "\n")


if __name__ == "__main__":
    folder = FIXTURES / sys.argv[1]
    folder.mkdir()  # A released one is never written again.
    os.chdir(folder)  # so that no path of this machine is recorded
    write_inputs()
    write_runs(sys.argv[2:] or list(RUNS))
    write_files()
