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
        middle = (times[0] * times[1]) ** 0.5
        axes.annotate(name, (middle, percent), (0, 7), textcoords="offset points", ha="center", fontsize=9)
    axes.set(title=title, xlabel="Milliseconds per image", ylabel="kNN accuracy, %", xscale="log")
    axes.margins(0.15)
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(path, dpi=100)
