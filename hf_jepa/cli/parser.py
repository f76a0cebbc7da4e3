"""The commands and their flags."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from ..commands.options import (
    EMBED_FLAGS,
    EVAL_FLAGS,
    EXPORT_FORMATS,
    EXPORT_POOLINGS,
    IMAGE_READING_FLAGS,
    POOLINGS,
    SEGMENT,
    SHOW_FLAGS,
)
from ..common.errors import UsageError
from ..common.version import __version__
from ..evaluation.probes import DEFAULT_PROBES, PROBES
from .answers import add_answer_commands
from .flags import add_setting_flags
from .handlers import (
    CONVERT_FLAGS,
    GENERATE_OPTIONS,
    PUSH_FLAGS,
    run_convert,
    run_embed,
    run_evaluate,
    run_export,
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
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="The model to use: a run's output folder, or any vision encoder's folder or Hub id.",
    )
    parser.add_argument(
        "--image_size", type=int, metavar="N", help="Input resolution, in pixels. Default: the model's."
    )
    parser.add_argument("--num_frames", type=int, metavar="N", help="Frames per video clip. Default: the model's.")
    if data_flags:
        parser.add_argument(
            "--pooling",
            choices=[pooling for pooling in POOLINGS if name == "embed" or pooling != "dense"],
            default="auto",
            help="How patch tokens become features: their mean, the means of the last four layers (last4), "
            "the class token (cls), CLIP's or SigLIP's own vector (pooler), or a dual encoder's text-aligned "
            "embedding (aligned)."
            + (" dense keeps every patch." if name == "embed" else "")
            + " Default: auto, which is "
            + ("aligned for a dual encoder, otherwise " if name == "embed" else "")
            + "the pooling that the model's export records, or else mean.",
        )
        parser.add_argument(
            "--batch_size", type=int, metavar="N", help="Batch size. Default: 64, or fewer for large video clips."
        )
        parser.add_argument(
            "--clips", type=int, default=1, metavar="N", help="Number of clips to take from each video. Default: 1."
        )
        parser.add_argument(
            "--crops", type=int, default=1, metavar="N", help="Number of spatial crops of each video clip. Default: 1."
        )
        parser.add_argument(
            "--num_workers",
            type=int,
            metavar="N",
            help="Number of data loader workers. Default: 0 on a CPU, and up to 8 on a GPU.",
        )
        add_setting_flags(parser, only=data_flags)
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-jepa", description="Pretrain JEPA encoders and publish them as transformers models.")
    parser.add_argument("--version", action="version", version=f"hf_jepa {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train",
        help="Pretrain or fine-tune an encoder, align it with text, or train an image generator.",
        usage="%(prog)s [--config FILE] [--key value ...]",
        description="Most runs need only --data.train, --output_dir and --max_minutes, and videos --objective.name "
        'vjepa. Settings left at "auto" are chosen from the data and the machine.',
    )
    train.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML file of settings (a recipe). Flags override it."
    )
    add_setting_flags(train)
    train.set_defaults(run=run_train)

    embed = _model_parser(
        commands, "embed", "Compute an embedding for each image, video or text, and write them to a file.", EMBED_FLAGS
    )
    embed.add_argument(
        "data",
        nargs="?",
        metavar="DATA",
        help="Images or videos to embed: anything that --data.train takes. All splits are embedded by default.",
    )
    embed.add_argument("--text", nargs="+", metavar="TEXT", help="Texts to embed with a dual encoder, instead of DATA.")
    embed.add_argument(
        "--text_file",
        type=Path,
        metavar="FILE",
        help="File of texts to embed, instead of DATA: a .txt file with one per line, or a table.",
    )
    embed.add_argument(
        "--out", required=True, metavar="FILE", help="Output file: .parquet, .csv, .npy or .safetensors."
    )
    embed.add_argument(
        "--window_step",
        type=float,
        metavar="SECONDS",
        help="Embed sliding windows of each video, one every SECONDS, instead of writing one row per video.",
    )
    embed.set_defaults(run=run_embed)

    score = _model_parser(
        commands,
        "eval",
        "Measure an encoder's accuracy with kNN and linear probes, and compare it with baselines.",
        EVAL_FLAGS,
    )
    score.add_argument("--train", metavar="DATA", help="Labelled data to fit the probes on.")
    text = (
        "Data to evaluate on. Default: the test or validation split of --train. Without --train, a dual encoder "
        "is evaluated on it by retrieval and zero-shot classification."
    )
    score.add_argument("--test", metavar="DATA", help=text)
    score.add_argument(
        "--prompts",
        nargs="+",
        default=(),
        metavar="TEXT",
        help="Prompt templates for zero-shot classification, with {} for the class name.",
    )
    score.add_argument(
        "--probes",
        nargs="+",
        choices=[*PROBES, SEGMENT],
        default=DEFAULT_PROBES,
        help="Probes to fit on the frozen features. Default: knn linear, or segment for images that have only masks.",
    )
    score.add_argument(
        "--shots",
        nargs="+",
        default=(),
        metavar="N",
        help="Also fit the probes on few labels: a percentage of each class (1%%, 10%%), or N samples per class.",
    )
    score.add_argument(
        "--baselines",
        dest="baseline_models",  # Otherwise it would be taken for the recipe's key.
        nargs="+",
        metavar="MODEL",
        help="Other image encoders to score on the same samples, each at its best pooling, centring and resolution. "
        "The model's parent joins them. Default: only the parent of an adapted model; `none` leaves that out too.",
    )
    score.add_argument("--json", metavar="FILE", help="Write the scores to this JSON file.")
    score.set_defaults(run=run_evaluate)

    add_answer_commands(commands)

    show = _model_parser(
        commands, "show", "Visualise an encoder's patch features, or a decoder's reconstructions.", None
    )
    show.add_argument("files", nargs="+", metavar="FILE", help="Image or video files to visualise.")
    show.add_argument("--out", required=True, metavar="FILE", help="The picture to write, such as picture.png.")
    show.add_argument(
        "--patch",
        nargs=2,
        type=int,
        metavar=("ROW", "COLUMN"),
        help="Position of the query patch for the similarity map, or of the block that is hidden from a decoder, "
        "counted from 0. Default: the middle.",
    )
    add_setting_flags(show, only=SHOW_FLAGS)
    show.set_defaults(run=run_show)

    text = "Generate images of each class with a trained prior, and optionally compare them with real images."
    generate = commands.add_parser("generate", help=text, description=text)
    generate.add_argument(
        "model", metavar="MODEL", help="Folder or Hub id of a model trained with --objective.name prior."
    )
    generate.add_argument("--out", required=True, metavar="DIR", help="Output folder. Each class gets a subfolder.")
    for name, (kind, text) in GENERATE_OPTIONS.items():  # The prefix keeps `seed` apart from the recipe's key.
        generate.add_argument(f"--{name}", dest=f"generate_{name}", type=kind, metavar="X", help=text)
    generate.add_argument("--json", metavar="FILE", help="Write the scores to this JSON file.")
    add_setting_flags(generate, only=IMAGE_READING_FLAGS)
    generate.set_defaults(run=run_generate)

    text = "Write an image encoder or classifier as an ONNX graph, which runs without Python, or as a stock backbone."
    export = commands.add_parser("export", help=text, description=text)
    export.add_argument("model", metavar="MODEL", help="A run's output folder, or any image model's folder or Hub id.")
    export.add_argument(
        "out", metavar="OUT", help="A file that ends in .onnx, or a folder for model.onnx or the backbone."
    )
    export.add_argument("--format", choices=EXPORT_FORMATS, default="onnx", help="The format to write. Default: onnx.")
    export.add_argument(
        "--pooling",
        choices=EXPORT_POOLINGS,
        default="auto",
        help="How the output `embedding` is made, as in `hf-jepa embed`. Default: auto.",
    )
    export.add_argument("--image_size", type=int, metavar="N", help="Input resolution. Default: the model's.")
    export.set_defaults(run=run_export)

    text = "Turn a checkpoint of a run, of Meta's I-JEPA code or of TorchWM into a transformers model."
    convert = commands.add_parser("convert", help=text, description=text)
    convert.add_argument(
        "checkpoint", type=Path, metavar="CHECKPOINT", help="A run's checkpoint-N folder, or a .pth.tar file."
    )
    convert.add_argument("folder", type=Path, metavar="OUT_DIR", help="Output folder, which must be new or empty.")
    convert.add_argument(
        "--encoder",
        choices=("target", "student"),
        default="target",
        help="Which of the checkpoint's encoders to convert. Default: target, the EMA of the student.",
    )
    add_setting_flags(convert, only=CONVERT_FLAGS)
    convert.set_defaults(run=run_convert)

    push = commands.add_parser("push", help="Upload a finished run's model to the Hub.")
    push.add_argument("folder", type=Path, metavar="DIR", help="The run's output folder.")
    push.add_argument("repo_id", metavar="REPO_ID", help="The Hub repository to upload to, as org/name.")
    add_setting_flags(push, only=PUSH_FLAGS)
    push.set_defaults(run=run_push)
    return parser
