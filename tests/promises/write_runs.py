"""Write a tiny run of each objective, for every later release to open. Run it once for each new format version.

Usage: python -m tests.promises.write_runs
"""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

from hf_jepa import Recipe, train
from hf_jepa.training.checkpoints.files import FORMAT_VERSION
from tests.helpers import FIXTURES, picture
from tests.objectives.contrastive.makers import save_text_model
from tests.promises.test_stored_runs import OWN, outputs_of
from tests.training.toy import Toy, toy_trainer

RUN = {"max_steps": 4, "save_steps": 2, "eval_steps": 0, "logging_steps": 1, "per_device_train_batch_size": 4}
RUN |= {"data.knn_bank_size": 20, "data.knn_query_size": 10}
ENCODER = {"model.hidden_size": 8, "model.num_hidden_layers": 1, "model.num_attention_heads": 1}
# No image is resized, because processors round that differently.
ENCODER |= {"model.intermediate_size": 8, "model.image_size": 28, "model.patch_size": 4, "objective.crop_scale": (1, 1)}
CLIPS = ENCODER | {"data.train": "sample:moving-fashion", "model.num_frames": 4, "model.patch_size": 7}
GENERATOR = {"objective.hidden_size": 4, "objective.num_hidden_layers": 1, "objective.sampling_steps": 2}
OBJECTIVES = {
    "lejepa": ENCODER | {"model.whiten_features": True},
    "ijepa": ENCODER,
    "vjepa": CLIPS,
    "classify": ENCODER | {"model.mixer": "s5", "model.s5_state_size": 2},
    "contrastive": CLIPS | {"objective.text_model": "text_model"},
    "slots": GENERATOR | {"model.init_from": "ijepa", "objective.num_slots": 2},
    "prior": GENERATOR | {"objective.tokenizer": "slots", "objective.head_layers": 1, "objective.eval_samples": 2},
    "custom": ENCODER,
    "stream": ENCODER | {"objective.name": "ijepa", "data.train": "shard.tar", "data.streaming": True},
}
OBJECTIVES["prior"] |= {"objective.latent_cache": "latents", "data.train": "shard.tar"}
NOT_READ_AGAIN = ("best", "checkpoint-4", "report.html", ".lock", "*.py")

if __name__ == "__main__":
    folder = FIXTURES / f"format-{FORMAT_VERSION}"
    folder.mkdir()  # A released one is never written again.
    os.chdir(folder)  # so that no path of this machine is recorded
    save_text_model(Path("text_model"))
    with tarfile.open("shard.tar", "w") as shard:
        for number in range(10):
            picture(number, 28, 28).save(content := io.BytesIO(), "PNG")
            entry = tarfile.TarInfo(f"{'ab'[number % 2]}/{number}.png")
            entry.size = content.tell()
            shard.addfile(entry, io.BytesIO(content.getvalue()))
    toy_trainer(Toy(), "trainer", max_steps=2, learning_rate=0.1).train()
    for name, settings in OBJECTIVES.items():
        train(Recipe.from_layers(RUN, {"objective.name": name, "output_dir": name}, settings), objective=OWN.get(name))
        for path in [path for pattern in NOT_READ_AGAIN for path in Path(name).glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    outputs = {name: outputs_of(Path(name)).tolist() for name in OBJECTIVES}
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")
