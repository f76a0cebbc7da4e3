"""Tables, spans and masks in the layouts that people have."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hf_jepa import UsageError
from hf_jepa.data.opening import open_data
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Item
from hf_jepa.data.video.reading import ClipReader
from tests.data.makers import encoded, ids, opened, write_files, write_tar
from tests.data.video.makers import numbered, numbers_in, video_settings, write_video
from tests.helpers import picture

PICTURES = {f"img_{number:04}_left.jpg": encoded(picture(number)) for number in range(4)}


def captioned(place):
    settings = DataSettings(train=place, holdout=0.0)
    settings.expect_captions(True, "the test")
    return {item.id: item.captions for item in open_data(settings).train.items()}


def spans(root, text, name="actions.csv", **settings):
    write_files(root, {"a.mp4": b"", name: text.encode()})
    return [(item.span, item.label) for item in opened(root, media="video", **settings).train.items()]


@pytest.mark.parametrize(
    "text",
    [
        "video,start,end,label\na.mp4,1,2.5,run\na.mp4,1200,1300,sit",
        "video_id,time_start,time_end,label\na,1,2.5,run\na,1200,1300,sit",
        "video,Begin (ms),End (ms),label\na.mp4,1000,2500,run\na.mp4,1200000,1300000,sit",
        "video,temporal_segment_start,temporal_segment_end,label\na.mp4,1,2.5,run\na.mp4,1200,1300,sit",
        "video,in,out,label\na.mp4,1,2.5,run\na.mp4,1200,1300,sit",
        "video,onset,offset,label\na.mp4,00:01,00:02.5,run\na.mp4,20:00,21:40,sit",
        "video,start,duration,label\na.mp4,1,1.5,run\na.mp4,1200,100,sit",
        'video,start,end,label\na.mp4,1,2.5,run\na.mp4,"1,200","1,300",sit\nTotal,1201,1302.5,',
        "video;start;end;label\na.mp4;1;2,5;run\na.mp4;1.200;1.300;sit",
        "```csv\nvideo,start,end,label\na.mp4,1,2.5,run\na.mp4,1200,1300,sit\n```",
    ],
)
def test_each_timed_row_is_a_sample(text, tmp_path):
    assert spans(tmp_path, text) == [((1, 2.5), "run"), ((1200, 1300), "sit")]


def test_a_time_that_cannot_be_read_names_its_row(tmp_path):
    with pytest.raises(UsageError, match=r"The row of a\.mp4: The column 'end' holds 'soon'"):
        spans(tmp_path, "video,start,end\na.mp4,1,soon", "metadata.csv")
    with pytest.raises(UsageError, match="thousands or decimals"):
        spans(tmp_path, 'video,start,end\na.mp4,1,"1,200"', "metadata.csv")


def test_a_file_that_is_cut_to_its_span_is_read_whole(tmp_path):
    write_video(path := tmp_path / "a.mp4", numbered(50))
    clip = ClipReader(video_settings(), 16, 50).read(Item("a", None, lambda: path, (30.0, 32.0)))
    assert numbers_in(clip) == list(range(50))


def test_rows_are_joined_by_the_part_that_the_names_share(tmp_path):
    data = opened(write_files(tmp_path, PICTURES | {"labels.csv": b"id,label\n3,b\n2.0,b\n1,a\n"}))
    assert data.train.all_labels() == [None, "a", "b", "b"]
    assert "labels.csv labels 3 of the 4 images." in data.notes


def test_an_open_quotation_mark_swallows_no_row(tmp_path):
    write_files(tmp_path, {"a.tsv": b'image\ttext\na.png\t"big\nb.png\tsmall\nc.png\ta 5" nail\n'})
    assert captioned(tmp_path / "a.tsv") == {"a.png": ('"big',), "b.png": ("small",), "c.png": ('a 5" nail',)}
    write_files(tmp_path, {"a.csv": b'image,text\na.png,"big\nb.png,small\nc.png,nail"\n'})
    with pytest.raises(UsageError, match=r"a\.csv, line 2"):
        captioned(tmp_path / "a.csv")


def test_numbered_keys_and_coco_files_give_captions(tmp_path):
    coco = {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 7, "caption": text} for text in ("one", "two")],
    }
    write_files(tmp_path, {"token.txt": b"a.jpg#0\tone\na.jpg#1\ttwo\n", "captions.json": json.dumps(coco).encode()})
    assert captioned(tmp_path / "token.txt") == captioned(tmp_path / "captions.json") == {"a.jpg": ("one", "two")}


def test_a_test_list_without_labels_takes_those_of_its_folders(tmp_path):
    lists = {"train.txt": b"run/0.png 1\nsit/0.png 2\n", "test.txt": b"sit/1.png\nrun/1.png\n"}
    write_files(tmp_path, lists)
    assert opened(tmp_path / "train.txt", eval=tmp_path / "test.txt").eval.all_labels() == ["2", "1"]


def test_a_path_of_classes_is_asked_about(tmp_path):
    write_files(tmp_path, {"a.csv": b"file,label\n0.png,Animalia;Aves\n1.png,Animalia;Insecta\n2.png,Animalia;Aves\n"})
    with pytest.raises(UsageError, match="several labels or one class"):
        opened(tmp_path / "a.csv")
    assert len(opened(tmp_path / "a.csv", label_type="multiclass").train.class_names()) == 2


@pytest.mark.parametrize("streaming", [False, True])
def test_dots_in_a_shards_names_keep_its_samples_apart(streaming, tmp_path):
    files = {}
    for number in range(3):
        files |= {f"scan.{number}.png": encoded(picture(number)), f"scan.{number}.cls": b"%d" % number}
    assert opened(write_tar(tmp_path / "a.tar", files), streaming=streaming).train.all_labels() == ["0", "1", "2"]


def test_a_folder_of_masks_is_no_class_whatever_its_name(tmp_path):
    random, files = np.random.default_rng(0), {}
    for number in range(5):
        files[f"leftImg/{number}.png"] = encoded(
            Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8))
        )
        files[f"fine/{number}_ids.png"] = encoded(Image.fromarray(np.uint8(np.indices((64, 64))[0] > 40 + number)))
    data = opened(write_files(tmp_path, files))
    assert ids(data.train) == [f"leftImg/{number}.png" for number in range(5)]
    assert [item.mask().name for item in data.train.items()] == [f"{number}_ids.png" for number in range(5)]


def test_a_run_lists_each_folder_once(tmp_path, monkeypatch):
    rows = "".join(f"{name},{tags}\n" for name, tags in zip(PICTURES, ["a;b", "a", "b", "b;a"], strict=True))
    write_files(
        tmp_path, {f"x/{name}": file for name, file in PICTURES.items()} | {"a.csv": f"file,tags\n{rows}".encode()}
    )
    listed, scandir = Counter(), os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.update([Path(path)]) or scandir(path))
    assert open_data(DataSettings(train=tmp_path), supervised=True).targets.names == ["a", "b"]
    assert listed[tmp_path] == listed[tmp_path / "x"] == 1


SIX = {f"images/pic{number}.png": encoded(picture(number)) for number in range(6)}
LISTS = {"train.txt": b"pic0\npic1\npic2\npic3\n", "test.txt": b"pic4\npic5\n"}


def table(header, row):
    return "\n".join([header, *(row.format(number, "ab"[number % 2]) for number in range(6))]).encode()


@pytest.mark.parametrize("folder", ["", "splits/"])
@pytest.mark.parametrize(("column", "settings"), [("label", {}), ("breed", {"label_column": "breed"})])
def test_lists_of_splits_go_with_a_table_of_labels(folder, column, settings, tmp_path):
    lists = {folder + name: text for name, text in LISTS.items()}
    data = opened(
        write_files(tmp_path, SIX | lists | {"labels.csv": table(f"image,{column}", "pic{0}.png,{1}")}), **settings
    )
    assert (data.train.all_labels(), data.eval.all_labels()) == (list("abab"), list("ab"))


@pytest.mark.parametrize("folder", ["", "splits/"])
def test_lists_of_splits_go_with_a_table_of_captions(folder, tmp_path):
    lists = {folder + name: text for name, text in LISTS.items()}
    write_files(tmp_path, SIX | lists | {"captions.csv": table("image,text", "pic{0}.png,{1}")})
    assert list(captioned(tmp_path)) == list(SIX)[:4]


def test_a_column_of_names_comes_before_row_numbers(tmp_path):
    rows = "".join(f"{row},pic{5 - row},{'ab'[row % 2]}\n" for row in range(6))
    data = opened(write_files(tmp_path, SIX | {"labels.csv": f"id,name,label\n{rows}".encode()}))
    assert data.train.all_labels() == list("bababa")


def test_a_table_of_test_labels_labels_no_training_image(tmp_path):
    files = {f"{split}/{number}.png": encoded(picture(number)) for split in ("train", "test") for number in range(6)}
    data = opened(write_files(tmp_path, files | {"test_labels.csv": table("id,label", "{0},{1}"), "a.csv": b"x"}))
    assert (data.train.labels, data.eval.all_labels()) == (None, list("ababab"))


def test_ids_may_have_lost_their_zeros(tmp_path):
    files = {f"{number:02}.png": encoded(picture(number)) for number in (9, 10)}
    assert opened(write_files(tmp_path, files | {"metadata.csv": b"id,label\n9,a\n10,b"})).train.all_labels() == [
        "a",
        "b",
    ]


def test_a_lone_time_of_day_is_no_span(tmp_path):
    assert spans(tmp_path, "file,start_time\na.mp4,14:30:00") == [(None, None)]


def test_no_span_of_a_held_out_video_is_trained_on(tmp_path):
    lists = {"train.csv": b"video,start,end\na.mp4,0,2\nb.mp4,0,2\nc.mp4,0,2", "test.csv": b"video,label\na.mp4,x"}
    lists |= dict.fromkeys(["a.mp4", "b.mp4", "c.mp4"], b"")
    write_files(tmp_path, lists)
    assert ids(opened(tmp_path / "train.csv", eval=tmp_path / "test.csv", media="video").train) == ["b.mp4", "c.mp4"]


def test_black_and_white_masks_are_known_as_jpeg_too(tmp_path):
    random, files = np.random.default_rng(0), {}
    for number in range(5):
        photo, mask = random.integers(256, size=(64, 64, 3)), 255 * (np.indices((64, 64))[0] > 40 + number)
        for folder, pixels in (("skin", photo), ("lesions", mask)):
            files[f"{folder}/{number}.jpg"] = encoded(Image.fromarray(np.uint8(pixels)), "JPEG")
    data = opened(write_files(tmp_path, files))
    assert [(item.id, item.mask().parent.name) for item in data.train.items()] == [
        (f"skin/{number}.jpg", "lesions") for number in range(5)
    ]


def test_times_in_sidecars_are_said_to_be_unused(tmp_path):
    write_files(tmp_path, {"a.mp4": b"", "a.json": b'{"action": "run", "start": 1, "end": 2}'})
    assert any(
        "times in .json files are not used" in note
        for note in opened(tmp_path, media="video", label_column="action").notes
    )
