"""Linear models on standardised features: logistic regression for classes and tags, and ridge regression."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..features.labelled_features import LabelledFeatures

ITERATIONS = 200
MAX_CACHED_VALUES = 250_000_000
RIDGE_PENALTIES = torch.logspace(-4, 4, 33, dtype=torch.float64)  # as multiples of the number of rows


class LinearModel:
    """It reads its features in chunks, so they need not fit in memory."""

    def __init__(self, rows: LabelledFeatures) -> None:
        self.rows = rows
        sums = [x.cpu().double().sum(0) for x, _ in rows.chunks()]  # An Apple GPU has no float64.
        self.mean = torch.stack(sums).sum(0).div(len(rows)).float().to(rows.device)
        std = torch.stack([(x - self.mean).square().sum(0) for x, _ in rows.chunks()]).sum(0).div(len(rows)).sqrt()
        # A constant column holds only rounding error, which must not be blown up.
        self.scale = torch.where(std > 1e-6 * self.mean.abs(), 1 / std, 0)
        self.weight = self.mean.new_zeros(len(self.mean), rows.outputs)
        self.bias = self.mean.new_zeros(rows.outputs)

    @torch.no_grad()
    def __call__(self, features: Tensor) -> Tensor:
        """Turn `features` (..., width) into logits or numbers (..., outputs)."""
        return (features - self.mean) * self.scale @ self.weight + self.bias

    def outputs(self, rows: LabelledFeatures) -> Tensor:
        return torch.cat([self(features).cpu() for features, _ in rows.chunks()])

    @torch.no_grad()
    def as_layer(self) -> nn.Linear:
        """A plain linear layer, in float64 on the CPU, that gives the same outputs."""
        weight, layer = (
            (self.scale[:, None] * self.weight).cpu().double(),
            nn.Linear(len(self.mean), len(self.bias), device="meta"),
        )
        values = {"weight": weight.T, "bias": self.bias.cpu() - self.mean.cpu().double() @ weight}
        layer.load_state_dict(values, assign=True)
        return layer.requires_grad_(False)

    def _standardised(self, rows: LabelledFeatures) -> Iterable[tuple[Tensor, Tensor]]:
        return (((features - self.mean) * self.scale, labels) for features, labels in rows.chunks())


class LinearClassifier(LinearModel):
    """Logistic regression, with a softmax over classes or a sigmoid for each tag."""

    def __init__(self, rows: LabelledFeatures) -> None:
        super().__init__(rows)
        fits = len(rows) * len(self.mean) <= MAX_CACHED_VALUES
        self.cached = list(self._standardised(rows)) if fits else None

    def fit(self, strength: float, iterations: int = ITERATIONS) -> "LinearClassifier":
        """Fit the weights, starting from those of the last fit. `strength` is scikit-learn's C."""
        optimizer = lbfgs([self.weight.requires_grad_(), self.bias.requires_grad_()], iterations)

        def loss_and_gradient() -> Tensor:
            optimizer.zero_grad()
            total = self.weight.square().sum() / (2 * strength * len(self.rows))
            total.backward()
            for features, labels in self.cached or self._standardised(self.rows):
                loss = summed_loss(features @ self.weight + self.bias, labels) / len(self.rows)
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        optimizer.step(loss_and_gradient)
        return self


class Ridge(LinearModel):
    """Least squares, with the L2 penalty that generalised cross-validation finds best."""

    def fit(self) -> "Ridge":
        count, labels = len(self.rows), torch.from_numpy(self.rows.labels)
        centred = labels - labels.mean()
        chunks = (features.cpu().double() for features, _ in self._standardised(self.rows))
        if count <= len(self.mean):  # Either Gram matrix has the same spectrum, so the smaller is taken.
            features = torch.cat(list(chunks))
            variances, axes = torch.linalg.eigh(features @ features.T)
            directions, parts = features.T @ axes, axes.T @ centred
            explained = parts.square()
        else:
            gram, moment, start = centred.new_zeros(()), centred.new_zeros(()), 0
            for features in chunks:
                gram, moment = (
                    gram + features.T @ features,
                    moment + features.T @ centred[start : start + len(features)],
                )
                start += len(features)
            variances, directions = torch.linalg.eigh(gram)
            parts = directions.T @ moment
            explained = parts.square() / variances[:, None].clamp(min=1e-9)
        variances, penalties = variances.clamp(min=0)[:, None], count * RIDGE_PENALTIES
        kept = variances / (variances + penalties)  # (directions, penalties)
        residual = centred.square().sum() - (explained * kept * (2 - kept)).sum(0)
        best = (residual / (count - 1 - kept.sum(0)).clamp(min=1e-9).square()).argmin()
        self.weight.copy_(directions @ (parts / (variances + penalties[best])))
        self.bias.fill_(labels.mean())
        return self


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy for flags of tags, for class numbers, or for a weight on each class."""
    if labels.dtype == torch.bool:
        return F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="sum")
    return F.cross_entropy(logits, labels, reduction="sum")


def lbfgs(parameters: list[Tensor], iterations: int) -> torch.optim.LBFGS:
    return torch.optim.LBFGS(
        parameters,
        max_iter=iterations,
        history_size=10,
        line_search_fn="strong_wolfe",
        tolerance_grad=1e-5,
        tolerance_change=1e-7,
    )
