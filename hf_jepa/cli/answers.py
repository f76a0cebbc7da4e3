"""The flags and handlers of `predict`, `search` and `anomalies`. Each imports its command only when it runs."""

import argparse
from typing import Any

from ..commands.options import ANOMALY_FLAGS, POOLINGS, PREDICT_FLAGS, SEARCH_FLAGS
from .flags import add_setting_flags
from .handlers import only_flags

FEATURE_OPTIONS = ("pooling", "image_size", "batch_size", "num_workers")
SHOWN = 20  # rows that are printed in place of a file


def add_answer_commands(commands: Any) -> None:
    text = "Predict a label for each image, with a classifier or from any encoder and a few labels."
    predict = _parser(commands, "predict", text, "Images or videos to label.", "id, label and confidence")
    predict.add_argument(
        "--train",
        metavar="LABELLED",
        help="Labelled data, such as a CSV file, to fit a linear model to. A classifier needs none.",
    )
    predict.add_argument(
        "--save", metavar="DIR", help="Save the encoder and the fitted model as a classifier, in this new folder."
    )
    predict.add_argument("--json", metavar="FILE", help="Write the cross-validated score to this JSON file.")
    _add_feature_flags(predict, PREDICT_FLAGS)
    predict.set_defaults(run=run_predict)

    text = "Find the images that are most like given ones, or the near-duplicates in a set."
    data = "Images or videos to search in, or the file that `embed` wrote for them with this model."
    search = _parser(commands, "search", text, data, "query, id and similarity")
    search.add_argument(
        "--like", nargs="+", metavar="FILE", help="Files or folders to search for. Default: find near-duplicates."
    )
    search.add_argument("--top", type=int, default=10, metavar="N", help="Most matches for each query. Default: 10.")
    search.add_argument(
        "--min_similarity",
        type=float,
        metavar="X",
        help="Least cosine similarity of a match. Default: any, or 0.98 for near-duplicates.",
    )
    _add_feature_flags(search, SEARCH_FLAGS)
    search.set_defaults(run=run_search)

    text = "Score how odd each image is, and show where, knowing only good ones."
    anomalies = _parser(commands, "anomalies", text, "Images to score.", "id, score and is_anomaly")
    anomalies.add_argument(
        "--good",
        metavar="DATA",
        help="Good images. Default: the training split of DATA, whose test split is then scored.",
    )
    anomalies.add_argument(
        "--good_label",
        metavar="CLASS",
        help="The class of the good images, if they have labels. Default: good, ok or normal.",
    )
    anomalies.add_argument("--maps", metavar="DIR", help="Write a heat map of each image to this new folder.")
    anomalies.add_argument("--json", metavar="FILE", help="Write the threshold, and any AUROC, to this JSON file.")
    anomalies.add_argument(
        "--image_size", type=int, metavar="N", help="Shorter side of the input, in pixels. Default: up to 32 patches."
    )
    add_setting_flags(anomalies, only=ANOMALY_FLAGS)
    anomalies.set_defaults(run=run_anomalies)


def _parser(commands: Any, name: str, text: str, data: str, columns: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=text, description=text)
    parser.add_argument(
        "model", metavar="MODEL", help="A run's output folder, or any vision encoder's folder or Hub id."
    )
    parser.add_argument("data", metavar="DATA", help=data)
    parser.add_argument(
        "--out", metavar="FILE", help=f"CSV file to write, with {columns}. Default: print the first rows."
    )
    return parser


def _add_feature_flags(parser: argparse.ArgumentParser, data_flags: tuple[str, ...]) -> None:
    poolings = [pooling for pooling in POOLINGS if pooling != "dense"]
    parser.add_argument(
        "--pooling",
        choices=poolings,
        default="auto",
        help="How patch tokens become features, as in `hf-jepa embed`. Default: auto.",
    )
    parser.add_argument(
        "--image_size", type=int, metavar="N", help="Input resolution, in pixels. Default: the model's."
    )
    parser.add_argument("--batch_size", type=int, metavar="N", help="Batch size. Default: 64.")
    parser.add_argument(
        "--num_workers",
        type=int,
        metavar="N",
        help="Number of data loader workers. Default: 0 on a CPU, and up to 8 on a GPU.",
    )
    add_setting_flags(parser, only=data_flags)


def run_predict(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = _options(arguments, ("train", "save", "json", *FEATURE_OPTIONS), only_flags(flags, PREDICT_FLAGS))

    from ..commands.predict import predict

    found = predict(arguments.model, arguments.data, arguments.out, **options)
    confidences = [] if found.confidences is None else [found.confidences]
    return _show(arguments, list(zip(found.ids, found.labels, *confidences, strict=True)))


def run_search(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = _options(arguments, ("like", "top", "min_similarity", *FEATURE_OPTIONS), only_flags(flags, SEARCH_FLAGS))

    from ..commands.search import search

    return _show(arguments, search(arguments.model, arguments.data, arguments.out, **options))


def run_anomalies(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = _options(
        arguments, ("good", "good_label", "maps", "json", "image_size"), only_flags(flags, ANOMALY_FLAGS)
    )

    from ..commands.anomalies import anomalies

    found = anomalies(arguments.model, arguments.data, arguments.out, **options)
    return _show(arguments, list(zip(found.ids, found.scores, strict=True)))


def _options(arguments: argparse.Namespace, names: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    data_options = {key.removeprefix("data."): value for key, value in flags.items()}
    return {name: getattr(arguments, name) for name in names} | data_options


def _show(arguments: argparse.Namespace, rows: list[Any]) -> int:
    """Print the first `rows`, unless they were written to a file."""
    from ..common.console import say

    if arguments.out is None:
        for row in rows[:SHOWN]:
            say("  ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row))
        if len(rows) > SHOWN:
            say(f"... and {len(rows) - SHOWN:,} more rows. To keep them, pass --out with a CSV file.")
    return 0
