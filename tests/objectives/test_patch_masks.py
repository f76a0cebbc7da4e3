import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_jepa.data.rng import Draws
from hf_jepa.objectives.jepa.grown_blocks import BlockGroup, GrownBlocks
from hf_jepa.objectives.jepa.masks import RandomMasks, RectangleMasks, ReferenceMasks


def default_blocks(side, context_ratio=0.25):
    return GrownBlocks(BlockGroup((1, side, side), 4, (0.15, 0.2), (1, 1), (0.75, 1.5)), context_ratio)


@pytest.mark.parametrize("side", range(2, 18))
@pytest.mark.parametrize("make", [default_blocks, RectangleMasks, lambda side: RandomMasks(side, 0.6)])
def test_fixed_shape_masks_work_on_any_grid(make, side):
    sampler = make(side)
    masks, later = sampler(Draws(0, 0, 64)), sampler(Draws(0, 64, 64))
    assert [part.shape for part in masks] == [part.shape for part in later]
    assert not np.array_equal(masks.targets, later.targets)
    for context, targets in zip(*masks, strict=True):
        assert context.size and targets.size
        assert not set(context.ravel()) & set(targets.ravel())
        assert (np.diff(context) > 0).all() and (np.diff(targets) > 0).all()
    assert set(np.concatenate([part.ravel() for part in masks])) == set(range(side**2))


@pytest.mark.parametrize(
    ("side", "shapes", "context"),
    [(7, [(3, 3)], 13), (8, [(3, 4), (4, 3)], 16), (14, [(5, 6), (6, 5)], 76), (16, [(6, 7), (7, 6)], 88)],
)
def test_rectangles_have_the_documented_geometry(side, shapes, context):
    masks = RectangleMasks(side)(Draws(0, 0, 32))
    assert masks.context.shape == (32, 1, context)
    rows, columns = np.divmod(masks.targets.reshape(128, -1), side)
    assert sorted(set(zip(np.ptp(rows, axis=1) + 1, np.ptp(columns, axis=1) + 1, strict=True))) == shapes
    assert masks.targets.shape[-1] == np.prod(shapes[0])


def test_default_blocks_have_the_documented_sizes():
    assert [part.shape for part in default_blocks(14)(Draws(0, 0, 8))] == [(8, 1, 49), (8, 1, 93)]


def test_a_context_is_at_most_what_the_blocks_leave():
    masks = default_blocks(14, context_ratio=0.9)(Draws(0, 0, 2))
    assert (np.sort(np.concatenate(masks, axis=-1)) == np.arange(196)).all()


@pytest.mark.parametrize("sampler", [RectangleMasks, ReferenceMasks])
@pytest.mark.parametrize("allow_overlap", [False, True])
def test_contexts_overlap_targets_only_when_allowed(sampler, allow_overlap):
    masks = sampler(14, contexts=2, allow_overlap=allow_overlap)(Draws(0, 0, 16))
    assert masks.context.shape[1] == 2
    assert any(np.isin(context, targets).any() for context, targets in zip(*masks, strict=True)) == allow_overlap


def test_reference_masks_have_the_statistics_of_the_official_sampler():
    batches = [ReferenceMasks(14)(Draws(0, 128 * number, 128)) for number in range(60)]
    assert np.mean([masks.context.shape[-1] for masks in batches]) == pytest.approx(50, abs=4)
    assert np.mean([masks.targets.shape[-1] for masks in batches]) == pytest.approx(33, abs=1.5)
    assert np.mean([len(np.unique(t)) for masks in batches for t in masks.targets]) == pytest.approx(87, abs=3)
    share = np.bincount(np.concatenate([masks.context.ravel() for masks in batches]), minlength=196) / (60 * 128)
    assert share[:14].mean() == pytest.approx(0.75, abs=0.03)
    assert share[-14:].sum() == 0


@pytest.mark.parametrize("side", [2, 3, 4, 5])
def test_reference_masks_return_on_grids_smaller_than_min_keep(side):
    assert all(part.size for part in ReferenceMasks(side)(Draws(0, 0, 4)))


def ranges(low, high):
    return st.tuples(st.floats(low, high), st.floats(low, high)).map(sorted).map(tuple)


BLOCK_OPTIONS = st.tuples(st.integers(2, 20), st.integers(1, 8), ranges(0.01, 1), ranges(0.2, 5), st.integers(1, 3))
FIXED_SHAPE = BLOCK_OPTIONS.map(lambda options: RectangleMasks(*options)) | st.builds(
    RandomMasks, st.integers(2, 20), st.floats(0.001, 0.999)
)


@given(FIXED_SHAPE, st.integers(0, 2**40), st.integers(0, 10**12), st.integers(1, 5))
def test_any_fixed_shape_masks_are_disjoint_and_independent_of_the_batch(sampler, seed, first, cut):
    whole = sampler(Draws(seed, first, 6))
    halves = sampler(Draws(seed, first, cut)), sampler(Draws(seed, first + cut, 6 - cut))
    for part, *pieces in zip(whole, *halves, strict=True):
        assert np.array_equal(part, np.concatenate(pieces))
        assert part.size and part.min() >= 0 and part.max() < sampler.side**2 and (np.diff(part) > 0).all()
    assert not any(np.isin(context, targets).any() for context, targets in zip(*whole, strict=True))


@given(BLOCK_OPTIONS, ranges(0.01, 1), st.integers(0, 500), st.integers(0, 2**40))
def test_any_reference_masks_return_cells_of_the_grid(options, context_scale, min_keep, seed):
    for part in ReferenceMasks(*options, False, context_scale, min_keep)(Draws(seed, 0, 2)):
        assert part.size and part.max() < options[0] * (options[0] - 1) and (np.diff(part) > 0).all()
