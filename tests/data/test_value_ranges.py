"""Values on another scale than the model's are refused with the cause, and so is data that cannot teach anything."""

import numpy as np
import pytest
import torch
import transformers

from hf_jepa import Recipe, UsageError, embed, evaluate, train
from hf_jepa.data.formats import UnreadableFiles
from hf_jepa.data.opening import open_data
from hf_jepa.data.settings import FROM_PYTHON, DataSettings
from hf_jepa.data.survey import survey
from tests.data.makers import encoded, write_files
from tests.data.test_decoding import npy
from tests.data.video.makers import moving_noise, video_settings
from tests.helpers import TINY, picture, run_command, tiny_flags

BYTES = torch.from_numpy(np.stack([picture(seed) for seed in range(6)])).permute(0, 3, 1, 2)
UNIT = BYTES / 255
NORMALISED = (UNIT - 0.45) / 0.225


def labelled(images):
    return [(image, number % 2) for number, image in enumerate(images)]


def trained_on(images, folder, settings=None):
    recipe = Recipe.from_layers(TINY | {"output_dir": folder, "max_steps": 1} | (settings or {}))
    train(recipe, dataset=list(images))
    return folder


@pytest.fixture(scope="module")
def models(finished_run, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(root / "stock")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(root / "stock")
    return {"8-bit": finished_run, "float": trained_on(UNIT, root / "float"), "stock": root / "stock"}


@pytest.mark.parametrize("kind", ["8-bit", "float", "stock"])
def test_embed_takes_floats_from_0_to_1_and_names_other_scales(kind, models):
    model = models[kind]
    np.testing.assert_allclose(embed(model, list(UNIT)).features, embed(model, list(BYTES)).features, atol=1e-5)
    for images in (NORMALISED, 2 * UNIT - 1):
        with pytest.raises(UsageError, match=r"normalised already.*without Normalize"):
            embed(model, labelled(images))
    for images in (BYTES.float(), BYTES.long()):
        with pytest.raises(UsageError, match="divide them by 255"):
            embed(model, list(images))


def test_eval_and_continued_training_refuse_normalised_data(finished_run, tmp_path):
    with pytest.raises(UsageError, match="normalised already"):
        evaluate(finished_run, labelled(BYTES), labelled(NORMALISED))
    with pytest.raises(UsageError, match="normalised already"):
        trained_on(NORMALISED, tmp_path / "run", {"model.init_from": finished_run})


def test_a_model_trained_on_normalised_data_takes_that_and_no_pictures(photos, tmp_path, capsys):
    run = trained_on(NORMALISED, tmp_path / "run")
    assert "as if they were normalised" in capsys.readouterr().out
    assert len(embed(run, list(NORMALISED)).features) == 6
    with pytest.raises(UsageError, match="8-bit values are read as 0 to 1"):
        embed(run, photos)


def test_models_trained_on_other_floats_know_their_scale(tmp_path):
    run = trained_on(BYTES.float(), tmp_path / "to 255")
    assert len(embed(run, list(BYTES.float())).features) == 6
    for images in (UNIT, NORMALISED):
        with pytest.raises(UsageError, match="trained on values of about 12"):
            embed(run, list(images))
    strokes = (UNIT > 0.87).float()  # Mostly black, so that normalising leaves nothing far below 0.
    with pytest.raises(UsageError, match="normalised already"):
        embed(trained_on(strokes, tmp_path / "strokes"), list((strokes - 0.13) / 0.33))


def test_a_file_on_another_scale_is_skipped_with_the_cause(finished_run, tmp_path, capsys):
    write_files(tmp_path, {"a.png": encoded(picture(0)), "b.npy": npy(BYTES[0].float().numpy())})
    assert embed(finished_run, tmp_path).ids == ["a.png"]
    assert "skipped b.npy: its values run from 0 to 255" in capsys.readouterr().out


def test_the_overshoot_of_resizing_is_clipped(finished_run):
    images = UNIT.clone()
    images[:, :, 0, :2] = torch.tensor([-0.3, 1.3])
    assert np.array_equal(*(embed(finished_run, list(each)).features for each in (images, images.clip(0, 1))))


def surveyed(images, settings=None, **given):
    settings = settings or DataSettings(train=[FROM_PYTHON], **given)
    data = open_data(settings, list(images))
    return survey(data.train, data.size, settings, UnreadableFiles(0.05))


SCANS = np.random.default_rng(0).integers(4096, size=(6, 20, 24), dtype=np.uint16)
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.mark.parametrize(
    ("images", "given", "message"),
    [
        ([BYTES[0]] * 6, {}, "All 6 images are alike, pixel for pixel"),
        ([np.zeros((9, 9 + n), np.uint8) for n in range(300)], {}, "256 images tried are alike and blank"),
        (UNIT * np.nan, {}, "Every value is NaN"),
        (SCANS, {"intensity_window": (5000, 6000)}, "blank.*intensity_window is 5000 6000"),
        (SCANS // 64, {"high_precision": False}, "lost in 8 bits"),
        (torch.where(BYTES < 8, -5555, UNIT), {}, "wildly scaled: . holds -5555"),
        ([*UNIT[:5], UNIT[5] * 1e30], {}, r"wildly scaled: values reach 1e\+30 in 5"),
        (BYTES.float(), IMAGENET, "wildly scaled: their values run from 0 to 255"),
        (BYTES, {"image_std": [1e-30]}, "wildly scaled"),
        (BYTES, {"image_mean": [128], "image_std": [64]}, "Give both for values from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_survey_refuses_what_cannot_be_learned_from(images, given, message):
    with pytest.raises(UsageError, match=message):
        surveyed(images, **given)


@pytest.mark.parametrize(
    ("images", "given", "message"),
    [
        ([BYTES[0]] * 300, {}, "256 images tried are alike"),
        ([*UNIT[:3], *BYTES[3:].float()], {}, "may be on different scales"),
        (SCANS // 16, IMAGENET, "will look almost alike"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_survey_warns_of_what_is_doubtful(images, given, message, capsys):
    surveyed(images, **given)
    assert message in capsys.readouterr().out


def test_the_survey_says_nothing_of_sound_data(capsys):
    specks = np.zeros((4, 200, 200), np.uint8)
    specks[range(4), 0, range(4)] = 255  # where the survey's grid misses them
    for images in (BYTES[:1], SCANS, specks, UNIT * 1e-9, UNIT + 280, BYTES.float()):
        surveyed(images)
    for images in (BYTES, UNIT, SCANS):
        surveyed(images, **IMAGENET)
    surveyed(NORMALISED, image_mean=[0], image_std=[1])
    surveyed([np.roll(moving_noise(0, speed), 6, axis=0) for speed in (1, 2)], video_settings())  # one middle frame
    assert not capsys.readouterr().out


def test_bad_input_is_named_before_any_step(tmp_path):
    data = write_files(tmp_path / "data", {f"{number}.png": encoded(picture(0)) for number in range(20)})
    result = run_command("train", *tiny_flags(data, tmp_path / "run"))
    assert result.returncode == 2 and "are alike" in result.stderr and not (tmp_path / "run").exists()
    assert "learning_rate" not in result.stdout + result.stderr


def test_a_constant_band_is_no_marker():
    bands = torch.cat([UNIT / 1000, torch.full_like(UNIT[:, :1], 500)], dim=1)
    data = open_data(settings := DataSettings(), list(bands))
    assert survey(data.train, data.size, settings, UnreadableFiles(0)).mean[3] == 500


def test_the_survey_tells_contrast_within_images_from_differences_between_them():
    stripes = np.tile(np.array([0, 20], np.uint8)[:, None, None], (16, 32, 3))
    assert surveyed([stripes + offset for offset in (50, 110)]).contrast_share == pytest.approx(100 / (100 + 900))
