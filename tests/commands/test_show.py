import numpy as np
import pytest
import torch
from PIL import Image

from hf_jepa.cli import main
from hf_jepa.evaluation.report.pictures import masked_picture, pca_maps, similarity_map


def test_like_patches_get_like_colours():
    tokens = torch.eye(8)[torch.tensor([[0, 1], [2, 0]])]
    for picture in (pca_maps(tokens[None])[0], similarity_map(tokens, tokens[0, 0])):
        pixels = np.array(picture).astype(int)
        assert (pixels[0, 0] == pixels[1, 1]).all() and abs(pixels[0, 0] - pixels[0, 1]).max() > 100


def test_masks_are_drawn_where_they_are():
    image = torch.full((3, 4, 4), 200, dtype=torch.uint8)
    pixels = np.array(masked_picture(image, torch.tensor([[0, 1], [0, 0]]), torch.tensor([[0, 0], [1, 0]])))
    assert (pixels[0, 3] == 200).all() and (pixels[0, 0] == 50).all() and pixels[3, 0, 0] > 2 * pixels[3, 0, 2]


@pytest.mark.parametrize("stock", [False, True])
def test_show_draws_a_row_for_each_file(stock, finished_run, stock_models, odd_photos, tmp_path):
    words = [
        "show",
        stock_models / "dinov2" if stock else finished_run,
        *odd_photos.glob("dog/*"),
        "--out",
        tmp_path / "a.png",
    ]
    assert main([*map(str, words), "--patch", "0", "3"]) == 0
    sheet = Image.open(tmp_path / "a.png")
    assert sheet.size == (696, 712)
    assert sheet.getpixel((466 + 196, 22 + 28)) == (255, 240, 160)  # the chosen patch is most like itself


@pytest.mark.parametrize(
    ("words", "message"), [(["--patch", "4", "0"], "outside the grid"), (["missing.png"], "Cannot read missing.png")]
)
def test_mistakes(words, message, finished_run, odd_photos, tmp_path, capsys):
    assert (
        main(["show", str(finished_run), str(odd_photos / "cat/0.png"), *words, "--out", str(tmp_path / "a.png")]) == 2
    )
    assert message in capsys.readouterr().err
