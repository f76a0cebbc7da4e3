"""Scoring DINOv2 or a convolutional network as its user would run it: with `AutoModel` and `AutoImageProcessor`."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModel, BitImageProcessor
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from hf_jepa.common.fast_linear import use_fast_linears
from hf_jepa.common.machine import Machine
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.probes.knn import KnnProbe
from hf_jepa.evaluation.probes.linear import LinearProbe

SIZES = (112, 224)
BATCH_SIZE = 16
WHITENING_FLOOR = 0.1  # as a share of the mean variance


def has_bf16() -> bool:
    return Machine.detect(torch.device("cpu"), 1).fast_bf16


@dataclass(frozen=True)
class Scorer:
    bank: datasets.Dataset
    queries: datasets.Dataset
    scored: dict[str, dict[str, Any]] = field(default_factory=dict)  # by digest: runs of no steps export the same

    def export(self, folder: Path, pooling: str) -> dict[str, Any]:
        """Score an export as it is, and with the two changes that could be folded into it."""
        files = (folder / name for name in ("model.safetensors", "preprocessor_config.json"))
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files) + pooling.encode()).hexdigest()
        if digest not in self.scored:
            features = self.features(folder)[pooling]
            changed = {"centred": self.centred(features), "whitened": self.whitened(features)}
            others = {name: self.probe(each, with_linear=False) for name, each in changed.items()}
            self.scored[digest] = self.probe(features) | others
        return self.scored[digest]

    def download(self, name: str, sizes: Sequence[int] = SIZES) -> dict[str, Any]:
        """Score a frozen model in every way: on whole images at each of `sizes`, and through its own processor."""
        pixels = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}
        views = {
            f"{size} px": BitImageProcessor(size={"shortest_edge": size}, crop_size=size, **pixels) for size in sizes
        }
        ways = {}
        for view, processor in (views | {"its own crop": None}).items():
            for pooling, features in self.features(name, processor).items():
                ways[f"{view}, {pooling}"] = self.probe(features)
                ways[f"{view}, {pooling}, centred"] = self.probe(self.centred(features), with_linear=False)
        return {probe: max(way.get(probe, 0) for way in ways.values()) for probe in ("knn", "linear")} | {"ways": ways}

    @torch.no_grad()
    def features(self, name: str | Path, processor: Any = None) -> dict[str, np.ndarray]:
        """By pooling, the features of the bank and then the queries. `processor` replaces the model's own."""
        model, processor = AutoModel.from_pretrained(name), processor or AutoImageProcessor.from_pretrained(name)
        use_fast_linears(model)
        parts = defaultdict(list)
        for images in _batches(datasets.concatenate_datasets([self.bank, self.queries])):
            inputs = processor(images, return_tensors="pt")
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16()):
                states = model(**inputs).last_hidden_state.float()
            if states.ndim == 4:
                parts["mean"].append(states.mean(dim=(2, 3)))
            else:
                parts["cls"].append(states[:, 0].clone())
                parts["mean"].append(states[:, 1:].mean(dim=1))
        return {pooling: torch.cat(each).numpy() for pooling, each in parts.items()}

    @torch.no_grad()
    def patch_cosine(self, folder: Path, parent: str) -> float:
        """How like its parent's an export's patch features still are, on a few queries."""
        inputs = AutoImageProcessor.from_pretrained(folder)(next(_batches(self.queries)), return_tensors="pt")
        ours, theirs = (AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 1:] for name in (folder, parent))
        return round(float(torch.cosine_similarity(ours, theirs, dim=-1).mean()), 3)

    def centred(self, features: np.ndarray) -> np.ndarray:
        return features - features[: len(self.bank)].mean(axis=0)

    def whitened(self, features: np.ndarray) -> np.ndarray:
        variances, axes = np.linalg.eigh(np.cov(features[: len(self.bank)].T))
        return self.centred(features) @ axes / np.sqrt(variances + WHITENING_FLOOR * variances.mean())

    def probe(self, features: np.ndarray, with_linear: bool = True) -> dict[str, float]:
        rows = LabelledFeatures.of(features, np.array([*self.bank["label"], *self.queries["label"]]))
        bank, queries = map(rows.take, np.split(np.arange(len(rows)), [len(self.bank)]))
        probes = {"knn": KnnProbe()} | ({"linear": LinearProbe()} if with_linear else {})
        return {name: float((probe.predict(bank, queries) == queries.labels).mean()) for name, probe in probes.items()}


def _batches(rows: datasets.Dataset) -> Iterator[list[Any]]:
    [column] = set(rows.column_names) - {"label"}
    return (batch[column] for batch in rows.cast_column(column, datasets.Image(mode="RGB")).iter(BATCH_SIZE))
