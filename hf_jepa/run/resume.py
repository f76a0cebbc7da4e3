"""Finds the checkpoint that `resume_from_checkpoint` names, and downloads it if needed. For the main process only."""

from pathlib import Path
from typing import Any

from ..common.console import say
from ..common.errors import UsageError
from ..common.settings import AUTO
from ..hub.mirror import HubMirror
from ..recipe.schema import Recipe
from ..recipe.yaml_file import RECIPE_FILE, read_recipe_file
from ..training.checkpoints import files
from ..training.checkpoints.mirrors import Mirror, UrlMirror, mirrored_steps
from ..training.checkpoints.search import mirrored_run_id, newest_intact
from .folder import check_free, default_folder, previous_path
from .record import MACHINE_KEYS, changed_keys, refuse_changes


def mirrors_of(recipe: Recipe) -> list[Mirror]:
    mirrors: list[Mirror] = [UrlMirror(recipe.mirror_url)] if recipe.mirror_url else []
    if recipe.hub_strategy != "end":
        mirrors.append(HubMirror(str(recipe.hub_model_id), keeps_all=recipe.hub_strategy == "all_checkpoints"))
    return mirrors


def output_folder(recipe: Recipe) -> Path:
    """Return `output_dir` if it is given, or else the folder of the run being resumed, or a default under runs/."""
    if recipe.is_set("output_dir"):
        return Path(recipe.output_dir).expanduser()
    source = recipe.resume_from_checkpoint
    if source not in (None, AUTO) and "://" not in str(source):
        run_folder, _ = _split_step(str(Path(str(source)).expanduser()))
        if files.steps_in(Path(run_folder)):
            return Path(run_folder)
    follows_parent = recipe.model.init_from and not recipe.objective.is_set("name")
    return Path(default_folder("continued" if follows_parent else recipe.objective.name, last_used=source == AUTO))


def find_checkpoint(recipe: Recipe, folder: Path) -> Path | None:
    """Return the checkpoint to resume from, or None to start at step 0. Raise if `folder` may not be written."""
    source = recipe.resume_from_checkpoint
    if source is None:
        check_free(folder)
        return None
    if source == AUTO:
        mirrors = [] if recipe.dry_run else mirrors_of(recipe)
        if not files.steps_in(folder):
            check_free(folder, may_restart=True)
        elif local_id := _local_run_id(folder):
            mirrors = [mirror for mirror in mirrors if mirrored_run_id(mirror) == local_id]
        return newest_intact(folder, mirrors)

    place, step = _split_step(source if "://" in source else str(Path(source).expanduser()))
    if "://" in source:
        if recipe.dry_run:
            raise UsageError("A dry run writes nothing, so it cannot download a checkpoint.")
        mirror = UrlMirror(place)
        if (local_id := _local_run_id(folder)) is None or local_id != mirrored_run_id(mirror):
            check_free(folder)
        found = newest_intact(folder, [mirror], step) if step in (None, *mirrored_steps(mirror)) else None
    else:
        if Path(place).resolve() != folder.resolve():
            check_free(folder)
        if step is None and Path(place, files.MANIFEST_FILE).exists():  # a checkpoint under another name
            files.verify(found := Path(place))
        else:
            found = newest_intact(Path(place), at_most=step) if step in (None, *files.steps_in(Path(place))) else None
    if found is None:
        raise UsageError(f"resume_from_checkpoint: there is no checkpoint at {source}.")
    return found


def claim_mirrors(recipe: Recipe, run_id: str) -> None:
    """Make sure that the run's mirrors can be written and hold no other run."""
    for mirror in mirrors_of(recipe):
        if isinstance(mirror, UrlMirror):
            mirror.check_usable(Path(recipe.output_dir))
        if mirrored_run_id(mirror) not in (None, run_id):
            if not (isinstance(mirror, HubMirror) and recipe.hub_overwrite):
                raise UsageError(
                    f"{mirror.address} holds another run's checkpoints. Choose another place, "
                    "or go on with that run: --resume_from_checkpoint auto."
                )
            for step in mirrored_steps(mirror):
                mirror.delete(files.folder_name(step))


def _local_run_id(folder: Path) -> str | None:
    ids = (files.run_id_of(folder / files.folder_name(step)) for step in reversed(files.steps_in(folder)))
    return next(filter(None, ids), None)


def _split_step(location: str) -> tuple[str, int | None]:
    """Split a location into a run folder and a step: ("run", 5) for "run/checkpoint-5", ("run", None) for "run"."""
    parent, _, name = location.replace("\\", "/").rstrip("/").rpartition("/")
    step = files.step_of(name)
    return (location, None) if step is None else (parent or ".", step)


def restarted(folder: Path, given: dict[str, Any], brings_data: bool) -> tuple[Recipe, dict[str, Any]] | None:
    """Take the recipe of a run that was stopped before its first checkpoint, under the settings that are `given`.

    Returns it with what now counts as asked for. None if there is no such run, or if a whole new one replaces it.
    """
    if not (folder / RECIPE_FILE).exists():
        return None
    saved = Recipe.from_layers(read_recipe_file(folder / RECIPE_FILE)).flat(only_given=True)
    changed = changed_keys(given, saved)
    # The recipe's sizes and statistics were fitted to its data, and no fingerprint is there yet to check other data.
    if brings_data or ("data.train" in given and (changed or given["data.train"] != saved.get("data.train"))):
        kept = previous_path(folder / RECIPE_FILE).name
        say(f"Starting afresh with these settings. The earlier {RECIPE_FILE} is kept as {kept}.")
        return None
    refuse_changes(changed, given, saved)
    say(f"Going on with the settings in {folder / RECIPE_FILE}.")
    recipe = Recipe.from_layers(saved, given)
    asked = recipe.flat(only_given=True)
    return recipe, {key: value for key, value in asked.items() if key in given or key not in MACHINE_KEYS}
