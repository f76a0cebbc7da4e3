import shutil

import numpy as np
import pytest
import torch

from hf_jepa.objectives.prior import latent_cache
from hf_jepa.objectives.prior.latent_cache import fixed_view, view_numbers
from tests.helpers import TINY_PRIOR, TINY_SLOTS, assert_same_run, picture, tiny_flags, train_tiny
from tests.processes import DDP, launch_forked

SMALL_SHARDS = """
import sys
from hf_jepa.cli import main
from hf_jepa.objectives.prior import latent_cache
latent_cache.SHARD_IMAGES = 5
sys.exit(main(["train", *sys.argv[1:]]))
"""


@pytest.fixture
def settings(slots_run, monkeypatch):
    monkeypatch.setattr(latent_cache, "SHARD_IMAGES", 5)
    plain = {"objective.dropout": 0, "optim": "adamw", "save_steps": 2}
    return TINY_PRIOR | plain | {"objective.tokenizer": slots_run, "objective.views": "mirror"}


def test_ten_crop_has_twenty_different_views():
    image = torch.arange(256 * 300.0).view(1, 256, 300)
    views = [fixed_view(image, 256, number) for number in view_numbers("ten_crop")]
    assert {view.shape for view in views} == {(1, 256, 256)} and len({view.numpy().tobytes() for view in views}) == 20
    assert torch.equal(fixed_view(image, 256, 1), image[..., 22:278].flip(-1))


def test_a_cache_changes_nothing_and_all_processes_build_it(photos, settings, tmp_path):
    plain, cached = train_tiny(photos, tmp_path / "plain", settings), {"objective.latent_cache": tmp_path / "cache"}
    (tmp_path / "script.py").write_text(SMALL_SHARDS)
    words = tiny_flags(photos, tmp_path / "two", settings | cached | {"per_device_train_batch_size": 4})
    assert "0 of 4 files were there" in launch_forked(DDP, words, tmp_path, str(tmp_path / "script.py"))
    assert_same_run(plain, tmp_path / "two", 1e-5)
    rows = np.concatenate([np.load(file) for file in (tmp_path / "cache").iterdir()])
    assert rows.shape == (18, 2, 4, 4) and rows.any(axis=-1).all()

    resumed = train_tiny(
        photos, tmp_path / "on", settings | cached | {"resume_from_checkpoint": plain / "checkpoint-2"}
    )
    assert_same_run(plain, resumed, 1e-5)
    assert len(list((tmp_path / "cache").iterdir())) == 4


def test_files_are_used_again_unless_they_are_stale_or_partial(photos, finished_run, settings, tmp_path, capsys):
    data, runs = shutil.copytree(photos, tmp_path / "data"), iter(range(99))

    def found(**changes):
        more = {"objective.latent_cache": tmp_path / "cache", "max_steps": 1, "data.eval": photos} | changes
        train_tiny(data, tmp_path / str(next(runs)), settings | more)
        return int(capsys.readouterr().out.partition(" of 4 files were there")[0][-1])

    assert [found(), found()] == [0, 4]
    file = next((tmp_path / "cache").iterdir())
    file.write_bytes(file.read_bytes()[:-8])
    assert found() == 3
    picture(99).save(data / "cat" / "0.png")
    assert found() == 3
    other = train_tiny(photos, tmp_path / "other", TINY_SLOTS | {"model.init_from": finished_run, "seed": 1})
    assert [found(**{"objective.views": "centre"}), found(**{"objective.tokenizer": other})] == [0, 0]

    (data / "cat" / "1.png").write_bytes(b"damaged")
    assert found(max_steps=3) == 3
    assert (tmp_path / "6" / "unreadable.txt").read_text().startswith("cat/1.png")

    for file in (tmp_path / "cache").iterdir():  # as if a read had timed out
        np.lib.format.open_memmap(file, mode="r+")[0] = np.nan
    assert [found(), found()] == [0, 4]


def test_a_frozen_encoder_draws_nothing_at_random(photos, settings, tmp_path):
    mttt = {"model.mixer": "mttt", "model.mttt_sgd": True, "model.mttt_steps": 4, "objective.encoder_steps": 1}
    settings |= {
        "objective.tokenizer": train_tiny(photos, tmp_path / "slots", TINY_SLOTS | mttt | {"learning_rate": 0.3})
    }
    cached = train_tiny(photos, tmp_path / "cached", settings | {"objective.latent_cache": tmp_path / "cache"})
    assert_same_run(train_tiny(photos, tmp_path / "plain", settings), cached, 1e-5)
