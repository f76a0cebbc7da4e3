"""The `hf-jepa` command: parses the arguments, runs a subcommand and returns its exit code."""

import argparse
import atexit
import gc
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..common.atomic import atomic_file
from ..common.errors import JepaError, UsageError
from .flags import given_settings
from .parser import OPTION, build_parser

# Python's last collection would walk all that torch and transformers have made, which takes up to two seconds.
atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    _limit_spinning()
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments, unrecognised = build_parser().parse_known_args(words, argparse.Namespace(words=words))
        if unrecognised and not unrecognised[0].startswith("--") and getattr(arguments, f"{OPTION}data", "") is None:
            # argparse finds an optional positional only before all flags.
            setattr(arguments, f"{OPTION}data", unrecognised.pop(0))
        if unrecognised and not unrecognised[0].startswith("--"):
            raise UsageError(f"Unexpected argument {unrecognised[0]!r}. Settings are given as --key value.")
        return arguments.run(arguments, given_settings(arguments, unrecognised))
    except JepaError as error:
        print(f"Error: {error}", file=sys.stderr)
        _tell_the_launcher(f"Error: {error}")
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    finally:
        # Exiting with the process group still open can abort. There is no group unless Accelerate was imported.
        if "accelerate" in sys.modules:
            from ..common.processes import leave_process_group

            leave_process_group()


def _limit_spinning() -> None:
    """Make torch's idle threads sleep soon. On a shared machine they would spin on a core that the late thread needs.

    OpenMP reads this when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def _tell_the_launcher(message: str) -> None:
    """Leave `message` for the launcher of several processes, which ends its report with it as the root cause."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        # The launcher fails on half a file, and may stop this process at any moment.
        with suppress(OSError), atomic_file(Path(path)) as partial:
            partial.write_text(json.dumps({"message": message, "timestamp": int(time.time())}))
