"""The share of `max_minutes` that runs use, on an idle machine and on one that gets busy halfway.

python -m benchmarks.budgets FOLDER --minutes 3 --machines idle slowing

FOLDER holds pictures. Nothing else should be running.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.protocol import timed_run
from benchmarks.results_file import with_stolen_share

DOWNLOAD = "facebook/dinov2-small"
METHODS = {"default": {}, "adapting": {"model.init_from": DOWNLOAD}, "distilling": {"objective.teacher": DOWNLOAD}}
MACHINES = ("idle", "slowing")


def work_after(seconds: float) -> None:
    time.sleep(seconds)
    while True:
        pass


@contextlib.contextmanager
def busy_process(after_seconds: float) -> Iterator[None]:
    process = multiprocessing.Process(target=work_after, args=(after_seconds,), daemon=True)
    process.start()
    yield
    process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=float, default=10.0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=list(MACHINES))
    given = parser.parse_args()

    print("| Method | Machine | Seconds | Share of the budget | Steps | Stolen share |\n|" + "---|" * 6)
    for method, machine in itertools.product(given.methods, given.machines):
        settings = METHODS[method] | {"data.train": given.folder, "max_minutes": given.minutes}
        load = busy_process(30 * given.minutes) if machine == "slowing" else contextlib.nullcontext()
        with tempfile.TemporaryDirectory() as out, load:
            run = with_stolen_share(partial(timed_run, Path(out), settings))
        share = run["seconds"] / (60 * given.minutes)
        cells = (method, machine, run["seconds"], f"{share:.0%}", run["steps"], run["stolen_share"])
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
