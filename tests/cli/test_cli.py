import os

import pytest

from hf_jepa.cli import main
from hf_jepa.recipe.schema import all_settings
from tests.helpers import run_python, tiny_flags


def refusal(capsys, *words):
    assert main(["train", *map(str, words)]) == 2
    message = capsys.readouterr().err
    assert len(message) < 400
    return message


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"learning_rat": 0.1}, "learning_rat: no such setting. Did you mean learning_rate?"),
        ({"patch_size": 4}, "Did you mean model.patch_size?"),
        ({"batch_size": 4}, "Did you mean per_device_train_batch_size?"),
        ({"max_steps": "many"}, "max_steps: input should be a valid integer, not 'many'"),
        ({"learning_rate": "nan"}, "learning_rate: input should be a finite number"),
        ({"model.size": "enormous"}, "model.size: input should be 'nano', 'micro'"),
        ({"objective.name": "ijeppa"}, "Did you mean ijepa?"),
        ({"objective.crop_scale": "1 0.3"}, "objective.crop_scale: give the smaller number first"),
        ({"objective.crop_scale": "0.3"}, "objective.crop_scale: needs two numbers"),
        ({"objective.masks": "blocks", "objective.mask_ratio": 0.7}, "objective.mask_ratio has no effect"),
        ({"data.train": "/no/such/folder"}, "/no/such/folder does not exist"),
        ({"data.train": "photos/"}, "photos/ does not exist"),
        ({"data.image_mean": "0.1 0.2"}, "each of the 3 channels"),
        ({"model.patch_size": 5}, "model.patch_size 5 must divide model.image_size 16"),
        ({"model.patch_size": 16}, "Try --model.patch_size 8"),
        ({"model.num_attention_heads": 3}, "must divide model.hidden_size 16"),
        ({"bf16": True, "fp16": True}, "choose one"),
        ({"fp16": True}, "fp16 needs a GPU"),
        ({"push_to_hub": True}, "needs --hub_model_id"),
        ({"hub_model_id": "a/b/c"}, "is not a Hub id"),
        ({"output_dir": "s3://bucket/run"}, "--mirror_url"),
        ({"push_to_hub": True, "hub_model_id": "name", "hub_strategy": "checkpoint"}, "the whole id"),
        ({"max_minutes": 0.001}, "leaves no time to train"),
        ({"config": "missing.yaml"}, "Cannot read the recipe missing.yaml"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(settings, expected, photos, tmp_path, capsys):
    assert expected in refusal(capsys, *tiny_flags(photos, tmp_path / "run", settings))
    assert not (tmp_path / "run").exists()


def test_all_mistakes_in_a_recipe_come_at_once(tmp_path, capsys):
    (recipe := tmp_path / "recipe.yaml").write_text("seed: x\nmodel:\n  pach_size: 4\nobjective:\n  loss: l3\n")
    message = refusal(capsys, "--config", recipe)
    assert all(part in message for part in ("seed:", "Did you mean model.patch_size?", "objective.loss:"))


def test_an_empty_folder_is_refused(tmp_path, capsys):
    assert "holds no images" in refusal(capsys, *tiny_flags(tmp_path, tmp_path / "run"))


def test_a_finished_run_is_not_overwritten(photos, finished_run, capsys):
    def contents():
        return {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file()}

    before = contents()
    assert "already holds a run" in refusal(capsys, *tiny_flags(photos, finished_run))
    assert contents() == before


def test_the_users_own_files_are_not_overwritten(photos, tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert "README.md" in refusal(capsys, *tiny_flags(photos, tmp_path))
    assert "not a folder" in refusal(capsys, *tiny_flags(photos, tmp_path / "README.md"))
    assert (tmp_path / "README.md").read_text() == "mine"


def test_help_lists_every_setting_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from hf_jepa.cli import main; main(['train', '--help'])"
    text = run_python("-c", code).stdout
    assert all(f"--{key} " in text for key, _, _ in all_settings())


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)]
)
def test_idle_threads_sleep_soon_unless_the_user_chose(given, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    main(["train", "--no_such_key", "1"])
    assert os.environ.get("GOMP_SPINCOUNT") == expected


def test_spinning_is_limited_before_torch_reads_the_limit():
    code = """
import os, runpy, sys
os.environ.pop("GOMP_SPINCOUNT", None)
leave = lambda: (print(os.environ.get("GOMP_SPINCOUNT"), flush=True), os._exit(0))
sys.addaudithook(lambda event, about: event == "import" and about[0] == "torch" and leave())
runpy.run_path("recipes/pretrain.py", run_name="__main__")
"""
    assert run_python("-c", code).stdout.split() == ["1000"]
