"""One global batch gives one result, however it is split."""

from tests.helpers import assert_same_run
from tests.processes import DDP, FSDP2, launch_forked

TOLERANCE = 1e-5
HALVES = {"per_device_train_batch_size": 4}


def resumed_from(run):
    return {"resume_from_checkpoint": run / "checkpoint-3", "per_device_train_batch_size": None}


def test_accumulation(case, unbroken, tmp_path, capsys):
    accumulated = case.train(tmp_path, HALVES | {"gradient_accumulation_steps": 2})
    assert ("accumulation is not a larger batch" in capsys.readouterr().out) == case.compares_samples
    if not case.compares_samples:
        assert_same_run(unbroken, accumulated, TOLERANCE)


def test_two_processes_and_resuming_on_one(case, unbroken, tmp_path):
    output = launch_forked(DDP, case.flags(tmp_path / "two", case.split(2)), tmp_path)
    assert "2 x CPU, DDP" in output
    assert_same_run(unbroken, tmp_path / "two", TOLERANCE)
    assert_same_run(unbroken, case.train(tmp_path / "one", resumed_from(tmp_path / "two")), TOLERANCE)


def test_fsdp2_with_saving_and_resuming(case, unbroken, tmp_path):
    sharded = case.split(2) | {"gradient_checkpointing": True}
    output = launch_forked(FSDP2, case.flags(tmp_path / "sharded", sharded), tmp_path, "tests/fsdp2_on_cpu.py")
    assert "2 x CPU, FSDP2" in output
    assert_same_run(unbroken, tmp_path / "sharded", TOLERANCE)

    launch_forked(
        FSDP2, case.flags(tmp_path / "again", resumed_from(tmp_path / "sharded")), tmp_path, "tests/fsdp2_on_cpu.py"
    )
    assert_same_run(tmp_path / "sharded", tmp_path / "again")
    assert_same_run(unbroken, case.train(tmp_path / "one", resumed_from(tmp_path / "sharded")), TOLERANCE)
