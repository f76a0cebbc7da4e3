"""Training from random weights, adapting and distilling, on a folder of videos and with no objective named."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoImageProcessor, AutoModel, AutoProcessor

from hf_jepa import embed, evaluate, export
from hf_jepa.models.time_pooling import pool_time
from hf_jepa.objectives.adapt.objective import SharedFeatures
from hf_jepa.objectives.adapt.shared_directions import shared_directions
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.backbones.makers import adapting, save_convnet, starting_from
from tests.data.video.makers import moving_noise, write_video
from tests.helpers import TINY, assert_same_run, losses, run_command, run_python, tiny_flags, train_tiny

UNNAMED = {key: None for key in TINY if key.startswith(("model.", "objective."))} | {"model.image_size": 16}


def recipe_of(run):
    return read_recipe_file(run / "recipe.yaml")


def results_of(run):
    return json.loads((run / "results.json").read_text())


@pytest.fixture(scope="module")
def from_scratch(videos, tmp_path_factory):
    return train_tiny(videos, tmp_path_factory.mktemp("scratch") / "run", UNNAMED)


def test_random_weights_become_a_resnet_that_reads_frames(from_scratch):
    recipe = recipe_of(from_scratch)
    assert [recipe[key] for key in ("objective.name", "model.architecture", "data.media")] == [
        "lejepa",
        "resnet",
        "video",
    ]
    frames = moving_noise(0, count=8)
    encoder, processor = AutoModel.from_pretrained(from_scratch), AutoImageProcessor.from_pretrained(from_scratch)
    steps = encoder(**processor(list(frames), return_tensors="pt")).last_hidden_state.mean((2, 3))
    expected = pool_time(steps[None], "both").detach()
    np.testing.assert_allclose(embed(from_scratch, [frames], media="video").features, expected, atol=1e-4)


def test_the_run_scores_what_embed_gives(from_scratch, videos):
    scores, results = evaluate(from_scratch, videos, time_pooling="both"), results_of(from_scratch)
    assert (scores["knn"], scores["linear"]) == (results["knn"], results["linear"])


def test_the_cards_code_runs(from_scratch, videos, tmp_path):
    code = (from_scratch / "README.md").read_text().split("```python\n")[1].split("```")[0]
    shutil.copy(videos / "left/0.mp4", tmp_path / "clip.mp4")
    done = run_python("-c", code.replace("path/to/this/folder", str(from_scratch)) + "print(len(vector))", cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[-1:]) == (
        0,
        [str(4 * AutoModel.from_pretrained(from_scratch).config.hidden_sizes[-1])],
    ), done.stderr


def test_its_recipe_repeats_it_and_it_can_go_on(from_scratch, videos, tmp_path):
    done = run_command("train", "--config", from_scratch / "recipe.yaml", "--output_dir", tmp_path / "again")
    assert done.returncode == 0, done.stderr
    assert_same_run(from_scratch, tmp_path / "again")
    more = train_tiny(videos, tmp_path / "more", UNNAMED | {"model.init_from": from_scratch})
    assert recipe_of(more)["objective.name"] == "lejepa"


def test_a_few_long_videos_give_many_clips(image_parent, tmp_path):
    for number in range(2):
        write_video(tmp_path / f"data/{number}.mp4", moving_noise(number, count=200), rate=5)
    for name, settings in {"scratch": UNNAMED, "adapted": adapting(image_parent)}.items():
        done = run_command("train", *tiny_flags(tmp_path / "data", tmp_path / name, settings))
        assert done.returncode == 0 and "3.2 epochs" in done.stdout, done.stdout + done.stderr  # 4 x 8 of 2 x 5 clips


@pytest.mark.parametrize("parent", ["image_parent", "video_parent", "resnet"])
@pytest.mark.parametrize("fixed", [{}, {"objective.num_images": 0}])
def test_a_download_is_adapted_and_keeps_its_class(parent, fixed, videos, tmp_path, request):
    if parent == "resnet":
        save_convnet(parent := tmp_path / "parent", "resnet")
    else:
        parent = request.getfixturevalue(parent)
    run = train_tiny(videos, tmp_path / "run", adapting(parent, fixed | {"max_steps": 30, "learning_rate": 0.002}))
    assert recipe_of(run)["objective.name"] == "adapt" and np.mean(losses(run)[-10:]) < np.mean(losses(run)[:10])
    before, (after, report) = (
        AutoModel.from_pretrained(parent),
        AutoModel.from_pretrained(run, output_loading_info=True),
    )
    assert type(after) is type(before) and not any(report.values())
    changed = {key for key, tensor in before.state_dict().items() if not torch.equal(tensor, after.state_dict()[key])}
    assert changed and not any("predictor" in key for key in changed)
    results = results_of(run)
    assert results["baselines"]["models"][str(parent)]["is_parent"]
    assert evaluate(run, videos, time_pooling="both", baselines=[])["knn"] == results["knn"]


def test_a_harmed_model_gives_way_to_its_parent_as_that_scored_best(image_parent, tmp_path):
    for number in range(24):
        light = np.linspace(0, 100, 8).astype(np.uint8)[:: 1 if number % 2 else -1, None, None, None]
        write_video(tmp_path / f"data/{number % 2}/{number}.mp4", moving_noise(number)[0] // 2 + light, rate=8)
    ruinous = {
        "objective.keep_parent_if_better": True,
        "learning_rate": 30,
        "weight_decay": 0.1,
        "model.trainable_layers": "all",
    }
    parent = image_parent
    run = train_tiny(tmp_path / "data", tmp_path / "run", adapting(parent, ruinous | {"model.time_pooling": "mean"}))
    results = results_of(run)
    assert results["is_the_parent"] and results["knn"] >= 0.9
    method = results["baselines"]["models"][str(parent)]["methods"]["knn"]
    assert method["time_pooling"] != "mean"
    options = {"pooling": method["pooling"], "time_pooling": method["time_pooling"], "num_frames": 8}
    expected = embed(parent, tmp_path / "data", frame_stride=1, **options).features
    np.testing.assert_allclose(embed(run, tmp_path / "data").features, expected, atol=1e-4)


def test_a_harmed_video_model_gives_way_to_its_parent(video_parent, videos, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_jepa.objectives.adapt.guard.best_ahead", lambda variants, ours: variants[1])
    run = train_tiny(videos, tmp_path / "run", adapting(video_parent, {"objective.keep_parent_if_better": True}))
    assert results_of(run)["is_the_parent"]
    expected = embed(
        video_parent, videos, num_frames=8, frame_rate=float(recipe_of(run)["data.frame_rate"]), time_pooling="motion"
    )
    np.testing.assert_allclose(embed(run, videos).features, expected.features, atol=1e-4)


def test_the_targets_of_frames_keep_the_parents_own_vector():
    features = 3 + torch.randn(50, 4, 8, 12, generator=torch.Generator().manual_seed(0))
    cosines = []
    for own_weight in (0, 1):
        (shared := SharedFeatures([6, 6], 6, own_weight=own_weight, are_clips=True)).fit(features)
        cosines.append(torch.cosine_similarity(shared(features), features[..., 6:].mean(1), dim=-1).mean())
    assert cosines[0] < 0.2 and cosines[1] > 0.6


def test_a_frame_encoder_exports_for_clips_or_for_images(from_scratch, tmp_path):
    for options, shape in [({}, "(batch, 8, 3, 16, 16)"), ({"num_frames": 1}, "(batch, 3, 16, 16)")]:
        export(from_scratch, tmp_path, **options)
        assert shape in (tmp_path / "model.onnx.md").read_text()


def test_what_changes_in_a_clip_outweighs_what_stays_still_and_what_a_view_adds():
    random = torch.Generator().manual_seed(0)
    shapes = {"changing": (500, 1, 8), "still": (500, 1, 1), "of a view": (500, 4, 8)}
    features = torch.stack([torch.randn(shape, generator=random).expand(500, 4, 8) for shape in shapes.values()], -1)
    changing, still, of_a_view = shared_directions(features.double()).norm(dim=1)
    assert changing > 2 * still > 20 * of_a_view


@pytest.mark.parametrize("teacher", ["image_parent", "video_parent"])
@pytest.mark.parametrize("fixed", [{}, {"objective.num_images": 0}])
def test_a_student_learns_its_teachers_motion(teacher, fixed, videos, tmp_path, request):
    teacher = request.getfixturevalue(teacher)
    run = train_tiny(videos, tmp_path / "run", UNNAMED | fixed | {"objective.teacher": teacher, "max_steps": 30})
    assert np.mean(losses(run)[-5:]) < 0.9 * np.mean(losses(run)[:5])
    assert results_of(run)["baselines"]["models"][str(teacher)]["is_teacher"]
    assert type(AutoModel.from_pretrained(run)).__name__ == "ResNetModel"


@pytest.mark.parametrize("parent", [None, "from_scratch", "image_parent"])
def test_captions_are_aligned_with_the_order_of_frames(parent, text_model, tmp_path, request):
    rows = ["path,text"]
    for number in range(24):
        light = np.linspace(0, 100, 8).astype(np.uint8)[:: 1 if number % 2 else -1, None, None, None]
        write_video(tmp_path / f"{number}.mp4", moving_noise(number)[0] // 2 + light, rate=8)
        rows.append(f"{number}.mp4,a {('cat', 'dog')[number % 2]}")
    (table := tmp_path / "captions.csv").write_text("\n".join(rows))
    settings = {
        "objective.name": "contrastive",
        "objective.text_model": text_model,
        "max_steps": 40,
        "learning_rate": 0.002,
    }
    settings |= {"model.num_frames": 4, "model.init_from": parent and request.getfixturevalue(parent)}
    run = train_tiny(table, tmp_path / "run", UNNAMED | settings | {"data.holdout": 0.3})
    assert results_of(run)["map"] > 0.95 and evaluate(run, test=table)["map"] > 0.95

    frames = moving_noise(0, count=4)
    inputs = AutoProcessor.from_pretrained(run)(text=["a cat"], videos=[frames], return_tensors="pt")
    expected = AutoModel.from_pretrained(run)(**inputs).image_embeds.detach()
    np.testing.assert_allclose(embed(run, [frames], frame_stride=1).features, expected, atol=1e-4)
    again = train_tiny(table, tmp_path / "again", starting_from(run, {"objective.name": "contrastive"}))
    np.testing.assert_allclose(embed(again, [frames], frame_stride=1).features, expected, atol=1e-4)


def test_our_video_model_goes_on_with_vjepa(video_run, videos, tmp_path):
    run = train_tiny(videos, tmp_path / "run", starting_from(video_run, {"objective.name": None}))
    assert recipe_of(run)["objective.name"] == "vjepa"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.tubelet_size": 2}, "--objective.name vjepa"),
        ({"model.frame_by_frame": False}, "Leave it out"),
        ({"model.num_frames": 1}, "Raise model.num_frames"),
        ({"model.whiten_features": True}, "for images only"),
        ({"objective.name": "classify", "model.time_pooling": "both"}, "pools by itself"),
    ],
)
def test_mistakes_are_refused(settings, message, videos, tmp_path):
    done = run_command("train", *tiny_flags(videos, tmp_path / "out", UNNAMED | settings))
    assert done.returncode == 2 and message in done.stderr, done.stderr
