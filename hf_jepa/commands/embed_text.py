"""`hf-jepa embed --text`: a dual encoder's vector for each sentence."""

from collections.abc import Sequence
from pathlib import Path

from accelerate import PartialState

from ..backbones.saved_model import Place, SavedModel
from ..backbones.text_tower import TEXTS_AT_ONCE, embed_texts, load_tokenizer, tokenized
from ..common.console import say
from ..common.errors import UsageError
from ..data.captions import read_sentences
from ..evaluation.features.feature_files import SUFFIXES, write_features
from .embed import Embeddings
from .options import EMBED_FLAGS
from .output import writing_to
from .shared import data_settings, start, writable


def embed_text(model: Place, texts: str | Sequence[str], out: Place | None = None) -> Embeddings | None:
    """Embed `texts` with a dual encoder. Write the vectors to `out`, or return them if `out` is None.

    The ids are the texts. The vectors have unit length, so the dot product with a vector that `embed` gives for the
    same model is their cosine similarity.
    """
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UsageError("Give one or more texts, none of them empty.")
    texts = [text.encode(errors="replace").decode() for text in texts]
    path = None if out is None else writable(out, SUFFIXES)
    saved = SavedModel.find(model)
    saved.check_aligns_text("Embedding text needs")
    dual, tokenizer = saved.load(start(None, None)[0]), load_tokenizer(saved.name)

    parts = [texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE)]
    if truncated := sum(int(tokenized(tokenizer, part)["truncated"].sum()) for part in parts):
        say(f"Warning: {truncated:,} texts are cut off at the model's {tokenizer.model_max_length} tokens.")
    if path is None:
        return Embeddings(list(texts), None, embed_texts(dual, tokenizer, texts).numpy())
    if PartialState().is_main_process:
        with writing_to(path):
            write_features((({"id": part}, embed_texts(dual, tokenizer, part).numpy()) for part in parts), path)
        say(f"Wrote {path}")
    return None


def texts_in(file: Path, caption_column: str | None) -> list[str]:
    settings = data_settings({"caption_column": caption_column}, EMBED_FLAGS)
    settings.expect_captions(True, "")
    return [sentence.captions[0] for sentence in read_sentences(file.expanduser(), settings)]
