"""Finding the model that a user names."""

from pathlib import Path

from ..common.errors import UsageError


def model_place(name: str) -> str:
    """A folder that exists, or what may be a Hub id."""
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if not Path(name).is_dir() and (name.count("/") != 1 or Path(name).parent.exists()):
        if Path(name).is_file():
            raise UsageError(f"{name} is a file. Give a model's folder; `hf-jepa convert` makes one of a checkpoint.")
        raise UsageError(f"{name} does not exist. Give a model's folder, or its Hub id as org/name.")
    if Path(name, "checkpoint.json").exists():
        raise UsageError(f"{name} is a checkpoint, which is for resuming. Give a finished run's folder, or its best/.")
    return name
