import random
import signal

from hf_jepa.training.checkpoints import files
from tests import sabotage
from tests.helpers import assert_same_run, checkpoint_steps, read_metrics
from tests.processes import train_in_process


def test_twenty_kills_leave_no_trace(case, tmp_path):
    settings = case.every_option | {"max_steps": 70, "save_steps": 2, "logging_steps": 3, "eval_steps": 4}
    settings |= {"dataloader_num_workers": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    unbroken, broken = case.train(tmp_path / "unbroken", settings), tmp_path / "broken"
    assert read_metrics(unbroken)[0]["epoch"] > 1
    words = case.flags(broken, settings | {"resume_from_checkpoint": "auto"})

    chance = random.Random(0)
    moments = chance.sample(["step"] * 9 + ["writing"] * 4 + ["publishing"] * 3 + ["rotating"] * 2, 18)
    for moment in ["step", *moments, "exporting"]:
        code, output = train_in_process(words, tmp_path / "log", sabotage.kill, moment, chance.randrange(7))
        assert code == -signal.SIGKILL, (moment, output)
        for step in checkpoint_steps(broken):
            files.verify(broken / f"checkpoint-{step}")
    assert not (broken / "model.safetensors").exists()

    code, output = train_in_process(words, tmp_path / "log")
    assert code == 0, output
    assert_same_run(unbroken, broken)
    assert not list(broken.glob(".partial-*"))


def test_resuming_into_another_folder(case, unbroken, tmp_path):
    assert_same_run(unbroken, case.train(tmp_path, {"resume_from_checkpoint": unbroken / "checkpoint-3"}))


def test_evaluating_and_saving_do_not_disturb_training(case, unbroken, tmp_path):
    often = case.train(tmp_path, {"eval_steps": 1, "save_steps": 1, "dataloader_num_workers": 1})
    assert [line["loss"] for line in read_metrics(often)] == [line["loss"] for line in read_metrics(unbroken)]
