"""The code of our first release, which benchmarks run beside today's because machines differ."""

import shutil
import subprocess
from pathlib import Path

COMMIT = "65f2a9e"


def unpacked(folder: Path) -> Path:
    """Write its package into the new `folder`. A `python -m` that starts there imports it."""
    archive, root = folder.with_suffix(".tar"), Path(__file__).parents[1]
    subprocess.run(["git", "archive", "--output", archive, COMMIT, "hf_jepa"], cwd=root, check=True)
    shutil.unpack_archive(archive, folder)
    return folder
