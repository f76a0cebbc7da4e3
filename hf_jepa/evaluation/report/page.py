"""`report.html`: a run's verdict, curves and pictures in one file that needs no network and no script."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ...common.atomic import atomic_file

REPORT_FILE = "report.html"
TEMPLATE = Path(__file__).with_name("report.html.jinja")
LARGEST_TILE = 128
MAX_POINTS = 300
PLOT_WIDTH, PLOT_HEIGHT = 280, 130

CHARTS = {
    "accuracy": ("Accuracy", "Higher is better."),
    "mean_average_precision": ("mAP", "The mean over the tags. Higher is better."),
    "r2": ("R²", "1 is perfect, and 0 is as good as the mean."),
    "map": ("Retrieval mAP", "The mean of both directions. Higher is better."),
    "ndcg": ("Retrieval nDCG", "It also rewards near misses."),
    "zero_shot": ("Zero-shot accuracy", "Labels chosen by their prompts alone."),
    "reconstruction_error": ("Reconstruction error", "From all slots. Lower is better."),
    "reconstruction_error_1": ("From one slot", "It should stay above the error from all."),
    "class_accuracy": ("Samples of the right class", "To a kNN on real pixels."),
    "fid": ("FID", "Lower is better. Few samples make it higher."),
    "frechet_distance": ("Fréchet distance", "Lower is better. It is not FID."),
    "validation_loss": ("Validation loss", "If it rises while the loss falls, the model is overfitting."),
    "knn": ("kNN {metric}", "Higher is better."),
    "linear": ("Linear probe", "Higher is better."),
    "segment_miou": ("Mean IoU", "Of a linear probe on the patches. Higher is better."),
    "loss": ("Loss", "It may rise in a healthy run and fall in a collapsed one."),
    "effective_rank": ("Effective rank", "Directions in use. Near 1 is collapse."),
    "feature_std": ("Feature spread", "Near 0, all images look alike."),
    "position_share": ("Explained by position", "Near 1, the targets say little about the image."),
    "feature_covariance": ("Off-diagonal covariance", "How much the channels repeat each other."),
    "learning_rate": ("Learning rate", ""),
}


class Tile(NamedTuple):
    picture: Image.Image
    caption: str = ""
    name: str = ""  # the image's file or row

    @property
    def data_url(self) -> str:
        picture = self.picture.copy()
        picture.thumbnail((LARGEST_TILE, LARGEST_TILE))
        picture.save(content := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


class Cell(NamedTuple):
    text: str
    shade: float = 0.0  # from 0 to 1


class Gallery(NamedTuple):
    title: str
    explanation: str
    rows: Sequence[Sequence[Tile]] = ()
    table: Sequence[Sequence[Cell]] = ()  # Its first row and column are headings.


@dataclass(frozen=True)
class Chart:
    title: str
    hint: str
    points: list[tuple[int, float]]
    baselines: dict[str, float]
    steps: int
    is_schedule: bool = False  # Its last value is only where it ends, so its peak is shown.

    @property
    def heading(self) -> str:
        if self.is_schedule:
            return f"{self.title}: up to {max(value for _, value in self.points):.3g}"
        return f"{self.title}: {self.points[-1][1]:.3g}"

    @property
    def ticks(self) -> list[float]:
        """Round values that enclose the curve and the baselines."""
        values = [value for _, value in self.points] + list(self.baselines.values())
        span = max(values) - min(values) or abs(values[0]) or 1
        power = 10 ** math.floor(math.log10(span / 3))
        gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 3)
        first = math.floor(min(values) / gap)
        return [gap * number for number in range(first, max(first + 1, math.ceil(max(values) / gap)) + 1)]

    @property
    def path(self) -> str:
        ticks = self.ticks
        shown = [*self.points[: -1 : math.ceil(len(self.points) / MAX_POINTS)], self.points[-1]]
        return " ".join(
            f"{PLOT_WIDTH * step / max(1, self.steps):.1f},{height_of(value, ticks)}" for step, value in shown
        )


def height_of(value: float, ticks: list[float]) -> float:
    return round(PLOT_HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)


@cache
def _template() -> Any:
    import jinja2

    return jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True, trim_blocks=True)


def write_report(
    folder: Path, lines: list[dict[str, Any]], steps: int, galleries: Sequence[Gallery], text: Mapping[str, Any]
) -> None:
    """Write the report from the log's `lines`. `text` has `title`, `verdict`, `warnings` and `notes`, all escaped."""
    charts = []
    for key, (title, hint) in CHARTS.items():
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            pixels = next((line[f"{key}_pixels"] for line in lines if f"{key}_pixels" in line), None)
            baselines = {} if pixels is None else {"start": points[0][1], "pixels": pixels}
            title = title.format(metric=text.get("metric", "accuracy"))
            charts.append(Chart(title, hint, points, baselines, steps, is_schedule=key == "learning_rate"))
    page = _template().render(
        charts=charts, galleries=galleries, height_of=height_of, width=PLOT_WIDTH, height=PLOT_HEIGHT, **text
    )
    with atomic_file(folder / REPORT_FILE) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
