"""ResNet, ConvNeXt and timm encoders: training them, starting from them, and what their exports give."""

import json
import re
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from hf_jepa import embed, evaluate
from hf_jepa.backbones.architectures import backbone_class
from hf_jepa.backbones.settings import ModelSettings
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.backbones.makers import STOCK, save_convnet, save_timm, starting_from
from tests.helpers import assert_same_run, assert_same_weights, losses, run_command, tiny_flags, train_tiny
from tests.processes import DDP, FSDP2, launch_forked

LEJEPA = {"objective.name": "lejepa", "save_steps": 2}
CLASSIFY = {"objective.name": "classify", "data.holdout": 0.25}


@pytest.fixture(scope="module", params=STOCK)
def trained(request, photos, tmp_path_factory):
    settings = STOCK[request.param] | LEJEPA
    return train_tiny(photos, tmp_path_factory.mktemp("stock") / "run", settings), settings


def pixels_of(folder, path):
    return transformers.AutoImageProcessor.from_pretrained(folder)(Image.open(path), return_tensors="pt")


def test_the_cards_code_gives_the_scored_features(trained, photos, monkeypatch, tmp_path):
    run, _ = trained
    ours = embed(run, photos)
    (tmp_path / "photo.jpg").symlink_to(photos / ours.ids[0])
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("path/to/this/folder", str(run)), names := {})
    assert type(names["encoder"]).__module__.startswith("transformers.")
    np.testing.assert_allclose(names["vector"].detach(), ours.features[0], atol=1e-4)


def test_it_resumes_and_its_recipe_repeats_it(trained, photos, tmp_path):
    run, settings = trained
    resumed = train_tiny(photos, tmp_path / "resumed", settings | {"resume_from_checkpoint": run / "checkpoint-2"})
    assert_same_run(run, resumed)
    assert "auto" not in read_recipe_file(run / "recipe.yaml").values()
    assert run_command("train", "--config", run / "recipe.yaml", "--output_dir", tmp_path / "again").returncode == 0
    assert_same_run(run, tmp_path / "again")


def test_it_serves_the_commands(trained, photos, tmp_path):
    run, _ = trained
    assert set(evaluate(run, photos, holdout=0.25)["baselines"]) == {"untrained", "pixels"}
    assert run_command("show", run, photos / "cat/0.png", "--out", tmp_path / "shown.png").returncode == 0


def test_it_is_a_parent_and_can_be_fine_tuned(trained, photos, tmp_path):
    run, _ = trained
    assert_same_weights(run, train_tiny(photos, tmp_path / "same", starting_from(run, {"objective.name": None})))
    tuned = train_tiny(photos, tmp_path / "tuned", starting_from(run, CLASSIFY | {"max_steps": 2}))
    stock, report = transformers.AutoModelForImageClassification.from_pretrained(tuned, output_loading_info=True)
    assert not any(report.values()) and stock.config.id2label == {0: "cat", 1: "dog"}
    assert stock(**pixels_of(tuned, photos / "cat/0.png")).logits.abs().min() > 0
    assert embed(tuned, photos).features.shape == embed(run, photos).features.shape


@pytest.mark.parametrize("objective", [LEJEPA, CLASSIFY])
@pytest.mark.parametrize("name", ["timm", "timm_vit"])
def test_timm_loads_the_export(name, objective, photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", STOCK[name] | objective)
    theirs = timm.create_model(f"local-dir:{run}", pretrained=True).eval()
    torch.testing.assert_close(theirs.state_dict(), load_file(run / "model.safetensors"), atol=0, rtol=0)
    picture = Image.open(photos / "cat/0.png")
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(picture.crop((0, 0, 20, 20)))
    picture.crop((0, 0, 20, 20)).save(tmp_path / "square.png")
    torch.testing.assert_close(pixels, pixels_of(run, tmp_path / "square.png").pixel_values[0], atol=0.05, rtol=0)


@pytest.mark.parametrize("kind", ["resnet", "convnext", "timm"])
def test_zero_steps_give_a_downloaded_classifiers_features(kind, photos, tmp_path):
    parent = save_timm(tmp_path / "parent") if kind == "timm" else save_convnet(tmp_path / "parent", kind)
    theirs = embed(tmp_path / "parent", photos)
    run = train_tiny(photos, tmp_path / "run", starting_from(tmp_path / "parent", {"objective.name": None}))
    np.testing.assert_allclose(embed(run, photos).features, theirs.features, atol=1e-5)

    pixels = pixels_of(run, photos / theirs.ids[0]).pixel_values
    with torch.no_grad():
        grid = parent.forward_features(pixels) if kind == "timm" else parent.base_model(pixels).last_hidden_state
    np.testing.assert_allclose(grid.mean((2, 3))[0], theirs.features[0], atol=1e-4)


@pytest.mark.parametrize("kind", ["resnet", "timm"])
def test_frozen_stages_keep_their_weights_and_statistics(kind, photos, tmp_path):
    save_timm(tmp_path / "parent") if kind == "timm" else save_convnet(tmp_path / "parent", kind)
    settings = starting_from(tmp_path / "parent", LEJEPA)
    before = load_file(train_tiny(photos, tmp_path / "start", settings) / "model.safetensors")
    run = train_tiny(photos, tmp_path / "run", settings | {"max_steps": 3, "model.trainable_layers": 1})
    after = load_file(run / "model.safetensors")
    last_block = "layer4.0." if kind == "timm" else "encoder.stages.1."
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if name.startswith(last_block)}


@pytest.mark.parametrize("kind", ["resnet", "timm"])
def test_an_rgb_parent_takes_other_bands(kind, tmp_path):
    import tifffile

    save_timm(tmp_path / "parent") if kind == "timm" else save_convnet(tmp_path / "parent", kind)
    (tmp_path / "scans").mkdir()
    for number, scan in enumerate(np.random.default_rng(0).integers(0, 4000, (12, 32, 32, 5), dtype=np.uint16)):
        tifffile.imwrite(tmp_path / f"scans/{number}.tif", scan, photometric="minisblack", planarconfig="contig")
    run = train_tiny(
        tmp_path / "scans", tmp_path / "run", starting_from(tmp_path / "parent", LEJEPA | {"max_steps": 2})
    )
    assert len(embed(run, tmp_path / "scans").features) == 12
    assert transformers.AutoModel.from_pretrained(run)(torch.zeros(1, 5, 32, 32)).last_hidden_state.ndim == 4


@pytest.mark.parametrize(
    ("name", "launch", "script"),
    [("timm", DDP, ()), ("timm", FSDP2, ("tests/fsdp2_on_cpu.py",)), ("convnext", DDP, ())],
)
def test_two_processes_equal_one(name, launch, script, photos, tmp_path):
    settings = STOCK[name] | LEJEPA | {"optim": "adamw", "learning_rate": 1e-5, "adam_epsilon": 1e-4}
    one = train_tiny(photos, tmp_path / "one", settings)
    halves = settings | {"per_device_train_batch_size": 4, "gradient_checkpointing": True}
    launch_forked(launch, tiny_flags(photos, tmp_path / "two", halves), tmp_path, *script)
    assert losses(tmp_path / "two") == pytest.approx(losses(one), abs=1e-4)
    assert_same_weights(one, tmp_path / "two", 1e-4)


@pytest.mark.parametrize(
    ("name", "size", "parameters"),
    [("resnet", "tiny", 11_176_512), ("resnet", "base", 23_508_032), ("convnext", "tiny", 27_820_128)],
)
def test_presets_are_the_published_networks(name, size, parameters):
    model = ModelSettings(architecture=name, size=size)
    backbone_class(model).choose_shape(model, 224, has_gpu=False)
    assert sum(weight.numel() for weight in backbone_class(model).sketch(model).model.parameters()) == parameters


def test_a_class_token_that_timm_does_not_declare_is_no_patch():
    settings = ModelSettings(architecture="timm/coat_lite_tiny", image_size=64)
    assert backbone_class(settings).sketch(settings).leading_tokens == 1


def test_a_given_config_is_the_whole_shape(photos, tmp_path):
    shape = {"embedding_size": 4, "hidden_sizes": [4, 12], "depths": [2, 1], "layer_type": "basic"}
    given = {"model.backbone_config": json.dumps(shape), "model.hidden_size": None, "model.num_hidden_layers": None}
    run = train_tiny(photos, tmp_path / "run", STOCK["resnet"] | LEJEPA | given)
    assert shape.items() <= json.loads((run / "config.json").read_text()).items()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("resnet", {"objective.name": "ijepa"}, "Use --objective.name lejepa, adapt, distill or classify"),
        ("timm", {"objective.name": "slots"}, "needs a vision transformer"),
        ("resnet", {"objective.patch_dropout": 0.5}, "cannot drop patches"),
        ("resnet", {"model.whiten_features": True}, "model.whiten_features cannot go with"),
        ("resnet", {"model.num_attention_heads": 2}, "is for our vision transformer"),
        ("resnet", {"model.patch_size": 6}, "one of [4, 8, 16, 32]"),
        ("resnet", {"model.num_hidden_layers": 1}, "needs 2 blocks"),
        ("resnet", {"model.num_hidden_layers": 5000}, "may have 1,000 blocks"),
        ("resnet", {"model.drop_path_rate": 0.1}, "no stochastic depth"),
        ("resnet", {"model.backbone_config": '{"depth": [1]}'}, "Did you mean depths?"),
        ("resnet", {"model.backbone_config": '{"depths": [1]}'}, "a width and at least one block for each stage"),
        ("resnet", {"model.backbone_config": "[1"}, "give JSON"),
        ("convnext", {"model.backbone_config": "{}", "model.image_size": 32}, "model.hidden_size is 16, and this"),
        ("resnet", CLASSIFY | {"objective.pre_logits": True}, "pre_logits cannot go with"),
        ("timm", {"model.architecture": "timm/resnett18"}, "Did you mean resnet18?"),
        ("timm", {"model.architecture": "timm/resnet18.a1_in1k"}, "give it as model.init_from"),
        ("timm", {"model.architecture": "resnett"}, "Did you mean resnet?"),
        ("timm", {"model.architecture": "timm/inception_v3"}, "Try another model.image_size"),
        ("timm", {"model.size": "nano"}, "Leave model.size out"),
        ("timm", {"model.image_size": 16}, "must be at least 32"),
        ("timm", {"model.backbone_config": '{"checkpoint_path": "/a/b"}'}, "takes numbers, words and lists"),
        ("timm_vit", {"objective.num_local_views": 1}, "takes one size of image"),
        ("resnet", {"model.architecture": "jepa", "model.backbone_config": '{"depths": [1]}'}, "is for model.arch"),
    ],
)
def test_refusals(name, settings, message, photos, tmp_path):
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", STOCK[name] | LEJEPA | settings))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_timm_family_without_stages_is_refused(photos, tmp_path, monkeypatch):
    monkeypatch.delattr(timm.models.EfficientNet, "group_matcher")  # Which families lack it depends on the version.
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", STOCK["timm"] | LEJEPA))
    assert done.returncode == 2
    assert "timm does not list the stages of test_efficientnet" in done.stderr


def test_without_timm_the_message_names_the_extra(photos, tmp_path, monkeypatch):
    save_timm(tmp_path / "parent")
    monkeypatch.setitem(sys.modules, "timm", None)
    for words in (
        ["embed", tmp_path / "parent", photos, "--out", tmp_path / "features.npy"],
        ["train", *tiny_flags(photos, tmp_path / "run", STOCK["timm"] | LEJEPA)],
    ):
        assert "pip install timm" in run_command(*words).stderr
