"""Labels and masks from COCO, YOLO and Pascal VOC files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from hf_jepa import UsageError, anomalies, embed, evaluate, segment
from hf_jepa.data.segmentation_masks import MaskFormat
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources.locations import list_source
from tests.labelled import COLOURS

HEIGHT, WIDTH = 16, 32
NAMES = ["red", "green"]


def objects_in(number):
    """Class, left, top, right and bottom. Every fourth picture has none, and every fourth both."""
    left = 8 * (number // 4 % 2)
    return [[], [(0, left, 0, left + 8, 8)], [(1, 16, 8, 32, 16)], [(0, left, 8, left + 8, 16), (1, 24, 0, 32, 8)]][
        number % 4
    ]


def true_mask(number):
    """The classes are in the order of their names, after the background."""
    mask = np.zeros((HEIGHT, WIDTH), int)
    for kind, left, top, right, bottom in objects_in(number):
        mask[top:bottom, left:right] = 2 - kind
    return mask


def write_picture(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    colours = np.array([COLOURS[name] for name in ("blue", "green", "red")])[true_mask(number)]
    Image.fromarray(np.random.default_rng(number).normal(colours, 8).clip(0, 255).astype(np.uint8)).save(path)


def write_coco(root, splits, form="polygon"):
    for split, numbers in splits.items():
        ids, images, annotations = [7, 3] if split == "train" else [1, 2], [], []
        for number in numbers:
            write_picture(root / f"{split}2017/{number}.png", number)
            images.append({"id": number + 100, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH})
            for kind, left, top, right, bottom in objects_in(number):
                own = np.asfortranarray(true_mask(number) == 2 - kind, np.uint8)
                changes = np.flatnonzero(np.diff(own.ravel("F"), prepend=0))
                drawn = {
                    "box": [],
                    "polygon": [[left, top, right, top, right, bottom, left, bottom]],
                    "packed": {"size": [HEIGHT, WIDTH], "counts": coco.encode(own)["counts"].decode()},
                    "runs": {"size": [HEIGHT, WIDTH], "counts": np.diff([0, *changes, own.size]).tolist()},
                }
                box = [left, top, right - left, bottom - top] if form == "box" else [0, 0, 1, 1]
                annotations.append(
                    {"image_id": number + 100, "category_id": ids[kind], "bbox": box, "segmentation": drawn[form]}
                )
        categories = [{"id": id, "name": name} for id, name in zip(ids, NAMES, strict=True)]
        (root / "annotations").mkdir(exist_ok=True)
        whole = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/instances_{split}2017.json").write_text(json.dumps(whole))


def write_yolo(root, splits, form="box"):
    for split, numbers in splits.items():
        (root / f"labels/{split}").mkdir(parents=True)
        for number in numbers:
            write_picture(root / f"images/{split}/{number}.png", number)
            lines = []
            for kind, *corners in objects_in(number):
                x0, y0, x1, y1 = np.divide(corners, [WIDTH, HEIGHT] * 2)
                box = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
                points = {
                    "box": box,
                    "polygon": [x0, y0, x1, y0, x1, y1, x0, y1],
                    "pose": [*box, 0.1, 0.2, 2, 0.5, 0.5, 2],
                }
                lines.append(" ".join(map(str, [kind, *points[form]])))
            if lines:
                (root / f"labels/{split}/{number}.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(
        "names:\n  0: red\n  1: green\n" + ("kpt_shape: [2, 3]\n" if form == "pose" else "")
    )


def write_voc(root, splits):
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for split, numbers in splits.items():
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(f"{number:04}" for number in numbers))
        for number in numbers:
            write_picture(root / f"JPEGImages/{number:04}.png", number)
            objects = "".join(
                f"<object><name>{NAMES[kind]}</name><bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin>"
                f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
                for kind, left, top, right, bottom in objects_in(number)
            )
            size = f"<size><width>{WIDTH * (number % 2)}</width><height>{HEIGHT * (number % 2)}</height></size>"
            (root / f"Annotations/{number:04}.xml").write_text(f"<annotation>{size}{objects}</annotation>")


SPLITS = {"train": range(16), "val": range(16, 24)}
LABELS = ["[]", "red", "green", '["green", "red"]']


def number_of(item):
    return int(str(item.id).rpartition("/")[2].partition(".")[0])


def assert_true(table):
    items = list(table.items())
    masks = MaskFormat.find(items, DataSettings())
    assert masks.names == ["background", "green", "red"]
    for item in items:
        assert item.label == LABELS[number_of(item) % 4] and (masks.read(item) == true_mask(number_of(item))).all()


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize(
    ("write", "forms"),
    [
        *((write_coco, [form]) for form in ("box", "polygon", "packed", "runs")),
        *((write_yolo, [form]) for form in ("box", "polygon", "pose")),
        (write_voc, []),
    ],
)
def test_every_form_gives_the_same_labels_masks_and_splits(write, forms, is_archive, tmp_path):
    write(root := tmp_path / "set", SPLITS, *forms)
    source = list_source(shutil.make_archive(root, "zip", root) if is_archive else root, DataSettings())
    assert {name: sorted(map(number_of, table.items())) for name, table in source.splits.items()} == {
        "train": list(SPLITS["train"]),
        "validation": list(SPLITS["val"]),
    }
    for table in source.tables:
        assert_true(table)
    assert not [note for note in source.notes if "not used" in note.lower()]


def test_a_coco_file_can_be_the_data_and_can_name_the_splits_of_one_folder(tmp_path):
    write_coco(tmp_path, SPLITS)
    file = tmp_path / "annotations/instances_train2017.json"
    assert_true(table := list_source(file, DataSettings(root=str(tmp_path / "train2017"))).split("train"))
    assert table.item(0).fetch().exists()
    shutil.copytree(tmp_path / "val2017", (tmp_path / "train2017").rename(tmp_path / "images"), dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "val2017")
    assert list(map(len, list_source(tmp_path, DataSettings()).tables)) == [16, 8]


def test_the_commands_take_them(finished_run, tmp_path):
    write_yolo(tmp_path, SPLITS)
    results = evaluate(finished_run, tmp_path, probes=["linear", "segment"], image_size=32, group_column="off")
    assert results["metric"] == "mean_average_precision" and results["segment"]["miou"] > 0.7
    found = segment(finished_run, tmp_path / "images/val/19.png", train=tmp_path, image_size=32, group_column="off")
    assert found.classes == {0: "background", 1: "green", 2: "red"} and (found.masks[0] == true_mask(19)).mean() > 0.9
    odd = anomalies(finished_run, tmp_path).results
    assert odd["good_images"] == 4 and odd["image_auroc"] == 1 and odd["pixel_auroc"] > 0.8


def test_in_a_folder_that_is_being_labelled_a_picture_with_no_file_has_no_label(finished_run, tmp_path):
    for number in range(3):
        write_picture(tmp_path / f"{number}.png", number)
    (tmp_path / "classes.txt").write_text("no\r\n007\r\n")
    (tmp_path / "0.txt").write_text("")
    (tmp_path / "1.txt").write_text("1 0.5 0.5 0.2 0.2 0.93\n")
    assert embed(finished_run, tmp_path).labels == ["[]", "007", None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 12 8 4 4", "shares of the image"),
        ("2 .5 .5 .1 .1", "not among the 2"),
        ("0 .5 .5", "four or more"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
    ],
)
def test_a_damaged_file_is_named_and_its_picture_is_not_taken_for_empty(line, cause, tmp_path):
    write_yolo(tmp_path, SPLITS)
    (tmp_path / "labels/train/1.txt").write_text(f"0 .5 .5 .1 .1\n{line}")
    source = list_source(tmp_path, DataSettings())
    [item] = (item for item in source.split("train").items() if number_of(item) == 1)
    assert (item.label, item.mask) == (None, None)
    assert [note for note in source.notes if "labels/train/1.txt, line 2" in note and cause in note]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"category_id": 99}, "category_id 99"),
        ({"segmentation": {"size": [16, 32], "counts": [5, 10**9]}}, "do not fit"),
        ({"segmentation": [[0, 0, 5, 0, 5, 5, 0]]}, "pairs of numbers"),
    ],
)
def test_a_damaged_coco_file_is_refused_or_named(change, cause, tmp_path):
    write_coco(tmp_path, SPLITS)
    whole = json.loads((file := tmp_path / "annotations/instances_train2017.json").read_text())
    whole["annotations"][0] |= change
    file.write_text(json.dumps(whole))
    with pytest.raises(UsageError, match=cause):
        list_source(file, DataSettings())
    assert [note for note in list_source(tmp_path, DataSettings()).all_notes if cause in note]


def test_class_folders_and_images_of_masks_come_first(tmp_path):
    write_voc(tmp_path / "voc", SPLITS)
    (tmp_path / "voc/SegmentationClass").mkdir()
    for number in range(24):
        Image.fromarray(true_mask(number).astype(np.uint8)).save(tmp_path / f"voc/SegmentationClass/{number:04}.png")
        folder = tmp_path / "classes" / "ab"[number % 2]
        write_picture(folder / f"{number:04}.png", number)
        shutil.copy(tmp_path / f"voc/Annotations/{number:04}.xml", folder)
    table = list_source(tmp_path / "voc", DataSettings()).split("train")
    assert MaskFormat.find(list(table.items()), DataSettings()).form == "grey" and table.class_names() == set(LABELS)
    source = list_source(tmp_path / "classes", DataSettings())
    assert source.split("train").class_names() == {"a", "b"} and source.split("train").has("mask")
    assert [note for note in source.notes if "are not the labels" in note]


def test_a_detector_is_not_fitted_to_faults_whose_annotations_are_lost(finished_run, tmp_path):
    write_yolo(tmp_path / "yolo", SPLITS)
    write_voc(tmp_path / "voc", SPLITS)
    write_coco(tmp_path / "coco", SPLITS)
    file = tmp_path / "coco/annotations/instances_train2017.json"
    file.write_text(file.read_text()[:-5])
    shutil.copytree(tmp_path / "yolo", tmp_path / "renamed")
    (tmp_path / "renamed/labels/train/1.txt").rename(tmp_path / "renamed/labels/train/old.txt")
    for number in range(0, 24, 4):
        (tmp_path / f"voc/Annotations/{number:04}.xml").unlink()
    for good, cause in [
        *((inner, "lie outside") for inner in ("yolo/images/train", "voc/JPEGImages", "coco/train2017")),
        ("coco", "not valid COCO"),
        ("renamed", "old.txt, match no image"),
        ("voc", "folder of their own"),
    ]:
        with pytest.raises(UsageError, match=cause):
            anomalies(finished_run, good=tmp_path / good, save=tmp_path / "detector")


def test_a_coco_file_may_have_no_objects_at_all(tmp_path):
    write_coco(tmp_path, {"train": [0, 4]})
    assert list_source(tmp_path, DataSettings()).split("train").all_labels() == ["[]", "[]"]
    with pytest.raises(UsageError, match=r"--data\.root"):
        list_source(tmp_path / "annotations/instances_train2017.json", DataSettings())
