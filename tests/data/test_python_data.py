"""Torch's wrappers keep their classes, and `embed` takes paths and single images."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from hf_jepa import embed
from hf_jepa.data.opening import open_data
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources import python_datasets
from tests.data.makers import opened
from tests.helpers import picture, write_pictures


def labels_of(images):
    return [images.label(row) for row in range(len(images))]


@pytest.fixture
def folders(tmp_path):
    """The second lacks the first class, so it numbers the others differently."""
    names = ["ant/0.png", "cat/0.png", "dog/0.png"]
    return ImageFolder(write_pictures(tmp_path / "a", names)), ImageFolder(write_pictures(tmp_path / "b", names[1:]))


def test_wrappers_give_the_names_of_the_classes(folders):
    first, second = folders
    data = open_data(DataSettings(), Subset(first, [2, 1]), Subset(second, torch.tensor([1, 0])))
    assert labels_of(data.train) == labels_of(data.eval) == ["dog", "cat"]
    nested = Subset(ConcatDataset([Subset(Subset(first, [2, 0]), [-1]), second]), range(3))
    assert labels_of(opened("unused", nested).train) == ["ant", "cat", "dog"]


def test_a_wrapper_has_the_fingerprint_of_its_items(folders):
    folders[0].classes = ["zebra", "cat", "dog"]
    subset = Subset(folders[0], [2, 0])
    assert opened("unused", subset).fingerprints == opened("unused", [subset[0], subset[1]]).fingerprints


def test_a_wrapper_keeps_labels_that_were_transformed(folders):
    folders[0].target_transform = lambda target: int(target > 0)
    assert labels_of(opened("unused", Subset(folders[0], range(3))).train) == ["0", "1", "1"]


def test_subsets_that_overlap_are_not_trained_on(folders):
    data = open_data(DataSettings(), Subset(folders[0], range(3)), Subset(folders[0], [2]))
    assert labels_of(data.train) == ["ant", "cat"]


def test_labels_that_are_not_read_are_pointed_out(folders, monkeypatch):
    monkeypatch.setattr(python_datasets, "MAX_ITEMS_READ_FOR_LABELS", 2)
    assert labels_of(opened("unused", Subset(folders[0], range(3))).train) == ["ant", "cat", "dog"]
    assert "Give the data set a `targets` list" in opened("unused", [(picture(0), 1)] * 3).notes[0]
    assert "not one class" in opened("unused", [(picture(0), [0, 1, 1])]).notes[0]
    assert "--data.label_column defect" in opened("unused", [{"image": picture(0), "defect": "dent"}]).notes[0]


def test_embed_names_a_list_of_paths(finished_run, photos):
    paths = [photos / "dog/1.png", str(photos / "cat/0.png")]
    for data in (paths, [(path, "pet") for path in paths], [{"path": path} for path in paths]):
        assert embed(finished_run, data).ids == list(map(str, paths))
    assert embed(finished_run, [paths[0], picture(0)]).ids == [0, 1]


def test_embed_takes_one_image(finished_run):
    expected, array = embed(finished_run, [picture(0)]).features, np.array(picture(0))
    for image in (picture(0), array, torch.from_numpy(array).permute(2, 0, 1)):
        np.testing.assert_array_equal(embed(finished_run, image).features, expected)
