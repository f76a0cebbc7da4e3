"""The `hf-jepa` command: arguments in, exit code out."""

import argparse
import json
import os
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from .commands.choices import DEFAULT_PROBES, POOLINGS, PROBES
from .data.settings import CAPTION_KEYS, VIDEO_KEYS
from .errors import JepaError, UsageError, did_you_mean
from .flags import add_setting_flags, given_settings
from .recipe import Recipe
from .recipe_file import RECIPE_FILE, read_recipe_file
from .reference_config import is_reference_config, translate

CONVERT_FLAGS = ("model.num_attention_heads", "hub_license")
PUSH_FLAGS = ("hub_private_repo", "hub_overwrite")
_READING_KEYS = (
    "split",
    "config",
    "revision",
    "image_column",
    "label_column",
    "root",
    "spans",
    "streaming",
    "shrink_to",
    "max_pixels",
    "max_unreadable",
    *VIDEO_KEYS,
)
READING_FLAGS = tuple(f"data.{key}" for key in _READING_KEYS)
IMAGE_READING_FLAGS = tuple(f"data.{key}" for key in _READING_KEYS if key not in VIDEO_KEYS)
GENERATE_OPTIONS: dict[str, tuple[type, str]] = {
    "per_class": (int, "Images of each class. Default: 10."),
    "num_slots": (int, "Fewer slots than the prior was trained on."),
    "guidance": (float, "How far images are pushed towards their class; 1 is not at all. Default: the model's."),
    "guidance_schedule": (str, "linear or constant. Default: the model's."),
    "temperature": (float, "Scales the noise that sampling injects. Default: the model's."),
    "seed": (int, "With the batch size, it decides the images. Default: 0."),
    "batch_size": (int, "Default: 50."),
    "real": (str, "Score the images against this data, or a .npz file of its statistics."),
    "feature_network": (str, "For those scores: inception, the default, or an image model."),
    "save_statistics": (str, "Write those of the real data to this .npz file."),
}
SHOW_FLAGS = ("data.frame_rate", "data.frame_stride", "data.folder_frame_rate")
EMBED_FLAGS = (*READING_FLAGS, "data.caption_column")
_SCORING_KEYS = ("eval_split", "holdout", "holdout_seed", "group_column", *CAPTION_KEYS)
EVAL_FLAGS = (*READING_FLAGS, *(f"data.{key}" for key in _SCORING_KEYS))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments, unrecognised = _parser().parse_known_args(words, argparse.Namespace(words=words))
        if unrecognised and not unrecognised[0].startswith("--") and getattr(arguments, "data", "") is None:
            arguments.data = unrecognised.pop(0)  # argparse finds an optional positional only before all flags
        if unrecognised and not unrecognised[0].startswith("--"):
            raise UsageError(f"Unexpected argument {unrecognised[0]!r}. Settings are given as --key value.")
        return arguments.run(arguments, given_settings(arguments, unrecognised))
    except JepaError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        # A process that exits with its group still open can abort. Without Accelerate there is none.
        if "accelerate" in sys.modules:
            from .training.processes import leave_process_group

            leave_process_group()


def _train(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    started = time.monotonic()  # before the heavy imports, which count towards `max_minutes`
    recipe = Recipe.from_layers(_read_config(arguments.config) if arguments.config else {}, flags)

    from .run import train
    from .training.interruption import Interrupted
    from .training.reporting import say

    command = _train_command()  # now, while the launcher is certainly alive
    try:
        train(recipe, started=started)
    except Interrupted as stop:
        resume = command + _resume_flags(arguments.words[1:], stop.output_dir)
        say(f"{stop} To go on:\n  {shlex.join(resume)}")
        return stop.exit_code
    return 0


def _read_config(path: Path) -> dict[str, Any]:
    settings = read_recipe_file(path)
    if not is_reference_config(settings):
        return settings
    translation = translate(settings)
    if os.environ.get("RANK", "0") == "0":
        print(translation.report())
    return translation.settings


def _resume_flags(words: list[str], output_dir: str) -> list[str]:
    """The flags as they were given, and those that find the mirrors again if the disk is lost."""
    flags, skipping = [], False
    for word in words:
        if word.startswith("--"):
            skipping = word.partition("=")[0] in ("--output_dir", "--resume_from_checkpoint")
        flags += [] if skipping else [word]
    file = Path(output_dir, RECIPE_FILE)  # which is not there while a parent is being pretrained
    saved = read_recipe_file(file) if file.exists() else {}
    needed = ["mirror_url"] * bool(saved.get("mirror_url"))
    needed += ["push_to_hub", "hub_model_id", "hub_strategy"] * (saved.get("hub_strategy", "end") != "end")
    for key in needed:
        flags += [] if f"--{key}" in flags else [f"--{key}", saved[key]]
    return [*flags, "--output_dir", output_dir, "--resume_from_checkpoint", "auto"]


def _train_command() -> list[str]:
    """How this process was started, up to its settings."""
    from .machine import launcher_command

    if (launcher := launcher_command()) is None:
        return ["hf-jepa", "train"]
    settings = [word for word in sys.argv[1:2] if word != "train"] + sys.argv[2:]
    start = next(index for index, word in enumerate(launcher) if word.endswith("launch")) + 1
    return ["accelerate", "launch", *launcher[start : len(launcher) - len(settings)]]


def _push(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    settings = Recipe.from_layers(_only(flags, PUSH_FLAGS))

    from .hub.push import push

    address = push(
        arguments.folder,
        arguments.repo_id,
        private=settings.hub_private_repo,
        overwrite=settings.hub_overwrite,
    )
    print(f"Pushed to {address}")
    return 0


def _embed(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    if [arguments.data, arguments.text, arguments.text_file].count(None) != 2:
        raise UsageError("Give one of DATA, --text and --text_file. See `hf-jepa embed --help`.")
    if arguments.data is None:
        column = _only(flags, ("data.caption_column",)).get("data.caption_column")

        from .commands.embed_text import embed_text, texts_in

        embed_text(arguments.model, arguments.text or texts_in(arguments.text_file, column), arguments.out)
        return 0
    options = _model_options(arguments, _only(flags, EMBED_FLAGS))

    from .commands.embed import embed

    embed(arguments.model, arguments.data, arguments.out, window_step=arguments.window_step, **options)
    return 0


def _evaluate(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = _model_options(arguments, _only(flags, EVAL_FLAGS))

    from .commands.evaluate import evaluate, report_scores
    from .commands.shared import writable

    path = writable(arguments.json) if arguments.json else None
    options |= {name: getattr(arguments, name) for name in ("probes", "shots", "prompts")}
    report_scores(evaluate(arguments.model, arguments.train, arguments.test, **options), path)
    return 0


def _show(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    data_options = {key.removeprefix("data."): value for key, value in _only(flags, SHOW_FLAGS).items()}

    from .commands.show import show

    show(
        arguments.model,
        arguments.files,
        arguments.out,
        arguments.patch,
        arguments.image_size,
        arguments.num_frames,
        **data_options,
    )
    print(f"Wrote {arguments.out}")
    return 0


def _generate(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = {key.removeprefix("data."): value for key, value in _only(flags, IMAGE_READING_FLAGS).items()}
    options |= {
        name: value for name in GENERATE_OPTIONS if (value := getattr(arguments, f"generate_{name}")) is not None
    }

    from .commands.generate import generate
    from .commands.shared import writable
    from .training.processes import on_main_process
    from .training.reporting import say

    path = writable(arguments.json) if arguments.json else None
    results = generate(arguments.model, arguments.out, **options)
    say(f"Wrote {results['images']:,} images to {arguments.out}")
    for name in sorted(results.keys() - {"images"}):
        say(f"{name}: {results[name]:.4g}")
    on_main_process(lambda: path and path.write_text(json.dumps(results, indent=2) + "\n"))
    return 0


def _convert(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    settings = Recipe.from_layers(_only(flags, CONVERT_FLAGS))
    heads = settings.model.num_attention_heads if settings.model.is_set("num_attention_heads") else None

    from .commands.convert import convert

    print(convert(arguments.checkpoint, arguments.folder, arguments.encoder, heads, settings.hub_license))
    return 0


def _only(flags: dict[str, Any], allowed: tuple[str, ...]) -> dict[str, Any]:
    if unknown := sorted(flags.keys() - set(allowed)):
        raise UsageError(f"This command has no flag --{unknown[0]}.{did_you_mean(unknown[0], allowed)} See its --help.")
    return flags


def _model_options(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    names = ("pooling", "image_size", "clips", "crops", "num_frames", "batch_size", "num_workers")
    shared = {name: getattr(arguments, name) for name in names}
    return shared | {key.removeprefix("data."): value for key, value in flags.items()}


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


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="hf-jepa", description="Pretrain JEPA encoders and publish them as transformers models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser(
        "train", help="Pretrain an encoder.", usage="%(prog)s [--config FILE] [--key value ...]"
    )
    train.add_argument("--config", type=Path, metavar="FILE", help="A YAML recipe. Flags override it.")
    add_setting_flags(train)
    train.set_defaults(run=_train)

    embed = _model_parser(commands, "embed", "Write one row of features for each image, video or text.", EMBED_FLAGS)
    embed.add_argument("data", nargs="?", metavar="DATA", help="Anything that --data.train takes, with all its splits.")
    embed.add_argument("--text", nargs="+", metavar="TEXT", help="Sentences for a dual encoder, in place of DATA.")
    embed.add_argument("--text_file", type=Path, metavar="FILE", help="Or a .txt file with one a line, or a table.")
    embed.add_argument("--out", required=True, metavar="FILE", help="A .parquet, .npy or .safetensors file.")
    embed.add_argument("--window_step", type=float, metavar="SECONDS", help="A row for each sliding window of a video.")
    embed.set_defaults(run=_embed)

    score = _model_parser(commands, "eval", "Score an encoder beside its untrained twin and raw pixels.", EVAL_FLAGS)
    score.add_argument("--train", metavar="DATA", help="The labelled data that the probes are fitted to.")
    text = "Default: the test or validation split of --train. Alone, it scores a dual encoder's retrieval and labels."
    score.add_argument("--test", metavar="DATA", help=text)
    score.add_argument("--prompts", nargs="+", default=(), metavar="TEXT", help="For zero-shot, with {} for a label.")
    score.add_argument("--probes", nargs="+", choices=PROBES, default=DEFAULT_PROBES, help="Default: knn linear.")
    score.add_argument("--shots", nargs="+", default=(), metavar="N", help="Also fit to 1%%, 10%% or N of each class.")
    score.add_argument("--json", metavar="FILE", help="Write the scores here.")
    score.set_defaults(run=_evaluate)

    show = _model_parser(commands, "show", "Draw maps of patch features, or a decoder's reconstructions.", None)
    show.add_argument("files", nargs="+", metavar="FILE", help="Images or videos.")
    show.add_argument("--out", required=True, metavar="FILE", help="The picture to write, such as picture.png.")
    show.add_argument("--patch", nargs=2, type=int, metavar=("ROW", "COLUMN"), help="From 0. Default: the middle.")
    add_setting_flags(show, only=SHOW_FLAGS)
    show.set_defaults(run=_show)

    text = "Write a prior's images of each class, and score them."
    generate = commands.add_parser("generate", help=text, description=text)
    generate.add_argument("model", metavar="MODEL", help="The folder or Hub id of a prior.")
    generate.add_argument("--out", required=True, metavar="DIR", help="It gets a folder for each class.")
    for name, (kind, text) in GENERATE_OPTIONS.items():  # Under its own name, `seed` would pass for the recipe's.
        generate.add_argument(f"--{name}", dest=f"generate_{name}", type=kind, metavar="X", help=text)
    generate.add_argument("--json", metavar="FILE", help="Write the scores here.")
    add_setting_flags(generate, only=IMAGE_READING_FLAGS)
    generate.set_defaults(run=_generate)

    text = "Turn a checkpoint of Meta's I-JEPA code or of TorchWM into a transformers model."
    convert = commands.add_parser("convert", help=text, description=text)
    convert.add_argument("checkpoint", type=Path, metavar="CHECKPOINT", help="A .pth.tar file.")
    convert.add_argument("folder", type=Path, metavar="OUT_DIR", help="A new or empty folder.")
    convert.add_argument("--encoder", choices=("target", "student"), default="target", help="Default: target, the EMA.")
    add_setting_flags(convert, only=CONVERT_FLAGS)
    convert.set_defaults(run=_convert)

    push = commands.add_parser("push", help="Upload a finished run's model to the Hub.")
    push.add_argument("folder", type=Path, metavar="DIR", help="The run's output folder.")
    push.add_argument("repo_id", metavar="REPO_ID", help="The repository, as org/name.")
    add_setting_flags(push, only=PUSH_FLAGS)
    push.set_defaults(run=_push)
    return parser
