"""Nothing that MPS lacks is asked of the device. No test here runs on a real Apple GPU."""

import pytest
import torch

from hf_jepa.training import devices
from tests.apple_gpu import DEVICE, apple_gpu
from tests.helpers import run_command, train_tiny

TWO_STEPS = {"max_steps": 2, "bf16": False}


def faults_of(*words):
    with apple_gpu() as gpu:
        done = run_command(*words)
    assert done.returncode == 0, done.stderr
    assert gpu.operations
    return sorted(gpu.faults)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda there: (there + 1).double(), {"torch.float64"}),
        (lambda there: torch.zeros(2, dtype=torch.float64, device=there.device), {"torch.float64"}),
        (lambda there: torch.zeros(2).double().to(there.device), {"torch.float64"}),
        (lambda there: torch.linalg.eigh(there), {"_linalg_eigh"}),
        (lambda there: there.copy_(torch.eye(2), non_blocking=True), {"a copy that does not block"}),
        (lambda there: there.numpy(), {"numpy"}),
        (lambda there: torch.linalg.eigh(there.cpu().double()), set()),
    ],
)
def test_the_pretended_device_notes_what_mps_lacks(work, expected):
    with apple_gpu() as gpu:
        work(torch.eye(2).to(DEVICE))
    assert {fault.partition(" at ")[0] for fault in gpu.faults} == expected


def test_a_batch_of_float64_is_sent_as_float32(monkeypatch):
    monkeypatch.setattr(devices, "send_to_device", lambda batch, device: batch)
    batch = {"noise": torch.zeros(2, dtype=torch.float64), "labels": torch.arange(2)}
    sent = devices.prefetch_to_device(batch, torch.device("mps"))
    assert [tensor.dtype for tensor in sent.values()] == [torch.float32, torch.int64]


@pytest.mark.parametrize("every_option", [False, True])
def test_training_and_its_evaluation(every_option, case, tmp_path):
    settings = (case.every_option if every_option else {}) | TWO_STEPS
    assert faults_of("train", *case.flags(tmp_path, settings)) == []


def test_resuming(case, unbroken, tmp_path):
    assert faults_of("train", *case.flags(tmp_path, {"resume_from_checkpoint": unbroken / "checkpoint-3"})) == []


@pytest.mark.parametrize("case", ["lejepa", "vjepa", "classify", "contrastive"], indirect=True)
def test_embed_and_eval(case, unbroken, tmp_path):
    assert faults_of("embed", unbroken, case.data, "--out", tmp_path / "features.npy") == []
    assert faults_of("eval", unbroken, "--train", case.data, "--test", case.data) == []


def test_the_other_commands(photos, finished_run, slots_run, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_jepa.evaluation.probes.attentive.MIN_STEPS", 4)
    probing = ("--train", photos, "--test", photos, "--probes", "attentive", "--image_size", 24)
    assert faults_of("eval", finished_run, *probing) == []
    assert faults_of("show", finished_run, photos / "cat/0.png", "--out", tmp_path / "shown.png") == []
    assert faults_of("show", slots_run, photos / "cat/0.png", "--out", tmp_path / "decoded.png") == []


@pytest.mark.parametrize("case", ["prior"], indirect=True)
def test_the_latent_cache_and_generate(case, photos, finished_run, tmp_path):
    run, cached = tmp_path / "run", TWO_STEPS | {"objective.latent_cache": tmp_path / "cache"}
    assert faults_of("train", *case.flags(run, cached)) == []
    scoring = ("--real", photos, "--feature_network", finished_run)
    assert faults_of("generate", run, "--out", tmp_path / "drawn", "--per_class", 2, *scoring) == []


def test_a_video_model_with_a_table_of_positions(videos, tmp_path):
    settings = {"objective.name": "vjepa", "model.num_frames": 4, "model.positions": "sincos"} | TWO_STEPS
    run = train_tiny(videos, tmp_path / "run", settings)
    assert faults_of("embed", run, videos, "--image_size", 24, "--out", tmp_path / "features.npy") == []
