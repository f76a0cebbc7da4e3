"""What a model card says of the model that a run started from."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import ModelCard

from .files import CARD_FILE
from .settings import LICENCE_PATTERN, check_repo_id


@dataclass(frozen=True)
class Lineage:
    class_name: str
    hub_id: str | None  # of the parent, or if that is a folder, of the model that it came from in turn
    is_local: bool
    licence: str

    @classmethod
    def read(cls, folder: Path, class_name: str, hub_id: str | None) -> "Lineage":
        """Only what has the form of an id is taken from the parent's card."""
        licence, ancestor = "unknown", None
        with suppress(Exception):  # It has no card, or one that is not YAML.
            metadata = ModelCard((folder / CARD_FILE).read_text(encoding="utf-8-sig")).data
            stated = str(_only(metadata.get("license")) or licence).lower()
            licence = stated if re.fullmatch(LICENCE_PATTERN, stated) else "other"
            ancestor = check_repo_id(_only(metadata.get("base_model")))
        return cls(class_name, hub_id or ancestor, hub_id is None, licence)

    def sentence(self) -> str:
        link = f"[`{self.hub_id}`](https://huggingface.co/{self.hub_id})"
        if not self.is_local:
            return f"Training went on from {link}."
        return f"Training went on from a local `{self.class_name}`" + (f", based on {link}." if self.hub_id else ".")

    def terms(self) -> str:
        if self.licence == "unknown":
            return "The model that it started from states no licence."
        return f"The model that it started from is under `{self.licence}`, whose terms apply."


def _only(value: str | list[str]) -> str:
    return value[0] if isinstance(value, list) and len(value) == 1 else value  # type: ignore[return-value]
