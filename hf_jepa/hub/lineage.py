"""What a model card says of the model that a run started from, or learned from."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, hf_hub_download

from ..common.settings import listed
from .client import HUB_ERRORS, hub_timeout
from .files import CARD_FILE
from .settings import LICENCE_PATTERN, REPO_ID_PATTERN

UNKNOWN = "unknown"
INHERITED_KEY = "inherited_licenses"
DETAILS = {"license_name": LICENCE_PATTERN, "license_link": r"https://[\w./%#?=&~+-]+"}


@dataclass(frozen=True)
class Lineage:
    class_name: str
    hub_id: str | None  # the parent's Hub id, or for a local parent, that of its own base model
    is_local: bool
    licence: str
    licence_details: dict[str, str]  # the name and link that go with "other"
    older_licences: list[str]  # the licences of the parent's ancestors

    @classmethod
    def read(cls, folder: Path, class_name: str, hub_id: str | None) -> "Lineage":
        """Read the licences and base model from the parent's card. Only well-formed ids and links are accepted."""
        metadata: dict[str, Any] = {}
        with suppress(Exception):  # It has no card, or one that is not YAML.
            metadata = ModelCard((folder / CARD_FILE).read_text(encoding="utf-8-sig")).data.to_dict()
        stated, older = (
            [name if re.fullmatch(LICENCE_PATTERN, name) else "other" for name in map(str.lower, _texts(metadata, key))]
            for key in ("license", INHERITED_KEY)
        )
        licence, *others = stated or [UNKNOWN]
        details = {key: text for key in DETAILS for text in _texts(metadata, key) if re.fullmatch(DETAILS[key], text)}
        ancestor = next((name for name in _texts(metadata, "base_model") if re.fullmatch(REPO_ID_PATTERN, name)), None)
        return cls(class_name, hub_id or ancestor, hub_id is None, licence, details, [*others, *older])

    @classmethod
    def read_if_at_hand(cls, name: str, class_name: str, hub_id: str | None) -> "Lineage":
        """Like `read`, for a folder or a Hub model whose card can be had. Otherwise no licence is known."""
        folder = Path(name or os.devnull).expanduser()
        if hub_id and not folder.is_dir():
            with suppress(*HUB_ERRORS), hub_timeout():
                folder = Path(hf_hub_download(hub_id, CARD_FILE)).parent
        return cls.read(folder, class_name, hub_id)

    @property
    def licences(self) -> list[str]:
        """All licences whose terms still apply, with the parent's first."""
        named = self.licence_details.get("license_name", self.licence)
        return [name for name in dict.fromkeys([named, *self.older_licences]) if name != UNKNOWN]

    def sentence(self, start: str) -> str:
        """End the sentence that begins with `start`, by naming the parent."""
        link = f"[`{self.hub_id}`](https://huggingface.co/{self.hub_id})"
        if not self.is_local:
            return f"{start} {link}."
        return f"{start} a local `{self.class_name}`" + (f", based on {link}." if self.hub_id else ".")

    def terms(self) -> str:
        if not self.licences:
            return "The model that it started from states no licence."
        return f"It inherits the terms of {self._listed_licences()} with its first weights."

    def terms_as_teacher(self) -> str:
        if not self.licences:
            return "Its teacher states no licence."
        return f"It inherits the terms of {self._listed_licences()} from its teacher."

    def terms_as_text_model(self) -> str:
        if not self.licences:
            return "No licence is known for the model that its text encoder began as."
        return f"It inherits the terms of {self._listed_licences()} with its text encoder."

    def _listed_licences(self) -> str:
        return " and ".join(f"`{name}`" for name in self.licences)


def lineage_metadata(sources: list[Lineage], own_licence: str) -> dict[str, Any]:
    """The fields about the models that went into a new one, for its card's header, where a later run reads them."""
    ids = list(dict.fromkeys(source.hub_id for source in sources if source.hub_id))
    licences = list(dict.fromkeys(name for source in sources for name in source.licences))
    details = next((source.licence_details for source in sources if source.licence == own_licence), {})
    return {"base_model": ids[0] if len(ids) == 1 else ids or None, INHERITED_KEY: licences or None, **details}


def _texts(metadata: dict[str, Any], key: str) -> list[str]:
    return [str(value) for value in listed(metadata.get(key) or [])]
