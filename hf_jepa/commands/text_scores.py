"""`hf-jepa eval` for a dual encoder: retrieval and zero-shot labels, beside its untrained twin."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ..backbones.encoder import Encoder
from ..common.errors import UsageError
from ..data.captions import NO_CAPTION, has_captions
from ..data.image_set import ImageSet
from ..data.opening import find_split
from ..data.settings import DataSettings
from ..data.unreadable import UnreadableFiles
from ..evaluation.features.extraction import Extractor
from ..evaluation.text.results import with_text_scores
from ..evaluation.text.tasks import Candidates, TextTasks, check_pairs
from ..evaluation.text.texts import embed_texts
from .shared import name_unreadable, open_source


def open_scored(test: Any, settings: DataSettings) -> tuple[ImageSet, Candidates]:
    if settings.holdout or settings.streaming:
        raise UsageError("Retrieval compares all of --test with itself, so it takes no data.holdout and no stream.")
    source = open_source(test, settings)
    named = settings.eval_split or settings.split
    images = find_split(source, *([named] if named else ["test", "validation", "train"]))
    if not isinstance(images, ImageSet):
        raise UsageError("Retrieval cannot take a stream. Download the data first.")
    if not has_captions(images) and not (images.labels and len(images.labels.names) > 1):
        raise UsageError(f"{source.location} has neither captions nor labels. Give a table with a `text` column.")
    candidates = Candidates.open(images, settings)
    if not images.is_costly_to_describe:
        captions = {text for item in images.items() for text in item.captions}
        check_pairs(len(images), len(candidates.sentences or captions))
    return images, candidates


def text_scores(
    encoder: Encoder,
    tokenizer: Any,
    images: ImageSet,
    candidates: Candidates,
    prompts: Sequence[str],
    batch_size: int,
    workers: int,
) -> dict[str, Any]:
    subjects, reader = {"encoder": encoder, "untrained": encoder.untrained()}, encoder.prepare.reader
    extract = Extractor(
        reader,
        [encoder.prepare],
        lambda inputs: [each(inputs[0], "aligned") for each in subjects.values()],
        batch_size,
        workers,
    )
    unreadable = UnreadableFiles(reader.settings.max_unreadable)
    batches = [batch.features for batch in extract(images, unreadable, "test")]
    read = {row: item for row, item in enumerate(images.items()) if item.name not in unreadable.reasons}
    class_names = images.labels.names if images.labels else ()
    if not (tasks := TextTasks(list(read.values()), list(read), candidates, class_names, prompts, reader.settings)):
        raise unreadable.error(f"None of the test {reader.settings.noun} can be read")
    if tasks.captioned:
        unreadable.reasons |= {item.name: NO_CAPTION for item in read.values() if not item.captions}
    name_unreadable(unreadable)

    scores = {
        name: tasks.scores(torch.from_numpy(np.concatenate(vectors)), partial(embed_texts, each.dual, tokenizer))
        for (name, each), vectors in zip(subjects.items(), zip(*batches, strict=True), strict=True)
    }
    results = {"test_images": len(read), "unreadable_images": len(unreadable.reasons), "image_size": encoder.image_size}
    return with_text_scores(results, scores, tasks)
