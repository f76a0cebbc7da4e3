import shutil

import pytest

from tests.helpers import train_tiny

SIX_STEPS = {"max_steps": 6, "save_steps": 2, "save_total_limit": 0}


@pytest.fixture(scope="session")
def unbroken(photos, tmp_path_factory):
    return train_tiny(photos, tmp_path_factory.mktemp("unbroken"), SIX_STEPS)


@pytest.fixture
def stopped(unbroken, tmp_path):
    """A run that was killed after step 6 and before its last checkpoint."""
    ignored = shutil.ignore_patterns("checkpoint-6", "model.safetensors", "results.json", "best")
    return shutil.copytree(unbroken, tmp_path / "stopped", ignore=ignored)
