import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import gaussian_blur

from hf_jepa.data.augmentation_settings import AugmentationSettings
from hf_jepa.data.rng import Draws
from hf_jepa.data.transforms import Augmentation, blur_kernels, blurred, solarized


def noise(count, height=20, width=24):
    return list(torch.randint(256, (count, 3, height, width), dtype=torch.uint8, generator=torch.manual_seed(0)))


def test_views_depend_on_the_position_and_not_on_the_batch():
    augment = Augmentation(16, AugmentationSettings(horizontal_flip=True, color_distortion=1, gaussian_blur=True))
    images = noise(6)
    whole = augment(images, Draws(3, 100, 6))
    assert torch.equal(whole, torch.cat([augment(images[:2], Draws(3, 100, 2)), augment(images[2:], Draws(3, 102, 4))]))
    assert not torch.equal(whole, augment(images, Draws(3, 106, 6)))
    assert not torch.equal(whole, augment(images, Draws(4, 100, 6)))


@pytest.mark.parametrize(
    ("option", "share"),
    [
        ({"horizontal_flip": True}, 0.5),
        ({"color_distortion": 1}, 0.84),
        ({"color_distortion": 1, "grayscale_probability": 1}, 1),
        ({"gaussian_blur": True}, 0.46),
    ],
)
def test_each_option_touches_its_share_of_the_images(option, share):
    images = noise(400, 8, 8)
    views = Augmentation(8, AugmentationSettings(crop_scale=(1, 1), **option))(images, Draws(0, 0, 400))
    assert np.mean([not torch.equal(a, b) for a, b in zip(views, images, strict=True)]) == pytest.approx(
        share, abs=0.07
    )


def test_crops_cover_the_share_asked_for():
    ramp = torch.arange(200, dtype=torch.uint8).expand(200, 200)
    views = Augmentation(100, AugmentationSettings(crop_scale=(0.2, 0.4)))(
        [torch.stack([ramp, ramp.T, ramp])] * 100, Draws(0, 0, 100)
    )
    spans = (views.amax((2, 3)) - views.amin((2, 3)) + 1) / 200
    areas = spans[:, 0] * spans[:, 1]
    assert 0.19 < areas.min() < 0.22 and 0.38 < areas.max() < 0.41


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (300, 2)])
def test_images_of_extreme_shapes_are_cropped(size):
    assert Augmentation(8, AugmentationSettings())(noise(2, *size), Draws(0, 0, 2)).shape == (2, 3, 8, 8)


def test_solarizing_inverts_the_bright_values_of_the_chosen_views():
    views = torch.tensor([100, 200], dtype=torch.uint8).expand(2, 3, 1, 2)
    assert solarized(views, torch.tensor([True, False]))[:, 0, 0].tolist() == [[100, 55], [100, 200]]


def test_the_blur_is_torchvisions():
    views, uniform = torch.stack(noise(3, 9, 9)), np.array([[0.1, 0.2], [0.9, 0.5], [0.3, 1.0]])
    expected = [gaussian_blur(views[0], [5, 5], [0.48] * 2), views[1], gaussian_blur(views[2], [13, 13], [2.0] * 2)]
    assert torch.equal(blurred(views, blur_kernels(9, uniform)), torch.stack(expected))


def test_colours_are_drawn_and_applied_as_in_the_first_release():
    settings = AugmentationSettings(horizontal_flip=True, color_distortion=1, gaussian_blur=True, solarize=True)
    images = [(torch.arange(3 * 300 * 300) * 37 % 251).byte().view(3, 300, 300)] * 8
    expected = [
        [56, 55, 53],
        [96, 126, 117],
        [94, 142, 164],
        [106, 106, 106],
        [87, 71, 59],
        [39, 39, 39],
        [255, 255, 255],
        [167, 167, 167],
    ]
    assert Augmentation(260, settings)(images, Draws(0, 0, 8))[:, :, 9, 9].tolist() == expected


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_crop_keeps_the_decoders_layout_which_resizes_fastest_and_gives_the_same_pixels(dtype):
    image = torch.randint(256, (40, 50, 3), generator=torch.Generator().manual_seed(0)).to(dtype).permute(2, 0, 1)
    crop = Augmentation(16, AugmentationSettings())._resized(image, [3, 5, 30, 24])
    assert crop.permute(1, 2, 0).is_contiguous()
    planar = image[None, :, 3:33, 5:29].contiguous()
    assert torch.equal(crop, torch.nn.functional.interpolate(planar, 16, mode="bilinear", antialias=True)[0])
