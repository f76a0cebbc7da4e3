"""`embed`, the dense commands, the card's code and the ONNX graph give a model the same pixels."""

import re

import numpy as np
import pytest
import tifffile
import torch
import transformers

from hf_jepa import UsageError, embed, search
from hf_jepa.data.settings import DataSettings
from hf_jepa.evaluation.dense.views import DenseSubject, Resolution
from hf_jepa.pretrained.onnx_graph import Graph
from hf_jepa.pretrained.saved_model import SavedModel
from tests.backbones.makers import CONFIGS, save_convnet, save_parent, save_timm
from tests.helpers import picture, run_command, train_tiny, write_pictures


def save_bgr_model(folder):
    config = transformers.MobileViTConfig(
        image_size=64, hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7, num_attention_heads=2
    )
    transformers.MobileViTModel(config).save_pretrained(folder)
    transformers.MobileViTImageProcessor(size={"shortest_edge": 64}, crop_size=64).save_pretrained(folder)


@pytest.mark.parametrize("kind", [*sorted(CONFIGS.keys() - {"vjepa2"}), "resnet", "convnext", "timm", "bgr", "ours"])
def test_every_kind_of_model_gets_the_same_values_everywhere(kind, finished_run, tmp_path):
    if kind in CONFIGS:
        save_parent(tmp_path, kind)
    elif kind in ("resnet", "convnext"):
        save_convnet(tmp_path, kind)
    elif kind != "ours":
        {"timm": save_timm, "bgr": save_bgr_model}[kind](tmp_path)
    encoder, _ = SavedModel.find(finished_run if kind == "ours" else tmp_path).load_whole()
    size = encoder.image_size
    image = torch.tensor([200, 100, 10], dtype=torch.uint8).view(3, 1, 1).repeat(1, size, size)
    by_embed = encoder.prepare(image)
    dense = DenseSubject.of_encoder(encoder, "encoder", DataSettings(), Resolution(1, size, size))
    inputs = []
    with encoder.backbone.model.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append(args[0] if args else kwargs["pixel_values"]), with_kwargs=True
    ):
        dense.grids(dense.view(image)[None])
    torch.testing.assert_close(inputs[0][0], by_embed, atol=1e-4, rtol=0)
    graph = Graph(encoder, "mean", None)
    torch.testing.assert_close(graph(image[None])[0], encoder(by_embed[None]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("stored", ["channels first", "a usual marker", "a marker in a tag", "NaN"])
def test_the_cards_code_reads_a_file_as_embed_does(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    for name, array in enumerate(np.random.default_rng(0).random((12, 16, 16, 5), dtype=np.float32)):
        array[:4] = {"a usual marker": -9999, "a marker in a tag": 7, "NaN": np.nan}.get(stored, 0.5)
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        if stored == "channels first":
            array, options["planarconfig"] = array.transpose(2, 0, 1), "separate"
        if stored == "a marker in a tag":
            options["extratags"] = [(42113, "s", 0, "7", True)]
        tifffile.imwrite(f"scans/{name}.tif", array, **options)
    card = (train_tiny("scans", tmp_path / "model", {"data.bands": [4, 3, 2]}) / "README.md").read_text()
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", "model").replace("image.tif", "scans/0.tif"), names := {})
    np.testing.assert_allclose(names["vector"], embed("model", "scans/0.tif").features[0], atol=1e-4)


@pytest.mark.parametrize(("kind", "norm"), [("dinov3_vit", "norm"), ("siglip_vision_model", "post_layernorm")])
def test_last4_passes_each_layer_through_the_final_norm(kind, norm, tmp_path):
    model, image = save_parent(tmp_path, kind), picture(0, 16, 16)
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
    with torch.no_grad():
        first_layer = getattr(model, norm)(model(**inputs, output_hidden_states=True).hidden_states[1])
    found = embed(tmp_path, image, pooling="last4").features[:, :16]
    np.testing.assert_allclose(found, first_layer[:, -16:].mean(1), atol=1e-4)


def test_a_timm_models_attention_pool_is_its_own_vector(tmp_path):
    import timm
    from timm.models._hub import save_for_hf

    arguments = {"depth": 1, "embed_dim": 48, "num_heads": 2}
    model = timm.create_model("vit_base_patch16_siglip_224", **arguments).eval()
    save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    encoder, _ = SavedModel.find(tmp_path).load_whole()
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(encoder(pixels, encoder.backbone.own_pooling), model(pixels), atol=1e-4, rtol=0)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".safetensors", ".parquet"])
def test_a_query_is_read_by_the_gallerys_spec_or_refused(suffix, finished_run, photos, tmp_path):
    gallery, query = tmp_path / f"features{suffix}", next(photos.glob("*/*"))
    embed(finished_run, photos, gallery, bands=[3, 2, 1], image_size=24, pooling="last4")
    [best] = search(finished_run, gallery, like=query, top=1)
    assert best.id.endswith(query.name) and best.similarity == pytest.approx(1, abs=1e-5)
    with pytest.raises(UsageError, match="another pooling"):
        search(finished_run, gallery, like=query, pooling="mean")
    save_parent(tmp_path / "other", "vit")
    with pytest.raises(UsageError, match="was not made by"):
        search(tmp_path / "other", gallery, like=query)


def test_queries_of_one_name_in_two_folders_are_told_apart(finished_run, photos, tmp_path):
    write_pictures(tmp_path, ["a/x.png", "b/x.png"])
    matches = search(finished_run, photos, like=[tmp_path / "a", tmp_path / "b"], top=1)
    assert [match.query for match in matches] == [str(tmp_path / "a/x.png"), str(tmp_path / "b/x.png")]


@pytest.mark.parametrize("flag", [["--pooling", "dense"], ["--image_size", 32], ["--clips", 2]])
def test_text_takes_no_flags_of_images(flag, tmp_path):
    done = run_command("embed", "unused", "--text", "a cat", "--out", tmp_path / "a.npy", *flag)
    assert done.returncode == 2 and f"{flag[0]} is for images and videos" in done.stderr
