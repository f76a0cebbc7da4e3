"""Anomaly detectors and segmenters: fitted once, and then used by the commands, from Python and in ONNX."""

import json
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from transformers import AutoModel

from hf_jepa import UsageError, anomalies, export, predict, segment
from tests.helpers import run_command
from tests.labelled import scene, write_scenes, write_tiles


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles") / "tiles")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 10)


@pytest.fixture(scope="module")
def detector(tiles, finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    assert run_command("anomalies", finished_run, "--good", tiles / "train/good", "--save", folder).returncode == 0
    return folder


@pytest.fixture(scope="module")
def segmenter(scenes, finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("segmenter")
    done = run_command("segment", finished_run, "--train", scenes / "train", "--save", folder, "--image_size", 32)
    assert done.returncode == 0
    return folder


def onnx_outputs(model, files, folder):
    """What the graph gives for pictures that are prepared as its notes say."""
    path = export(model, folder)["path"]
    notes = (folder / "model.onnx.md").read_text()
    rows, columns = map(int, re.search(r"to (\d+) rows and (\d+) columns", notes).groups())
    pictures = [np.array(Image.open(file).resize((columns, rows), Image.Resampling.BICUBIC)) for file in files]
    return onnxruntime.InferenceSession(path).run(
        None, {"pixel_values": np.stack(pictures).transpose(0, 3, 1, 2)}
    ), notes


@pytest.mark.parametrize("kind", ["dinov2", "resnet", "clip"])
def test_a_detector_needs_neither_its_good_images_nor_its_model(kind, tiles, stock_models, tmp_path):
    model, good = shutil.copytree(stock_models / kind, tmp_path / "model"), tmp_path / "good"
    fitted = anomalies(model, tiles, good=shutil.copytree(tiles / "train/good", good), save=tmp_path / "detector")
    shutil.rmtree(model)
    shutil.rmtree(good)
    found = anomalies(tmp_path / "detector", tiles)
    assert (found.ids, found.threshold) == (fitted.ids, fitted.threshold) and (found.scores == fitted.scores).all()
    assert found.results["image_auroc"] == fitted.results["image_auroc"]
    assert AutoModel.from_pretrained(tmp_path / "detector").config.model_type == kind


def test_a_detector_scores_one_picture_of_any_shape(detector, tiles):
    faulty, good = (Image.open(tiles / f"test/{kind}/000.png").resize((70, 20)) for kind in ("spot", "good"))
    found = anomalies(detector, [good, faulty])
    assert found.ids == [1, 0] and found.scores[0] > found.threshold


def test_a_detector_in_onnx_gives_the_same_scores(detector, tiles, tmp_path):
    found = anomalies(detector, tiles / "test")
    (scores, distances), notes = onnx_outputs(detector, [tiles / "test" / id for id in found.ids], tmp_path)
    assert scores == pytest.approx(found.scores, abs=2e-3) and distances.ndim == 3
    assert f"Above {found.threshold:.6f}" in notes


@pytest.mark.parametrize("kind", ["ours", "dinov2", "resnet"])
def test_pictures_of_mixed_shapes_keep_them_also_in_onnx(kind, tiles, finished_run, stock_models, tmp_path):
    good = [Image.open(file) for file in sorted(tiles.glob("train/good/*"))]
    good[::2] = [image.transpose(Image.Transpose.ROTATE_90) for image in good[::2]]
    anomalies(finished_run if kind == "ours" else stock_models / kind, good=good, save=tmp_path / "detector")
    session = onnxruntime.InferenceSession(export(tmp_path / "detector", tmp_path / "graph")["path"])
    facts = json.loads(session.get_modelmeta().custom_metadata_map["hf_jepa"])
    wide = Image.open(tiles / "test/spot/000.png")
    for image in (wide, wide.transpose(Image.Transpose.ROTATE_90)):
        scale = facts["side"] / max(min(image.size), (image.width * image.height / facts["max_aspect"]) ** 0.5)
        size = [round(scale * side / facts["stride"]) * facts["stride"] for side in image.size]
        pixels = np.array(image.resize(size, Image.Resampling.BICUBIC)).transpose(2, 0, 1)
        [score], [distances] = session.run(None, {"pixel_values": pixels[None]})
        assert score == pytest.approx(anomalies(tmp_path / "detector", [image]).scores[0], abs=2e-3)
        assert distances.shape[1] / distances.shape[0] == pytest.approx(image.width / image.height, rel=0.2)


def test_a_detector_for_videos_is_saved_too(videos, finished_run, tmp_path):
    fitted = anomalies(finished_run, videos, good=videos, label_column="off", save=tmp_path / "detector")
    assert anomalies(tmp_path / "detector", videos).scores == pytest.approx(fitted.scores)
    with pytest.raises(UsageError, match="only one for images"):
        export(tmp_path / "detector", tmp_path / "graph")


def test_masks_have_the_pictures_size_and_the_training_masks_values(scenes, finished_run, tmp_path):
    for file in shutil.copytree(scenes / "train", tmp_path / "train").glob("masks/*"):
        Image.fromarray(np.array([0, 7, 9], np.uint8)[np.array(Image.open(file))]).save(file)
    flags = ["--train", tmp_path / "train", "--out", tmp_path / "masks", "--json", tmp_path / "a.json"]
    assert run_command("segment", finished_run, scenes / "test/images", *flags, "--image_size", 32).returncode == 0
    masks = [np.array(Image.open(tmp_path / f"masks/{number}.png.png")) for number in range(10)]
    assert np.mean([mask == np.array([0, 7, 9])[scene(2 * number + 1)[1]] for number, mask in enumerate(masks)]) > 0.9
    assert (tmp_path / "masks/classes.csv").read_text().split() == ["value,name", "0,0", "7,7", "9,9"]
    expected = json.loads((tmp_path / "a.json").read_text())["segment"]
    assert expected["miou"] > 0.8 and (expected["train_images"], expected["test_images"]) == (8, 2)


def test_a_saved_segmenter_gives_the_masks_that_it_gave_when_fitted(segmenter, scenes, finished_run):
    fitted = segment(finished_run, scenes / "test", train=scenes / "train", image_size=32)
    found = segment(segmenter, scenes / "test")
    assert (found.ids, found.classes) == (fitted.ids, {0: "0", 1: "1", 2: "2"})
    assert np.array_equal(found.masks, fitted.masks) and len(found.masks) == 10


def test_a_segmenter_in_onnx_gives_the_same_masks(segmenter, scenes, tmp_path):
    found = segment(segmenter, scenes / "test")
    [logits], _ = onnx_outputs(segmenter, [scenes / "test" / id for id in found.ids], tmp_path)
    masks = F.interpolate(torch.from_numpy(logits), (16, 24), mode="bilinear").argmax(1).numpy()
    assert (masks == found.masks).mean() > 0.995


def test_mistakes_are_refused(detector, segmenter, tiles, scenes, finished_run, stock_models, tmp_path):
    swapped = shutil.copytree(stock_models / "dinov2", tmp_path / "swapped")
    shutil.copy(detector / "head.safetensors", swapped)
    damaged = shutil.copytree(detector, tmp_path / "damaged")
    (damaged / "head.safetensors").write_bytes((detector / "head.safetensors").read_bytes()[:-50])
    for call, cause in [
        (lambda: anomalies(finished_run, good=tiles), "Give the images to score"),
        (lambda: anomalies(detector, tiles, image_size=32), "fitted at"),
        (lambda: anomalies(finished_run, good=tiles, save=detector), "is taken"),
        (lambda: anomalies(detector, tiles, json=detector / "head.safetensors"), "part of a model"),
        (lambda: anomalies(swapped, tiles), "other weights"),
        (lambda: anomalies(damaged, tiles), "Cannot load head.safetensors"),
        (lambda: segment(detector, scenes), "is no segmenter"),
        (lambda: segment(segmenter, scenes, save=tmp_path / "again"), "fitted to --train"),
        (lambda: segment(finished_run, scenes, train=tiles / "train"), "no masks"),
        (lambda: segment(segmenter, scenes, scenes / "found"), "taken for data"),
        (lambda: predict(segmenter, scenes), "hf-jepa segment"),
        (lambda: export(detector, tmp_path / "graph", image_size=32), "as it was fitted"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()
