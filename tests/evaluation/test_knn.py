import numpy as np
import pytest
import torch

from hf_jepa import UsageError
from hf_jepa.data.image_set import Labels
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources.sample import ArrayImages
from hf_jepa.evaluation.knn import knn_predict
from hf_jepa.evaluation.monitor import KnnMonitor
from hf_jepa.evaluation.pixels import pixel_features

READER = ImageReader(DataSettings(), 4)


def shades(names, levels):
    return ArrayImages(np.array(levels, np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2), Labels.from_values(names))


def test_one_close_neighbour_outvotes_many_far_ones():
    bank = torch.tensor([[100.0, 0.0]] + [[1.0, 1.0]] * 10)
    assert knn_predict(bank, torch.tensor([1] + [0] * 10), torch.tensor([[1.0, 0.0], [1.0, 0.8]])).tolist() == [1, 0]


def test_classes_are_matched_by_name():
    train = shades(["dark", "light"] * 3, [0, 255] * 3)
    assert KnnMonitor(train, shades(["light"], [250]), READER).score(pixel_features, 4) == 1
    with pytest.raises(UsageError, match="share no class"):
        KnnMonitor(train, shades(["0"], [250]), READER)


def test_queries_from_the_training_set_do_not_vote_for_themselves():
    random = np.random.default_rng(0)
    noise = ArrayImages(
        random.integers(256, size=(500, 4, 4), dtype=np.uint8), Labels.from_values(random.integers(10, size=500))
    )
    assert KnnMonitor(noise, None, READER).score(pixel_features, 64) < 0.25
