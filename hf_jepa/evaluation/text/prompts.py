"""Prompt templates, which turn a class label into sentences for a text encoder."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from ...common.errors import UsageError
from ...common.settings import listed

PLACE = "{}"


def checked_prompts(prompts: Sequence[str]) -> list[str]:
    if lacking := [prompt for prompt in prompts if PLACE not in prompt]:
        raise UsageError(f"each prompt needs {PLACE} where the label goes, and {lacking[0]!r} has none")
    return list(prompts)


Prompts = Annotated[list[str], BeforeValidator(listed), AfterValidator(checked_prompts)]


def prompts_for(label: str, prompts: Sequence[str], is_video: bool) -> list[str]:
    default = f"a {'video' if is_video else 'photo'} of {PLACE}"
    return [prompt.replace(PLACE, label.replace("_", " ")) for prompt in prompts or [default]]
