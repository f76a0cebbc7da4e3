import json
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

from hf_jepa.hub.files import OPTIONAL_FILES, PUBLISHED_FILES, VIDEO_PROCESSOR_FILE
from tests.helpers import run_command, run_python, tiny_flags, write_pictures
from tests.hub_stand_in import SIGNATURE, TOKEN, Repository


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def push(folder, *more):
    return run_command("push", folder, "org/model", *more)


def train_and_push(photos, folder, settings=None):
    settings = {"push_to_hub": True, "hub_model_id": "org/model", **(settings or {})}
    return run_command("train", *tiny_flags(photos, folder, settings))


def test_a_run_pushes_one_private_commit_with_no_images_paths_or_token(hub, photos, tmp_path):
    folder = write_pictures(tmp_path / "run", ["holiday.png", "predictor/holiday.png"])
    settings = {"push_to_hub": True, "hub_model_id": "org/model", "hub_license": "mit", "run_name": photos}
    done = run_python("-m", "hf_jepa", "train", *tiny_flags(photos, folder, settings))  # for all of its output
    assert done.returncode == 0, done.stderr

    repository = hub.repositories["org/model"]
    assert (repository.private, repository.commits) == (True, 1)
    assert set(repository.files) == set(PUBLISHED_FILES) - {VIDEO_PROCESSOR_FILE, *OPTIONAL_FILES}
    for private in (photos.name, tmp_path.name, TOKEN):
        assert not any(private.encode() in content for content in repository.files.values())
    written = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in content for content in [*written, (done.stdout + done.stderr).encode()])

    card = ModelCard(repository.files["README.md"].decode())
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "image-feature-extraction")
    score = json.loads(repository.files["results.json"])["knn"]
    for expected in (
        'name = "org/model"',
        f"| This encoder      | {score:.1%} (",
        "max_steps: 4",
        "20 images",
        "I-JEPA",
    ):
        assert expected in card.text


def test_write_access_is_checked_before_training(hub, photos, tmp_path):
    hub.repositories["org/model"] = Repository(writable=False)
    done = train_and_push(photos, tmp_path / "run")
    assert done.returncode == 2 and "may not write to org/model" in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_licence_that_the_hub_rejects_is_found_before_training(hub, photos, tmp_path):
    hub.faults = {"validate-yaml": [400]}
    done = train_and_push(photos, tmp_path / "run", {"hub_license": "apache2"})
    assert done.returncode == 2 and "hub_license" in done.stderr and not hub.repositories


def test_a_wrong_token_is_explained(hub, finished_run, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    done = push(finished_run)
    assert done.returncode == 2 and "hf auth login" in done.stderr and "hf_wrong" not in done.stderr


def test_a_repository_is_public_on_request(hub, finished_run):
    assert push(finished_run, "--hub_private_repo", "false").returncode == 0
    assert not hub.repositories["org/model"].private


@pytest.mark.parametrize("theirs", [{"config.json": b'{"hf_jepa_run_id": "other"}'}, {"model.safetensors": b"x"}])
def test_only_another_runs_model_needs_the_overwrite_flag(theirs, hub, finished_run):
    repository = hub.repositories["org/model"] = Repository(dict(theirs))
    refused = push(finished_run)
    assert refused.returncode == 2 and "--hub_overwrite" in refused.stderr
    assert repository.files == theirs
    assert push(finished_run, "--hub_overwrite").returncode == 0
    assert push(finished_run).returncode == 0


def test_errors_and_silence_are_retried(hub, finished_run, monkeypatch):
    monkeypatch.setenv("HF_JEPA_HUB_TIMEOUT", "2")
    hub.faults = {"/repos/create": [503], "/commit/": ["hang", 502]}
    done = push(finished_run)
    assert done.returncode == 0, done.stderr
    assert hub.repositories["org/model"].commits == 1


def test_a_failed_push_keeps_the_model_and_prints_a_command_that_works(hub, photos, tmp_path):
    hub.faults = {"/commit/": [400]}
    done = train_and_push(photos, tmp_path / "my run; $HOME")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    command = shlex.split(done.stderr.splitlines()[-1])
    assert command[:2] == ["hf-jepa", "push"]
    assert run_command(*command[1:]).returncode == 0
    assert "model.safetensors" in hub.repositories["org/model"].files


def test_weights_go_through_lfs(hub, finished_run):
    assert push(finished_run).returncode == 0
    weights = (finished_run / "model.safetensors").read_bytes()
    assert weights in hub.lfs_objects.values() and hub.repositories["org/model"].files["model.safetensors"] == weights


@pytest.mark.parametrize("part", ["/repos/create", "auth-check", "validate-yaml", "preupload", "/batch", "/commit/"])
def test_a_proxy_s_error_page_is_retried(part, hub, finished_run, no_waiting):
    hub.faults = {part: ["html"] * 2}
    done = push(finished_run)
    assert done.returncode == 0, done.stderr
    assert (hub.faults[part], hub.repositories["org/model"].commits) == ([], 1)


def test_a_failed_lfs_upload_is_retried(hub, finished_run, no_waiting):
    hub.faults = {"/storage/": [403]}  # as when its address has expired
    assert push(finished_run).returncode == 0 and hub.repositories["org/model"].commits == 1


@pytest.mark.parametrize(
    ("part", "fault", "cause"),
    [("/storage/", 403, "403 Forbidden"), ("/storage/", "html", "502"), ("validate-yaml", "html", "outage")],
)
def test_a_lasting_failure_gives_its_cause_and_the_command(part, fault, cause, hub, finished_run, no_waiting):
    hub.faults = {part: [fault] * 100}
    done = push(finished_run)
    message = done.stderr[done.stderr.index("Error: The push") :]
    assert done.returncode == 1 and cause in message and "hf-jepa push" in message and SIGNATURE not in message
    assert hub.repositories["org/model"].commits == 0


def test_an_outage_is_not_blamed_on_the_licence(hub, photos, tmp_path, no_waiting):
    hub.faults = {"validate-yaml": ["html"] * 100}
    done = train_and_push(photos, tmp_path / "run")
    assert done.returncode == 2 and "Cannot reach the Hub" in done.stderr and "hub_license" not in done.stderr


def test_a_folder_without_a_model_is_refused(hub, finished_run, tmp_path):
    shutil.copy(finished_run / "config.json", tmp_path)
    done = push(tmp_path)
    assert done.returncode == 2 and "model.safetensors" in done.stderr and not hub.repositories
