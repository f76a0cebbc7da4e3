"""Whole runs on awkward data."""

import json
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from transformers import AutoImageProcessor

from hf_jepa import JepaEncoder, Recipe, train
from hf_jepa.cli import main
from hf_jepa.data.transforms import Normalize, evaluation_view
from tests import sabotage
from tests.data.makers import FILES, as_webdataset, encoded, in_pieces, opened, table, write_files, write_tar, write_zip
from tests.data.test_decoding import png_header, words
from tests.helpers import TINY, assert_same_run, losses, picture, read_file, read_metrics, tiny_flags, train_tiny
from tests.processes import DDP, launch_forked, train_in_process
from tests.promises.test_stored_runs import Own

MANY = {f"{'cat' if number % 2 else 'dog'}/{number}.png": encoded(picture(number)) for number in range(31)}


def broken(count):
    return {f"cat/broken {number}.jpg": b"\xff\xd8\xff rubbish" for number in range(count)}


def our_pixel_values(run, path):
    data = yaml.safe_load((run / "recipe.yaml").read_text())["data"]
    return Normalize(data["image_mean"], data["image_std"])(evaluation_view(read_file(path, **data), 16))[None]


def test_unreadable_files_are_named_and_resume_stays_exact(tmp_path, capsys):
    data = write_files(tmp_path / "data", FILES | broken(8) | {"dog/\udcff.png": b""})
    settings = {"max_steps": 6, "save_steps": 3, "dataloader_num_workers": 2}
    run = train_tiny(data, tmp_path / "run", settings)
    assert "skipping cat/broken 0.jpg" in capsys.readouterr().out
    assert len((run / "unreadable.txt").read_text().splitlines()) == 9
    assert json.loads((run / "results.json").read_text())["unreadable_images"] == 9
    assert_same_run(
        run, train_tiny(data, tmp_path / "again", {"max_steps": 6, "resume_from_checkpoint": run / "checkpoint-3"})
    )


@pytest.mark.parametrize(("files", "message"), [(FILES | broken(10), "10 of 16 images"), (broken(2), "None of the 2")])
def test_too_many_unreadable_files_are_refused(files, message, tmp_path, capsys):
    assert main(["train", *tiny_flags(write_files(tmp_path / "data", files), tmp_path / "run")]) == 2
    error = capsys.readouterr().err
    assert message in error and "cat/broken" in error and not (tmp_path / "run").exists()


def test_the_share_is_also_watched_during_training(tmp_path, capsys):
    files = {f"{number}.png": FILES["cat/0.png"] if number % 5 else b"" for number in range(4000)}
    settings = {"per_device_train_batch_size": 100, "max_steps": 40, "dataloader_num_workers": 1}
    assert main(["train", *tiny_flags(write_zip(tmp_path / "a.zip", files), tmp_path / "run", settings)]) == 2
    assert "over data.max_unreadable" in capsys.readouterr().err
    assert 200 < len((tmp_path / "run/unreadable.txt").read_text().splitlines()) < 300


def test_bombs_are_skipped_under_a_memory_cap(tmp_path):
    path = write_zip(tmp_path / "a.zip", FILES | {"cat/vast.png": png_header(60_000, 60_000)})
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("cat/long.png", "w") as member,
    ):
        for _ in range(513):
            member.write(bytes(2**20))
    code, output = train_in_process(
        tiny_flags(path, tmp_path / "run"), tmp_path / "log", sabotage.cap_memory, 450 * 2**20
    )
    assert code == 0 and "over data.max_pixels" in output and "limit of 512 MiB" in output, output


def test_pictures_saved_in_16_bits_train_like_their_originals(tmp_path):
    grey = [picture(seed).convert("L") for seed in range(4)]
    for name, convert in {"8": lambda image: image, "16": lambda image: Image.fromarray(words(image))}.items():
        train_tiny(
            write_files(tmp_path / name, {f"{n}.png": encoded(convert(g)) for n, g in enumerate(grey)}),
            tmp_path / f"run{name}",
        )
    assert losses(tmp_path / "run8") == losses(tmp_path / "run16")


@pytest.mark.parametrize(
    ("bands", "settings"),
    [
        (1, {}),
        (1, {"data.intensity_window": "500 1500"}),
        (5, {"objective.crop_scale": "0.3 1"}),
        (5, {"data.native_crop": True}),
    ],
    ids=str,
)
def test_deep_images_train_and_the_cards_code_reads_them(bands, settings, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    levels = 1000 + 500 * np.arange(bands)
    for name in FILES:
        (path := tmp_path / "data" / f"{name}.tif").parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, random.normal(levels, 100, (40, 51, bands)).astype(np.uint16).squeeze())
    run = train_tiny(tmp_path / "data", tmp_path / "run", settings)
    mean = np.array(json.loads((run / "preprocessor_config.json").read_text())["image_mean"])
    assert mean == pytest.approx(
        np.resize(0.5 if "data.intensity_window" in settings else levels / 65535, max(3, bands)), rel=0.02
    )

    monkeypatch.chdir(tmp_path)
    shutil.copy(path, "image.tif")
    code = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", str(run)), variables := {})
    expected = JepaEncoder.from_pretrained(run)(our_pixel_values(run, path)).pooler_output[0]
    torch.testing.assert_close(variables["vector"], expected, atol=1e-5, rtol=0)


def test_native_crops_are_unscaled_windows_from_all_over(tmp_path):
    ramp = np.arange(200, dtype=np.uint8)[None].repeat(50, axis=0)
    views = []

    class Looking(Own):
        def batch_builder(self):
            return lambda samples, draws: views.extend(samples) or Own.batch_builder(self)(samples, draws)

    settings = {"objective.name": "custom", "data.native_crop": True, "per_device_train_batch_size": 50}
    train(Recipe(**TINY | settings | {"output_dir": tmp_path}), dataset=[ramp], objective=Looking)
    rows = torch.stack([sample.image[0, 0] for sample in views])
    assert (rows.diff() == 1).all() and rows.min() < 5 and rows.max() > 194


@pytest.mark.parametrize("size", [(40, 33), (11, 30)])
def test_the_processor_of_a_native_crop_does_not_resize(size, photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", {"data.native_crop": True})
    picture(0, *size).save(path := tmp_path / "a.png")
    theirs = AutoImageProcessor.from_pretrained(run)(Image.open(path), return_tensors="pt").pixel_values
    torch.testing.assert_close(our_pixel_values(run, path), theirs, atol=1e-5, rtol=0)


@pytest.fixture(params=["tar", "parquet"])
def uneven_shards(request, tmp_path):
    (root := tmp_path / "shards").mkdir()
    for number, files in enumerate(in_pieces(MANY | {"cat/bad.png": b"rubbish"}, 2, 21, 9)):
        if request.param == "tar":
            write_tar(root / f"{number}.tar", as_webdataset(files))
        else:
            table(files).to_parquet(root / f"{number}.parquet")
    return root


def test_a_stream_trains_on_two_processes_and_resumes_on_one(uneven_shards, tmp_path):
    settings = {"data.streaming": True, "data.shuffle_buffer": 5, "max_steps": 12, "save_steps": 5, "eval_steps": 0}
    split = {"per_device_train_batch_size": 4, "dataloader_num_workers": 2}
    launch_forked(DDP, tiny_flags(uneven_shards, two := tmp_path / "two", settings | split), tmp_path)
    assert read_metrics(two)[-1]["unreadable_images"] == 1
    assert len(json.loads((two / "checkpoint-10/checkpoint.json").read_text())["progress"]["bookmarks"]) == 4
    resumed = {"resume_from_checkpoint": two / "checkpoint-10", "dataloader_num_workers": 3}
    assert_same_run(two, train_tiny(uneven_shards, tmp_path / "one", settings | resumed), 1e-5)


def test_loader_workers_do_not_change_a_stream(uneven_shards, tmp_path):
    settings = {"data.streaming": True, "data.num_readers": 2, "max_steps": 8}
    alone, helped = (
        train_tiny(uneven_shards, tmp_path / str(n), settings | {"dataloader_num_workers": n}) for n in (0, 2)
    )
    assert_same_run(alone, helped)


@pytest.mark.parametrize("streaming", [False, True])
def test_samplers_pickle_for_workers_that_are_spawned(uneven_shards, streaming, tmp_path):
    places = [uneven_shards, write_zip(tmp_path / "a.zip", FILES), write_tar(tmp_path / "a.tar.gz", FILES)]
    sampler = opened(places, weights=[1, 1, 1], streaming=streaming).sampler
    expected = [next(sampler.items_at(position, 0)).id for position in range(30)]
    sampler = pickle.loads(pickle.dumps(sampler))
    assert [next(sampler.items_at(position, 0)).id for position in range(30)] == expected


def test_a_stream_has_no_epochs(uneven_shards, tmp_path, capsys):
    settings = {"data.streaming": True, "max_steps": None, "num_train_epochs": 1}
    assert main(["train", *tiny_flags(uneven_shards, tmp_path / "run", settings)]) == 2
    assert "--max_steps" in capsys.readouterr().err
