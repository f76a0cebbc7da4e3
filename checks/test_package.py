"""The package as users install it: in new environments, outside the checkout. `make check-package` runs this."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from hf_jepa import __version__
from tests.helpers import ROOT

USE = """
import sys
sys.modules["hf_jepa"] = None
from transformers import pipeline
print(len(pipeline("image-feature-extraction", model="out", trust_remote_code=True)(sys.argv[1], pool=True)[0]))
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of the last commit, so that nothing untracked gets in."""
    run("git", "clone", ROOT, ".", cwd=(folder := tmp_path_factory.mktemp("clone")))
    return folder


@pytest.fixture(scope="module")
def built(clone):
    """The wheel is built from the sdist."""
    run(sys.executable, "-m", "build", cwd=clone)
    return next(clone.glob("dist/*.tar.gz")), next(clone.glob("dist/*.whl"))


def test_the_sdist_and_the_wheel_are_whole(clone, built):
    tracked = set(run("git", "ls-files", cwd=clone).splitlines())
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()}
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert {name for name in tracked if not name.startswith(".git")} <= in_sdist
    assert "hf_jepa/py.typed" in in_wheel and in_wheel == {name for name in tracked if name.startswith("hf_jepa/")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_and_its_model_is_used(source, clone, built, photos, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    tools = tmp_path / "env/bin"
    try:
        run(tools / "pip", "install", built[1] if source == "wheel" else f"git+{clone.as_uri()}", cwd=tmp_path)
        assert __version__ in run(tools / "hf-jepa", "--version", cwd=tmp_path)
        launch = [tools / "accelerate", "launch", "-m", "hf_jepa"] if source == "git" else [tools / "hf-jepa"]
        run(*launch, "train", "--max_steps", 100, "--eval_steps", 0, "--output_dir", "out", cwd=tmp_path)
        results = json.loads((tmp_path / "out/results.json").read_text())
        assert results["verdict"].startswith("Learning") and (tmp_path / "out/report.html").exists()
        run(tools / "hf-jepa", "embed", "out", photos, "--out", "features.parquet", cwd=tmp_path)
        assert run(tools / "python", "-c", USE, photos / "cat/0.png", cwd=tmp_path).strip() == "96"
    finally:
        shutil.rmtree(tmp_path / "env")  # several gigabytes
