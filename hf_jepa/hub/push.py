"""Uploading an export to the Hub, in one commit."""

import json
import re
import shlex
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard
from huggingface_hub.errors import RemoteEntryNotFoundError

from ..common.errors import JepaError, UsageError, first_line
from .client import HUB_ERRORS, status_of, with_retries
from .files import (
    CARD_FILE,
    CONFIG_FILE,
    DUAL_CODE,
    DUAL_FILES,
    ENTRY_CODE,
    MODEL_PLACEHOLDER,
    OPTIONAL_FILES,
    PUBLISHED_FILES,
    RESULTS_FILE,
    RUN_ID_KEY,
    WEIGHTS_FILE,
)
from .privacy import without_local_names
from .settings import check_repo_id


def claim_repository(repo_id: str, run_id: str | None, *, private: bool, overwrite: bool) -> str:
    """Create the repository if need be, and make sure that this run may write to it. Returns its full id."""
    api = HfApi()
    try:
        repo_id = with_retries(lambda: api.create_repo(repo_id, private=private, exist_ok=True)).repo_id
        # Creation also "succeeds" for a repository that can only be read.
        with_retries(lambda: api.auth_check(repo_id, write=True))
        taken = not overwrite and with_retries(lambda: _holds_another_model(api, repo_id, run_id))
    except HUB_ERRORS as error:
        if status_of(error) in (401, 403):
            raise UsageError(
                f"You may not write to {repo_id}. Check its name, and log in with a write token: `hf auth login`."
            ) from error
        raise UsageError(f"Cannot use {repo_id} on the Hub: {first_line(error)}") from error
    if taken:
        raise UsageError(f"{repo_id} holds another run's model. Choose another name, or pass --hub_overwrite.")
    return repo_id


def check_licence(licence: str) -> None:
    """Check that the Hub knows `licence`. Otherwise it would refuse the model card, and only after training."""
    try:
        with_retries(ModelCard(f"---\nlicense: {json.dumps(licence)}\n---\n").validate)
    except ValueError as error:
        raise UsageError(f"hub_license: the Hub does not accept {licence}: {first_line(error)}") from error
    except HUB_ERRORS as error:
        raise UsageError(
            f"Cannot reach the Hub: {first_line(error)} Try again later, or train without --push_to_hub and use "
            "`hf-jepa push` afterwards."
        ) from error


def push(folder: Path, repo_id: str, *, private: bool = True, overwrite: bool = False) -> str:
    """Upload the export in `folder` and return its address."""
    check_repo_id(repo_id)
    if missing := [name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (folder / name).is_file()]:
        raise UsageError(f"{folder} has no {missing[0]}. Give the output folder of a finished run.")
    retry = ["hf-jepa", "push", str(folder), repo_id]
    if not private:
        retry += ["--hub_private_repo", "false"]
    if overwrite:
        retry.append("--hub_overwrite")
    kept = f"The model is safe in {folder}. To try again:\n  {shlex.join(retry)}"

    api = HfApi()
    try:
        repo_id = claim_repository(
            repo_id, _config_value(folder / CONFIG_FILE, RUN_ID_KEY), private=private, overwrite=overwrite
        )
        changes = partial(_changes, api, folder, repo_id, overwrite)
        with_retries(lambda: api.create_commit(repo_id, changes(), commit_message="Upload the model"))
    except UsageError as error:
        raise UsageError(f"{error}\n{kept}") from error
    except HUB_ERRORS as error:
        raise JepaError(f"The push to {repo_id} failed: {first_line(error)}\n{kept}") from error
    return f"{api.endpoint}/{repo_id}"


def _changes(
    api: HfApi, folder: Path, repo_id: str, overwrite: bool
) -> list[CommitOperationAdd | CommitOperationDelete]:
    names = [name for name in PUBLISHED_FILES if name not in OPTIONAL_FILES] + _remote_files(folder)
    contents: dict[str, Path | bytes] = {name: folder / name for name in names if (folder / name).is_file()}
    if CARD_FILE in contents:
        card = (folder / CARD_FILE).read_bytes()
        contents[CARD_FILE] = card.replace(MODEL_PLACEHOLDER.encode(), json.dumps(repo_id).encode())
    if RESULTS_FILE in contents:
        with suppress(ValueError, AttributeError, KeyError):  # The user has made it into something else.
            results = json.loads((folder / RESULTS_FILE).read_bytes())
            if (public := without_local_names(results)) != results:
                contents[RESULTS_FILE] = (json.dumps(public, indent=2) + "\n").encode()
    # What is left of a replaced model, such as its predictor, would pass for a part of this one.
    there = api.list_repo_files(repo_id) if overwrite else []
    stale = [CommitOperationDelete(name) for name in PUBLISHED_FILES if name in there and name not in contents]
    return [*(CommitOperationAdd(name, content) for name, content in contents.items()), *stale]


def _remote_files(folder: Path) -> list[str]:
    """List the code that the export's config leads to, and a dual encoder's tokenizer."""
    entry = folder / ENTRY_CODE
    if not entry.is_file() or entry.stem not in str(_config_value(folder / CONFIG_FILE, "auto_map")):
        return []
    code = [f"{module}.py" for module in re.findall(r"(?m)^from \.(\w+) import", entry.read_text(encoding="utf-8"))]
    return [ENTRY_CODE, *code, *(DUAL_FILES if DUAL_CODE[0] in code else ())]


def _holds_another_model(api: HfApi, repo_id: str, run_id: str | None) -> bool:
    with tempfile.TemporaryDirectory() as cache:
        try:
            config = Path(api.hf_hub_download(repo_id, CONFIG_FILE, cache_dir=cache))
        except RemoteEntryNotFoundError:
            return api.file_exists(repo_id, WEIGHTS_FILE)
        return run_id is None or _config_value(config, RUN_ID_KEY) != run_id


def _config_value(config: Path, key: str) -> str | None:
    try:
        return json.loads(config.read_bytes()).get(key)
    except (OSError, ValueError, AttributeError):
        return None
