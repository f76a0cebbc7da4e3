import io
import json
import math
import tarfile

import datasets
import pytest

from hf_jepa import UsageError
from hf_jepa.data.formats import UnreadableImage
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources.locations import list_source
from hf_jepa.data.table import Description, Item, SampleTable
from hf_jepa.data.video.reading import ClipReader, FrameSampler
from tests.data.video.makers import numbered, numbers_in, video_settings, write_video
from tests.helpers import picture, train_tiny, write_pictures
from tests.objectives.contrastive.makers import contrastive, write_table


def items_of(data, is_video=False, split="train", **given):
    settings = (video_settings if is_video else DataSettings)(**given)
    settings.expect_captions(True, "the test")
    source = list_source(data, settings)
    split = source.splits[split]
    return [split.item(row) for row in range(len(split))] if isinstance(split, SampleTable) else list(split.items())


def frames_of(item, at=0.5, **given):
    return numbers_in(ClipReader(video_settings(spread_frames=True, **given), 16, 4).read(item, (at, 0)))


def test_frames_are_spread_over_the_span():
    sampler = FrameSampler(4, spread=True)
    assert (sampler.indices(0, 33, 30, 0.5), sampler.indices(30, 60, 30, 0.5)) == ([4, 12, 20, 28], [37, 52, 67, 81])
    drawn = list(zip(*(sampler.indices(0, 9, 30, at / 201) for at in range(200)), strict=True))
    assert [set(frames) for frames in drawn] == [{0, 1, 2}, {2, 3, 4}, {4, 5, 6}, {6, 7, 8}]
    assert sampler.indices(7, 1, 30, 0.3) == [7] * 4


def test_whole_and_chunked_files_give_the_same_frames(tmp_path):
    frames = numbered(100)
    write_video(tmp_path / "videos" / "whole.mp4", frames, rate=30)
    for number in range(4):
        write_video(tmp_path / "videos" / "cut" / f"{number:04}.mp4", frames[30 * number :][:30], rate=30)
    spans = [["whole", 1, 3, "a"], ["cut", "00:00:01.00", "3,0", "b"], ["cut", 2, 2, "c"], ["cut", "", "", "d"]]
    table = write_table(tmp_path / "table.csv", [["video_id", "start_second", "end_second", "text"], *spans])
    items = items_of(table, is_video=True, root=tmp_path / "videos")
    read = [frames_of(item, chunk_seconds=1) for item in items]
    assert read == [[37, 52, 67, 81], [37, 52, 67, 81], [63, 70, 78, 85], [12, 37, 62, 86]]

    with pytest.raises(UnreadableImage, match=r"lasts 1.0 s, and data.chunk_seconds is 15"):
        frames_of(items[1])
    (tmp_path / "videos" / "cut" / "0002.mp4").unlink()
    with pytest.raises(UnreadableImage, match="chunk 0002 is missing"):
        frames_of(items[1], chunk_seconds=1)


def test_windows_stay_within_a_span(tmp_path):
    item = Item("a", None, lambda: write_video(tmp_path / "a.mp4", numbered(50), rate=10), (1.0, math.inf))
    windows = ClipReader(video_settings(spread_frames=True), 16, 4).windows(item, 2)
    assert [window.span for window in windows] == [(1, 3), (3, 5)]


def test_the_columns_of_epic_kitchens(tmp_path):
    header = "narration_id,video_id,start_timestamp,stop_timestamp,narration,verb,verb_class,noun,all_noun_classes"
    (tmp_path / "a.csv").write_text(f'{header}\nP_0,P,00:01:00.14,00:01:03.5,take  cup,take,0,cup,"[13, 2]"\n')
    [item] = items_of(tmp_path / "a.csv", is_video=True)
    assert (item.id, item.span) == ("P", (60.14, 63.5))
    assert item.description == Description(("take cup",), "0", frozenset(["13", "2"]))


def test_a_time_that_is_none_is_refused(tmp_path):
    with pytest.raises(UsageError, match="'start' holds 'soon', which is no time"):
        items_of(write_table(tmp_path / "a.csv", [["video", "start", "text"], ["a.mp4", "soon", "x"]]), is_video=True)


def as_tar(folder):
    with tarfile.open(folder / "a.tar", "w") as tar:
        picture(0).save(content := io.BytesIO(), "PNG")
        for name, data in (("a.png", content.getvalue()), ("a.txt", b"one, or\ntwo")):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return folder / "a.tar"


def with_file(name, text):
    def make(folder):
        (write_pictures(folder, ["a.png"]) / name).write_text(text)
        return folder

    return make


BOTH = ["one, or", "two"]
FORMS = {
    "JSON Lines": with_file("metadata.jsonl", json.dumps({"file_name": "a.png", "text": BOTH})),
    "a row for each": with_file("captions.csv", 'image,caption\na.png,"one, or"\na.png,two\n'),
    "a printed list": with_file("metadata.csv", f'file_name,captions\na.png,"{BOTH}"\n'),
    "numbered columns": with_file("train.tsv", "path\tcaption_1\tcaption_2\na.png\tone, or\ttwo\n"),
    "a list that NumPy printed": with_file("a.csv", "image,text\na.png,\"['one, or'\n 'two']\"\n"),
    "a first column with no number": with_file("a.tsv", "path\tcaption\tcaption_2\na.png\tone, or\ttwo\n"),
    "a row of a data set for each": lambda _: datasets.Dataset.from_dict({"image": [picture(0)] * 2, "text": BOTH}),
    "no header": with_file("list.tsv", "a.png\tone, or\na.png\ttwo\n"),
    "a text file": with_file("a.txt", "one, or\r\n\r\ntwo\r\n"),
    "a shard": as_tar,
    "datasets": lambda _: datasets.Dataset.from_dict({"image": [picture(0)], "caption": [BOTH]}),
    "a stream": lambda _: datasets.Dataset.from_dict({"image": [picture(0)], "text": [BOTH]}).to_iterable_dataset(),
    "pairs": lambda _: [(picture(0), BOTH)],
    "dictionaries": lambda _: [{"image": picture(0), "text": BOTH}],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_captions(tmp_path, form):
    [item] = items_of(FORMS[form](tmp_path))
    assert (item.captions, item.label) == (tuple(BOTH), None)


def test_folders_keep_their_splits_and_labels_beside_a_table(tmp_path):
    write_pictures(tmp_path, ["train/cat/a.png", "train/dog/b.png", "test/cat/c.png", "test/dog/d.png"])
    (tmp_path / "captions.txt").write_text("image,caption\na.png,one\ntrain/dog/b.png,two\n")
    (tmp_path / "classes.csv").write_text("id,name\n0,cat\n")
    found = [
        (item.fetch().name, item.label, item.captions)
        for split in ("train", "test")
        for item in items_of(tmp_path, split=split)
    ]
    assert found == [("a.png", "cat", ("one",)), ("b.png", "dog", ("two",)), ("c.png", "cat", ()), ("d.png", "dog", ())]


def test_spans_are_read_wherever_captions_are_and_elsewhere_on_request(tmp_path):
    write_video(tmp_path / "a.mp4", numbered(10))
    write_table(
        tmp_path / "metadata.csv", [["file_name", "start", "end", "text"], ["a.mp4", 0, 1, "x"], ["a.mp4", 1, 2, "y"]]
    )
    in_python = [{"video": "a.mp4", "start": start, "end": start + 1, "text": "x"} for start in (0, 1)]
    for data in (tmp_path, in_python):
        assert [item.span for item in items_of(data, is_video=True)] == [(0, 1), (1, 2)]
    for spans, wanted in ((True, [(0, 1), (1, 2)]), (False, [None])):
        images = list_source(str(tmp_path), video_settings(spans=spans)).splits["train"]
        assert [item.span for item in images.items()] == wanted
    with pytest.raises(UsageError, match="'start_frame' counts frames"):
        items_of([{"video": "a.mp4", "start_frame": 3, "text": "x"}], is_video=True)


def test_a_streamed_shard_gives_the_captions(tmp_path):
    assert [item.captions for item in items_of(as_tar(tmp_path), streaming=True)] == [tuple(BOTH)]


def test_bad_rows_are_counted_and_named(videos, captioned_videos, text_model, tmp_path, capsys):
    bad = ["gone,0,1,a cat", "left/0,5,6,a cat", "left/0,1,9,a cat", "left/2,1,0.5,a cat", "left/4,0.1,0.3, "]
    (tmp_path / "a.csv").write_text(captioned_videos.read_text() + "\n".join(bad))
    settings = contrastive(text_model, {"data.root": videos, "data.eval": captioned_videos})
    run = train_tiny(tmp_path / "a.csv", tmp_path / "run", settings | {"max_steps": 6})
    assert sorted((run / "unreadable.txt").read_text().splitlines()) == [
        f"gone from 0.00 to 1.00 s: there is no file {videos / 'gone'}",
        "left/0 from 1.00 to 9.00 s: the video ends at 1.20 s, before this span does (see --data.spans)",
        "left/0 from 5.00 to 6.00 s: the video ends at 1.20 s, before this span does (see --data.spans)",
        "left/2 from 1.00 to 0.50 s: a span must start at 0 or later, and not end before it starts",
        "left/4 from 0.10 to 0.30 s: its caption is empty",
    ]
    assert json.loads((run / "results.json").read_text())["unreadable_images"] == 5
    assert "Unreadable videos skipped: 5" in capsys.readouterr().out
