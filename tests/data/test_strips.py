"""A long, thin picture is cropped before it is enlarged."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from hf_jepa import embed
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.transforms import clip_views, evaluation_view
from hf_jepa.pretrained.saved_model import SavedModel

PROCESSORS = {
    "cropping": transformers.BitImageProcessor(size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16}),
    "cropping by a share": transformers.ConvNextImageProcessor(size={"shortest_edge": 16}),
    "squashing": transformers.ViTImageProcessor(size={"height": 16, "width": 16}),
}


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def noise(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.manual_seed(0))


def assert_near(first, second, levels=1):
    torch.testing.assert_close(first.float(), second.float(), atol=levels, rtol=0)


@pytest.mark.parametrize("shape", [(1, 2000), (2001, 1), (2, 999), (5, 320), (16, 3000), (37, 21)])
def test_the_view_is_that_of_the_whole_picture_resized(shape):
    image = noise(3, *shape)
    whole = TF.resize(image, [16], InterpolationMode.BICUBIC)
    top, left = ((side - 16) // 2 for side in whole.shape[1:])
    assert_near(evaluation_view(image, 16), whole[:, top : top + 16, left : left + 16], levels=min(shape) < 5)


def test_crops_of_a_thin_clip_run_from_end_to_end():
    clip = torch.arange(201, dtype=torch.uint8).expand(2, 3, 1, -1)
    assert [view.unique().tolist() for view in clip_views(clip, 16, 3)] == [[0], [100], [200]]


@pytest.mark.parametrize("options", [{}, {"shrink_to": 32}], ids=str)
def test_our_exports_never_enlarge_all_of_a_strip(options, finished_run):
    with LargestTensor() as largest:
        embed(finished_run, [noise(3, 1, 20_000)], **options)
    assert largest.values <= 3 * 20_000


@pytest.mark.parametrize("crops", [1, 3])
def test_nor_do_video_models(crops, video_run):
    with LargestTensor() as largest:
        embed(video_run, [noise(4, 3, 20_000, 1).permute(0, 2, 3, 1).expand(-1, -1, 2, -1)], crops=crops)
    assert largest.values <= 4 * 3 * 20_000 * 2


@pytest.mark.parametrize("way", PROCESSORS)
def test_nor_do_stock_processors(way, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    PROCESSORS[way].save_pretrained(tmp_path)
    prepare = SavedModel.find(tmp_path).load_encoder(DataSettings(), torch.device("cpu")).prepare
    strip = noise(3, 1, 20_000)
    with LargestTensor() as largest:
        ours = prepare(strip)
    assert largest.values <= strip.numel()
    assert_near(ours, PROCESSORS[way](strip, input_data_format="channels_first")["pixel_values"][0], levels=0.02)
