"""Masks, and the files that `embed` writes, lie among the images and are left out."""

import pytest

from hf_jepa import embed
from tests.data.makers import FILES, assert_clean, encoded, ids, opened, table, write_files, write_tar, write_zip
from tests.helpers import picture, run_command, tiny_flags, train_tiny

WRITERS = {"folder": write_files, "a.zip": write_zip}


def photos_at(pattern):
    return {pattern.format(number): encoded(picture(number)) for number in range(3)}


def masks_at(pattern):
    return {pattern.format(number): encoded(picture(number).convert("1")) for number in range(3)}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("set/train/images/{}.png", "set/train/labels/{}.png"),
        ("JPEGImages/{}.png", "SegmentationClass/{}.png"),
        ("segmentation/imgs/a/{}.png", "segmentation/annotations/a/{}.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("scans/{}.png", "Ground Truth/m{}.png"),
        ("good/{}.png", "ground_truth/good/{}_mask.png"),
        ("{}.png", "masks/{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("img_{}.png", "mask_{}.png"),
        ("{}.png", "{}.seg.png"),
        ("case{}/image.png", "case{}/mask.png"),
    ],
)
def test_masks_are_left_out_with_a_word(images, masks, kind, tmp_path):
    data = opened(WRITERS[kind](tmp_path / kind, photos_at(images) | masks_at(masks)))
    assert (ids(data.train), data.skipped) == (list(photos_at(images)), {"masks": 3})
    assert f"Masks such as {masks.format(0)} are left out" in data.notes[0]


@pytest.mark.parametrize(
    "folders",
    [
        ("mask", "no_mask"),
        ("with_mask", "without_mask"),
        ("masks", "helmets"),
        ("mask_images", "face_images"),
        ("labels", "photos", "receipts"),
    ],
)
@pytest.mark.parametrize("make", [photos_at, masks_at], ids=["photos", "drawings"])
def test_a_class_may_be_called_mask(make, folders, tmp_path):
    files = {name: content for folder in folders for name, content in make(folder + "/{}.png").items()}
    data = opened(write_files(tmp_path, files))
    assert (data.size, data.train.labels.names, data.notes) == (len(files), sorted(folders), [])


@pytest.mark.parametrize(
    "patterns",
    [
        ("product_photos/{}.png", "shipping_labels/{}.png"),
        ("photos/{}.png", "labels/{}.png"),
        ("{}.png", "{}_mask.png"),
    ],
)
def test_colour_photographs_with_such_names_are_kept(patterns, tmp_path):
    data = opened(write_files(tmp_path, photos_at(patterns[0]) | photos_at(patterns[1])))
    assert (data.size, data.notes) == (6, [])


def test_the_plan_says_so(tmp_path):
    root = write_files(tmp_path / "data", photos_at("images/{}.png") | masks_at("masks/{}.png"))
    plan = run_command("train", *tiny_flags(root, tmp_path / "run"), "--dry_run").stdout
    assert "3 images" in plan and "masks: 3" in plan and "classes" not in plan


def test_masks_in_a_streamed_shard(tmp_path):
    files = dict(sorted((photos_at("{}.png") | masks_at("{}.mask.png")).items()))
    with pytest.warns(UserWarning, match="Masks beside the images of a streamed tar are left out"):
        assert len(opened(write_tar(tmp_path / "a.tar", files), streaming=True).train) == 3


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".parquet"])
@pytest.mark.parametrize("form", ["images", "one image", "tables"])
def test_features_among_the_data_are_not_data(form, suffix, finished_run, tmp_path):
    if form == "tables":
        table().to_parquet(tmp_path / "a.parquet")
    else:
        write_files(tmp_path, FILES if form == "images" else {"a.png": FILES["cat/0.png"]})
    before = opened(tmp_path)
    embed(finished_run, tmp_path, tmp_path / f"features{suffix}")
    for after in (opened(tmp_path), opened(tmp_path / "*")):
        assert after.fingerprints == before.fingerprints and not after.notes
        assert set(after.skipped) == {"files that `embed` or another command wrote"}


def test_features_do_not_block_resuming(tmp_path):
    root = write_files(tmp_path / "data", FILES)
    run = train_tiny(root, tmp_path / "run")
    embed(run, root, root / "features.npy")
    assert run_command("train", "--resume_from_checkpoint", run, "--max_steps", 5).returncode == 0


def test_an_unfinished_write_is_not_data(tmp_path):
    assert_clean(opened(write_files(tmp_path, FILES | {"cat/.partial-features.npy": b""})))
