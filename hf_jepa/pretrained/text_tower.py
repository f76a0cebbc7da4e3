"""The text model that `objective.text_model` names, and its tokenizer."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from ..common.errors import UsageError
from ..hub.files import CONFIG_FILE, TOKENIZER_FILES
from ..hub.lineage import Lineage
from .loading import loading
from .saved_model import SavedModel

USUAL_LENGTH = 77  # CLIP's, in tokens
TEXTS_AT_ONCE = 128
LINEAGE_FILE = "lineage.json"
COUNT_FROM_2 = ("roberta", "xlm-roberta", "camembert", "mpnet")  # model types whose position ids start at 2


class TextTower:
    """A text model's config and tokenizer files, as strings. Checkpoints store them, so a resume needs no download."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = dict(files)
        self.stored = json.loads(files[CONFIG_FILE])

    @classmethod
    def open(cls, name: str) -> "TextTower":
        """Read a text model's config and tokenizer from a folder or the Hub. A repository's own code is never run."""
        saved = SavedModel.find(name)
        name, whole = saved.name, saved.config
        with loading(f"{name} as a text model with a tokenizer"):
            config = saved.kind.text_config(name, whole)
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if (
            not hasattr(config, "vocab_size")
            or not tokenizer.is_fast
            or len(tokenizer) <= len(tokenizer.all_special_ids)
        ):
            raise UsageError(f"{name} is no text encoder with a fast tokenizer, as objective.text_model must be.")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        positions = getattr(config, "max_position_embeddings", 512) - (2 if config.model_type in COUNT_FROM_2 else 0)
        tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        tokenizer.backend_tokenizer.no_truncation()  # Its own length would override that.
        tokenizer.backend_tokenizer.no_padding()
        config.update({"use_cache": False} if hasattr(config, "use_cache") else {})
        stored = {
            "text_config": {
                **json.loads(config.to_json_string(use_diff=False)),
                "_name_or_path": "",
                "dtype": "float32",
            },
            "text_pooling": whole.get("text_pooling", "own" if config.model_type == "clip_text_model" else "mean"),
            "text_model_id": saved.hub_id or whole.get("text_model_id"),
        }
        lineage = Lineage.read_if_at_hand(name, config.model_type, saved.hub_id)
        return cls({CONFIG_FILE: json.dumps(stored), LINEAGE_FILE: json.dumps(asdict(lineage)), **_saved(tokenizer)})

    @property
    def lineage(self) -> Lineage:
        return Lineage(**json.loads(self.files[LINEAGE_FILE]))

    @property
    def longest(self) -> int:
        """The longest input that the text model takes, in tokens."""
        return json.loads(self.files[TOKENIZER_FILES[1]])["model_max_length"]

    def tokenizer_files(self, length: int) -> dict[str, str]:
        """Return the tokenizer's files, set to truncate to `length` tokens."""
        content, settings = TOKENIZER_FILES
        limited = json.loads(self.files[settings]) | {"model_max_length": length}
        return {content: self.files[content], settings: json.dumps(limited, indent=2) + "\n"}

    def tokenizer(self, length: int) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, text in self.tokenizer_files(length).items():
                Path(folder, name).write_text(text, encoding="utf-8")
            config = AutoConfig.for_model(**self.stored["text_config"])
            return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


def _saved(tokenizer: Any) -> dict[str, str]:
    """Return a tokenizer's saved files, without the settings that name local paths or another processor."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        content, settings = (Path(folder, name).read_text(encoding="utf-8") for name in TOKENIZER_FILES)
    left_out = ("name_or_path", "processor_class", "auto_map", "max_length", "is_local", "local_files_only")
    kept = {key: value for key, value in json.loads(settings).items() if key not in left_out and "_file" not in key}
    return dict(zip(TOKENIZER_FILES, (content, json.dumps(kept)), strict=True))


def text_weights(name: str) -> dict[str, torch.Tensor]:
    saved = SavedModel.find(name)
    return saved.kind.load_text_model(saved.name, saved.config).state_dict()


def load_tokenizer(name: str) -> Any:
    """The tokenizer of a dual encoder, which truncates where its training did."""
    text = TextTower.open(name)
    return text.tokenizer(text.longest)


def tokenized(tokenizer: Any, texts: Sequence[str], to_full_length: bool = False) -> dict[str, torch.Tensor]:
    """Tokenize `texts` into `input_ids`, `attention_mask`, and a `truncated` flag for each text."""
    encoded = tokenizer(list(texts), padding="max_length" if to_full_length else True, truncation=True)
    batch = {key: torch.tensor(encoded[key]) for key in ("input_ids", "attention_mask")}
    return batch | {"truncated": torch.tensor([bool(each.overflowing) for each in encoded.encodings])}


@torch.no_grad()
def embed_texts(model: Any, tokenizer: Any, texts: Sequence[str]) -> torch.Tensor:
    """A dual encoder's unit vectors for `texts`, as (texts, width) on the CPU."""
    vectors = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        batch = tokenized(tokenizer, texts[start : start + TEXTS_AT_ONCE])
        vectors.append(
            model.embed_text(*(batch[key].to(model.device) for key in ("input_ids", "attention_mask"))).cpu()
        )
    return torch.cat(vectors)
