"""The command line in processes of its own."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import contextmanager

import psutil
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from torch.distributed import TCPStore

from hf_jepa.cli import main
from tests.helpers import ROOT

# Forked from a process that has done the imports, which take longer than the runs.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["hf_jepa.run.train", "tests.processes", "transformers.models.bert.modeling_bert", "av"])

TWO_PROCESSES = ("--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", "0")
DDP, FSDP2 = "recipes/accelerate/ddp.yaml", "recipes/accelerate/fsdp2.yaml"
ON_CPU = {"ACCELERATE_USE_CPU": "true"}


def _redirect(log):
    gc.freeze()  # A collection would copy every page of the imports.
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)


def _train(words, log, prepare, arguments):
    _redirect(log)
    if prepare:
        prepare(*arguments)
    sys.exit(main(["train", *words]))


def train_in_process(words, log, prepare=None, *arguments):
    """Returns the exit code and all output. `prepare(*arguments)` runs first in the new process."""
    process = _SERVER.Process(target=_train, args=(words, log, prepare, arguments))
    process.start()
    process.join(120)
    process.kill()
    process.join()
    return process.exitcode, log.read_text()


@contextmanager
def started(command, env=None):
    """A running command with its output on one pipe. Nothing of it outlives the block."""
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                member.kill()
        process.communicate()


def launch_command(launcher_flags, words, script="recipes/pretrain.py"):
    return [sys.executable, "-m", "accelerate.commands.launch", *launcher_flags, script, *words]


def launch(launcher_flags, words, script="recipes/pretrain.py", env=ON_CPU, succeeds=True):
    with started(launch_command(launcher_flags, words, script), env) as process:
        output = process.communicate(timeout=300)[0]
    assert (process.returncode == 0) == succeeds, output
    return output


def _as_rank(script, words, env, log):
    os.environ.update(env)
    sys.argv = [script, *map(str, words)]
    _redirect(log)
    if script == "hf_jepa":
        runpy.run_module(script, run_name="__main__")
    else:
        runpy.run_path(str(ROOT / script), run_name="__main__")


def launch_forked(config, words, folder, script="recipes/pretrain.py"):
    """As `launch` on two processes, with the launcher's own environment for `config`, and no time spent on imports."""
    arguments = launch_command_parser().parse_args(["--config_file", str(ROOT / config), *TWO_PROCESSES[1:], script])
    env = prepare_multi_gpu_env(_validate_launch_command(arguments)[0]) | ON_CPU
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # which the launcher's agent would host
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    logs = [folder / f"rank {rank}.log" for rank in range(2)]
    ranks = [
        _SERVER.Process(target=_as_rank, args=(script, words, env | {"RANK": rank, "LOCAL_RANK": rank}, log))
        for rank, log in zip("01", logs, strict=True)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
        rank.kill()
        rank.join()
    output = "".join(log.read_text() for log in logs)
    assert [rank.exitcode for rank in ranks] == [0, 0], output
    return output


def read_until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return
    raise AssertionError(f"ended without {text!r}:\n{''.join(seen)}")
