"""The settings for publishing a model."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from ..common.errors import UsageError
from ..common.settings import Settings, setting

REPO_ID_PATTERN = r"(?a)(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"
LICENCE_PATTERN = r"^[a-z0-9.+-]+$"


def check_repo_id(repo_id: str) -> str:
    if not re.fullmatch(REPO_ID_PATTERN, repo_id):
        raise UsageError(f"{repo_id!r} is not a Hub id. Write it as org/name, in letters, digits and _ - .")
    return repo_id


class HubSettings(Settings):
    push_to_hub: bool = setting(
        False, "Upload the finished model to the Hugging Face Hub. Write access is checked before training."
    )
    hub_model_id: Annotated[str, AfterValidator(check_repo_id)] | None = setting(
        None, "Hub repository to upload to, as org/name."
    )
    hub_strategy: Literal["end", "checkpoint", "all_checkpoints"] = setting(
        "end", "What `push_to_hub` uploads besides the final model: nothing, the latest checkpoints, or all."
    )
    hub_private_repo: bool = setting(
        True, "Make the Hub repository private if it has to be created. An existing one keeps its visibility."
    )
    hub_overwrite: bool = setting(False, "Allow the upload to replace another run's model in the Hub repository.")
    hub_license: str = setting(
        "unknown",
        "Licence of the model, as a Hub id such as apache-2.0. Default: that of the parent, teacher or text model.",
        pattern=LICENCE_PATTERN,
    )

    @model_validator(mode="after")
    def _needs_a_repository(self) -> Self:
        if self.push_to_hub and self.hub_model_id is None:
            raise ValueError("push_to_hub needs --hub_model_id org/name")
        if self.hub_strategy != "end" and not self.push_to_hub:
            raise ValueError("hub_strategy needs --push_to_hub")
        if self.hub_strategy != "end" and "/" not in str(self.hub_model_id):
            raise ValueError("hub_strategy needs the whole id, as --hub_model_id org/name")
        return self
