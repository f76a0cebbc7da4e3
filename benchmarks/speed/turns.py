"""Contenders in processes of their own, which work in turns because a shared machine's speed changes by the minute."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.speed.workload import WAITING

Runs = dict[str, list[dict[str, float]]]  # by contender and round

ROOT = Path(__file__).parents[2]
# The peers must neither download nor report anything.
OFFLINE = {"HF_HUB_OFFLINE": "1", "LIGHTLY_DID_VERSION_CHECK": "True", "WANDB_MODE": "disabled"}


class Contender(NamedTuple):
    python: str
    module: str  # in this package
    arguments: Sequence[object]

    def start(self) -> subprocess.Popen[str]:
        own = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": str(ROOT)}
        python, pipe = Path(self.python).absolute(), subprocess.PIPE
        command = [str(python), "-m", f"{__package__}.{self.module}", *map(str, self.arguments)]
        return subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | OFFLINE | own,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            text=True,
        )


def run_in_turns(contenders: Mapping[str, Contender]) -> Runs:
    print(f"Timing {', '.join(contenders)}", file=sys.stderr)
    running, runs = {name: contender.start() for name, contender in contenders.items()}, {}
    # The first turn is spent starting up.
    for turn, name in ((turn, name) for turn in itertools.count() for name in contenders):
        process, output = running[name], ""
        assert process.stdin and process.stdout
        if turn:
            print(file=process.stdin, flush=True)
        while (line := process.stdout.readline()) and WAITING not in line:
            output += line
        if not line:
            if process.wait():
                sys.exit(f"{name} failed:\n{output}")
            runs[name] = json.loads(next(each for each in output.splitlines() if each.startswith("[{")))
        if len(runs) == len(contenders):
            break
    return runs
