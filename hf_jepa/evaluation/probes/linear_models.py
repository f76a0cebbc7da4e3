"""Linear models on standardised features: logistic regression for classes and tags, and ridge regression.

Both are fitted along the features' principal axes. That leaves an L2 penalty as it is, and gives each weight a known
curvature, with which L-BFGS needs a few dozen steps where it would need hundreds.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..features.labelled_features import LabelledFeatures

ITERATIONS = 100
MAX_CACHED_VALUES = 250_000_000
MAX_AXES_IN_DOUBLE = 2000  # More are raw pixels, whose decomposition would take half a gigabyte.
LEAST_VARIANCE = 1e-7  # of an axis, to the largest; below it lies only rounding error
USUAL_CURVATURE = 0.02  # of the loss along a logit


class LinearModel:
    """It reads its features in chunks, so they need not fit in memory."""

    def __init__(self, rows: LabelledFeatures) -> None:
        self.rows = rows
        sums = [x.cpu().double().sum(0) for x, _ in rows.chunks()]  # An Apple GPU has no float64.
        self.mean = torch.stack(sums).sum(0).div(len(rows)).float().to(rows.device)
        std = torch.stack([(x - self.mean).square().sum(0) for x, _ in rows.chunks()]).sum(0).div(len(rows)).sqrt()
        # A constant column holds only rounding error, which must not be blown up.
        self.scale = torch.where(std > 1e-6 * self.mean.abs(), 1 / std, 0)
        self.variances, self.axes = (part.float().to(rows.device) for part in self._principal_axes())
        self.weight = self.mean.new_zeros(len(self.mean), rows.outputs)
        self.bias = self.mean.new_zeros(rows.outputs)

    def __call__(self, features: Tensor) -> Tensor:
        """Turn `features` (..., width) into logits or numbers (..., outputs)."""
        return (features - self.mean) * self.scale @ self.weight + self.bias

    def outputs(self, rows: LabelledFeatures) -> Tensor:
        return torch.cat([self(features).cpu() for features, _ in rows.chunks()])

    def as_layer(self) -> nn.Linear:
        """A plain linear layer, in float64 on the CPU, that gives the same outputs."""
        weight = (self.scale[:, None] * self.weight).cpu().double()
        layer = nn.Linear(len(self.mean), len(self.bias), device="meta")
        values = {"weight": weight.T, "bias": self.bias.cpu() - self.mean.cpu().double() @ weight}
        layer.load_state_dict(values, assign=True)
        return layer.requires_grad_(False)

    def _standardised(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (((features - self.mean) * self.scale, labels) for features, labels in self.rows.chunks())

    def _principal_axes(self) -> tuple[Tensor, Tensor]:
        """The variances (axes,) and the axes (width, axes), from the smaller of the two Gram matrices."""
        count, is_wide = len(self.rows), len(self.rows) < len(self.mean)
        dtype = torch.float64 if min(count, len(self.mean)) <= MAX_AXES_IN_DOUBLE else torch.float32
        if is_wide:
            features = torch.cat([chunk for chunk, _ in self._standardised()]).to("cpu", dtype)
            gram = features @ features.T
        else:
            gram = torch.zeros(len(self.mean), len(self.mean), dtype=dtype)
            for chunk, _ in self._standardised():
                gram += (chunk.T @ chunk).cpu()
        squares, vectors = torch.linalg.eigh(gram)
        kept = squares > LEAST_VARIANCE * squares[-1]
        axes = features.T @ vectors[:, kept] / squares[kept].sqrt() if is_wide else vectors[:, kept]
        return squares[kept] / count, axes


class LinearClassifier(LinearModel):
    """Logistic regression, with a softmax over classes or a sigmoid for each tag.

    `held_out` (rows, folds) marks the rows that each fold leaves out. The folds are fitted beside the model itself, as
    one problem, because reading the features is most of the work.
    """

    def __init__(self, rows: LabelledFeatures, held_out: np.ndarray | None = None) -> None:
        super().__init__(rows)
        is_used = np.ones((len(rows), 1), dtype=bool)
        if held_out is not None:
            is_used = np.concatenate([is_used, ~held_out], axis=1)
        self.is_used = torch.as_tensor(is_used, device=rows.device)  # (rows, fits)
        self.cached = None
        if len(rows) * len(self.variances) <= MAX_CACHED_VALUES:
            self.cached = [(features @ self.axes, labels) for features, labels in self._standardised()]
        self.weights = self.mean.new_zeros(len(self.variances), is_used.shape[1], rows.outputs)  # along the axes
        self.biases = self.mean.new_zeros(is_used.shape[1], rows.outputs)

    def fit(self, strength: float) -> "LinearClassifier":
        """Fit the weights, starting from those of the last fit. `strength` is scikit-learn's C."""
        penalty = 1 / (strength * len(self.rows))
        units = (USUAL_CURVATURE * self.variances + penalty).rsqrt()[:, None, None]
        weights, biases = (self.weights / units).requires_grad_(), (self.biases * USUAL_CURVATURE**0.5).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [weights, biases],
            max_iter=ITERATIONS,
            history_size=10,
            line_search_fn="strong_wolfe",
            tolerance_change=1e-6,
        )

        def loss_and_gradient() -> Tensor:
            optimizer.zero_grad()
            self.weights, self.biases = weights * units, biases / USUAL_CURVATURE**0.5
            total = penalty / 2 * self.weights.square().sum()
            total.backward(retain_graph=True)
            for logits, labels, is_used in self._logits():
                loss = (losses(logits + self.biases, labels) * is_used).sum() / len(self.rows)
                loss.backward(retain_graph=True)
                total = total.detach() + loss.detach()
            return total

        optimizer.step(loss_and_gradient)
        self.weights, self.biases = weights.detach() * units, biases.detach() / USUAL_CURVATURE**0.5
        self.weight, self.bias = self.axes @ self.weights[:, 0], self.biases[0]
        return self

    def held_out_logits(self) -> Tensor:
        """The logits (held-out rows, outputs) that each row gets from the fold that left it out.

        A fold that leaves out more rows of a tag learns that it is rarer, which would rank those very rows lower. So
        for tags, all folds get their mean bias.
        """
        biases = self.biases[1:].mean(0) if self.rows.label_type == "multilabel" else self.biases[1:]
        return torch.cat([(logits[:, 1:] + biases)[~is_used[:, 1:]] for logits, _, is_used in self._logits()]).cpu()

    def _logits(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each chunk: its logits (rows, fits, outputs) without the biases, its labels, and which fits use them."""
        weights, start = self.weights.flatten(1), 0
        weights = weights if self.cached else self.axes @ weights
        for features, labels in self.cached or self._standardised():
            yield (
                (features @ weights).unflatten(1, self.biases.shape),
                labels,
                self.is_used[start : start + len(labels)],
            )
            start += len(labels)


class Ridge(LinearModel):
    """Least squares with an L2 penalty."""

    def __init__(self, rows: LabelledFeatures) -> None:
        super().__init__(rows)
        mean = float(rows.labels.mean())
        centred = (
            torch.from_numpy(rows.labels - mean)
            .float()
            .to(rows.device)
            .split([len(labels) for _, labels in rows.chunks()])
        )
        moments = (features.T @ labels for (features, _), labels in zip(self._standardised(), centred, strict=True))
        self.covariances = self.axes.T @ torch.stack(list(moments)).sum(0) / len(rows)
        self.bias.fill_(mean)

    def fit(self, penalties: Tensor) -> "Ridge":
        """Give the model an output for each of `penalties`, which are relative to the mean loss."""
        self.weight = self.axes @ (self.covariances / (self.variances[:, None] + penalties.to(self.variances)))
        return self


def losses(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy (rows, fits) of `logits` (rows, fits, outputs): for tags, classes or weights on classes."""
    if labels.dtype == torch.bool:
        return (F.softplus(logits) - logits * labels[:, None]).sum(2)
    if labels.ndim == 2:
        return -(logits.log_softmax(2) * labels[:, None]).sum(2)
    return -logits.log_softmax(2)[torch.arange(len(labels)), :, labels]
