"""The `hf-jepa` command: parses the arguments, runs a subcommand and returns its exit code."""

import argparse
import sys
from collections.abc import Sequence

from ..common.errors import JepaError, UsageError
from .flags import given_settings
from .parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        words = list(sys.argv[1:] if argv is None else argv)
        arguments, unrecognised = build_parser().parse_known_args(words, argparse.Namespace(words=words))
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
        # Exiting with the process group still open can abort. There is no group unless Accelerate was imported.
        if "accelerate" in sys.modules:
            from ..training.processes import leave_process_group

            leave_process_group()
