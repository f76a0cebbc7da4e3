"""`hf-jepa embed --text`: a dual encoder's vector for each sentence."""

from collections.abc import Sequence
from pathlib import Path

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.sources.lists import read_sentences
from ..pretrained.feature_spec import FeatureSpec, sum_of_weights
from ..pretrained.saved_model import SavedModel
from ..pretrained.text_tower import TEXTS_AT_ONCE, embed_texts, load_tokenizer, tokenized
from .embed import Embeddings, add_features_file, write_features_file
from .options import EMBED_FLAGS
from .shared import data_settings, start


def embed_text(model: Place, texts: str | Sequence[str], out: Place | None = None) -> Embeddings | None:
    """Embed `texts` with a dual encoder. Write the vectors to `out`, or return them if `out` is None.

    The ids are the texts. The vectors have unit length, so the dot product with a vector that `embed` gives for the
    same model is their cosine similarity.
    """
    outputs = Outputs()
    return _embed(model, texts, outputs, None if out is None else add_features_file(outputs, out))


def embed_text_file(model: Place, file: Path, out: Place, caption_column: str | None) -> None:
    """Embed each line of a `.txt` file, or each caption in a table."""
    outputs = Outputs()
    path = add_features_file(outputs, out)
    outputs.check_inputs([file])
    settings = data_settings({"caption_column": caption_column}, EMBED_FLAGS)
    settings.expect_captions(True, "")
    _embed(
        model, [sentence.captions[0] for sentence in read_sentences(file.expanduser(), settings, say)], outputs, path
    )


def _embed(model: Place, texts: str | Sequence[str], outputs: Outputs, path: Path | None) -> Embeddings | None:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UsageError("Give one or more texts, none of them empty.")
    texts = [text.encode(errors="replace").decode() for text in texts]
    saved = SavedModel.find(model)
    saved.check_aligns_text("Embedding text needs")
    dual, tokenizer = saved.load(start(None, None)[0]), load_tokenizer(saved.name)

    parts = [texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE)]
    if truncated := sum(int(tokenized(tokenizer, part)["truncated"].sum()) for part in parts):
        say(f"Warning: {truncated:,} texts are cut off at the model's {tokenizer.model_max_length} tokens.")
    if path is None:
        return Embeddings(list(texts), None, embed_texts(dual, tokenizer, texts).numpy())
    batches = (({"id": part}, embed_texts(dual, tokenizer, part).numpy()) for part in parts)
    write_features_file(outputs, path, batches, FeatureSpec(sum_of_weights(dual), "aligned"))
    return None
