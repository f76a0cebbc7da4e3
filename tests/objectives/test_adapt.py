import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import ViTImageProcessor

from hf_jepa import Recipe, embed, evaluate
from hf_jepa.backbones.vit.backbone import Vit
from hf_jepa.evaluation import parent_trial
from hf_jepa.evaluation.baselines import Variant
from hf_jepa.evaluation.parent_trial import Spread
from hf_jepa.objectives.adapt import rules
from hf_jepa.objectives.adapt.guard import best_ahead
from hf_jepa.objectives.adapt.objective import SharedFeatures
from hf_jepa.objectives.adapt.vit import Stages
from hf_jepa.pretrained.parent import Parent
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.backbones.makers import adapting, save_parent, starting_from
from tests.helpers import (
    assert_same_run,
    assert_same_weights,
    losses,
    picture,
    run_command,
    tiny_flags,
    train_tiny,
    write_pictures,
    write_stripes,
)

DEEP = {"num_hidden_layers": 4}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    save_parent(folder := tmp_path_factory.mktemp("parent"), "dinov2", **DEEP)
    return folder


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("unlabelled"), [f"{number}.png" for number in range(20)])


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def recipe_of(folder):
    return Recipe.from_layers(read_recipe_file(folder / "recipe.yaml"))


def changed_tensors(parent, child):
    before, after = (load_file(folder / "model.safetensors") for folder in (parent, child))
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("layers", [0, 1, 3])
@pytest.mark.parametrize("objective", [None, "ijepa", "lejepa"])
def test_frozen_tensors_do_not_change_and_have_no_optimiser_state(objective, layers, parent, unlabelled, tmp_path):
    settings = {"objective.name": objective, "model.trainable_layers": layers, "max_steps": 4, "weight_decay": 0.5}
    out = train_tiny(
        unlabelled, tmp_path, starting_from(parent, settings | {"learning_rate": 0.01, "ema_momentum": 0.5})
    )
    trained = ("layernorm.", *(f"encoder.layer.{number}." for number in range(4 - layers, 4)))
    changed = changed_tensors(parent, out) - ({"embeddings.mask_token"} if objective else set())  # They drop it.
    assert all(name.startswith(trained) for name in changed)
    assert all(any(name.startswith(part) for name in changed) for part in trained)
    states = [name for name in load_file(out / "checkpoint-4/optimizer.safetensors") if name.startswith("encoder.")]
    blocks = {int(name.split(".")[2]) for name in states if ".layers." in name}
    assert blocks == set(range(4 - layers, 4)) and not any("embeddings" in name for name in states)


def test_a_stem_of_small_weights_learns_far_more_slowly_than_the_blocks(unlabelled, tmp_path):
    model = save_parent(parent := tmp_path / "parent", "dinov2")
    model.embeddings.patch_embeddings.projection.weight.data *= 0.005
    model.save_pretrained(parent)
    settings = {"model.trainable_layers": "all", "learning_rate": 0.01}
    out = train_tiny(unlabelled, tmp_path / "out", adapting(parent, settings))
    before, after = (load_file(folder / "model.safetensors") for folder in (parent, out))
    names = "embeddings.patch_embeddings.projection.weight", "encoder.layer.0.mlp.fc1.weight"
    stem, block = ((after[name] - before[name]).abs().mean() for name in names)
    assert 0 < stem < block / 100


def test_an_average_shares_the_frozen_weights(parent, unlabelled, tmp_path, monkeypatch):
    from hf_jepa.training.loop import TrainingLoop

    trainers, train = [], TrainingLoop.train
    monkeypatch.setattr(TrainingLoop, "train", lambda trainer: (trainers.append(trainer), train(trainer)))
    train_tiny(unlabelled, tmp_path, starting_from(parent, {"model.trainable_layers": 1, "max_steps": 1}))
    [(encoder, average)] = trainers[0].objective.ema_pairs()
    for weight, copied in zip(encoder.parameters(), average.parameters(), strict=True):
        assert (weight.data_ptr() == copied.data_ptr()) != weight.requires_grad


@pytest.mark.parametrize("layers", [0, 2, "all"])
def test_a_cached_run_equals_an_uncached_one_on_the_same_views(layers, parent, unlabelled, tmp_path, capsys):
    settings = {"model.trainable_layers": layers, "objective.num_images": 12, "objective.num_views": 3, "max_steps": 6}
    settings |= {"objective.patch_dropout": 0.5, "adam_epsilon": 1e-5, "model.drop_path_rate": 0.2}
    cached = train_tiny(unlabelled, tmp_path / "cached", adapting(parent, settings))
    assert ("the fixed views" if layers == "all" else "the frozen blocks' output") in capsys.readouterr().out
    uncached = train_tiny(unlabelled, tmp_path / "uncached", adapting(parent, settings | {"objective.cache_gb": 0}))
    assert "GB in memory" not in capsys.readouterr().out
    assert losses(cached) == pytest.approx(losses(uncached), abs=1e-4) and changed_tensors(parent, cached)
    assert_same_weights(cached, uncached, 1e-4)


@pytest.mark.parametrize("settings", [{}, {"objective.num_images": 0}], ids=["cached", "new views"])
def test_the_recipe_repeats_a_run_and_a_resume_needs_no_parent(settings, photos, tmp_path):
    save_parent(parent := tmp_path / "parent", "siglip")
    whole = train_tiny(photos, tmp_path / "whole", adapting(parent, settings | {"save_steps": 2}))
    assert_same_run(whole, train_tiny(photos, tmp_path / "again", adapting(None, {"config": whole / "recipe.yaml"})))
    shutil.rmtree(parent)
    resumed = adapting(None, {"resume_from_checkpoint": whole / "checkpoint-2"})
    assert_same_run(whole, out := train_tiny(photos, tmp_path / "resumed", resumed))
    assert results_of(out)["baselines"] == results_of(whole)["baselines"]


def test_a_resume_keeps_the_depths_that_its_run_began_with(parent, unlabelled, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rules, "DEPTHS", (0.5,))
        whole = train_tiny(unlabelled, tmp_path / "whole", adapting(parent, {"save_steps": 2}))
    resumed = adapting(None, {"resume_from_checkpoint": whole / "checkpoint-2"})
    assert_same_run(whole, train_tiny(unlabelled, tmp_path / "resumed", resumed))


def test_unreadable_images_are_named_and_replaced(parent, unlabelled, tmp_path):
    shutil.copytree(unlabelled, tmp_path / "data")
    (tmp_path / "data/3.png").write_bytes((unlabelled / "3.png").read_bytes()[:80])
    out = train_tiny(tmp_path / "data", tmp_path / "out", adapting(parent))
    assert "3.png" in (out / "unreadable.txt").read_text() and len(losses(out)) == 4


def test_unreadable_images_are_a_share_of_all_and_not_of_the_chosen_few(parent, tmp_path):
    data = write_pictures(tmp_path / "data", [f"{number}.png" for number in range(40)])
    for number in range(12):
        (data / f"{number}.png").write_bytes(b"broken")
    settings = {"objective.num_images": 20, "data.max_unreadable": 0.4, "max_steps": 8}
    assert results_of(train_tiny(data, tmp_path / "out", adapting(parent, settings)))["unreadable_images"] == 12


def test_a_stream_that_is_scored_on_fewer_samples_to_save_time_can_be_resumed(parent, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_jepa.run.budget.ENCODING_SHARE", 0)
    monkeypatch.setattr("hf_jepa.run.budget.MIN_SCORED_IMAGES", 8)
    with tarfile.open(shard := tmp_path / "shard.tar", "w") as archive:
        archive.add(write_stripes(tmp_path / "data"), ".")
    settings = {"data.streaming": True, "data.knn_bank_size": None, "data.knn_query_size": None, "save_steps": 2}
    whole = train_tiny(shard, tmp_path / "whole", adapting(parent, settings | {"max_minutes": 60}))
    assert recipe_of(whole).data.knn_bank_size == 4
    resumed = adapting(None, settings | {"resume_from_checkpoint": whole / "checkpoint-2"})
    assert_same_run(whole, train_tiny(shard, tmp_path / "resumed", resumed))


def test_a_parent_whose_size_is_no_whole_number_of_patches(unlabelled, tmp_path):
    save_parent(parent := tmp_path / "parent", "siglip_vision_model", image_size=18)
    ViTImageProcessor(size=18).save_pretrained(parent)
    out = train_tiny(unlabelled, tmp_path / "out", adapting(parent, {"max_steps": 0}))
    assert recipe_of(out).model.image_size == 16 and not changed_tensors(parent, out)


def test_clip_is_not_adapted_on_patches_that_its_export_would_not_give(unlabelled, tmp_path):
    save_parent(tmp_path / "clip", "clip")
    settings = adapting(tmp_path / "clip", {"objective.pooling": "mean"})
    done = run_command("train", *tiny_flags(unlabelled, tmp_path / "out", settings))
    assert done.returncode == 2 and "Try pooler" in done.stderr


@pytest.mark.parametrize("kind", ["ijepa", "dinov2_with_registers", "dinov3_vit", "siglip_vision_model", "clip"])
def test_the_last_stages_give_what_the_whole_encoder_does(kind, tmp_path):
    save_parent(tmp_path, kind)
    encoder, images = Parent.open(str(tmp_path)).encoder, torch.randn(2, 3, 16, 16)
    backbone, stages, keep = Vit(encoder), Stages(encoder, 4), torch.tensor([[9, 2, 15], [0, 7, 3]])
    [embedded] = stages.outputs(backbone.stages()[:1], images)
    whole = encoder(images, keep)
    own = encoder.head(whole.last_hidden_state) if encoder.head else whole.class_token
    for first, inputs in enumerate([images, embedded]):
        for pooling, expected in ({backbone.own_pooling: own} | {"mean": whole.pooler_output}).items():
            pooled, patches = stages.finish(backbone.stages()[first:], inputs, keep, pooling, patches=2)
            torch.testing.assert_close((pooled, patches), (expected, whole.last_hidden_state[:, 1:]), atol=1e-5, rtol=0)


def test_the_targets_keep_what_views_share_and_drop_what_they_do_not():
    torch.manual_seed(0)
    content, nuisance = torch.randn(2000, 1, 2).expand(-1, 4, -1), 30 * torch.randn(2000, 4, 2)
    features = torch.cat([content + 0.05 * torch.randn(2000, 4, 2) + 5, nuisance, torch.randn(2000, 4, 4)], dim=-1)
    shared = SharedFeatures([2, 2, 4], 4)
    shared.fit(features)
    targets, expected = shared(features[:100, :1]), F.normalize(content[:100, 0])
    assert (targets @ targets.T - expected @ expected.T).abs().mean() < 0.1


def test_the_targets_play_down_what_is_peculiar_to_one_image():
    torch.manual_seed(0)
    kinds = torch.arange(2000) % 16
    views = torch.cat([4 * torch.eye(16)[kinds], torch.randn(2000, 48)], dim=1)[:, None] + 0.05 * torch.randn(
        2000, 4, 64
    )

    def likeness_within_kinds(neighbours):
        shared = SharedFeatures([64], 64, neighbours)
        shared.fit(views)
        return (shared(views) @ shared(views).T)[kinds[:, None] == kinds].mean()

    assert likeness_within_kinds(5) > 2 * likeness_within_kinds(0)


@pytest.mark.parametrize(("ways_up", "is_turned"), [(1, False), (2, False), (4, True)])
def test_views_are_turned_only_if_the_pictures_lie_every_way_up(ways_up, is_turned, parent, tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(24):
        pixels = np.array(picture(number // ways_up, 16, 16)) // 4
        pixels[:5] += 180
        Image.fromarray(np.rot90(pixels, number % ways_up)).save(tmp_path / f"data/{number}.png")
    recipe = recipe_of(train_tiny(tmp_path / "data", tmp_path / "out", adapting(parent)))
    assert (recipe.objective.quarter_turns, recipe.objective.parent_weight) == (is_turned, 0 if is_turned else 1)


@pytest.mark.parametrize(("side", "resized_to"), [(15, 16), (16, 20)])
def test_the_parents_crop_is_kept_only_for_pictures_that_have_its_size(side, resized_to, parent, tmp_path):
    processor = transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    processor.save_pretrained(cropping := shutil.copytree(parent, tmp_path / "parent"))
    (tmp_path / "data").mkdir()
    for number in range(8):
        picture(number, side, side).save(tmp_path / f"data/{number}.png")
    out = train_tiny(tmp_path / "data", tmp_path / "out", adapting(cropping, {"model.image_size": 16}))
    assert json.loads((out / "preprocessor_config.json").read_text())["size"]["shortest_edge"] == resized_to


def test_the_anchor_holds_the_patches(parent, unlabelled, tmp_path):
    images, distances = torch.randn(8, 3, 16, 16), []
    for weight in (0, 20):
        settings = {"objective.anchor_weight": weight, "max_steps": 30, "learning_rate": 0.02}
        out = train_tiny(unlabelled, tmp_path / str(weight), adapting(parent, settings))
        before, after = (Parent.open(str(folder)).encoder(images).last_hidden_state for folder in (parent, out))
        distances.append(1 - F.cosine_similarity(before, after, dim=-1).mean())
    assert distances[1] < distances[0] / 3


def test_the_last_step_averages_the_weights_with_the_parents(parent, unlabelled, tmp_path):
    plain, averaged = (
        train_tiny(unlabelled, tmp_path / str(share), adapting(parent, {"objective.parent_share": share}))
        for share in (0, 0.25)
    )
    before, trained, after = (load_file(folder / "model.safetensors") for folder in (parent, plain, averaged))
    assert losses(plain) == losses(averaged)
    assert changed_tensors(plain, averaged) == changed_tensors(parent, plain) != set()
    torch.testing.assert_close(after, {name: 0.75 * trained[name] + 0.25 * before[name] for name in before})


@pytest.mark.parametrize(
    ("settings", "objective"),
    [
        ({}, "adapt"),
        ({"objective.crop_scale": "0.5 1"}, "adapt"),
        ({"objective.num_views": 2}, "adapt"),
        ({"objective.masks": "random"}, "ijepa"),
        ({"objective.num_local_views": 1}, "lejepa"),
        ({"objective.name": "lejepa"}, "lejepa"),
    ],
)
def test_a_download_is_adapted_unless_the_settings_are_another_methods(
    settings, objective, parent, unlabelled, tmp_path
):
    recipe = recipe_of(train_tiny(unlabelled, tmp_path, starting_from(parent, {"objective.name": None} | settings)))
    assert (recipe.objective.name, recipe.model.trainable_layers) == (objective, 2 if objective == "adapt" else "all")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.init_from": None, "objective.name": "adapt"}, "Adapting needs a pretrained encoder"),
        ({"objective.pooling": "pooler"}, "Try cls"),
        ({"objective.cache_gb": 1e-6, "objective.num_images": 20}, "Lower the first, or raise the second"),
        ({"model.whiten_features": True}, "whitens its targets itself"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, parent, unlabelled, tmp_path):
    done = run_command("train", *tiny_flags(unlabelled, tmp_path / "out", adapting(parent, settings)))
    assert done.returncode == 2 and message in done.stderr


class TestDoingNoHarm:
    def test_spread_tells_bunched_features_from_those_that_fill_the_sphere(self):
        torch.manual_seed(0)
        filling, few = torch.randn(64, 384), torch.randn(64, 10) @ torch.randn(10, 384)
        assert Spread.of(filling).uniformity == pytest.approx(-4, abs=0.05) and Spread.of(filling).is_risky
        assert Spread.of(few + 5).directions == pytest.approx(10, abs=2) and not Spread.of(few + 5).is_risky
        # As CLIP's do, these lie in a narrow cone. They are no less varied for that.
        assert Spread.of(filling + 5).uniformity > -1 and Spread.of(filling + 5).is_risky
        assert not Spread.of(torch.ones(64, 384)).is_risky

    @pytest.fixture
    def risky(self, monkeypatch):
        monkeypatch.setattr(parent_trial, "MOST_SAFE_DIRECTIONS", 0)

    def test_images_that_the_parent_knows_well_are_left_alone(self, risky, parent, unlabelled, tmp_path):
        out = train_tiny(unlabelled, tmp_path, adapting(parent, {"max_steps": None, "max_minutes": 10}))
        assert not changed_tensors(parent, out)
        assert results_of(out)["verdict"].startswith("Not adapted") and "Not adapted" in (out / "README.md").read_text()
        assert "--model.trainable_layers 2." in results_of(out)["verdict"]

    def test_the_card_of_a_kept_parent_counts_all_the_images(self, parent, tmp_path):
        data = write_pictures(tmp_path / "data", [f"{number}.png" for number in range(9)])
        out = train_tiny(data, tmp_path / "out", adapting(parent, {"max_steps": 0, "objective.num_images": 4}))
        assert "0 steps on 9 images" in (out / "README.md").read_text()

    @pytest.mark.parametrize(("kind", "is_centred"), [("dinov2", True), ("siglip", False), ("clip", False)])
    def test_a_parent_that_is_left_alone_is_centred_unless_it_matches_text(self, kind, is_centred, risky, tmp_path):
        save_parent(parent := tmp_path / "parent", kind)
        data = write_pictures(tmp_path / "data", [f"{number}.png" for number in range(40)])
        settings = {"objective.keep_parent_if_better": None, "data.knn_bank_size": None, "bf16": False}
        plain = train_tiny(data, tmp_path / "plain", adapting(parent, settings | {"max_steps": 0}))
        out = train_tiny(data, tmp_path / "out", adapting(parent, settings | {"max_steps": None, "max_minutes": 10}))
        before, after = (embed(folder, data).features for folder in (plain, out))
        assert abs(before.mean(axis=0)).max() > 0.1
        assert after == pytest.approx(before - is_centred * before.mean(axis=0), abs=1e-4)
        assert ("centred on 40" in results_of(out)["verdict"]) == is_centred
        assert "centred" not in results_of(plain)["verdict"]
        again = train_tiny(
            data, tmp_path / "again", adapting(None, settings | {"config": out / "recipe.yaml", "max_steps": None})
        )
        assert not changed_tensors(out, again)

    def test_they_are_adapted_on_request_with_a_warning(self, risky, parent, unlabelled, tmp_path):
        out = train_tiny(unlabelled, tmp_path, adapting(parent))
        assert changed_tensors(parent, out) and "may have harmed it" in results_of(out)["warnings"][0]

    @pytest.mark.parametrize("kind", ["dinov2", "vit", "siglip", "clip"])
    def test_a_model_that_scores_below_its_parent_is_not_exported(self, kind, tmp_path):
        save_parent(parent := tmp_path / "parent", kind)
        data = write_stripes(tmp_path / "data")
        settings = {"objective.keep_parent_if_better": None, "model.image_size": 8, "objective.crop_scale": "0.01 0.02"}
        out = train_tiny(data, tmp_path / "out", adapting(parent, settings | {"learning_rate": 10, "max_steps": 10}))
        results = results_of(out)
        parents = results["baselines"]["models"][str(parent)]
        assert results["baselines"]["adapted"]["knn"] < results["knn"]
        best = parents["methods"]["knn"]
        cannot_be_exported = kind == "clip" and best["pooling"] == "mean" and best["is_centered"]
        assert results["knn"] == parents["knn"] or cannot_be_exported
        assert "saved by hf_jepa. No training was kept" in (out / "README.md").read_text()
        assert "which was not kept" in (out / "report.html").read_text()
        assert results["recommendation"]["model"] is None and "did not beat the parent" in results["verdict"]
        assert evaluate(out, data, probes=["knn"], baselines=[])["knn"] == results["knn"]
        changed = [name for name in changed_tensors(parent, out) if "position_embedding" not in name]
        assert len(changed) <= 1  # a bias that centres
        assert not (out / "best").exists()

    @pytest.mark.parametrize("change", [{"data.image_std": 0.02}, {"data.native_crop": True}, "no processor"])
    def test_a_parent_that_reads_pixels_otherwise_is_kept_as_it_was_at_step_0(self, change, tmp_path):
        save_parent(parent := tmp_path / "parent", "dinov2")
        if change == "no processor":
            change, _ = {}, (parent / "preprocessor_config.json").unlink()
        data = write_stripes(tmp_path / "data")
        settings = {"objective.keep_parent_if_better": None, "objective.crop_scale": "0.01 0.02", "learning_rate": 10}
        out = train_tiny(data, tmp_path / "out", adapting(parent, settings | change | {"max_steps": 10}))
        results = results_of(out)
        assert results["is_the_parent"] and not changed_tensors(parent, out)
        assert results["knn"] == results["baselines"]["start"]["knn"] == evaluate(out, data, baselines=[])["knn"]

    @pytest.mark.parametrize(
        ("ours", "is_replaced"),
        [
            ({"knn": 0.8, "linear": 0.8}, False),
            ({"knn": 0.9, "linear": 0.79}, False),
            ({"knn": 0.79, "linear": 0.9}, True),
            ({"knn": 0.81, "linear": 0.7}, True),
            ({"knn": 0.1, "linear": 0.1, "selection_knn": 0.6, "selection_linear": 0.6}, False),
            ({"knn": 0.9, "linear": 0.9, "selection_knn": 0.4, "selection_linear": 0.4}, True),
        ],
    )
    def test_the_choice_is_not_made_on_a_test_split(self, ours, is_replaced):
        scores = {"knn": 0.8, "linear": 0.8, "selection_knn": 0.5, "selection_linear": 0.5}
        assert bool(best_ahead([variant(**scores)], ours)) == is_replaced

    def test_no_form_of_the_parent_has_a_higher_knn_than_the_export(self):
        by_mean, by_knn = variant(knn=0.86, linear=0.93), variant(knn=0.9, linear=0.86)
        assert best_ahead([by_mean, by_knn], {"knn": 0.87, "linear": 0.93}) is by_knn
        assert best_ahead([by_knn, by_mean], {"knn": 0.8, "linear": 0.8}) is by_mean


def variant(**scores):
    return Variant(16, (), "cls", None, 1.0, scores, {"knn": "", "linear": ""})
