import io

import datasets
import numpy as np
import pytest
import torch

from hf_jepa import UsageError
from hf_jepa.data.opening import open_data
from hf_jepa.data.sample import SAMPLE_FILE
from hf_jepa.data.settings import DataSettings
from tests.helpers import picture, run_python, tiny_flags, write_pictures
from tests.hub_stand_in import Repository


def opened(location, **settings):
    return open_data(DataSettings(train=str(location), **settings))


def label_names(images):
    return [images.labels.names[label] for label in images.labels.ids]


def table(**more_columns):
    columns = {"photo": [picture(seed) for seed in range(4)], "kind": [1, 0, 1, 0], **more_columns}
    return datasets.Dataset.from_dict(columns).cast_column("kind", datasets.ClassLabel(names=["cat", "dog"]))


def test_the_sample_is_small_balanced_and_licensed():
    data = open_data(DataSettings())
    assert np.bincount(data.train.labels.ids).tolist() == [500] * 10
    assert np.bincount(data.eval.labels.ids).tolist() == [100] * 10
    assert label_names(data.train)[:2] == ["Ankle boot", "T-shirt/top"]
    assert data.train.read(0).shape == (3, 28, 28)
    assert SAMPLE_FILE.stat().st_size < 3e6
    assert "Zalando" in SAMPLE_FILE.with_name("LICENSE").read_text()


def test_a_flat_folder_has_no_labels(tmp_path):
    images = opened(write_pictures(tmp_path, ["a.png", "b.JPG", "test_001.png"])).train
    assert [images.id(index) for index in range(len(images))] == ["a.png", "b.JPG", "test_001.png"]
    assert images.labels is None


def test_folders_are_classes(tmp_path):
    assert label_names(opened(write_pictures(tmp_path, ["dog/1.png", "cat/2.png"])).train) == ["cat", "dog"]


@pytest.mark.parametrize("form", ["save_to_disk", "to_parquet"])
def test_columns_are_found_by_type(form, tmp_path):
    path = tmp_path / ("rows.parquet" if form == "to_parquet" else "rows")
    getattr(table(), form)(path)
    images = opened(path).train
    assert label_names(images) == ["dog", "cat", "dog", "cat"]
    assert torch.equal(images.read(2), torch.from_numpy(np.array(picture(2))).permute(2, 0, 1))


def test_columns_can_be_named_and_must_be_when_ambiguous(tmp_path):
    table(mask=[picture(9, 5, 5)] * 4, site=["b", "a", "a", "b"]).save_to_disk(tmp_path)
    with pytest.raises(UsageError, match=r"photo, mask.*--data.image_column"):
        opened(tmp_path)
    with pytest.raises(UsageError, match="Did you mean photo"):
        opened(tmp_path, image_column="foto")
    images = opened(tmp_path, image_column="mask", label_column="site").train
    assert images.read(0).shape == (3, 5, 5)
    assert label_names(images) == ["b", "a", "a", "b"]


def test_a_hub_data_set_trains_and_is_credited(hub, tmp_path):
    table().to_parquet(content := io.BytesIO())
    files = {f"data/{split}-00000-of-00001.parquet": content.getvalue() for split in ("train", "test")}
    hub.repositories["org/pets"] = Repository(files)
    done = run_python("-m", "hf_jepa", "train", *tiny_flags("org/pets", tmp_path / "run"), env=hub.env)
    assert done.returncode == 0, done.stderr
    assert "4 held-out images against 4 training images" in done.stdout
    assert "datasets:\n- org/pets" in (tmp_path / "run/README.md").read_text()
