import shutil

import datasets
import numpy as np
import pytest
from PIL import Image

from hf_jepa import Recipe, UsageError, train
from hf_jepa.data.opening import open_data
from hf_jepa.data.video.reading import ClipReader
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.features.pixels import pixel_features
from hf_jepa.evaluation.probes.knn import knn_accuracy
from tests.data.video.makers import numbered, numbers_in, read_clip, video_settings, write_video
from tests.helpers import TINY

COUNTING = list(range(12))


def write_frames(folder):
    folder.mkdir(parents=True)
    for number, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(folder / f"frame{number}.png")


@pytest.fixture
def mixed(tmp_path):
    write_video(tmp_path / "data/run/my clip.mp4", numbered(12))
    write_video(tmp_path / "data/walk/b.webm", numbered(12))
    write_frames(tmp_path / "data/walk/some frames")
    return tmp_path / "data"


EXPECTED = {"run/my clip.mp4": "run", "walk/b.webm": "walk", "walk/some frames": "walk"}


def labels_by_id(train, dataset=None, **given):
    """Having checked that each video counts from 0 to 11."""
    settings = video_settings(train=str(train), **given)
    videos = open_data(settings, dataset).train
    items = [videos.item(index) for index in range(len(videos))]
    assert [numbers_in(ClipReader(settings, 16, 12).read(item)) for item in items] == [COUNTING] * len(items)
    return {item.id: item.label for item in items}


def test_a_folder_of_files_and_frames(mixed):
    Image.new("RGB", (8, 8)).save(mixed / "run/poster.jpg")
    (mixed / "walk/b.webm").rename(mixed / "walk/b")
    assert labels_by_id(mixed) == {name.removesuffix(".webm"): label for name, label in EXPECTED.items()}
    assert open_data(video_settings(train=str(mixed))).skipped["images beside videos or folders of frames"] == 1


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_archives(kind, mixed):
    assert labels_by_id(shutil.make_archive(mixed, kind, mixed)) == EXPECTED


@pytest.mark.parametrize(
    ("header", "separator"), [("", " "), ("", ","), ("video,label\n", ","), ("path\tlabel\n", "\t")]
)
def test_lists(header, separator, mixed):
    (mixed / "list.csv").write_text(header + "".join(f"{name}{separator}{label}\n" for name, label in EXPECTED.items()))
    assert labels_by_id(mixed / "list.csv") == EXPECTED


def test_a_list_of_folders_alone(mixed):
    (mixed / "list.txt").write_text("walk/some frames/\n")
    assert labels_by_id(mixed / "list.txt") == {"walk/some frames": None}


def test_one_folder_of_images_is_a_video_or_stills(mixed):
    assert labels_by_id(mixed / "walk/some frames") == {".": None}
    assert open_data(video_settings(train=str(mixed / "walk/some frames"), frame_folders=False)).size == 12


@pytest.mark.parametrize("streaming", [False, True])
def test_a_video_column(streaming, mixed, tmp_path):
    cells = [{"bytes": (mixed / name).read_bytes(), "path": None} for name in list(EXPECTED)[:2]]
    dataset = datasets.Dataset.from_dict({"film": cells, "label": ["run", "walk"]})
    dataset.cast_column("film", datasets.Video()).to_parquet(tmp_path / "films.parquet")
    assert list(labels_by_id(tmp_path / "films.parquet", streaming=streaming).values()) == ["run", "walk"]


def test_a_preview_and_a_table_of_frames_beside_the_frames(tmp_path):
    write_frames(tmp_path / "one")
    write_video(tmp_path / "one/preview.gif", numbered(2))
    (tmp_path / "metadata.csv").write_text("file_name,label\n" + "".join(f"one/frame{n}.png,x\n" for n in range(12)))
    assert labels_by_id(tmp_path) == {"one": "x"}


def test_python_data(mixed):
    paths = [str(mixed / f"walk/some frames/frame{number}.png") for number in range(12)]
    assert labels_by_id("x", [paths, tuple(map(Image.open, paths)), (paths, "a")]) == {0: None, 1: None, 2: "a"}
    frames = list(map(Image.fromarray, numbered(12)))
    assert labels_by_id("x", [(numbered(12), "a"), (frames, "b"), frames]) == {0: "a", 1: "b", 2: None}
    assert labels_by_id("x", datasets.Dataset.from_dict({"frames": [frames]})) == {0: None}


def test_an_image_run_is_told_about_videos(videos, tmp_path):
    with pytest.raises(UsageError, match=r"20 videos.*--objective.name vjepa"):
        train(Recipe.from_layers(TINY, {"data.train": videos, "output_dir": tmp_path}))


@pytest.mark.parametrize("others", [("flow_x_{:05}.jpg", "flow_y_{:05}.jpg"), ("a_{}_depth.png",), ("x_{}.jpg",)])
def test_a_second_series_in_a_folder_is_not_played(others, tmp_path):
    write_frames(tmp_path / "data/clip")
    for name in (pattern.format(number) for pattern in others for number in range(13)):
        Image.new("L", (80, 16), 128).save(tmp_path / "data/clip" / name)
    data = open_data(video_settings(train=str(tmp_path / "data")))
    assert numbers_in(ClipReader(data.settings, 16, 12).read(data.train.item(0))) == COUNTING
    assert [count for what, count in data.skipped.items() if "optical flow" in what] == [13 * len(others)]
    with pytest.warns(UserWarning, match="optical flow"):  # as a table would name the folder
        assert numbers_in(read_clip(tmp_path / "data/clip", 12)) == COUNTING


@pytest.mark.parametrize("name", ["part{0}_{1}.png", "{2}_{3}.png"])
def test_frames_whose_names_make_no_second_series_all_play(name, tmp_path):
    for number, frame in enumerate(numbered(12)):
        Image.fromarray(frame).save(tmp_path / name.format(*divmod(number, 6), "ab"[number // 6], number))
    assert numbers_in(read_clip(tmp_path, 12)) == COUNTING


def test_the_sample_needs_more_than_one_frame():
    settings = video_settings()
    data, reader = open_data(settings), ClipReader(settings, 28, 8)

    def accuracy(frames):
        def rows(videos, count):
            clips = [reader.read(videos.item(index))[frames][None] for index in range(count)]
            return LabelledFeatures.of(
                np.concatenate([pixel_features(clip) for clip in clips]), videos.labels.ids[:count]
            )

        return knn_accuracy(rows(data.train, 1500), rows(data.eval, 500))

    assert accuracy([4]) < 0.31  # Chance is 0.25, give or take 0.02.
    assert accuracy(list(range(8))) > 0.75
