"""The plot of accuracy against time per image."""

from pathlib import Path

from matplotlib.figure import Figure


def plot(points: dict[str, tuple[float, float, float]], title: str, path: Path) -> None:
    """Each of the named `points` has its milliseconds in torch and in ONNX Runtime, and its kNN accuracy."""
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    axes = figure.subplots()
    in_torch, in_onnx, accuracies = zip(*points.values(), strict=True)
    percents = [100 * accuracy for accuracy in accuracies]
    axes.hlines(percents, in_torch, in_onnx, color="lightgrey", zorder=0)
    axes.scatter(in_torch, percents, label="torch")
    axes.scatter(in_onnx, percents, marker="s", label="ONNX Runtime")
    for name, *times, percent in zip(points, in_torch, in_onnx, percents, strict=True):
        axes.annotate(name, (max(times), percent), (7, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set(title=title, xlabel="Milliseconds per image", ylabel="kNN accuracy, %", xscale="log")
    axes.set_xlim(right=12 * max(*in_torch, *in_onnx))  # room for the last label
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)
