import pytest
import torch

from hf_jepa.cli import main
from hf_jepa.common.errors import JepaError
from hf_jepa.training import loop
from hf_jepa.training.checkpoints import files
from hf_jepa.training.optim import optimizer
from tests import sabotage
from tests.helpers import assert_same_run, checkpoint_steps, read_metrics, tiny_flags
from tests.processes import TWO_PROCESSES, launch, launch_command, read_until, started, train_in_process
from tests.training.toy import Toy, toy_trainer


def test_a_non_finite_loss_is_skipped_and_counted(tmp_path, capsys):
    toy = Toy(lambda output, step: output + (torch.nan if step == 2 else 0))
    toy_trainer(toy, tmp_path, max_steps=3, learning_rate=0.1, ema_momentum=0.5, final_ema_momentum=0.5).train()
    assert (toy.model.weight.item(), toy.average.weight.item()) == pytest.approx((0.8, 0.875))
    assert read_metrics(tmp_path)[-1]["skipped_steps"] == 1
    assert "step 2 was skipped" in capsys.readouterr().out


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_are_found_skipped_later_changed_nothing(fused, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "seconds_between_checks", lambda device: 1e9)
    monkeypatch.setattr(optimizer, "FUSED_DEVICES", ("cpu",) if fused else ())
    toy = Toy(lambda output, step: output * (torch.nan if step in (3, 4) else 1))
    toy.register_buffer("sum_of_steps", torch.tensor(0))
    toy.after_step = lambda statistics, clock: toy.sum_of_steps.add_(clock.step)
    run = toy_trainer(
        toy, tmp_path, max_steps=5, logging_steps=5, learning_rate=0.1, ema_momentum=0.5, final_ema_momentum=0.5
    )
    run.train()
    assert (toy.model.weight.item(), toy.average.weight.item()) == pytest.approx((0.7, 0.7875))
    assert (toy.sum_of_steps, run.optimizer.state[toy.model.weight]["step"]) == (1 + 2 + 5, 3)
    [line] = read_metrics(tmp_path)
    assert (line["skipped_steps"], line["loss"]) == pytest.approx((2, 1.8))
    assert "step 3 was skipped" in capsys.readouterr().out


def test_lasting_trouble_stops_the_run_and_spares_the_good_checkpoints(tmp_path):
    toy = Toy(lambda output, step: output if step < 3 else (0 * output).sqrt())
    with pytest.raises(JepaError, match=r"gradient of model\.weight was not finite in every step from 3 to 22"):
        toy_trainer(toy, tmp_path, max_steps=100, save_steps=1).train()
    assert checkpoint_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("steps", [10, 50])
def test_a_diverging_run_names_the_learning_rate(steps, photos, tmp_path, capsys):
    assert main(["train", *tiny_flags(photos, tmp_path, {"learning_rate": 1e30, "max_steps": steps})]) == 1
    assert "--learning_rate" in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


def test_a_full_disk_leaves_the_last_checkpoint_intact(photos, unbroken, stopped, tmp_path):
    words = ["--output_dir", str(stopped), "--resume_from_checkpoint", "auto", "--save_total_limit", "1"]
    code, output = train_in_process(words, tmp_path / "log", sabotage.at_step, 5, sabotage.fill_disk, 20_000)
    assert code == 1 and "disk is full" in output and "--save_total_limit" in output and "Traceback" not in output
    assert sorted(path.name for path in stopped.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert main(["train", *words]) == 0
    assert_same_run(unbroken, stopped)


def test_no_space_for_the_log_is_explained(stopped, capsys):
    (stopped / "metrics.jsonl").unlink()
    (stopped / "metrics.jsonl").symlink_to("/dev/full")
    assert main(["train", "--resume_from_checkpoint", str(stopped)]) == 1
    assert "No space left on device" in capsys.readouterr().err


def test_running_out_of_memory_names_the_batch_to_try(photos, tmp_path):
    large = {"per_device_train_batch_size": 2048, "model.hidden_size": 512, "model.patch_size": 1}
    code, output = train_in_process(
        tiny_flags(photos, tmp_path / "run", large), tmp_path / "log", sabotage.cap_memory, 10**9
    )
    assert code == 1 and "Traceback" not in output
    assert "Out of memory. Try --per_device_train_batch_size 1024 --gradient_accumulation_steps 2" in output


def test_two_runs_cannot_write_one_folder(photos, tmp_path, capsys):
    words = tiny_flags(photos, tmp_path, {"max_steps": 10**6, "save_steps": 5, "resume_from_checkpoint": "auto"})
    with started(launch_command((), words)) as first:
        read_until(first, "Step 0")
        assert main(["train", *words]) == 2
        assert "Another run is writing" in capsys.readouterr().err
        first.terminate()
        assert "To go on" in first.communicate(timeout=120)[0]
    files.verify(tmp_path / f"checkpoint-{checkpoint_steps(tmp_path)[-1]}")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed is not supported"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP1 is not supported"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}, "silently not shard"),
        ({"ACCELERATE_MIXED_PRECISION": "fp8"}, "fp8 is not supported"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, "each believes that it is alone"),
    ],
    ids=str,
)
def test_modes_that_would_train_wrongly_are_refused(env, expected, photos, tmp_path, monkeypatch, capsys):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(["train", *tiny_flags(photos, tmp_path / "run")]) == 2
    assert expected in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_cuda_graphs_are_refused_with_accumulation(photos, tmp_path, capsys):
    settings = {"torch_compile_mode": "reduce-overhead", "gradient_accumulation_steps": 2}
    assert main(["train", *tiny_flags(photos, tmp_path / "run", settings)]) == 2
    assert "replays CUDA graphs" in capsys.readouterr().err


def test_a_quiet_launcher_ends_with_our_message(tmp_path):
    output = launch(["--quiet"], ["--max_steps", "-1"], env={}, succeeds=False)
    assert output.splitlines()[-1].startswith("Error: ") and "max_steps" in output.splitlines()[-1]


@pytest.mark.parametrize("quiet", [(), ("--quiet",)])
def test_the_launcher_of_several_processes_ends_with_our_message(quiet):
    output = launch([*quiet, *TWO_PROCESSES], ["--max_steps", "-1"], succeeds=False)
    *_, last_words, border = output.strip().splitlines()
    assert "Error: " in last_words and "max_steps" in last_words and set(border) == {"="}


def test_unconnected_processes_are_refused(photos, tmp_path):
    output = launch(TWO_PROCESSES, tiny_flags(photos, tmp_path / "run"), env={}, succeeds=False)
    assert "each believes that it is alone" in output and not (tmp_path / "run").exists()


def test_a_loss_that_was_never_finite_does_not_blame_the_learning_rate(tmp_path):
    with pytest.raises(JepaError, match="before any weight had changed") as raised:
        toy_trainer(Toy(lambda output, step: output * torch.nan), tmp_path, max_steps=3).train()
    assert "learning_rate" not in str(raised.value)
