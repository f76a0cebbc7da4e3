"""No command writes over what it reads, over a model, or among what another has written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hf_jepa import JepaError, UsageError, anomalies, embed, export, predict
from tests.helpers import FIXTURES, picture, run_command
from tests.objectives.contrastive.makers import write_table
from tests.processes import DDP, launch_forked


@pytest.fixture(scope="module")
def files(finished_run, photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for source, name in ((finished_run, "m"), (finished_run, "other"), (photos, "photos")):
        shutil.copytree(source, root / name)
    for name in ("contrastive", "prior"):
        shutil.copytree(FIXTURES / "format-1" / name, root / name)
    rows = [["file", "label"], *([f"{number}.png", "ab"[number % 2]] for number in range(12))]
    write_table(root / "flat/labels.csv", rows)
    for number in range(12):
        picture(number).save(root / f"flat/{number}.png")
    (root / "flat/annotations.json").write_text('{"images": []}')
    (root / "link").symlink_to("flat")
    (root / "arrays").mkdir()
    np.save(root / "arrays/0.npy", np.asarray(picture(0)))
    write_table(root / "arrays.csv", [["file"], ["arrays/0.npy"]])
    write_table(root / "texts.csv", [["text"], ["a cat"]])
    np.savez(root / "statistics.npz", mu=np.zeros(2), sigma=np.eye(2))
    (root / "notes.txt").write_text("mine")
    embed(root / "m", root / "photos", root / "f.npy")
    return root


@pytest.fixture
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy", symlinks=True))


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict m flat --train flat --out flat/labels.csv", "also an input"),
        ("predict m photos --train flat --out link/labels.csv", "also an input"),
        ("predict m photos --train flat/*.csv --out flat/../flat/labels.csv", "also an input"),
        ("embed m link --out flat/labels.csv", "also an input"),
        ("embed m arrays --out arrays/0.npy", "also an input"),
        ("embed m arrays.csv --out arrays/0.npy", "also an input"),
        ("embed contrastive --text_file texts.csv --out texts.csv", "also an input"),
        ("search m f.npy --like photos/cat/0.png --out f.npy.ids.csv", "also an input"),
        ("search m photos --like flat --out flat/labels.csv", "also an input"),
        ("anomalies m photos --good flat --good_label a --out flat/labels.csv", "also an input"),
        ("show m flat/0.png --out link/0.png", "also an input"),
        ("eval m --train flat --json flat/annotations.json", "also an input"),
        ("generate prior --out new --real statistics.npz --save_statistics statistics.npz", "also an input"),
        ("eval m --train flat/labels.csv --json flat/labels.csv", "something other than scores"),
        ("predict m flat --train flat --json notes.txt", "something other than scores"),
        ("eval m --train flat --json m/recipe.yaml", "something other than scores"),
        ("embed m photos --out m/model.safetensors", "part of a model"),
        ("embed m photos --out other/predictor/model.safetensors", "part of a model"),
        ("embed m photos --out m/checkpoint-4/weights.safetensors", "inside a checkpoint"),
        ("convert m/checkpoint-4 m/checkpoint-4/model", "inside a checkpoint"),
        ("predict m flat --train flat --save new --json new/config.json", "would both write"),
        ("predict m flat --train flat --save x.csv/m --out x.csv", "would both write"),
        ("eval m --train flat --json m/config.json", "part of a model"),
        ("eval m --train flat --json m/results.json", "part of a model"),
        ("predict m flat --train flat --out new/same.csv --json new/same.csv", "would both write"),
        ("eval m --train flat --json /dev/null", "a folder or a device"),
        ("embed m photos --out notes.txt/features.csv", "not a folder that can be written"),
        ("anomalies m flat --good photos/cat --maps photos/dog", "is taken"),
        ("anomalies m flat --good photos/cat --maps link/maps", "would be taken for data"),
        ("generate prior --out photos/new --real photos", "would be taken for data"),
        ("predict m flat --train flat --save other", "is taken"),
        ("export m other --format backbone", "is taken"),
        ("convert m/checkpoint-4 other", "is taken"),
    ],
)
def test_the_command_is_refused_and_touches_nothing(words, message, here):
    before, done = snapshot(), run_command(*words.split())
    assert done.returncode == 2 and message in done.stderr
    assert snapshot() == before


@pytest.mark.parametrize(
    "words",
    [
        "embed m flat --out flat/features.npy",
        "embed m flat --out m/model_features.safetensors",
        "predict m flat --train flat --out flat/predictions.csv --json flat/scores.json",
        "eval m --train flat --json m/scores.json",
        "anomalies m flat --good photos/cat --out flat/odd.csv --json scores.txt",
        "show m flat/0.png --out m/picture.png",
    ],
)
def test_a_command_replaces_its_own_output(words, here):
    assert run_command(*words.split()).returncode == 0
    first, again = snapshot(), run_command(*words.split())
    assert again.returncode == 0, again.stderr
    assert snapshot().keys() == first.keys()


def test_a_list_of_paths_from_python_counts_as_read(here):
    with pytest.raises(UsageError, match="also an input"):
        embed("m", ["arrays/0.npy"], "arrays/0.npy")


def test_no_temporary_name_is_one_that_a_user_has(here):
    for name in ("clf.partial", "bb.partial"):
        Path(name).mkdir()
        Path(name, "mine.txt").write_text("mine")
    before = snapshot()
    predict("m", "flat", train="flat", save="clf", json="expected.json")
    export("m", "bb", format="backbone")
    assert snapshot().items() >= before.items()
    assert {path.parts[0] for path in snapshot().keys() - before.keys()} == {"clf", "bb", "expected.json"}
    assert json.loads(Path("expected.json").read_text())["train_images"] == 12


def test_maps_appear_all_together_or_not_at_all(here):
    class Failing(list):
        def __getitem__(self, row):
            if row == 19 and list(Path().glob(".partial-*/*.png")):
                raise KeyboardInterrupt
            return super().__getitem__(row)

    before = snapshot()
    with pytest.raises(KeyboardInterrupt):
        anomalies("m", Failing(map(picture, range(20))), good="photos/cat", maps="maps")
    assert snapshot() == before


def test_a_file_that_appears_meanwhile_is_kept(here):
    class Intruding(list):
        def __getitem__(self, row):
            if list(Path().glob(".partial-*")):
                Path("maps").mkdir(exist_ok=True)
                Path("maps/0.png").write_text("mine")
            return super().__getitem__(row)

    with pytest.raises(JepaError, match="has appeared meanwhile"):
        anomalies("m", Intruding(map(picture, range(3))), good="photos/cat", maps="maps")
    assert [(path.name, path.read_text()) for path in Path("maps").iterdir()] == [("0.png", "mine")]


@pytest.mark.parametrize(
    "words",
    [
        "export {}/m {}/new --format backbone",
        "convert {}/m/checkpoint-4 {}/new",
        "show {}/m {}/flat/0.png --out {}/new.png",
    ],
)
def test_one_of_several_processes_writes(words, files, tmp_path):
    root = shutil.copytree(files, tmp_path / "copy", symlinks=True)
    output = launch_forked(DDP, words.replace("{}", str(root)).split(), tmp_path, script="hf_jepa")
    assert output.count("Wrote ") == 1 and len(list(root.glob("new*"))) == 1 and not list(root.glob(".partial-*"))
