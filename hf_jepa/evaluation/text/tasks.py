"""The tasks that a dual encoder is scored on: retrieval in both directions, and zero-shot classification."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...common.console import say
from ...common.errors import UsageError, first_line
from ...data.settings import DataSettings
from ...data.sources.lists import read_sentences
from ...data.table import Description, Item, SampleTable
from .prompts import prompts_for
from .retrieval import average_precision_bytes, class_relevance, retrieval_scores

MAX_PAIRS = 200_000_000  # of a sample and a sentence


@dataclass(frozen=True)
class Candidates:
    """The retrieval candidates and relevances from `data.sentences` and `data.relevance`, checked before any work."""

    sentences: list[Description] | None = None
    relevance: np.ndarray | None = None  # (all samples, sentences)

    @classmethod
    def open(cls, images: SampleTable, settings: DataSettings) -> "Candidates":
        sentences = read_sentences(Path(settings.sentences).expanduser(), settings, say) if settings.sentences else None
        if not settings.relevance:
            return cls(sentences and _with_classes(sentences, images))
        if sentences is None:
            texts = dict.fromkeys(text for item in images.items() for text in item.captions)
            sentences = [Description((text,)) for text in texts]
        return cls(sentences, _read_relevance(Path(settings.relevance).expanduser(), (len(images), len(sentences))))


class TextTasks:
    """Retrieval on the `items` with captions, and zero-shot on those with labels. `rows` index them in their set."""

    def __init__(
        self,
        items: Sequence[Item],
        rows: Sequence[int],
        candidates: Candidates,
        class_names: Sequence[str],
        prompts: Sequence[str],
        settings: DataSettings,
    ) -> None:
        self.noun = settings.noun
        self.captioned = [place for place, item in enumerate(items) if item.captions]
        samples = [description for item in items if item.captions and (description := item.description)]
        sentences = candidates.sentences or _sentences_of(samples)
        check_pairs(len(samples), len(sentences))
        self.sentences = [sentence.captions[0] for sentence in sentences]
        self.is_own = _is_own(samples, sentences)
        if candidates.relevance is not None:
            self.relevance = torch.from_numpy(candidates.relevance[np.array(rows)[self.captioned]].astype(np.float32))
            self.relevance_from = "an array"
        else:
            by_class = class_relevance(samples, sentences)
            self.relevance = by_class.masked_fill(self.is_own, 1)
            self.relevance_from = "verbs and nouns" if by_class.any() else "equal captions"
        if samples and not (self.relevance == 1).any():
            raise UsageError("No sentence has a relevance of 1 to any sample. Check data.sentences and data.relevance.")

        number = {name: index for index, name in enumerate(class_names if len(class_names) > 1 else ())}
        self.labelled = [place for place, item in enumerate(items) if item.label in number]
        self.labels = torch.tensor([number[str(items[place].label)] for place in self.labelled])
        self.prompts = [prompts_for(name, prompts, settings.is_video) for name in number]

    def __bool__(self) -> bool:
        return bool(self.captioned or self.labelled)

    def scores(
        self, vectors: Tensor, embed: Callable[[Sequence[str]], Tensor]
    ) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Score both tasks, in all and for each sample. `vectors` are the items' unit vectors; `embed` gives texts'."""
        scores: dict[str, float] = {}
        per_query = {}
        if self.captioned:
            similarity = vectors[self.captioned] @ embed(self.sentences).T
            scores |= retrieval_scores(similarity, self.relevance, self.is_own)
            per_query["map"] = average_precision_bytes(similarity, self.relevance)
        if self.labelled:
            each = embed([text for texts in self.prompts for text in texts]).unflatten(0, (len(self.prompts), -1))
            nearest = (vectors[self.labelled] @ F.normalize(each.mean(dim=1), dim=1).T).argmax(dim=1)
            per_query["zero_shot"] = (nearest == self.labels).numpy()
            scores["zero_shot"] = float(per_query["zero_shot"].mean())
        return scores, per_query

    def protocols(self) -> dict[str, str]:
        protocols = {}
        if self.captioned:
            sizes = f"{len(self.captioned):,} {self.noun} and {len(self.sentences):,} sentences"
            protocols["retrieval"] = f"{sizes}, with relevance from {self.relevance_from}"
        if self.labelled:
            protocols["zero_shot"] = f"{len(self.labelled):,} {self.noun} of {len(self.prompts):,} classes"
        return protocols


def check_pairs(samples: int, sentences: int) -> None:
    if samples * sentences > MAX_PAIRS:
        raise UsageError(
            f"Retrieval compares at most {MAX_PAIRS:,} pairs, and {samples:,} samples by {sentences:,} sentences "
            "are more. Score a part of them."
        )


def _with_classes(sentences: list[Description], images: SampleTable) -> list[Description]:
    """A sentence with no verb or noun takes those of the first sample that it is a caption of, as in EK-100."""
    described = reversed([item.description for item in images.items() if item.description])
    first = {text: sample._replace(captions=(text,)) for sample in described for text in sample.captions}
    return [each if each.verb or each.nouns else first.get(each.captions[0], each) for each in sentences]


def _sentences_of(samples: Sequence[Description]) -> list[Description]:
    return list(dict.fromkeys(sample._replace(captions=(text,)) for sample in samples for text in sample.captions))


def _is_own(samples: Sequence[Description], sentences: Sequence[Description]) -> Tensor:
    columns: dict[str, list[int]] = {}
    for column, sentence in enumerate(sentences):
        columns.setdefault(sentence.captions[0], []).append(column)
    is_own = np.zeros((len(samples), len(sentences)), dtype=bool)
    for row, sample in enumerate(samples):
        is_own[row, [column for text in sample.captions for column in columns.get(text, ())]] = True
    return torch.from_numpy(is_own)


def _read_relevance(path: Path, shape: tuple[int, int]) -> np.ndarray:
    check_pairs(*shape)
    try:
        relevance = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise UsageError(f"data.relevance: cannot read {path}: {error.strerror or first_line(error)}.") from error
    except (ValueError, EOFError) as error:
        raise UsageError(
            f"data.relevance: {path} is no .npy array of numbers. A pickle is never loaded, because it could run code."
        ) from error
    if relevance.shape != shape:
        raise UsageError(
            f"data.relevance has the shape {relevance.shape}, and there are {shape[0]:,} samples and {shape[1]:,} "
            "sentences. Its columns are those of --data.sentences, or else the distinct captions in their order."
        )
    if relevance.dtype.kind not in "fiub" or not (relevance.min() >= 0 and relevance.max() <= 1):
        raise UsageError("data.relevance must hold numbers from 0 to 1.")
    return relevance
