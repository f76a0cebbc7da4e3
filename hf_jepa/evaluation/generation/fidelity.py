"""The Fréchet distance and the Inception score, from `torch-fidelity`, over a feature network of the user's choice."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageClassification

from ...common.errors import UsageError, first_line
from ...data.settings import DataSettings
from ...pretrained.loading import load_model
from ...pretrained.saved_model import SavedModel

INCEPTION = "inception"
IMAGES_AT_ONCE = 50
SPLITS = 10

Statistics = dict[str, np.ndarray]  # `mu` and `sigma`, as in ADM's files


@dataclass(frozen=True)
class FeatureNetwork:
    """The network in whose features generated and real images are compared.

    Only the standard Inception's scores are called FID and Inception score, because no others compare with them.
    """

    name: str
    run: Callable[[Tensor], list[Tensor]]  # from uint8 images to their features, and then their logits if it has any
    width: int

    @classmethod
    def load(cls, name: str, device: torch.device) -> "FeatureNetwork":
        try:
            import torch_fidelity  # noqa: F401
        except ImportError as error:
            raise UsageError("These scores need the fid extra of hf_jepa: pip install torch-fidelity") from error
        run = _inception(device) if name == INCEPTION else _image_model(name, device)
        with torch.no_grad():
            return cls(name, run, run(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))[0].shape[1])

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Return a row for each image: `width` features, followed by any logits."""
        return torch.cat([torch.cat(self.run(part), dim=1).float().cpu() for part in images.split(IMAGES_AT_ONCE)])

    def statistics(self, rows: Tensor) -> Statistics:
        from torch_fidelity.metric_fid import fid_features_to_statistics

        if len(rows) < 2:
            raise UsageError("A Fréchet distance needs at least two images on each side.")
        statistics = fid_features_to_statistics(rows[:, : self.width].double())
        return statistics | {"sigma": np.atleast_2d(statistics["sigma"])}

    def scores(self, rows: Tensor, real: Statistics) -> dict[str, float]:
        from torch_fidelity.metric_fid import fid_statistics_to_metric
        from torch_fidelity.metric_isc import isc_features_to_metric

        distance, score = (
            ("fid", "inception_score") if self.name == INCEPTION else ("frechet_distance", "classifier_score")
        )
        scores = {distance: fid_statistics_to_metric(self.statistics(rows), real, False)["frechet_inception_distance"]}
        if rows.shape[1] > self.width:
            splits = max(1, min(SPLITS, len(rows) // 100))  # A small split would cap the score at its size.
            scores[score] = isc_features_to_metric(rows[:, self.width :], splits)["inception_score_mean"]
        return scores

    def read_statistics(self, path: Path) -> Statistics:
        try:
            with np.load(path, allow_pickle=False) as stored:
                statistics = {key: stored[key].astype(np.float64) for key in ("mu", "sigma")}
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"Cannot read `mu` and `sigma` from {path}: {first_line(error)}") from error
        shapes = [values.shape for values in statistics.values()]
        if shapes != [(self.width,), (self.width, self.width)]:
            raise UsageError(f"{path} holds {shapes[0]} and {shapes[1]}, and {self.name} has {self.width} features.")
        if not all(np.isfinite(values).all() for values in statistics.values()):
            raise UsageError(f"{path} holds numbers that are not finite.")
        return statistics


def _inception(device: torch.device) -> Callable[[Tensor], list[Tensor]]:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    # The library would unpickle its download without restriction, so it gets a copy of the tensors alone.
    try:
        weights = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, check_hash=True, weights_only=True)
    except Exception as error:
        raise UsageError(f"Cannot get Inception's weights from {URL_INCEPTION_V3}: {first_line(error)}") from error
    torch.save(weights, copy := io.BytesIO())
    copy.seek(0)
    network = FeatureExtractorInceptionV3(INCEPTION, ["2048", "logits_unbiased"], copy).to(device)
    return lambda images: list(network(images.to(device)))


def _image_model(name: str, device: torch.device) -> Callable[[Tensor], list[Tensor]]:
    saved = SavedModel.find(name)
    if saved.kind.media(saved.config) == "video":
        raise UsageError(f"{saved.name} is a video model, and the feature network must take images.")
    encoder = saved.load_encoder(DataSettings(), device)
    classifier: Any = None
    if any(kind.endswith("ForImageClassification") for kind in saved.config.get("architectures") or ()):
        classifier = load_model(AutoModelForImageClassification, saved.name).to(device).eval()

    def run(images: Tensor) -> list[Tensor]:
        pixel_values = torch.stack([encoder.prepare(image) for image in images]).to(device)
        return [encoder(pixel_values), *([classifier(pixel_values).logits] if classifier else [])]

    return run
