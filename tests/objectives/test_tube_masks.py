import math

import numpy as np
import pytest

from hf_jepa.data.rng import Draws
from hf_jepa.objectives.jepa.grown_blocks import BlockGroup, GrownBlocks
from hf_jepa.objectives.jepa.masks import RandomMasks
from hf_jepa.objectives.jepa.vjepa import ReferenceBlocks

GRID = (8, 14, 14)
CELLS = math.prod(GRID)


def group(blocks, scale, grid=GRID, duration=(1, 1), aspect=(0.75, 1.5)):
    return BlockGroup(grid, blocks, (scale, scale), duration, aspect)


SHORT, LONG = group(8, 0.15), group(2, 0.7)


def hidden_grid(targets):
    return np.isin(np.arange(CELLS), targets).reshape(GRID)


def test_square_blocks_have_the_published_sizes():
    assert group(8, 0.15, aspect=(1, 1)).block_size(np.zeros(3)).tolist() == [8, 5, 5]
    assert group(2, 0.7, aspect=(1, 1)).block_size(np.zeros(3)).tolist() == [8, 12, 12]


@pytest.mark.parametrize(
    ("blocks", "uncut", "context", "target"), [(SHORT, 0.63, 0.22, 0.48), (LONG, 0.81, 0.06, 0.70)]
)
def test_the_reference_shares(blocks, uncut, context, target):
    assert blocks.expected_share() == pytest.approx(uncut, abs=0.015)
    alone = [ReferenceBlocks(blocks)(Draws(0, first, 1)) for first in range(200)]
    for masks in alone:
        assert sorted([*masks.context.flat, *masks.targets.flat]) == list(range(CELLS))
        assert (hidden_grid(masks.targets) == hidden_grid(masks.targets)[0]).all()
    assert np.mean([masks.targets.shape[-1] for masks in alone]) / CELLS == pytest.approx(uncut, abs=0.02)
    batches = [ReferenceBlocks(blocks)(Draws(0, 24 * first, 24)) for first in range(60)]
    shares = np.mean([[cells.shape[-1] / CELLS for cells in masks] for masks in batches], axis=0)
    assert shares == pytest.approx([context, target], abs=0.02)


def test_the_reference_options():
    masks = ReferenceBlocks(SHORT, max_temporal_keep=0.5, max_keep=100, full_complement=True)(Draws(0, 0, 4))
    assert masks.context.shape[-1] == 100 and masks.context.max() < CELLS // 2
    assert (np.sort(np.concatenate(masks, axis=-1)) == np.arange(CELLS)).all()


def test_grown_blocks_are_tubes_of_the_published_share_and_stay_blocks():
    for blocks, share in ((SHORT, 0.63), (LONG, 0.81)):
        masks = GrownBlocks(blocks)(Draws(0, 0, 16))
        assert masks.targets.shape[-1] / CELLS == pytest.approx(share, abs=0.015)
        hidden = np.stack([hidden_grid(targets) for targets in masks.targets])
        assert (hidden == hidden[:, :1]).all()
        # Scattered patches would change from one to the next about twice as often, or more.
        assert (hidden[..., 1:] != hidden[..., :-1]).mean() < share * (1 - share)


@pytest.mark.parametrize("grid", [(1, 2, 2), (2, 2, 2), (4, 3, 3), (3, 7, 7)])
@pytest.mark.parametrize("duration", [(1, 1), (0.2, 1)])
def test_any_grid_gets_a_context_and_targets_whatever_the_batch(grid, duration):
    blocks = group(8, 0.9, grid, duration)
    for sampler in (GrownBlocks(blocks), RandomMasks(grid[1], 0.99, grid[0])):
        whole, last = sampler(Draws(0, 0, 6)), sampler(Draws(0, 4, 2))
        assert whole.context.size and whole.targets.size
        assert (np.sort(np.concatenate(whole, axis=-1)) == np.arange(math.prod(grid))).all()
        assert np.array_equal(whole.targets[4:], last.targets)
    assert all(cells.size for cells in ReferenceBlocks(blocks)(Draws(0, 0, 6)))
