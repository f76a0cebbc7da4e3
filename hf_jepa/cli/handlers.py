"""The handlers of all commands but `train`. Each imports its command only when it runs, so the CLI starts fast."""

import argparse
from typing import Any

from ..commands.options import (
    EMBED_FLAGS,
    EVAL_FLAGS,
    IMAGE_READING_FLAGS,
    SHOW_FLAGS,
)
from ..common.errors import UsageError, did_you_mean
from ..recipe.schema import Recipe

CONVERT_FLAGS = ("model.num_attention_heads", "hub_license")
PUSH_FLAGS = ("hub_private_repo", "hub_overwrite")
GENERATE_OPTIONS: dict[str, tuple[type, str]] = {
    "per_class": (int, "Number of images to generate for each class. Default: 10."),
    "num_slots": (int, "Number of slots to generate for each image. Default: all that the prior was trained on."),
    "guidance": (float, "Classifier-free guidance scale; 1 turns guidance off. Default: the model's."),
    "guidance_schedule": (
        str,
        "Schedule of the guidance scale over the slots: linear or constant. Default: the model's.",
    ),
    "temperature": (float, "Sampling temperature, which scales the injected noise. Default: the model's."),
    "seed": (int, "Random seed. The same seed and batch size give the same images. Default: 0."),
    "batch_size": (int, "Number of images to generate at once. Default: 50."),
    "real": (str, "Real images, or a .npz file of their statistics, to score the generated ones against (FID)."),
    "feature_network": (
        str,
        "Feature network for the scores against --real: inception (the default), or an image model's folder or Hub id.",
    ),
    "save_statistics": (str, "Write the feature statistics of the --real images to this .npz file."),
}


def run_push(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    settings = Recipe.from_layers(only_flags(flags, PUSH_FLAGS))

    from ..hub.push import push

    address = push(
        arguments.folder,
        arguments.repo_id,
        private=settings.hub_private_repo,
        overwrite=settings.hub_overwrite,
    )
    print(f"Pushed to {address}")
    return 0


def run_embed(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    if [arguments.data, arguments.text, arguments.text_file].count(None) != 2:
        raise UsageError("Give one of DATA, --text and --text_file. See `hf-jepa embed --help`.")
    if arguments.data is None:
        column = only_flags(flags, () if arguments.text else ("data.caption_column",)).get("data.caption_column")
        given = _model_options(arguments, {}) | {"window_step": arguments.window_step}
        defaults = {"pooling": ("auto", "aligned"), "clips": (1,), "crops": (1,)}
        if unused := [name for name, value in given.items() if value not in defaults.get(name, (None,))]:
            raise UsageError(f"--{unused[0]} is for images and videos, and not for text. Leave it out.")

        from ..commands.embed_text import embed_text, embed_text_file

        if arguments.text:
            embed_text(arguments.model, arguments.text, arguments.out)
        else:
            embed_text_file(arguments.model, arguments.text_file, arguments.out, column)
        return 0
    options = _model_options(arguments, only_flags(flags, EMBED_FLAGS))

    from ..commands.embed import embed

    embed(arguments.model, arguments.data, arguments.out, window_step=arguments.window_step, **options)
    return 0


def run_evaluate(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = _model_options(arguments, only_flags(flags, EVAL_FLAGS))

    from ..commands.evaluate import evaluate, report_scores

    options |= {name: getattr(arguments, name) for name in ("probes", "shots", "prompts", "json")}
    options["baselines"] = [] if arguments.baseline_models == ["none"] else arguments.baseline_models
    report_scores(evaluate(arguments.model, arguments.train, arguments.test, **options))
    return 0


def run_show(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    data_options = {key.removeprefix("data."): value for key, value in only_flags(flags, SHOW_FLAGS).items()}

    from ..commands.show import show

    show(
        arguments.model,
        arguments.files,
        arguments.out,
        arguments.patch,
        arguments.image_size,
        arguments.num_frames,
        **data_options,
    )
    return 0


def run_generate(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    options = {key.removeprefix("data."): value for key, value in only_flags(flags, IMAGE_READING_FLAGS).items()}
    options |= {
        name: value for name in GENERATE_OPTIONS if (value := getattr(arguments, f"generate_{name}")) is not None
    }

    from ..commands.generate import generate
    from ..common.console import say

    results = generate(arguments.model, arguments.out, json=arguments.json, **options)
    say(f"Wrote {results['images']:,} images to {arguments.out}")
    for name in sorted(results.keys() - {"images"}):
        say(f"{name}: {results[name]:.4g}")
    return 0


def run_export(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    only_flags(flags, ())

    from ..commands.export import export

    options = {name: getattr(arguments, name) for name in ("format", "pooling", "image_size")}
    export(arguments.model, arguments.out, **options)
    return 0


def run_convert(arguments: argparse.Namespace, flags: dict[str, Any]) -> int:
    settings = Recipe.from_layers(only_flags(flags, CONVERT_FLAGS))
    heads = settings.model.num_attention_heads if settings.model.is_set("num_attention_heads") else None

    from ..commands.convert import convert

    convert(arguments.checkpoint, arguments.folder, arguments.encoder, heads, settings.hub_license)
    return 0


def only_flags(flags: dict[str, Any], allowed: tuple[str, ...]) -> dict[str, Any]:
    if unknown := sorted(flags.keys() - set(allowed)):
        raise UsageError(f"This command has no flag --{unknown[0]}.{did_you_mean(unknown[0], allowed)} See its --help.")
    return flags


def _model_options(arguments: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    names = ("pooling", "image_size", "clips", "crops", "num_frames", "batch_size", "num_workers")
    shared = {name: getattr(arguments, name) for name in names}
    return shared | {key.removeprefix("data."): value for key, value in flags.items()}
