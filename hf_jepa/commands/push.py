"""`hf-jepa push`: upload a finished run's model."""

from pathlib import Path

from ..backbones.kinds import kind_of
from ..hub import push as hub
from ..hub.files import CONFIG_FILE


def push(folder: Path, repo_id: str, *, private: bool, overwrite: bool) -> str:
    """Upload the model in `folder` to the Hub, and return its URL."""
    kind = kind_of(hub.config_value(folder / CONFIG_FILE, "model_type"))
    return hub.push(folder, repo_id, kind.files, private=private, overwrite=overwrite)
