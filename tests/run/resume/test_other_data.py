"""A run goes on only with the data that it began with, and otherwise says how to start from its weights."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from hf_jepa import Recipe, Trainer, UsageError, embed, train
from tests.backbones.makers import save_parent, starting_from
from tests.data.makers import encoded, write_tar, write_zip
from tests.data.video.makers import moving_noise, write_video
from tests.helpers import FIXTURES, TINY, picture, run_command, train_tiny, write_pictures
from tests.training.toy import Toy

NAMES = [f"{'ab'[number % 2]}/{number}.png" for number in range(12)]
VIDEO = {"objective.name": "vjepa", "model.num_frames": 4}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resume(*words):
    return run_command("train", "--resume_from_checkpoint", "run", "--max_steps", 6, *words)


def write_folder(seed, size=24):
    for number, name in enumerate(NAMES):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed + number, size, size).save(Path("data", name))
    return "data", {}


def write_frames(seed):
    for number in range(8):
        Path(f"data/{number}").mkdir(parents=True, exist_ok=True)
        for frame in range(4):
            picture(seed + 4 * number + frame).save(f"data/{number}/{frame}.png")
    return "data", VIDEO


def write_videos(seed):
    for number in range(8):
        write_video(Path(f"data/{number}.mp4"), moving_noise(seed + number))
    return "data", VIDEO


def members(seed):
    return {name: encoded(picture(seed + number)) for number, name in enumerate(NAMES)}


@pytest.mark.parametrize(
    "write",
    [
        write_folder,
        lambda seed: write_folder(seed, size=300),
        write_frames,
        write_videos,
        lambda seed: (write_zip(Path("data.zip"), members(seed)), {}),
        lambda seed: (write_tar(Path("data.tar"), members(seed)), {"data.streaming": True}),
    ],
    ids=["folder", "large files", "frames", "videos", "archive", "stream"],
)
def test_other_samples_under_the_same_names_are_refused(write, tmp_path_factory):
    data, settings = write(0)
    train_tiny(data, Path("run"), settings)
    shutil.copytree(".", original := tmp_path_factory.mktemp("original"), dirs_exist_ok=True)
    write(100)
    done = resume()
    assert done.returncode == 2 and "has changed" in done.stderr
    shutil.copytree(original, ".", dirs_exist_ok=True)
    assert resume().returncode == 0


@pytest.mark.parametrize("name", ["ijepa", "vjepa", "classify", "distill"])
def test_the_refusal_gives_commands_that_start_from_the_weights(name):
    save_parent(Path("parent"), "dinov2")
    write = write_frames if name == "vjepa" else write_folder
    more = {"classify": starting_from("parent", {"max_steps": 4}), "distill": {"objective.teacher": "parent"}}
    train_tiny("data", Path("run"), write(0)[1] | more.get(name, {}) | {"objective.name": name})
    write(100)
    _, convert, start = resume().stderr.splitlines()
    assert run_command(*shlex.split(convert)[1:]).returncode == 0
    done = run_command(*shlex.split(start.replace("DATA", "data"))[1:], "--max_steps", 0, "--output_dir", "new")
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("new/config.json").read_text())["hf_jepa_objective"] == name
    for model in ("weights", "new"):
        np.testing.assert_allclose(embed(model, "data").features, embed("run", "data").features, atol=1e-6)


def test_one_other_picture_is_named():
    train_tiny(write_folder(0)[0], Path("run"))
    picture(99).save("data/b/7.png")
    assert "b/7.png has changed" in resume().stderr


def test_other_evaluation_pictures_are_refused():
    train_tiny(write_pictures(Path("photos"), NAMES), Path("run"), {"data.eval": write_folder(50)[0]})
    write_folder(100)
    assert "data.eval does not hold the images" in resume().stderr


def test_files_may_be_touched_and_moved():
    train_tiny(write_folder(0)[0], Path("run"))
    for path in Path(shutil.move("data", "moved")).rglob("*.png"):
        os.utime(path, (0, 0))
    assert resume("--data.train", "moved").returncode == 0


def test_a_file_may_break_or_be_mended():
    write_folder(0)
    Path("data/a/0.png").write_bytes(b"")
    train_tiny("data", Path("run"))
    write_folder(0)
    Path("data/b/1.png").write_bytes(b"")
    assert resume().returncode == 0


def test_arrays_from_python_are_compared_too():
    def go(seed, steps):
        pictures = torch.randint(256, (12, 3, 16, 16), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
        recipe = Recipe(**TINY | {"output_dir": "run", "max_steps": steps, "resume_from_checkpoint": "auto"})
        return train(recipe, dataset=torch.utils.data.TensorDataset(pictures))

    go(0, 4)
    with pytest.raises(UsageError, match="has changed"):
        go(1, 6)
    assert go(0, 6)["steps"] == 6


@pytest.mark.parametrize("kind", ["folder", "sequence", "iterable"])
def test_a_random_transform_is_no_change(kind):
    folder = ImageFolder(write_folder(0)[0], v2.RandomCrop(16))

    class Sequence:
        def __len__(self):
            return len(folder)

        def __getitem__(self, row):
            return folder[row]

    class Iterable(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(folder)

    dataset = {"folder": folder, "sequence": Sequence(), "iterable": Iterable()}[kind]
    for steps in (4, 6):
        recipe = Recipe(**TINY | {"output_dir": "run", "max_steps": steps, "resume_from_checkpoint": "auto"})
        assert train(recipe, dataset=dataset)["steps"] == steps


def test_a_trainer_alone_refuses_other_pictures():
    recipe = Recipe(output_dir="run", max_steps=2, per_device_train_batch_size=2, resume_from_checkpoint="auto")
    Trainer(Toy(), np.zeros((4, 2, 2), np.uint8), recipe).train()
    with pytest.raises(UsageError, match="has changed"):
        Trainer(Toy(), np.ones((4, 2, 2), np.uint8), recipe)


def test_an_earlier_releases_checkpoint_is_refused_too():
    shutil.copytree(FIXTURES / "format-1/stream", "run")
    write_tar(Path("shard.tar"), members(0))
    done = resume()
    assert done.returncode == 2 and "hf-jepa convert run/checkpoint-2" in done.stderr


def test_an_earlier_releases_run_keeps_the_values_of_keys_that_it_lacked():
    shutil.copytree(FIXTURES / "format-1/ijepa", "run")
    assert "data.label_type was multiclass" in resume("--data.label_type", "multilabel").stderr


@pytest.mark.parametrize(("release", "name"), [("format-1", "stream"), ("format-1-783b843", "resnet")])
def test_an_earlier_releases_run_is_scored_as_its_step_0_was(release, name):
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    protocol = json.loads(Path(name, "results.json").read_text())["protocols"]["knn"].partition(";")[0]
    for steps in (4, 6):  # The second goes on from a checkpoint of today's.
        assert train(Recipe(resume_from_checkpoint=name, max_steps=steps))["protocols"]["knn"].startswith(protocol)
