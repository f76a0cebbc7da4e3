"""Methods of the user's own: through `train`, and through a `Trainer` alone."""

import ast
import json
import signal
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoModel

import hf_jepa
from examples.custom_objective import VicReg
from hf_jepa import Interrupted, Loss, ParameterGroup, Recipe, Trainer, UsageError, embed, train
from hf_jepa.pretrained.parent import Parent
from hf_jepa.training.optim.ema import frozen_copy
from tests.helpers import ROOT, TINY, assert_same_run, losses, read_metrics, run_command, run_script
from tests.training.toy import Toy, toy_trainer

SETTINGS = {key: value for key, value in TINY.items() if key != "objective.name"} | {"save_steps": 2}


def run(data, out, more=None, objective=VicReg):
    train(Recipe(**SETTINGS | {"data.train": data, "output_dir": out} | (more or {})), objective=objective)
    return out


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return run(photos, tmp_path_factory.mktemp("custom"))


def test_the_example_uses_the_public_interface_alone(photos, tmp_path):
    tree = ast.parse((ROOT / "examples/custom_objective.py").read_text())
    [ours] = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "hf_jepa" in node.module]
    assert ours.module == "hf_jepa" and {name.name for name in ours.names} <= set(hf_jepa.__all__)
    assert "VicReg" in run_script("examples/custom_objective.py", photos, tmp_path, 2)
    assert type(AutoModel.from_pretrained(tmp_path)).__name__ == "IJepaModel"


def test_it_is_logged_scored_and_described_as_the_authors_own(unbroken):
    assert read_metrics(unbroken)[-1]["redundancy"] > 0
    assert "pixels" in json.loads((unbroken / "results.json").read_text())["baselines"]
    card = (unbroken / "README.md").read_text()
    assert "the author's own" in card and "without labels" not in card


def test_it_resumes_exactly_with_loader_workers(unbroken, photos, tmp_path):
    resumed = {"resume_from_checkpoint": unbroken / "checkpoint-2", "dataloader_num_workers": 2}
    assert_same_run(unbroken, run(photos, tmp_path, resumed))


def test_the_settings_of_views_reach_it(unbroken, photos, tmp_path):
    assert losses(run(photos, tmp_path, {"objective.color_distortion": 1})) != losses(unbroken)


def test_its_copies_of_the_encoder_start_from_the_parent_too(finished_run, photos, tmp_path):
    copied = changed(**EXPORTED_TEACHER, ema_pairs=returning(lambda self: [(self.encoder, self.teacher)]))
    child = run(photos, tmp_path, {"model.init_from": finished_run, "max_steps": 0}, copied)
    torch.testing.assert_close(embed(child, photos).features, embed(finished_run, photos).features)


def test_it_takes_videos_and_leaves_no_predictor_to_inherit(videos, tmp_path):
    assert type(AutoModel.from_pretrained(run(videos, tmp_path))).__name__ == "VJEPA2Model"
    assert Parent.open(str(tmp_path)).predictor is None


def test_a_resume_needs_the_same_objective(unbroken, finished_run, photos, tmp_path):
    done = run_command("train", "--resume_from_checkpoint", unbroken, "--output_dir", tmp_path)
    assert done.returncode == 2 and "Pass it again" in done.stderr
    with pytest.raises(UsageError, match=r"other networks, as projector\."):
        run(photos, tmp_path, {"resume_from_checkpoint": unbroken}, changed(projector=lambda self: nn.Linear(16, 4)))
    with pytest.raises(UsageError, match=r"objective\.name was ijepa"):
        run(photos, tmp_path, {"resume_from_checkpoint": finished_run})


class Changed(VicReg):
    """Each keyword is a function of the objective, which gives an attribute."""

    def __init__(self, parts, **attributes):
        super().__init__(parts)
        for name, value in attributes.items():
            setattr(self, name, value(self))


def changed(**attributes):
    return partial(Changed, **attributes)


def returning(value):
    return lambda self: lambda *_: value(self) if callable(value) else value


def averaged(module):
    return {
        "own": lambda self: module,
        "average": lambda self: frozen_copy(module),
        "ema_pairs": returning(lambda self: [(self.own, self.average)]),
    }


EXPORTED_TEACHER = {
    "teacher": lambda self: frozen_copy(self.encoder),
    "exports": returning(lambda self: {"": self.teacher}),
}


def one_weight(self):
    return self.projector[0].bias


@pytest.mark.parametrize("needs_labels", [False, True])
def test_it_is_never_scored_on_labels_that_it_saw(needs_labels, photos, tmp_path):
    seen = set()

    class Labelled(VicReg):
        def __init__(self, parts):
            super().__init__(parts)
            assert parts.classes == ["cat", "dog"] * needs_labels

        def batch_builder(self):
            build = super().batch_builder()
            return lambda samples, draws: seen.update(s.label for s in samples) or build(samples, draws)

    Labelled.needs_labels = needs_labels
    results = json.loads((run(photos, tmp_path, objective=Labelled) / "results.json").read_text())
    assert seen == ({"cat", "dog"} if needs_labels else {None})
    assert ("held-out" in results["protocols"]["knn"]) == needs_labels


def test_its_metrics_are_not_taken_for_scores(photos, tmp_path):
    loss = returning(lambda self: Loss(one_weight(self).sum(), {"feature_std": 77.0, "accuracy": 0.5}))
    run(photos, tmp_path, objective=changed(forward=loss))
    assert {line["train_feature_std"] for line in read_metrics(tmp_path)} == {77}
    assert all(line["feature_std"] < 77 for line in read_metrics(tmp_path, "feature_std"))
    report = (tmp_path / "report.html").read_text()
    assert "Feature spread" in report and "Accuracy" not in report


def test_groups_take_any_iterable_and_a_number(unbroken, photos, tmp_path):
    def groups(self):
        return [ParameterGroup(self.encoder.parameters()), ParameterGroup(self.projector.parameters(), 1.0)]

    assert_same_run(unbroken, run(photos, tmp_path, objective=changed(parameter_groups=returning(groups))), 1e-6)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda self: one_weight(self).sum(), "must return Loss"),
        (lambda self: Loss(one_weight(self)), "scalar tensor"),
        (lambda self: Loss(one_weight(self).sum(), {"loss": 0.0}), "logs 'loss' itself"),
        (lambda self: Loss(one_weight(self).sum(), {"each": one_weight(self)}), "'each' must be one number"),
    ],
)
def test_a_wrong_loss_is_explained(loss, message, photos, tmp_path):
    with pytest.raises(UsageError, match=message):
        run(photos, tmp_path, objective=changed(forward=returning(loss)))


@pytest.mark.parametrize(
    ("settings", "objective", "message"),
    [
        ({"objective.name": "ijepa"}, VicReg, "objective.name is for a built-in method"),
        ({"objective.sigreg_weight": 0.1}, VicReg, "objective.sigreg_weight is for a built-in method"),
        ({}, Toy(), "Pass its class"),
        ({}, lambda parts: VicReg(parts), "Pass its class"),
        ({}, changed(exports=returning({})), "must hold the encoder"),
        ({}, changed(exports=returning(lambda self: {"": self.encoder, "best": self.encoder})), "Leave 'best' out"),
        ({}, changed(**EXPORTED_TEACHER), "would never change"),
        ({}, changed(parameter_groups=returning(lambda self: [ParameterGroup([one_weight(self)])])), "in 0 groups"),
        ({}, changed(**averaged(nn.BatchNorm1d(2))), "running statistics"),
        ({}, changed(ema_pairs=returning(lambda self: [(self.encoder, self.encoder)])), "a deep copy"),
        ({}, changed(ema_pairs=returning(lambda self: [(self.encoder, frozen_copy(self.encoder))])), "an attribute"),
    ],
)
def test_mistakes_are_refused_before_training(settings, objective, message, photos, tmp_path):
    with pytest.raises(UsageError, match=message):
        run(photos, tmp_path / "run", settings, objective)
    assert not (tmp_path / "run").exists()


def test_a_trainer_alone_resumes_and_overwrites_nothing(tmp_path):
    toy_trainer(Toy(), tmp_path, max_steps=2, learning_rate=0.1).train()
    with pytest.raises(UsageError, match="already holds a run"):
        toy_trainer(Toy(), tmp_path)
    toy_trainer(toy := Toy(), tmp_path, max_steps=3, learning_rate=0.1, resume_from_checkpoint="auto").train()
    assert losses(tmp_path) == pytest.approx([2, 1.8, 1.6]) and toy.model.weight.item() == pytest.approx(0.7)


def test_a_trainer_that_is_told_to_go_on_keeps_its_log(tmp_path):
    def stop_at_two(output, step):
        if step == 2:
            signal.raise_signal(signal.SIGUSR1)
        return output

    trainer = toy_trainer(Toy(stop_at_two), tmp_path, max_steps=4, eval_steps=2)
    trainer.evaluate = lambda: {"score": 1.0}
    with pytest.raises(Interrupted):
        trainer.train()
    for _ in range(2):  # The second finds nothing left to do.
        trainer.train()
        assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3, 4]
        assert [line["step"] for line in read_metrics(tmp_path, "score")] == [0, 2, 4]


@pytest.mark.parametrize("settings", [{"max_minutes": 1}, {"resume_from_checkpoint": "elsewhere"}, {"dry_run": True}])
def test_a_trainer_alone_refuses_what_it_would_ignore(settings, tmp_path):
    with pytest.raises(UsageError, match=f"would ignore this {next(iter(settings))}"):
        toy_trainer(Toy(), tmp_path, **settings)


@pytest.mark.parametrize(
    "change", [{"optim": "muon"}, {"seed": 1}, {"gradient_accumulation_steps": 2}, {"max_steps": 1}]
)
def test_a_trainer_alone_resumes_only_the_same_run(change, tmp_path):
    toy_trainer(Toy(), tmp_path, max_steps=2).train()
    with pytest.raises(UsageError, match="Cannot resume"):
        toy_trainer(Toy(), tmp_path, **{"max_steps": 3, "resume_from_checkpoint": "auto"} | change)


def test_a_score_called_loss_does_not_rename_the_trainers(tmp_path):
    trainer = toy_trainer(Toy(), tmp_path)
    trainer.evaluate = lambda: {"loss": 9.0}
    trainer.train()
    assert [line.get("loss") for line in read_metrics(tmp_path, "grad_norm")] == [2]


def test_a_trainer_alone_logs_scores_of_any_kind_of_number(tmp_path):
    recipe = Recipe(output_dir=tmp_path, max_steps=1, per_device_train_batch_size=1)
    Trainer(Toy(), [torch.zeros(3, 2, 2, dtype=torch.uint8)], recipe, lambda: {"score": torch.tensor(0.5)}).train()
    assert read_metrics(tmp_path, "score") == [{"step": 0, "score": 0.5}, {"step": 1, "score": 0.5}]
