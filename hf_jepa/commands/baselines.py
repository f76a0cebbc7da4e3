"""The models that `hf-jepa eval` scores beside another: those that are named, and its parent."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Place
from ..evaluation.baselines import Baseline, find_baselines
from ..hub.files import OBJECTIVE_KEY
from ..hub.lineage import Lineage
from ..objectives import OBJECTIVES
from ..pretrained.saved_model import SavedModel
from ..recipe.yaml_file import RECIPE_FILE, read_recipe_file


def baselines_of(model: SavedModel, asked: Sequence[Place] | Place | None, can_score: bool) -> list[Baseline]:
    """Find the baselines that were `asked` for, with the parent. If none were, only an adapted model's parent."""
    names = [os.fspath(name) for name in ([asked] if isinstance(asked, str | os.PathLike) else asked or ())]
    if not can_score or model.kind.media(model.config) != "image":
        if names:
            raise UsageError("baselines are compared by probes on images, so they need an image model and --train.")
        return []
    objective = OBJECTIVES.get(model.config.get(OBJECTIVE_KEY, ""))
    wants_parent = bool(names) or (asked is None and objective is not None and objective.fits_to_parent)
    parent = _parent_name(model) if wants_parent and model.kind.is_our_export(model.config) else None
    try:
        find_baselines([], parent)
    except UsageError as error:
        say(f"Warning: the parent is not scored. {error}")
        parent = None
    return find_baselines(names, parent)


def _parent_name(model: SavedModel) -> str | None:
    """The `model.init_from` of the run that wrote the model or its `best/`, or else the base model in its card."""
    folder = model.download()
    for place in (folder, folder.resolve().parent) if folder.name == "best" else (folder,):
        if (recipe := place / RECIPE_FILE).is_file():
            return read_recipe_file(recipe).get("model.init_from")
    return Lineage.read(Path(folder), "", None).hub_id
