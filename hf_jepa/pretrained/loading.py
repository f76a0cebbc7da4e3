"""Wrappers for `from_pretrained` and similar loaders: quiet, strict, and with errors that name the model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from ..common.errors import UsageError, first_line


@contextmanager
def quietly(warnings: bool = False) -> Iterator[None]:
    """Hide the progress bars of transformers, and its warnings unless they are asked for."""
    had_bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity(verbosity if warnings else logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def loading(what: str, warnings: bool = False) -> Iterator[None]:
    """Run the block `quietly`, and turn any library's error into a short one about `what`."""
    try:
        with quietly(warnings):
            yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot load {what}: {first_line(error)}") from error


def from_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    """Load a model in fp32, and raise if any weights are missing. A repository's own code is never run."""
    options |= {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
    model, report = model_class.from_pretrained(name, **options)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise UsageError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model


def load_model(model_class: Any, name: str) -> Any:
    with loading(f"the weights of {name}"):
        return from_pretrained(model_class, name)


def read_json(path: Path, model_name: str) -> dict[str, Any]:
    """Read one of a model's JSON config files, or raise a `UsageError` that names the model."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise UsageError(
            f"Cannot load {model_name}: it has no {path.name}. Give the folder of a transformers model."
        ) from error
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot load {path.name} of {model_name}: {first_line(error)}") from error
