"""Loading saved weights quietly, strictly and without running their code, with errors that name the model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import logging

from ..common.errors import UsageError, first_line
from ..hub.files import WEIGHTS_FILE
from ..models.layouts import Layout

INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
PICKLED_FILE = "pytorch_model.bin"
MAX_LISTED = 12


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


def read_weights(folder: Path) -> dict[str, Tensor]:
    """Read the weights in a transformers model's folder: safetensors, whole or sharded, or else a pickle."""
    if (folder / PICKLED_FILE).exists() and not any((folder / name).exists() for name in (WEIGHTS_FILE, INDEX_FILE)):
        return read_restricted_pickle(folder / PICKLED_FILE)
    try:
        files = {WEIGHTS_FILE}
        if not (folder / WEIGHTS_FILE).exists() and (folder / INDEX_FILE).exists():
            files = {Path(file).name for file in json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values()}
        return {name: tensor for file in sorted(files) for name, tensor in load_file(folder / file).items()}
    except Exception as error:  # safetensors has errors of its own
        raise UsageError(f"Cannot read the weights in {folder}: {first_line(error)}") from error


def read_restricted_pickle(path: Path) -> Any:
    """Load a PyTorch file that holds only tensors and plain values, so that it cannot run code."""
    import zipfile

    import numpy as np

    # A learning rate or a loss is often a NumPy number.
    numbers: list[Any] = [np.dtype, *(type(np.dtype(kind)) for kind in ("f4", "f8", "i8"))]
    numbers += [(np.float64(0).__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(numbers):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from error
    except Exception as error:
        raise UsageError(
            f"{path} is not a PyTorch file of tensors and plain values. It is damaged, or holds Python objects, "
            "which are never loaded because they could run code."
        ) from error


def load_strictly(model_class: Any, config: Any, layout: Layout, stored: Mapping[str, Tensor], title: str) -> Any:
    """Build a model and load `stored` into it. Raise if a tensor is missing, unused, misshapen or not finite."""
    with torch.device("meta"):
        model = model_class(config)
    expected = layout.to_stored(model.state_dict())
    shared = [name for name in expected if name in stored]
    problems = {
        "Missing": [name for name in expected if name not in stored],
        "Unused": [name for name in stored if name not in expected],
        "Of another shape": [
            f"{name} is {tuple(stored[name].shape)}, not {tuple(expected[name].shape)}"
            for name in shared
            if stored[name].shape != expected[name].shape
        ],
        "Not finite": [name for name in shared if not stored[name].isfinite().all()],
    }
    if any(problems.values()):
        lines = [f"  {kind} ({len(names)}): {_listed(names)}" for kind, names in problems.items() if names]
        raise UsageError("\n".join([f"The weights of {title} do not fit its architecture.", *lines]))
    model.load_state_dict({name: layout.from_stored(name, stored).float() for name in model.state_dict()}, assign=True)
    return model


def _listed(names: list[str]) -> str:
    more = f"; and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return "; ".join(names[:MAX_LISTED]) + more
