"""The code that travels with an export, so that it loads without hf_jepa."""

import shutil
from pathlib import Path
from typing import Any

from .. import models
from .files import (
    COMPOSITE_TYPES,
    DUAL_TYPE,
    ENTRY_CODE,
    OWN_FILES,
    OWN_IMAGE_TYPE,
    OWN_VIDEO_TYPE,
    POOLED_CODE,
    PRIOR_TYPE,
    SLOTS_TYPE,
)

# By model type: its class, for the `Auto` classes that load it
OWN_CLASSES = {
    OWN_IMAGE_TYPE: "JepaEncoder",
    OWN_VIDEO_TYPE: "JepaVideoEncoder",
    DUAL_TYPE: "JepaDualEncoder",
    SLOTS_TYPE: "JepaSlotTokenizer",
    PRIOR_TYPE: "JepaSlotPrior",
}
ENTRY_TEXT = """\
# The code of this model. Every file is named here, because transformers 4 would fail on others before this check.
from transformers.utils.versions import require_version

require_version("transformers>=5.27", "This model's code needs it: pip install --upgrade transformers")

"""


def export_code(model: Any, kind: str, folder: Path) -> dict[str, str]:
    """Returns the `auto_map` that leads to it. `kind` is the export's model type."""
    is_classifier = model is not model.base_model and kind not in COMPOSITE_TYPES
    if kind == "ijepa" and not is_classifier:
        _copy_code([POOLED_CODE], folder)
        return {"AutoModel": f"{Path(POOLED_CODE).stem}.PooledIJepaModel"}
    if kind not in OWN_CLASSES:
        return {}
    _copy_code(code := [name for name in OWN_FILES[kind] if name.endswith(".py") and name != ENTRY_CODE], folder)
    (folder / ENTRY_CODE).write_text(ENTRY_TEXT + "".join(f"from .{Path(name).stem} import *\n" for name in code))

    classes = {"AutoConfig": f"{OWN_CLASSES[kind]}Config", "AutoModel": OWN_CLASSES[kind]}
    if kind == DUAL_TYPE:
        classes["AutoModelForZeroShotImageClassification"] = OWN_CLASSES[kind]
    if is_classifier:
        classes[type(model).__name__.replace("Jepa", "AutoModel")] = type(model).__name__
    return {auto_class: f"{Path(ENTRY_CODE).stem}.{name}" for auto_class, name in classes.items()}


def _copy_code(names: list[str], folder: Path) -> None:
    for name in names:
        shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
