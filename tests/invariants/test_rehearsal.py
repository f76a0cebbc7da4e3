"""A step on fake tensors counts what the same step does on real ones."""

import pytest

from hf_jepa.cli import main
from hf_jepa.run import rehearsal
from hf_jepa.run.train import _Run
from tests.helpers import assert_same_run


def test_a_rehearsal_counts_the_memory_and_arithmetic_of_a_real_step(case, tmp_path, monkeypatch):
    costs, build = [], _Run._build_method

    def rehearse_and_stop(run):
        rehearsed = rehearsal.Rehearsal(run.recipe, run.inputs.facts)
        costs.append(rehearsed.cost(8))
        build(run)
        objective = run.method.objective.train()
        rehearsal.tune_layers(objective, run.recipe, "cpu")
        monkeypatch.setattr(rehearsal, "_fake", lambda tensor: tensor.clone())
        teacher = run.inputs.facts.teacher
        batch = rehearsed._batch(8)
        with rehearsal._Counter() as counter:
            for network in [objective, teacher.encoder.backbone.model] if teacher else [objective]:
                for tensor in (*network.parameters(), *network.buffers()):
                    tensor.detach()  # which shows it to the counter
            costs.append(rehearsed._step(objective, batch, 8, counter))
        raise KeyboardInterrupt

    monkeypatch.setenv("HF_JEPA_ONEDNN", "0")
    monkeypatch.setattr(_Run, "_build_method", rehearse_and_stop)
    assert main(["train", *case.flags(tmp_path)]) == 130
    fake, real = costs
    assert fake.flop == real.flop > 0 and fake.state == real.state
    assert fake.peak == pytest.approx(real.peak, rel=0.1)


def test_a_rehearsal_changes_nothing_in_the_run_that_follows(case, unbroken, tmp_path, monkeypatch):
    build = _Run._build_method

    def rehearse_and_build(run):
        rehearsal.Rehearsal(run.recipe, run.inputs.facts).cost(8)
        build(run)

    monkeypatch.setattr(_Run, "_build_method", rehearse_and_build)
    assert_same_run(unbroken, case.train(tmp_path))
