import os
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest

from hf_jepa.cli import main
from hf_jepa.training.checkpoints import files
from tests import sabotage
from tests.helpers import assert_same_run, checkpoint_steps, read_metrics, tiny_flags
from tests.processes import ON_CPU, TWO_PROCESSES, launch_command, read_until, started, train_in_process

ENDLESS = {"max_steps": 10**6}


def assert_saved_at_the_last_step(run):
    [step] = checkpoint_steps(run)
    files.verify(run / f"checkpoint-{step}")
    assert read_metrics(run)[-1]["step"] == step


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_and_prints_the_command_to_go_on(number, photos, unbroken, tmp_path):
    words = tiny_flags(
        photos, run := tmp_path / "my run", {"max_steps": 6, "save_steps": 0, "dataloader_num_workers": 2}
    )
    code, output = train_in_process(words, tmp_path / "log", sabotage.at_step, 3, sabotage.signal_group, number)
    assert code == 128 + number and "Traceback" not in output
    assert checkpoint_steps(run) == [3]
    command = shlex.split(output.splitlines()[-1])
    assert command[0] == "hf-jepa" and main(command[1:]) == 0
    assert_same_run(unbroken, run)


def test_a_signal_to_one_rank_stops_both(photos, tmp_path):
    with started(launch_command(TWO_PROCESSES, tiny_flags(photos, tmp_path, ENDLESS)), ON_CPU) as launcher:
        read_until(launcher, "Step 0")
        next(rank for rank in psutil.Process(launcher.pid).children() if rank.environ()["RANK"] == "1").terminate()
        output = launcher.communicate(timeout=120)[0]
    assert_saved_at_the_last_step(tmp_path)
    resume = ["accelerate", "launch", *TWO_PROCESSES, "recipes/pretrain.py", *tiny_flags(photos, None, ENDLESS)]
    resume += ["--output_dir", str(tmp_path), "--resume_from_checkpoint", "auto"]
    assert output.count(shlex.join(resume)) == 1


def test_the_run_saves_when_its_launcher_is_killed(photos, tmp_path):
    with started(launch_command((), tiny_flags(photos, tmp_path, ENDLESS))) as launcher:
        read_until(launcher, "Step 0")
        launcher.kill()
        assert "To go on" in launcher.communicate(timeout=120)[0]
    assert_saved_at_the_last_step(tmp_path)


def test_ctrl_c_saves_although_the_reader_of_the_output_is_gone(photos, tmp_path):
    words = tiny_flags(photos, tmp_path, ENDLESS | {"disable_tqdm": False})
    with started([sys.executable, "-m", "hf_jepa", "train", *words]) as trainer:
        read_until(trainer, "Step 0")
        trainer.stdout.close()
        trainer.stdout = None
        trainer.send_signal(signal.SIGINT)
        assert trainer.wait(120) == 130
    assert_saved_at_the_last_step(tmp_path)


@pytest.mark.parametrize("reaches_the_launcher", [False, True])
def test_the_slurm_script_saves_and_requeues(reaches_the_launcher, photos, tmp_path):
    task = f"$(cat {tmp_path}/task)"
    stand_ins = {
        "srun": f'echo $$ > {tmp_path}/task; echo "$1" > {tmp_path}/option; shift; exec "$@"',
        "scancel": f"pkill -USR1 -P {task}; " * reaches_the_launcher + f"kill -USR1 {task}",
        "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "asked to $*"; fi',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0", "SLURM_GPUS_ON_NODE": "2"}
    slurm["SLURM_CPUS_PER_TASK"] = "64"
    env = ON_CPU | slurm | {"SLURM_JOB_NODELIST": "here", "MAIN_PORT": "0", "OUTPUT_DIR": str(tmp_path / "run")}
    env["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    with started(["bash", "recipes/slurm.sh", *tiny_flags(photos, None, ENDLESS)], env) as job:
        read_until(job, "Step 0")
        job.send_signal(signal.SIGUSR1)
        before, requeued, _ = job.communicate(timeout=120)[0].partition("asked to requeue 7")
    assert requeued and "To go on" in before  # Requeueing kills whatever still runs.
    assert "Root Cause" in before  # Only a launcher that outlived the save reports on its processes.
    assert_saved_at_the_last_step(tmp_path / "run")
    assert (tmp_path / "option").read_text() == "--cpus-per-task=64\n"
