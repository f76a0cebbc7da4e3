import json

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hf_jepa import Recipe, train
from hf_jepa.cli import main
from hf_jepa.models.transformer import Mlp
from tests.helpers import (
    ROOT,
    assert_same_weights,
    flags,
    losses,
    read_metrics,
    run_python,
    train_tiny,
    write_pictures,
)


def test_the_launcher_trains_on_the_sample_from_any_folder(tmp_path):
    launch = ("-m", "accelerate.commands.launch", ROOT / "recipes/pretrain.py")
    short = {"max_steps": 2, "eval_steps": 0, "num_threads": 1, "data.knn_bank_size": 200, "data.knn_query_size": 100}
    done = run_python(*launch, *flags(short), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for expected in ("Plan", "5,000 images", "left, loss", "samples/s", "raw pixels", "AutoModel.from_pretrained"):
        assert expected in done.stdout
    assert (tmp_path / "runs/lejepa/model.safetensors").exists()


def test_the_encoder_learns_and_gets_no_warning(tmp_path, capsys):
    settings = {"max_steps": 150, "per_device_train_batch_size": 32, "eval_steps": 0, "data.knn_bank_size": 1500}
    results = train(Recipe(output_dir=tmp_path, **settings))
    assert "Warning" not in capsys.readouterr().out
    assert results["knn"] > results["baselines"]["untrained"]["knn"] + 0.03


def test_what_a_run_records(finished_run):
    lines = read_metrics(finished_run)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    names = "learning_rate weight_decay ema_momentum grad_norm grad_norm_first_layer grad_norm_last_layer"
    names += " context_tokens target_tokens peak_memory_gb data_wait_seconds images_per_second"
    assert all(lines[0][name] > 0 for name in names.split())
    first, last = read_metrics(finished_run, "knn")
    results = json.loads((finished_run / "results.json").read_text())
    assert (first["step"], last["step"], results["knn"]) == (0, 4, last["knn"])
    for probe in ("knn", "linear"):
        assert [results["baselines"][name][probe] for name in ("untrained", "pixels")] == [
            first[probe],
            first[f"{probe}_pixels"],
        ]


def test_the_saved_recipe_repeats_the_run(finished_run, tmp_path):
    assert "auto" not in (finished_run / "recipe.yaml").read_text().split()
    assert main(["train", "--config", str(finished_run / "recipe.yaml"), "--output_dir", str(tmp_path)]) == 0
    assert_same_weights(finished_run, tmp_path)


@pytest.mark.parametrize("settings", [{"dataloader_num_workers": 2}, {"eval_steps": 1}], ids=str)
def test_settings_that_must_not_change_the_result(settings, photos, finished_run, tmp_path):
    assert_same_weights(finished_run, train_tiny(photos, tmp_path, settings))


def test_gradient_checkpointing_recomputes_and_changes_nothing(photos, finished_run, tmp_path, monkeypatch):
    calls, forward = [], Mlp.forward
    monkeypatch.setattr(Mlp, "forward", lambda *inputs: (calls.append(torch.is_grad_enabled()), forward(*inputs))[1])
    assert_same_weights(finished_run, train_tiny(photos, tmp_path, {"gradient_checkpointing": True}))
    assert sum(calls) >= 2 * 4 * 3  # twice in each of four steps, for two encoder blocks and one of the predictor


@pytest.mark.parametrize("export", ["ema", "student"])
@pytest.mark.parametrize("masks", ["random", "blocks"])
def test_accumulation_equals_the_larger_batch(export, masks, photos, tmp_path):
    common = {"objective.export": export, "objective.masks": masks, "objective.crop_scale": "0.3 1", "max_steps": 6}
    whole = train_tiny(photos, tmp_path / "whole", {**common, "per_device_train_batch_size": 16})
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    accumulated = train_tiny(photos, tmp_path / "split", common | split)
    assert_same_weights(whole, accumulated, tolerance=1e-5)
    assert losses(whole) == pytest.approx(losses(accumulated), abs=1e-6)


def test_a_bf16_run_exports_fp32_averages_that_moved(photos, finished_run, tmp_path):
    start = load_file(train_tiny(photos, tmp_path / "start", {"max_steps": 0}) / "model.safetensors")
    run = train_tiny(photos, tmp_path / "bf16", {"bf16": True, "ema_momentum": 0.999})
    end = load_file(run / "model.safetensors")
    assert {tensor.dtype for tensor in end.values()} == {torch.float32}
    assert all(not torch.equal(start[name], end[name]) for name in start if name.endswith("dense.weight"))
    assert 0 < abs(losses(run)[0] - losses(finished_run)[0]) < 0.01


def test_data_without_labels_trains_and_says_that_it_has_no_score(tmp_path, capsys):
    run = train_tiny(write_pictures(tmp_path / "flat", ["a.png", "b.png"]), tmp_path / "run")
    assert "no labels" in capsys.readouterr().out and "no labels" in (run / "README.md").read_text()
    assert len(losses(run)) == 4 and not read_metrics(run, "knn")


def test_a_dry_run_reports_and_writes_nothing(photos, tmp_path, capsys):
    train_tiny(photos, tmp_path / "run", {"dry_run": True, "report_to": "tensorboard"})
    report = capsys.readouterr().out
    assert all(part in report for part in ("Plan", "peak memory", "Expected duration"))
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_the_log(photos, tmp_path):
    train_tiny(photos, tmp_path, {"report_to": "tensorboard"})
    events = EventAccumulator(str(tmp_path / "hf_jepa")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(tmp_path))
