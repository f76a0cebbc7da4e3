"""`hf-jepa export --format onnx`, checked against `embed` and plain transformers on real files."""

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
import transformers
from PIL import Image

from hf_jepa import JepaError, embed, export
from hf_jepa.pretrained.encoder import PixelMap
from hf_jepa.pretrained.onnx_graph import Graph
from tests.backbones.makers import STOCK, save_convnet, save_parent, save_timm
from tests.helpers import ROOT, run_command, train_tiny


def run_graph(path, images):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"pixel_values": images}), strict=True))


def resized(folder, files):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pictures = list(map(Image.open, files))
    return processor(pictures, do_rescale=False, do_normalize=False, return_tensors="pt").pixel_values.byte().numpy()


@pytest.mark.parametrize("kind", ["ours", "dinov2", "siglip", "resnet", "timm", "classifier", "timm classifier"])
def test_the_graph_gives_the_features_of_embed(kind, photos, finished_run, tmp_path):
    model = finished_run if kind == "ours" else tmp_path / "model"
    if kind in ("dinov2", "siglip"):
        save_parent(model, kind)
    elif kind != "ours":
        objective = {"objective.name": "classify" if "classifier" in kind else "lejepa", "learning_rate": 0.01}
        train_tiny(photos, model, STOCK.get(kind.split()[0], {}) | objective)
    done = run_command("export", model, tmp_path / "out", "--format", "onnx")
    assert (done.returncode, "Largest difference" in done.stdout) == (0, True), done.stderr
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.onnx", "model.onnx.md"]
    assert str(ROOT).encode() not in (tmp_path / "out/model.onnx").read_bytes()

    expected = embed(model, photos)
    files = [photos / name for name in expected.ids[:5]]
    outputs = run_graph(tmp_path / "out/model.onnx", resized(model, files))
    np.testing.assert_allclose(outputs["embedding"], expected.features[:5], atol=1e-4)
    assert len(outputs["last_hidden_state"]) == 5 and ("logits" in outputs) == ("classifier" in kind)
    if "logits" in outputs:
        pixels = transformers.AutoImageProcessor.from_pretrained(model)(
            list(map(Image.open, files)), return_tensors="pt"
        )
        with torch.no_grad():
            logits = transformers.AutoModelForImageClassification.from_pretrained(model)(**pixels).logits
        np.testing.assert_allclose(outputs["logits"], logits, atol=1e-4)
        assert '["cat", "dog"]' in (tmp_path / "out/model.onnx.md").read_text()


@pytest.mark.parametrize(("save", "side"), [(lambda folder: save_convnet(folder, "convnext"), 18), (save_timm, 67)])
def test_the_notes_give_a_downloads_resizing(save, side, tmp_path):
    save(tmp_path / "model")
    written = export(tmp_path / "model", tmp_path / "net.onnx")
    assert set(written["differences"]) == {"logits", "embedding", "last_hidden_state"}
    assert max(written["differences"].values()) < 1e-4
    assert f"Resize the shorter side to {side} pixels" in (tmp_path / "net.onnx.md").read_text()


def test_a_model_of_many_bands_takes_floats(tmp_path):
    (tmp_path / "scans").mkdir()
    scans = np.random.default_rng(0).integers(3000, 3100, (10, 16, 16, 5), dtype=np.uint16)
    for number, scan in enumerate(scans):
        tifffile.imwrite(tmp_path / f"scans/{number}.tif", scan, photometric="minisblack", planarconfig="contig")
    run = train_tiny(tmp_path / "scans", tmp_path / "run")
    images = (scans / 65535).astype(np.float32).transpose(0, 3, 1, 2)
    outputs = run_graph(export(run, tmp_path / "out")["path"], images)
    np.testing.assert_allclose(outputs["embedding"], embed(run, tmp_path / "scans").features, atol=1e-4)


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch):
    save_convnet(tmp_path / "model", "resnet")
    monkeypatch.setattr(PixelMap, "forward", lambda self, images: images.float())
    with pytest.raises(JepaError, match="differs from torch's"):
        export(tmp_path / "model", tmp_path / "out")
    assert not list(tmp_path.glob("*out"))


def test_a_small_output_is_checked_against_its_own_size(tmp_path, monkeypatch):
    save_convnet(tmp_path / "model", "resnet")
    monkeypatch.setattr(Graph, "differences", lambda self, path: {"logits": (1e-4, 1e-4)})
    with pytest.raises(JepaError, match="logits differs"):
        export(tmp_path / "model", tmp_path / "out")


def test_refusals(video_run, finished_run, tmp_path):
    for words, message in [
        ([video_run, tmp_path / "new", "--format", "backbone"], "takes images"),
        ([finished_run, tmp_path, "--pooling", "cls"], "no class token"),
        ([finished_run, tmp_path, "--image_size", "17"], "multiple of the model's patch size"),
        ([finished_run, finished_run / "config.json"], "Cannot write"),
    ]:
        done = run_command("export", *words)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not list(tmp_path.iterdir())
