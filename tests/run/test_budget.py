"""Time budgets, on a clock that only the steps and the evaluations advance."""

import shutil
from types import SimpleNamespace

import pytest
import yaml

from hf_jepa import Recipe, UsageError, train
from hf_jepa.run.monitor import Monitor
from hf_jepa.training.loop import TrainingLoop
from tests.helpers import TINY, assert_same_weights, checkpoint_steps, read_metrics, run_command

BUDGET = 600
SPEEDS = {  # the seconds that a step takes, by the time
    "steady": lambda now: 4,
    "slows halfway": lambda now: 4 if now < BUDGET / 2 else 9,
    "slows at the end": lambda now: 4 if now < 0.85 * BUDGET else 8,
    "speeds up": lambda now: 9 if now < BUDGET / 3 else 4,
}


def timed_run(photos, folder, speed, **settings):
    """Returns the seconds that the run took."""
    now = [0.0]

    def taking_a_step(function):
        def slowed(*arguments):
            now[0] += speed(now[0])
            return function(*arguments)

        return slowed

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(TrainingLoop, "_accumulate_gradients", taking_a_step(TrainingLoop._accumulate_gradients))
        patched.setattr(Monitor, "measure", taking_a_step(Monitor.measure))
        clock = SimpleNamespace(monotonic=lambda: now[0], perf_counter=lambda: now[0])
        for module in ("run.train", "run.budget", "training.loop", "training.deadline"):
            patched.setattr(f"hf_jepa.{module}.time", clock)
        own = {"data.train": photos, "output_dir": folder, "max_minutes": BUDGET / 60, "eval_steps": 40}
        train(Recipe.from_layers(TINY, own | {"save_steps": 40, "save_total_limit": 0} | settings))
    return now[0]


def saved_recipe(folder):
    return yaml.safe_load((folder / "recipe.yaml").read_text())


@pytest.fixture(scope="module")
def slowed(photos, tmp_path_factory):
    timed_run(photos, folder := tmp_path_factory.mktemp("slowed"), SPEEDS["slows halfway"])
    return folder


@pytest.mark.parametrize("speed", SPEEDS)
def test_the_budget_is_met_and_the_rate_falls_smoothly_to_its_end(photos, tmp_path, speed):
    assert 0.95 * BUDGET <= timed_run(photos, tmp_path, SPEEDS[speed]) <= BUDGET
    lengths = [length for _, length in saved_recipe(tmp_path)["length_history"]]
    assert (max(lengths) - min(lengths) <= 1) == (speed == "steady")
    rates = [line["learning_rate"] for line in read_metrics(tmp_path)]
    falling = rates[rates.index(max(rates)) :]
    assert falling == sorted(set(falling), reverse=True) and rates[-1] == pytest.approx(0)


def test_a_length_in_steps_is_not_exceeded(photos, tmp_path):
    timed_run(photos, tmp_path, SPEEDS["speeds up"], max_steps=80)
    history = saved_recipe(tmp_path)["length_history"]
    assert history[0][1] < history[-1][1] == checkpoint_steps(tmp_path)[-1] == 80


def test_the_recipe_repeats_a_corrected_run(slowed, tmp_path):
    assert run_command("train", "--config", slowed / "recipe.yaml", "--output_dir", tmp_path).returncode == 0
    assert_same_weights(slowed, tmp_path)


def test_another_length_drops_the_corrections(slowed, tmp_path):
    assert (
        run_command("train", "--config", slowed / "recipe.yaml", "--output_dir", tmp_path, "--max_steps", 3).returncode
        == 0
    )
    assert saved_recipe(tmp_path)["length_history"] == [] and checkpoint_steps(tmp_path) == [3]


@pytest.mark.parametrize(("step", "recipe"), [(80, "none"), (80, "first"), (40, "last")])
def test_a_corrected_run_resumes_with_a_recipe_of_any_age(slowed, tmp_path, step, recipe):
    run, saved = shutil.copytree(slowed, tmp_path / "run"), saved_recipe(slowed)
    first = saved["length_history"][0]
    given = saved | {"length_history": [first], "max_steps": first[1]} if recipe == "first" else saved
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(given))
    words = ["--config", tmp_path / "given.yaml"] * (recipe != "none")
    done = run_command("train", *words, "--output_dir", run, "--resume_from_checkpoint", run / f"checkpoint-{step}")
    assert done.returncode == 0, done.stderr
    assert_same_weights(slowed, run)


def test_more_minutes_make_a_resumed_run_longer_in_proportion(photos, tmp_path):
    timed_run(photos, tmp_path, lambda now: 40)
    steps = saved_recipe(tmp_path)["max_steps"]
    for minutes, expected in ((10, steps), (20, 2 * steps)):
        timed_run(photos, tmp_path, lambda now: 1, resume_from_checkpoint="auto", max_minutes=minutes)
        assert checkpoint_steps(tmp_path)[-1] == expected


@pytest.mark.parametrize("history", [[[1, 9]], [[0, 9], [9, 12]], [[0, 9], [4, 4]], [[0, 9], [0, 8]]])
def test_an_impossible_history_is_refused(history):
    with pytest.raises(UsageError, match="length_history: the steps must rise from 0"):
        Recipe(length_history=history)
