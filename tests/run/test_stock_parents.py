"""Every family of stock parent goes in and comes out as itself."""

import json

import numpy as np
import pytest
import tifffile
import torch
import transformers
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification

from hf_jepa import embed
from hf_jepa.pretrained.parent import Parent
from tests.backbones.makers import PIXELS, adapting, save_parent, starting_from
from tests.helpers import picture, run_command, tiny_flags, train_tiny

PARENTS = {
    "ijepa": ("ijepa", {}),
    "vit": ("vit", {}),
    "dinov2": ("dinov2", {"image_size": 28}),
    "swiglu": ("dinov2", {"use_swiglu_ffn": True}),
    "registers": ("dinov2_with_registers", {"image_size": 28, "use_swiglu_ffn": True}),
    "dinov3": ("dinov3_vit", {}),
    "gated dinov3": ("dinov3_vit", {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 0}),
    "siglip tower": ("siglip_vision_model", {}),
    "siglip": ("siglip", {}),
    "clip tower": ("clip_vision_model", {}),
    "clip": ("clip", {}),
}
NEWER = ["swiglu", "registers", "dinov3", "gated dinov3", "siglip tower"]


@pytest.fixture
def parent(request, tmp_path):
    kind, changes = PARENTS[request.param]
    return save_parent(tmp_path / "parent", kind, **changes)


def loaded_cleanly(folder, auto_class=AutoModel):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def output_of(folder, image):
    model = loaded_cleanly(folder)
    return getattr(model, "vision_model", model)(
        **AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    )


def snippet_result(folder, name="vector"):
    code = ModelCard.load(folder / "README.md").text.split("```python\n")[1].split("```")[0]
    exec(code.replace('"path/to/this/folder"', repr(str(folder))), namespace := {})
    return torch.as_tensor(namespace[name]).detach()


@pytest.mark.parametrize("parent", PARENTS, indirect=True)
def test_zero_steps_give_the_parent(parent, photos, tmp_path):
    out = train_tiny(photos, tmp_path / "out", adapting(tmp_path / "parent", {"max_steps": 0}))
    assert type(loaded_cleanly(out)) is type(parent)
    torch.testing.assert_close(loaded_cleanly(out).state_dict(), parent.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(output_of(out, picture(0)), output_of(tmp_path / "parent", picture(0)), atol=0, rtol=0)


@pytest.mark.parametrize("size", [12, 16])
@pytest.mark.parametrize("parent", PARENTS, indirect=True)
def test_the_card_and_embed_give_the_features_that_were_trained(parent, size, photos, tmp_path, monkeypatch):
    from hf_jepa.run.monitor import Monitor

    scored, outcome = [], Monitor.outcome

    def noting_features(monitor):
        view = monitor.context.reader.read_view(monitor.data.train.item(0))
        scored.append(monitor.context.subject(monitor.models()[""]).encode(view[None], monitor.context.pooling)[0])
        return outcome(monitor)

    monkeypatch.setattr(Monitor, "outcome", noting_features)
    out = train_tiny(photos, tmp_path / "out", adapting(tmp_path / "parent", {"model.image_size": size}))
    assert type(loaded_cleanly(out)) is type(parent)
    embedded = embed(out, photos)
    torch.testing.assert_close(torch.from_numpy(embedded.features[0]), scored[0], atol=1e-4, rtol=0)
    monkeypatch.chdir(tmp_path)
    Image.open(photos / embedded.ids[0]).save("photo.jpg", format="PNG")
    torch.testing.assert_close(snippet_result(out), scored[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("parent", NEWER, indirect=True)
def test_other_objectives_train_the_newer_families(parent, photos, tmp_path):
    images, ours = torch.randn(2, 3, 16, 16), Parent.open(str(tmp_path / "parent")).encoder
    torch.testing.assert_close(
        ours(images).last_hidden_state, parent(images).last_hidden_state[:, -16:], atol=1e-5, rtol=0
    )
    same = train_tiny(photos, tmp_path / "same", starting_from(tmp_path / "parent"))
    torch.testing.assert_close(loaded_cleanly(same)(images), parent(images), atol=1e-5, rtol=0)

    settings = {"objective.name": "lejepa", "max_steps": 2, "learning_rate": 0.05}
    trained = train_tiny(photos, tmp_path / "trained", starting_from(tmp_path / "parent", settings))
    weights = load_file(trained / "checkpoint-2/weights.safetensors")
    ours = Parent.open(str(same)).encoder
    ours.load_state_dict({name: weights[f"encoder.{name}"] for name in ours.state_dict()})
    stock = loaded_cleanly(trained)(images).last_hidden_state[:, -16:]
    torch.testing.assert_close(stock, ours(images).last_hidden_state, atol=1e-4, rtol=0)


@pytest.mark.parametrize("parent", ["registers", "dinov3", "siglip"], indirect=True)
def test_the_newer_families_classify(parent, photos, tmp_path):
    settings = {"objective.name": "classify", "max_steps": 2}
    out = train_tiny(photos, tmp_path / "out", starting_from(tmp_path / "parent", settings))
    model, report = AutoModelForImageClassification.from_pretrained(
        out, output_loading_info=True, trust_remote_code=True
    )
    assert not any(report.values()) and model(torch.randn(1, 3, 16, 16)).logits.abs().sum() > 0
    assert embed(out, photos).features.shape == (20, 16)


@pytest.mark.parametrize("objective", [None, "ijepa", "lejepa"])
@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessor(size=16, **PIXELS),
        transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16, **PIXELS),
    ],
    ids=["squashed", "cropped"],
)
def test_the_parents_resize_rule_is_kept(processor, objective, photos, tmp_path):
    save_parent(parent := tmp_path / "parent", "vit")
    processor.save_pretrained(parent)
    out = train_tiny(photos, tmp_path / "out", starting_from(parent, {"objective.name": objective}))
    for image in (picture(0, 40, 21), picture(1, 19, 30)):
        torch.testing.assert_close(output_of(out, image).last_hidden_state, output_of(parent, image).last_hidden_state)
    np.testing.assert_allclose(
        embed(out, photos, pooling="cls").features, embed(parent, photos, pooling="cls").features, atol=1e-4
    )


def test_a_resumed_run_keeps_the_resize_rule_without_its_parent(photos, tmp_path):
    save_parent(tmp_path / "parent", "vit")
    whole = train_tiny(
        photos, tmp_path / "whole", starting_from(tmp_path / "parent", {"max_steps": 2, "save_steps": 1})
    )
    (tmp_path / "parent").rename(tmp_path / "gone")
    settings = {"max_steps": 2, "resume_from_checkpoint": whole / "checkpoint-1"}
    resumed = train_tiny(photos, tmp_path / "resumed", starting_from(None, settings))
    assert json.loads((resumed / "preprocessor_config.json").read_text())["size"] == {"height": 16, "width": 16}


@pytest.fixture
def scenes(tmp_path):
    """Thirteen bands of 16 bits. Only band 8 tells the two classes apart."""
    for number in range(40):
        # Both classes get the same noise, so that the other bands cannot tell them apart by luck.
        bands = np.random.default_rng(number // 2).integers(0, 3000, (13, 16, 16), dtype=np.uint16)
        bands[7] += np.uint16(3000 * (number % 2))
        (folder := tmp_path / "scenes" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{number:02}.tif", bands, photometric="minisblack")
    return tmp_path / "scenes"


@pytest.mark.parametrize("bands", [None, [4, 3, 2], [4, 3, 2, 8], [8, 1], [8]])
def test_an_rgb_parent_starts_by_seeing_the_rgb_bands_or_grey(bands, scenes, tmp_path, monkeypatch):
    parent = save_parent(tmp_path / "parent", "dinov2")
    settings = {"max_steps": 0, "data.bands": bands and " ".join(map(str, bands))}
    out = train_tiny(scenes, tmp_path / "out", adapting(tmp_path / "parent", settings))
    stored, processor = tifffile.imread(scenes / "a/00.tif"), AutoImageProcessor.from_pretrained(out)
    chosen = torch.from_numpy(stored[[band - 1 for band in bands or range(1, 14)]] / 65535).float()
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (processor.image_mean, processor.image_std))
    assert float(mean[0]) == pytest.approx((3000 if bands and bands[0] == 8 else 1500) / 65535, rel=0.05)
    standard = (chosen - mean) / std
    rgb = standard[:3] if bands and len(bands) > 2 else standard.mean(0).expand(3, -1, -1)
    expected = parent(rgb[None]).last_hidden_state[0, 0].detach()
    torch.testing.assert_close(torch.from_numpy(embed(out, scenes).features[0]), expected, atol=1e-4, rtol=0)

    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("image.tif", stored.transpose(1, 2, 0), photometric="minisblack", planarconfig="contig")
    torch.testing.assert_close(snippet_result(out), expected, atol=1e-4, rtol=0)
    results = json.loads((out / "results.json").read_text())
    assert results["baselines"]["models"][str(tmp_path / "parent")]["knn"] >= results["knn"]


def test_a_band_that_the_parent_cannot_see_is_learned(scenes, tmp_path):
    save_parent(tmp_path / "parent", "dinov2")
    settings = {"data.bands": "4 3 2 8", "max_steps": 80, "learning_rate": 0.01}
    results = json.loads(
        (train_tiny(scenes, tmp_path / "out", adapting(tmp_path / "parent", settings)) / "results.json").read_text()
    )
    assert results["baselines"]["start"]["linear"] < 0.75 and results["linear"] > 0.9


@pytest.mark.parametrize(
    ("bands", "message"),
    [("4 3 20", "13 channels, where data.bands names channel 20"), ("2 2", "twice"), ("0", "greater")],
)
def test_bands_that_cannot_be_read_are_refused(bands, message, scenes, tmp_path):
    save_parent(tmp_path / "parent", "dinov2")
    done = run_command(
        "train", *tiny_flags(scenes, tmp_path / "out", adapting(tmp_path / "parent", {"data.bands": bands}))
    )
    assert done.returncode == 2 and message in done.stderr


def test_cached_images_are_kept_apart_by_their_bands(scenes, tmp_path):
    for name, bands in {"first": "1 2", "second": "8 2"}.items():
        train_tiny(scenes, tmp_path / name, {"data.bands": bands, "data.cache_dir": tmp_path / "cache", "max_steps": 1})
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 80
