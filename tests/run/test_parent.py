import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageClassification, AutoModelForVideoClassification

from hf_jepa import JepaEncoder, JepaVideoEncoder, embed
from hf_jepa.cli import main
from hf_jepa.pretrained.parent import Parent
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.backbones.makers import PIXELS, save_parent, starting_from
from tests.helpers import (
    ROOT,
    assert_same_run,
    assert_same_weights,
    losses,
    run_command,
    tiny_flags,
    train_tiny,
)

VIDEO = {"objective.name": "vjepa"}


def refusal(data, tmp_path, settings, capsys):
    assert main(["train", *tiny_flags(data, tmp_path / "out", settings)]) == 2
    assert not (tmp_path / "out").exists()
    return capsys.readouterr().err


def loaded_cleanly(folder):
    model, report = AutoModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("size", [16, 24])
@pytest.mark.parametrize("kind", ["ijepa", "vit", "dinov2"])
def test_an_image_model_comes_out_as_it_went_in(kind, size, photos, tmp_path):
    parent = save_parent(tmp_path / "parent", kind)
    out = train_tiny(photos, tmp_path / "out", starting_from(tmp_path / "parent", {"model.image_size": size}))
    child, images = loaded_cleanly(out), torch.randn(2, 3, size, size)
    assert type(child) is type(parent)
    expected = parent(images, **({} if kind == "dinov2" else {"interpolate_pos_encoding": True})).last_hidden_state
    torch.testing.assert_close(child(images).last_hidden_state, expected, atol=1e-5, rtol=0)
    assert json.loads((out / "preprocessor_config.json").read_text())["image_mean"] == PIXELS["image_mean"]
    assert embed(out, photos, pooling="dense", image_size=8).features.shape == (20, 2, 2, 16)


@pytest.mark.parametrize("kind", ["ijepa", "vit", "dinov2"])
def test_an_image_model_starts_a_video_model_with_its_own_features(kind, videos, tmp_path):
    parent = save_parent(tmp_path / "parent", kind)
    out = train_tiny(videos, tmp_path / "out", starting_from(tmp_path / "parent", VIDEO | {"model.num_frames": 6}))
    images = torch.randn(2, 3, 16, 16)
    features = JepaVideoEncoder.from_pretrained(out)(images[:, None].expand(-1, 6, -1, -1, -1)).last_hidden_state
    torch.testing.assert_close(features, parent(images).last_hidden_state[:, -16:].repeat(1, 3, 1), atol=1e-4, rtol=0)
    train_tiny(videos, tmp_path / "longer", starting_from(out, VIDEO | {"model.num_frames": 8, "max_steps": 2}))


def test_the_training_encoder_has_dinov2s_features(tmp_path):
    parent, images = save_parent(tmp_path, "dinov2"), torch.randn(2, 3, 24, 24)
    ours = Parent.open(str(tmp_path)).encoder
    torch.testing.assert_close(ours(images).last_hidden_state, parent(images).last_hidden_state[:, 1:])
    assert ours(images, keep=torch.tensor([[0, 35], [3, 4]])).last_hidden_state.shape == (2, 2, 16)


def test_a_video_model_comes_out_as_it_went_in(videos, tmp_path, capsys):
    save_parent(tmp_path / "parent", "vjepa2")
    out = train_tiny(videos, tmp_path / "out", starting_from(tmp_path / "parent", VIDEO | {"model.image_size": 24}))
    assert "with its predictor" in capsys.readouterr().out
    assert_same_weights(tmp_path / "parent", out)
    assert loaded_cleanly(out).config.crop_size == 24


def test_the_stock_predictor_gets_the_mask_token_that_was_trained(videos, tmp_path):
    save_parent(tmp_path / "parent", "vjepa2")
    out = train_tiny(videos, tmp_path / "out", starting_from(tmp_path / "parent", VIDEO | {"max_steps": 2}))
    trained = load_file(out / "checkpoint-2/weights.safetensors")["predictor.mask_tokens"][0]
    assert torch.equal(loaded_cleanly(out).predictor.embeddings.mask_tokens[1], trained)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        VIDEO,
        VIDEO | {"model.positions": "sincos", "objective.masks": "blocks", "objective.mask_token_per_group": True},
        VIDEO | {"model.positions": "paired_rope"},
        VIDEO | {"model.factorized": True},
    ],
)
def test_our_exports_go_on_with_their_predictors(settings, photos, videos, tmp_path):
    data, name = videos if settings else photos, {"objective.name": settings.get("objective.name")}
    first = train_tiny(data, tmp_path / "first", settings)
    same = train_tiny(data, tmp_path / "same", starting_from(first, name))
    assert_same_weights(first, same)
    if (first / "predictor").exists():
        assert_same_weights(first / "predictor", same / "predictor")
    larger = name | {"model.image_size": 24, "model.num_frames": 4 if settings else None, "max_steps": 2}
    assert len(losses(train_tiny(data, tmp_path / "larger", starting_from(first, larger)))) == 2


def test_a_new_predictor_warms_up_before_the_encoder_moves(photos, tmp_path, capsys):
    save_parent(tmp_path / "parent", "ijepa")
    out = train_tiny(
        photos, tmp_path / "out", starting_from(tmp_path / "parent", {"max_steps": 10, "milestone_steps": 1})
    )
    assert "has no predictor" in (plan := capsys.readouterr().out) and "alone for the first 2 steps" in plan
    start = JepaEncoder.from_pretrained(tmp_path / "parent").state_dict()
    first, second, third = (load_file(out / f"checkpoint-{step}/weights.safetensors") for step in (1, 2, 3))
    for name, tensor in start.items():
        assert torch.equal(second[f"encoder.{name}"], tensor) and torch.equal(second[f"target_encoder.{name}"], tensor)
    assert not torch.equal(first["predictor.mask_token"], second["predictor.mask_token"])
    assert not torch.equal(third["encoder.layernorm.bias"], start["layernorm.bias"])


def test_a_longer_run_does_not_freeze_the_encoder_again(photos, tmp_path):
    save_parent(tmp_path / "parent", "vit")
    train_tiny(photos, out := tmp_path / "out", starting_from(tmp_path / "parent", {"max_steps": 2}))
    train_tiny(
        photos, out, starting_from(None, {"max_steps": 20, "milestone_steps": 1, "resume_from_checkpoint": "auto"})
    )
    before, after = (load_file(out / f"checkpoint-{step}/weights.safetensors") for step in (3, 4))
    assert not torch.equal(before["encoder.layernorm.bias"], after["encoder.layernorm.bias"])


def test_a_licence_outlives_generations(photos, tmp_path, capsys):
    save_parent(tmp_path / "parent", "ijepa")
    (tmp_path / "parent/README.md").write_text("---\nlicense: other\nlicense_name: strict-1\n---\n")
    heir = train_tiny(photos, tmp_path / "heir", starting_from(tmp_path / "parent"))
    assert ModelCard.load(heir / "README.md").data.license_name == "strict-1"
    assert "cannot lift" not in capsys.readouterr().out
    child = train_tiny(photos, tmp_path / "child", starting_from(heir, {"hub_license": "mit"}))
    grandchild = train_tiny(photos, tmp_path / "grandchild", starting_from(child))
    assert "terms of `mit` and `strict-1`" in (grandchild / "README.md").read_text()
    assert capsys.readouterr().out.count("terms of strict-1") == 2


@pytest.mark.parametrize(
    ("recipe", "kind"), [("ijepa/continue", "ijepa"), ("vjepa/continue", "vjepa2"), ("vjepa/cooldown_v2", "vjepa2")]
)
def test_the_recipes_fit_their_parents(recipe, kind, photos, videos, tmp_path):
    save_parent(tmp_path / "parent", kind)
    settings = starting_from(tmp_path / "parent", {"config": ROOT / f"recipes/{recipe}.yaml", "max_steps": 1})
    settings["objective.name"] = None  # The recipe has it.
    assert len(losses(train_tiny(photos if kind == "ijepa" else videos, tmp_path / "out", settings))) == 1


def test_the_parent_is_not_called_untrained(photos, tmp_path):
    save_parent(tmp_path / "parent", "vit")
    out = train_tiny(photos, tmp_path / "out", starting_from(tmp_path / "parent"))
    results = json.loads((out / "results.json").read_text())
    assert list(results["baselines"]) == ["start", "untrained", "pixels"]
    assert results["baselines"]["start"]["linear"] == results["linear"]


@pytest.mark.parametrize(
    ("kind", "auto_class", "left_out"),
    [
        ("vit", AutoModelForImageClassification, "classifier"),
        ("vjepa2", AutoModelForVideoClassification, "pooler, classifier"),
    ],
)
def test_heads_are_left_out_by_name(kind, auto_class, left_out, videos, tmp_path, capsys):
    save_parent(tmp_path / "parent", kind, auto_class)
    train_tiny(videos, tmp_path / "out", starting_from(tmp_path / "parent", VIDEO))
    assert f"left out: {left_out};" in capsys.readouterr().out


@pytest.mark.parametrize("prefix", ["encoder", "predictor"])
def test_every_fault_in_the_weights_is_listed(prefix, videos, tmp_path, capsys):
    save_parent(tmp_path / "parent", "vjepa2")
    tensors, block = load_file(path := tmp_path / "parent/model.safetensors"), f"{prefix}.layer.0"
    tensors[f"{block}.extra"] = tensors.pop(f"{block}.attention.key.bias")
    tensors[f"{block}.norm1.bias"] = torch.zeros(3)
    tensors[f"{block}.norm2.bias"][0] = torch.nan
    save_file(tensors, path)
    message = refusal(videos, tmp_path, starting_from(tmp_path / "parent", VIDEO), capsys)
    assert f"Missing (1): {block}.attention.key.bias" in message and f"Unused (1): {block}.extra" in message
    assert f"{block}.norm1.bias is (3,)" in message and f"Not finite (1): {block}.norm2.bias" in message


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "message"),
    [
        ("ijepa", {}, {"model.hidden_size": 32}, "model.hidden_size is 32, and there 16"),
        ("ijepa", {}, {"model.image_size": 21}, "Try --model.image_size 20"),
        ("ijepa", {"num_channels": 1}, VIDEO, "Video has three channels"),
        ("ijepa", {}, {"model.size": "huge"}, "model.size is huge"),
        ("vjepa2", {}, {}, "--objective.name vjepa"),
        ("vjepa2", {}, VIDEO | {"objective.predictor_num_hidden_layers": 5}, "predictor_num_hidden_layers is 5"),
        ("dinov2", {"qkv_bias": False}, {}, "qkv_bias=False"),
        ("dinov3_vit", {"key_bias": True}, {}, "key_bias=True"),
        ("dinov3_vit", {}, VIDEO, "images only"),
        ("dinov2", {}, {"model.trainable_layers": 3}, "has 2"),
        ("dinov2", {}, {"model.trainable_layers": "some"}, "a number of blocks, or `all`"),
    ],
)
def test_what_cannot_fit_is_refused(kind, changes, settings, message, photos, videos, tmp_path, capsys):
    save_parent(tmp_path / "parent", kind, **changes)
    assert message in refusal(
        videos if message == "images only" else photos, tmp_path, starting_from(tmp_path / "parent", settings), capsys
    )


def test_a_resume_needs_no_parent_and_the_card_keeps_its_licence(photos, tmp_path):
    save_parent(parent := tmp_path / "secret-folder", "dinov2")
    (parent / "README.md").write_text("---\nlicense: cc-by-nc-4.0\nbase_model: org/elder\n---\n")
    whole = train_tiny(photos, tmp_path / "whole", starting_from(parent, {"max_steps": 4, "save_steps": 2}))
    again = {"config": whole / "recipe.yaml", "save_steps": None}
    assert_same_run(whole, train_tiny(photos, tmp_path / "again", starting_from(None, again | {"max_steps": 4})))
    shutil.rmtree(parent)
    resumed = starting_from(parent, {"max_steps": 4, "resume_from_checkpoint": whole / "checkpoint-2"})
    assert_same_run(whole, out := train_tiny(photos, tmp_path / "resumed", resumed))
    card = ModelCard.load(out / "README.md")
    assert (card.data.license, card.data.base_model) == ("cc-by-nc-4.0", "org/elder")
    assert "`Dinov2Model`" in card.text and "secret-folder" not in card.content


def test_going_on_from_the_hub(photos, hub, tmp_path):
    first = train_tiny(photos, tmp_path / "first", {"hub_license": "mit"})
    assert run_command("push", first, "org/first").returncode == 0
    done = run_command("train", *tiny_flags(photos, tmp_path / "out", starting_from("org/first")))
    assert done.returncode == 0, done.stderr
    assert_same_weights(first / "predictor", tmp_path / "out/predictor")
    card = ModelCard.load(tmp_path / "out/README.md").data
    assert (card.license, card.base_model) == ("mit", "org/first")
    assert read_recipe_file(tmp_path / "out/recipe.yaml")["objective.standardize_targets"] == "true"


@pytest.mark.parametrize("fault", ["hang", 503])
def test_a_hub_that_falters_is_asked_again(fault, finished_run, hub, monkeypatch):
    assert run_command("push", finished_run, name := f"org/falters-{fault}").returncode == 0
    monkeypatch.setenv("HF_JEPA_HUB_TIMEOUT", "2")
    hub.faults = {"config.json": [fault]}
    assert Parent.open(name).lineage.hub_id == name and hub.faults == {"config.json": []}
