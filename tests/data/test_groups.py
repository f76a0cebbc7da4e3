"""The splits that hf_jepa makes keep groups whole."""

import numpy as np
import pytest

from hf_jepa.data.groups import groups_of
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.evaluation.features.eval_subset import EvalSubset
from tests.data.makers import encoded, ids, opened, write_files
from tests.helpers import picture


def distinct(root, names):
    return write_files(root, {name: encoded(picture(number)) for number, name in enumerate(names)})


def folders(names):
    return {name.rpartition("/")[0] for name in names}


def clips(root):
    return distinct(root, [f"{'ab'[clip % 2]}/clip {clip}/{frame}.png" for clip in range(10) for frame in range(4)])


@pytest.mark.parametrize("seed", range(3))
def test_the_frames_of_a_clip_stay_together(seed, tmp_path):
    data = opened(clips(tmp_path), holdout=0.2, holdout_seed=seed)
    assert len(data.eval) == 8 and folders(ids(data.train)).isdisjoint(folders(ids(data.eval)))


def test_groups_can_be_turned_off(tmp_path):
    data = opened(clips(tmp_path), holdout=0.2, group_column="off")
    assert folders(ids(data.train)) & folders(ids(data.eval))


def test_the_queries_of_a_run_are_whole_clips(tmp_path):
    reader = ImageReader(DataSettings(knn_query_size=8), 8)
    subset = EvalSubset(opened(clips(tmp_path)).train, None, reader, 8)
    bank, queries = ([subset.items[row].name for row in rows] for rows in (subset.split.fitted, subset.split.scored))
    assert len(queries) == 8 and folders(bank).isdisjoint(folders(queries))


@pytest.mark.parametrize("settings", [{}, {"label_column": "off"}])
def test_class_folders_are_no_clips(settings, tmp_path):
    data = opened(distinct(tmp_path, [f"{name}/{number}.png" for name in "abcd" for number in range(3)]), **settings)
    assert groups_of(data.train, DataSettings(**settings)).tolist() == list(range(12))


def test_exact_copies_stay_together(tmp_path):
    files = {f"{number}{copy}.png": encoded(picture(number)) for number in range(10) for copy in "abc"}
    data = opened(write_files(tmp_path, files), holdout=0.3)
    assert len(data.eval) == 9 and {name[0] for name in ids(data.train)}.isdisjoint(name[0] for name in ids(data.eval))


def test_the_spans_of_a_video_stay_together(tmp_path):
    rows = "".join(f"{video}.mp4,{start},{start + 1}\n" for video in range(5) for start in range(4))
    write_files(tmp_path, {"spans.csv": f"video,start,end\n{rows}".encode()})
    data = opened(tmp_path / "spans.csv", media="video", holdout=0.2)
    assert len(data.eval) == 4 and len(np.unique(ids(data.eval))) == 1
