"""The attentive probe: a classifier that pools an image's tokens by cross-attention from one learned query."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.rng import Purpose, generator
from ..features.labelled_features import LabelledFeatures, Tokens
from .probe import Probe

LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
EPOCHS = 10
MIN_STEPS = 500


class AttentiveProbe(Probe):
    """Fits an `AttentiveClassifier`. It trains on all crops of a video, and averages their probabilities to predict."""

    is_pooled = False
    ignores_centering = True

    def protocol(self) -> str:
        return (
            f"one cross-attention block and a linear layer on the patch tokens; AdamW for {EPOCHS} epochs or "
            f"{MIN_STEPS} steps, with no augmentation; the learning rate chosen on a fifth of the training images, "
            "which it is not fitted to"
        )

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        assert train.token_source and test.token_source
        train_tokens, test_tokens = train.token_source.of_rows(train.chosen), test.token_source.of_rows(test.chosen)
        return attentive_predict(
            train_tokens, train.labels, train.for_validation(), test_tokens, len(test), train.token_source.batch_size
        )


class AttentiveClassifier(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.heads = max(heads for heads in range(1, max(2, width // 32 + 1)) if width % heads == 0)
        self.query = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.token_norm = nn.LayerNorm(width)
        self.to_query = nn.Linear(width, width)
        self.to_key_and_value = nn.Linear(width, 2 * width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.classifier = nn.Linear(width, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_query(self.query).view(1, self.heads, 1, -1).expand(len(tokens), -1, -1, -1)
        key, value = (
            self.to_key_and_value(self.token_norm(tokens)).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        pooled = self.query[0] + F.scaled_dot_product_attention(query, key, value).flatten(1)
        return self.classifier(pooled + self.mlp(pooled))


def attentive_predict(
    train: Tokens, train_labels: np.ndarray, held_out: np.ndarray, test: Tokens, test_size: int, batch_size: int
) -> np.ndarray:
    """Train a probe per learning rate in the same passes, and classify `test` with the best on validation."""
    fitted = np.flatnonzero(~held_out)
    batches = math.ceil(len(fitted) / batch_size)
    epochs = max(EPOCHS, math.ceil(MIN_STEPS / batches))

    example, _ = next(iter(train(fitted[:1])))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        probes = [
            AttentiveClassifier(example.shape[-1], int(train_labels.max()) + 1).to(example.device)
            for _ in LEARNING_RATES
        ]
    groups = [{"params": probe.parameters(), "lr": rate} for probe, rate in zip(probes, LEARNING_RATES, strict=True)]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches)
    for epoch in range(epochs):
        for tokens, rows in train(generator(0, Purpose.ORDER, epoch).permutation(fitted)):
            labels = torch.as_tensor(train_labels[rows], device=tokens.device)
            crops = _by_crop(tokens)
            optimizer.zero_grad()
            for probe in probes:
                F.cross_entropy(probe(crops.flatten(0, 1)), labels.repeat_interleave(crops.shape[1])).backward()
                nn.utils.clip_grad_norm_(probe.parameters(), 1.0)
            optimizer.step()
            schedule.step()

    chosen = len(probes) // 2
    if held_out.any():
        predictions = _predict(probes, train(np.flatnonzero(held_out)))
        chosen = int((predictions == train_labels[held_out]).sum(1).argmax())
    return _predict([probes[chosen]], test(np.arange(test_size)))[0]


@torch.no_grad()
def _predict(probes: list[AttentiveClassifier], batches: Iterable[tuple[Tensor, np.ndarray]]) -> np.ndarray:
    """Return the classes (probes, rows) that each probe gives."""
    classes = []
    for tokens, _ in batches:
        votes = [
            torch.stack([probe(crop).softmax(1) for crop in _by_crop(tokens).unbind(1)]).sum(0) for probe in probes
        ]
        classes.append(torch.stack(votes).argmax(2).cpu())
    return torch.cat(classes, dim=1).numpy()


def _by_crop(tokens: Tensor) -> Tensor:
    return tokens if tokens.ndim == 4 else tokens.unsqueeze(1)
