"""Finding each image's mask, and reading masks in the forms in which they come."""

import io
from functools import partial

import datasets
import numpy as np
import pytest
from PIL import Image, ImageFilter

from hf_jepa import UsageError
from hf_jepa.data.segmentation_masks import MaskFormat, check_fit
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources.locations import list_source
from hf_jepa.data.sources.masks import with_masks_beside
from hf_jepa.data.table import Item
from tests.data.makers import encoded, opened, write_files
from tests.helpers import picture
from tests.labelled import COLOURS, scene, write_scenes

CLASSES = [scene(seed, 32, 48)[1] for seed in range(3)] + [np.full((32, 48), 2)]  # The last lacks two classes.


def grey(values, dtype=np.uint8):
    return Image.fromarray(values.astype(dtype))


def with_palette(values):
    image = grey(values)
    image.putpalette([value for index in range(256) for value in (255 - index, index, 7)])
    return image


def coloured(values):
    return grey(np.array(sorted(COLOURS.values()))[values])


def items(images, kind="PNG"):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, kind)
    return [Item(number, None, bytes, mask=partial(bytes, file.getvalue())) for number, file in enumerate(files)]


def read(images, kind="PNG", **settings):
    masks = MaskFormat.find(given := items(images, kind), DataSettings(**settings))
    return masks, np.array(list(map(masks.read, given)))


@pytest.mark.parametrize(
    ("write", "form", "names"),
    [
        (with_palette, "palette", ["0", "1", "2"]),
        (lambda values: grey(7 * values), "grey", ["0", "7", "14"]),
        (lambda values: grey(1000 * values, np.uint16), "grey", ["0", "1000", "2000"]),
        (lambda values: grey(values).convert("RGBA"), "grey", ["0", "1", "2"]),
        (coloured, "colour", ["#1e1ec8", "#1ec81e", "#c81e1e"]),
        (lambda values: coloured(values).quantize(), "colour", ["#1e1ec8", "#1ec81e", "#c81e1e"]),
    ],
)
def test_every_form_gives_the_same_classes(write, form, names):
    masks, found = read(list(map(write, CLASSES)))
    assert (masks.form, masks.names) == (form, names)
    np.testing.assert_array_equal(found, CLASSES)


@pytest.mark.parametrize("mode", ["L", "1", "RGB", "P"])
def test_white_is_the_object_and_is_not_ignored(mode):
    masks, found = read([grey(255 * (values == 1)).convert(mode) for values in CLASSES])
    assert masks.names == ["background", "object"]
    np.testing.assert_array_equal(found, np.equal(CLASSES, 1))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_soft_edges_are_cut(kind):
    large = [values.repeat(5, 0).repeat(5, 1)[3:] == 1 for values in CLASSES]
    masks, found = read([grey(255 * values).filter(ImageFilter.GaussianBlur(kind == "PNG")) for values in large], kind)
    assert masks.form == "soft" and (found == large).mean() > 0.995


@pytest.mark.parametrize("write", [coloured, lambda values: grey(100 * values), grey])
def test_several_classes_as_jpeg_are_refused(write):
    with pytest.raises(UsageError, match="Save them as PNG"):
        read(list(map(write, CLASSES)), "JPEG")


@pytest.mark.parametrize(
    ("write", "settings"),
    [
        (lambda values: with_palette(np.array([0, 1, 255])[values]), {}),
        (lambda values: grey(np.array([0, 1, 255])[values]), {}),
        (grey, {"ignore_index": 2}),
        (with_palette, {"ignore_index": "#fd0207"}),
        (coloured, {"ignore_index": "#C81E1E"}),
    ],
)
def test_unlabelled_pixels_are_ignored(write, settings):
    masks, found = read(list(map(write, CLASSES)), **settings)
    np.testing.assert_array_equal(found, np.array([0, 1, -1])[np.array(CLASSES)])
    assert "is not scored" in masks.describe()


def test_a_damaged_or_turned_mask_is_refused():
    with pytest.raises(UsageError, match=r"Cannot read the mask of a\.jpg"):
        MaskFormat.find([item := Item("a.jpg", None, bytes, mask=lambda: b"junk")], DataSettings())
    check_fit(item, (3, 480, 640), (120, 160))
    with pytest.raises(UsageError, match="640 x 480 pixels, and its mask 480 x 640"):
        check_fit(item, (3, 480, 640), (640, 480))


@pytest.mark.parametrize(
    "pairs",
    [
        {"train/images/a.jpg": "train/masks/a.png", "test/images/a.jpg": "test/masks/a.png", "test/images/b.jpg": None},
        {"images/train/a.jpg": "annotations/train/a.png", "images/val/a.jpg": "annotations/val/a.png"},
        {"train_images/a.jpg": "train_masks/a.png", "test_images/a.jpg": None},
        {"A.jpg": "A_mask.png", "b_image.jpg": "b_mask.png"},
        {"1_sat.jpg": "1_mask.png", "2_sat.jpg": "2_mask.png"},
        {f"images/a_{number}_leftImg8bit.png": f"gtFine/a_{number}_gtFine_labelIds.png" for number in range(2)},
        {"JPEGImages/a.jpg": "SegmentationClass/a.png"},
        {"train/good/0.png": None, "test/good/0.png": None, "test/cut/0.png": "ground_truth/cut/0_mask.png"},
    ],
)
def test_each_image_gets_its_own_mask(pairs, tmp_path):
    source = list_source(with_masks(tmp_path, pairs, filter(None, pairs.values())), DataSettings())
    found = {item.id: item.mask and item.mask() for table in source.tables for item in table.items()}
    assert found == {image: mask and tmp_path / mask for image, mask in pairs.items()}


def with_masks(root, images, masks):
    photo, mask = encoded(picture(0)), encoded(grey(CLASSES[0]))
    return write_files(root, dict.fromkeys(images, photo) | dict.fromkeys(masks, mask))


def test_two_masks_for_one_image_are_chosen_between_by_name(tmp_path):
    with_masks(tmp_path, ["a.jpg"], ["a_mask1.png", "a_mask2.png"])
    with pytest.raises(UsageError, match=r"several masks.*--data\.mask_name mask1"):
        opened(tmp_path).train.item(0).mask()
    assert opened(tmp_path, mask_name="mask2").train.item(0).mask().name == "a_mask2.png"


def test_masks_come_from_tables_and_data_sets_too(tmp_path):
    root = write_scenes(tmp_path, 1)
    (root / "a.csv").write_text("image,mask\ntrain/images/0.png,train/masks/0.png\ntest/images/0.png,\n")
    columns = {"image": [str(root / "train/images/0.png")] * 2, "annotation": [str(root / "train/masks/0.png"), None]}
    dataset = datasets.Dataset.from_dict(columns).cast(datasets.Features(dict.fromkeys(columns, datasets.Image())))
    for data in (opened(root / "a.csv"), opened("unused", dataset)):
        masked, bare = data.train.items()
        np.testing.assert_array_equal(MaskFormat.find([masked], DataSettings(ignore_index=9)).read(masked), scene(0)[1])
        assert bare.mask is None


def test_a_folder_with_lists_of_its_splits_keeps_its_masks(tmp_path):
    root = write_scenes(tmp_path, 3) / "train"
    write_files(root, {"train.txt": b"images/0.png\nimages/2.png\n", "val.txt": b"images/1.png\n"})
    data = opened(root)
    assert [item.mask().name for images in (data.train, data.eval) for item in images.items()] == [
        "0.png",
        "2.png",
        "1.png",
    ]
    listed = opened(root / "val.txt")
    assert with_masks_beside(listed.train, listed.sources[0]).item(0).mask() == root / "masks/1.png"


@pytest.mark.parametrize(
    ("stored", "settings"),
    [([0, 128, 255], {}), ([0, 1, 255], {"ignore_index": "off"}), ([0, 1, 255], {"ignore_index": 9})],
)
def test_255_can_be_a_class(stored, settings):
    np.testing.assert_array_equal(read([grey(np.array(stored)[each]) for each in CLASSES], **settings)[1], CLASSES)


def test_one_object_may_be_1_in_some_masks_and_255_in_others():
    objects = [values == 1 for values in CLASSES[:2]]
    np.testing.assert_array_equal(read([grey(objects[0]), grey(255 * objects[1])])[1], objects)


def test_255_that_never_meets_another_class_is_asked_about():
    images = [grey(CLASSES[0]), grey(255 * (CLASSES[1] == 1))]
    with pytest.raises(UsageError, match="may be a class or mean unlabelled"):
        read(images)
    assert MaskFormat.find(items(images), DataSettings(), marks_faults=True).values == [0, 1, 2, 255]
