"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from ..commands.options import (
    EMBED_FLAGS,
    EVAL_FLAGS,
    IMAGE_READING_FLAGS,
    POOLINGS,
    SHOW_FLAGS,
)
from ..common.errors import UsageError
from ..common.version import __version__
from ..evaluation.probes import DEFAULT_PROBES, PROBES
from .flags import add_setting_flags
from .handlers import (
    CONVERT_FLAGS,
    GENERATE_OPTIONS,
    PUSH_FLAGS,
    run_convert,
    run_embed,
    run_evaluate,
    run_generate,
    run_push,
    run_show,
)
from .training import run_train


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def _model_parser(commands: Any, name: str, text: str, data_flags: tuple[str, ...] | None) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=text, description=text)
    parser.add_argument("model", metavar="MODEL", help="A run's folder, or any vision encoder's folder or Hub id.")
    parser.add_argument("--image_size", type=int, metavar="N", help="Another resolution than the model's own.")
    parser.add_argument("--num_frames", type=int, metavar="N", help="Another clip length than a video model's own.")
    if data_flags:
        parser.add_argument(
            "--pooling",
            choices=[pooling for pooling in POOLINGS if name == "embed" or pooling != "dense"],
            default=None if name == "embed" else "mean",
            help="Default: the mean patch token" + (", or `aligned` with text if it can." if name == "embed" else "."),
        )
        parser.add_argument("--batch_size", type=int, metavar="N", help="Default: 64, or fewer of large clips.")
        parser.add_argument("--clips", type=int, default=1, metavar="N", help="Clips from each video. Default: 1.")
        parser.add_argument("--crops", type=int, default=1, metavar="N", help="Crops of each clip. Default: 1.")
        parser.add_argument("--num_workers", type=int, metavar="N", help="Loader processes. Default: none on a CPU.")
        add_setting_flags(parser, only=data_flags)
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-jepa", description="Pretrain JEPA encoders and publish them as transformers models.")
    parser.add_argument("--version", action="version", version=f"hf_jepa {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="Pretrain, fine-tune or align an encoder, or train a generator.",
        usage="%(prog)s [--config FILE] [--key value ...]",
        description="Most runs need only --data.train, --output_dir and --max_minutes, and videos --objective.name "
        'vjepa. Settings left at "auto" are chosen from the data and the machine.',
    )
    train.add_argument("--config", type=Path, metavar="FILE", help="A YAML recipe. Flags override it.")
    add_setting_flags(train)
    train.set_defaults(run=run_train)

    embed = _model_parser(commands, "embed", "Write one row of features for each image, video or text.", EMBED_FLAGS)
    embed.add_argument("data", nargs="?", metavar="DATA", help="Anything that --data.train takes, with all its splits.")
    embed.add_argument("--text", nargs="+", metavar="TEXT", help="Sentences for a dual encoder, in place of DATA.")
    embed.add_argument("--text_file", type=Path, metavar="FILE", help="Or a .txt file with one a line, or a table.")
    embed.add_argument("--out", required=True, metavar="FILE", help="A .parquet, .npy or .safetensors file.")
    embed.add_argument("--window_step", type=float, metavar="SECONDS", help="A row for each sliding window of a video.")
    embed.set_defaults(run=run_embed)

    score = _model_parser(commands, "eval", "Score an encoder beside its untrained twin and raw pixels.", EVAL_FLAGS)
    score.add_argument("--train", metavar="DATA", help="The labelled data that the probes are fitted to.")
    text = "Default: the test or validation split of --train. Alone, it scores a dual encoder's retrieval and labels."
    score.add_argument("--test", metavar="DATA", help=text)
    score.add_argument("--prompts", nargs="+", default=(), metavar="TEXT", help="For zero-shot, with {} for a label.")
    score.add_argument("--probes", nargs="+", choices=list(PROBES), default=DEFAULT_PROBES, help="Default: knn linear.")
    score.add_argument("--shots", nargs="+", default=(), metavar="N", help="Also fit to 1%%, 10%% or N of each class.")
    score.add_argument("--json", metavar="FILE", help="Write the scores here.")
    score.set_defaults(run=run_evaluate)

    show = _model_parser(commands, "show", "Draw maps of patch features, or a decoder's reconstructions.", None)
    show.add_argument("files", nargs="+", metavar="FILE", help="Images or videos.")
    show.add_argument("--out", required=True, metavar="FILE", help="The picture to write, such as picture.png.")
    show.add_argument("--patch", nargs=2, type=int, metavar=("ROW", "COLUMN"), help="From 0. Default: the middle.")
    add_setting_flags(show, only=SHOW_FLAGS)
    show.set_defaults(run=run_show)

    text = "Write a prior's images of each class, and score them."
    generate = commands.add_parser("generate", help=text, description=text)
    generate.add_argument("model", metavar="MODEL", help="The folder or Hub id of a prior.")
    generate.add_argument("--out", required=True, metavar="DIR", help="It gets a folder for each class.")
    for name, (kind, text) in GENERATE_OPTIONS.items():  # Under its own name, `seed` would pass for the recipe's.
        generate.add_argument(f"--{name}", dest=f"generate_{name}", type=kind, metavar="X", help=text)
    generate.add_argument("--json", metavar="FILE", help="Write the scores here.")
    add_setting_flags(generate, only=IMAGE_READING_FLAGS)
    generate.set_defaults(run=run_generate)

    text = "Turn a checkpoint of Meta's I-JEPA code or of TorchWM into a transformers model."
    convert = commands.add_parser("convert", help=text, description=text)
    convert.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="A .pth.tar file.")
    convert.add_argument("folder", type=Path, metavar="OUT_DIR", help="A new or empty folder.")
    convert.add_argument("--encoder", choices=("target", "student"), default="target", help="Default: target, the EMA.")
    add_setting_flags(convert, only=CONVERT_FLAGS)
    convert.set_defaults(run=run_convert)

    push = commands.add_parser("push", help="Upload a finished run's model to the Hub.")
    push.add_argument("folder", type=Path, metavar="DIR", help="The run's output folder.")
    push.add_argument("repo_id", metavar="REPO_ID", help="The repository, as org/name.")
    add_setting_flags(push, only=PUSH_FLAGS)
    push.set_defaults(run=run_push)
    return parser
