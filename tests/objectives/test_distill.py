import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel

from hf_jepa.data.augmentation_settings import AugmentationSettings
from hf_jepa.data.rng import Draws
from hf_jepa.objectives.distill.objective import Batches, _cropped
from hf_jepa.pretrained.teacher import Teacher
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.backbones.makers import STOCK, adapting, save_convnet, save_parent, save_timm, starting_from
from tests.helpers import ROOT, assert_same_run, losses, run_command, tiny_flags, train_tiny, write_stripes


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    save_parent(folder := tmp_path_factory.mktemp("teacher"), "dinov2")
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\nbase_model: org/first\n---\n")
    return folder


def distilling(teacher, more=None):
    return STOCK["resnet"] | {"objective.name": None, "objective.teacher": teacher} | (more or {})


@pytest.mark.parametrize("num_images", [None, 0])
def test_a_student_learns_its_teachers_features(num_images, teacher, tmp_path):
    settings = {"objective.num_images": num_images, "max_steps": 150, "per_device_train_batch_size": 16}
    run = train_tiny(write_stripes(tmp_path / "stripes"), tmp_path / "run", distilling(teacher, settings))
    last = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines() if '"pooled"' in line][-10:]
    # These are shares of variance, so 1 is what guessing the mean gives.
    assert np.mean([line["pooled"] for line in last]) < 0.7 and np.mean([line["patch"] for line in last]) < 0.95


def test_only_the_teacher_need_be_named_and_the_card_credits_it(teacher, photos, tmp_path):
    words = ["--objective.teacher", teacher, "--data.train", photos, "--max_steps", 2, "--output_dir", tmp_path]
    done = run_command("train", *words)
    assert done.returncode == 0, done.stderr
    recipe = read_recipe_file(tmp_path / "recipe.yaml")
    chosen = [recipe[key] for key in ("objective.name", "model.architecture", "objective.num_images")]
    assert chosen == ["distill", "resnet", "20"]
    assert f"`{teacher}` (teacher)" in done.stdout

    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.license, card.data.base_model) == ("cc-by-nc-4.0", "org/first")
    assert "Its teacher was a local `Dinov2Model`" in card.text and "`local-teacher` (teacher)" in card.text
    assert str(teacher) not in card.content + next(tmp_path.glob("checkpoint-*/checkpoint.json")).read_text()


@pytest.mark.parametrize("kind", ["siglip", "vit_mae", "convnext", "timm", "ours"])
def test_any_image_encoder_teaches(kind, photos, finished_run, tmp_path):
    folder = finished_run if kind == "ours" else tmp_path / "teacher"
    if kind != "ours":
        {"convnext": save_convnet, "timm": lambda folder, _: save_timm(folder)}.get(kind, save_parent)(folder, kind)
    assert np.isfinite(losses(train_tiny(photos, tmp_path / "run", distilling(folder)))).all()


def test_a_teacher_gives_the_vector_that_was_trained(teacher, photos, tmp_path):
    adapted = train_tiny(photos, tmp_path / "adapted", adapting(teacher, {"objective.pooling": "mean"}))
    assert [Teacher.open(str(each), torch.device("cpu")).pooling for each in (teacher, adapted)] == ["cls", "mean"]


def test_a_student_with_a_parent_carries_both_licences(teacher, photos, tmp_path):
    save_convnet(tmp_path / "parent", "resnet")
    (tmp_path / "parent/README.md").write_text("---\nlicense: mit\n---\n")
    settings = starting_from(
        tmp_path / "parent", {"objective.name": None, "objective.teacher": teacher, "max_steps": 2}
    )
    card = ModelCard.load(train_tiny(photos, tmp_path / "run", settings) / "README.md")
    assert card.data.to_dict()["inherited_licenses"] == ["mit", "cc-by-nc-4.0"]


def test_a_student_can_start_as_the_first_blocks_of_its_teacher(teacher, photos, tmp_path):
    cut = {"objective.name": None, "objective.teacher": teacher, "model.num_hidden_layers": 1}
    student = AutoModel.from_pretrained(train_tiny(photos, tmp_path / "start", starting_from(teacher, cut)))
    whole, images = AutoModel.from_pretrained(teacher), torch.randn(2, 3, 16, 16)
    expected = whole.layernorm(whole(images, output_hidden_states=True).hidden_states[1])
    torch.testing.assert_close(student(images).last_hidden_state, expected, atol=1e-4, rtol=0)

    cut |= {"max_steps": 4, "save_steps": 2}
    run = train_tiny(photos, tmp_path / "run", starting_from(teacher, cut))
    resumed = starting_from(teacher, cut | {"resume_from_checkpoint": run / "checkpoint-2"})
    assert_same_run(run, train_tiny(photos, tmp_path / "resumed", resumed))


def test_a_convolutional_parent_is_not_cut(teacher, photos, tmp_path):
    save_convnet(tmp_path / "parent", "resnet")
    cut = {"objective.name": None, "objective.teacher": teacher, "model.num_hidden_layers": 1}
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", starting_from(tmp_path / "parent", cut)))
    assert (done.returncode, "timm model cannot be cut" in done.stderr) == (2, True), done.stderr


def test_an_rgb_teacher_teaches_a_student_of_more_bands_which_teaches_another(teacher, tmp_path):
    (scans := tmp_path / "scans").mkdir()
    for number, scan in enumerate(np.random.default_rng(0).integers(0, 4000, (12, 16, 16, 5), dtype=np.uint16)):
        tifffile.imwrite(scans / f"{number}.tif", scan, photometric="minisblack", planarconfig="contig")
    bands = ["--data.bands", "4", "3", "2", "5"]
    assert run_command("train", *tiny_flags(scans, tmp_path / "first", distilling(teacher)), *bands).returncode == 0
    second = train_tiny(scans, tmp_path / "second", distilling(tmp_path / "first"))
    assert read_recipe_file(second / "recipe.yaml")["data.bands"] == bands[1:]


def test_an_image_and_its_grid_get_the_same_crop():
    crops = Batches(AugmentationSettings(crop_scale=(0.3, 0.6), horizontal_flip=True), 64, 64).crops(Draws(0, 0, 16))
    image = torch.stack(torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")).expand(16, -1, -1, -1)
    pool = torch.nn.functional.adaptive_avg_pool2d
    from_image, from_grid = pool(_cropped(image, crops, 32), 4), _cropped(pool(image, 16), crops, 4)
    torch.testing.assert_close(from_grid, from_image, atol=0.05, rtol=0)
    assert set((from_grid[:, 1, 0, -1] - from_grid[:, 1, 0, 0]).sign().tolist()) == {-1, 1}


def test_a_resume_takes_a_moved_teacher_and_refuses_another(teacher, photos, tmp_path):
    run = train_tiny(photos, tmp_path / "run", distilling(teacher, {"save_steps": 2}))
    resume = {"resume_from_checkpoint": run / "checkpoint-2"}
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert_same_run(run, train_tiny(photos, tmp_path / "again", distilling(moved, resume)))
    save_parent(moved, "vit")
    done = run_command("train", *tiny_flags(photos, tmp_path / "other", distilling(moved, resume)))
    assert (done.returncode, "does not hold the weights" in done.stderr) == (2, True), done.stderr


def test_the_sample_recipe_runs_offline(finished_run, tmp_path, monkeypatch):
    shutil.copytree(finished_run, tmp_path / "runs/teacher")
    monkeypatch.chdir(tmp_path)
    short = ["--max_steps", 2, "--data.knn_bank_size", 20, "--data.knn_query_size", 10]
    done = run_command("train", "--config", ROOT / "recipes/distill/sample.yaml", *short)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.teacher": None, "objective.name": "distill"}, "needs a teacher"),
        ({"objective.teacher": "nowhere"}, "does not exist"),
        ({"objective.num_images": 8, "objective.solarize": True}, "Set objective.num_images to 0"),
        ({"objective.num_images": 8, "data.streaming": True}, "cannot choose from a stream"),
    ],
)
def test_refusals(settings, message, teacher, photos, tmp_path):
    done = run_command("train", *tiny_flags(photos, tmp_path / "run", distilling(teacher, settings)))
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
