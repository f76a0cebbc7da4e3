"""`--plan_for`, and the automatic batch size that the same count chooses."""

import shlex

import pytest
import transformers

from hf_jepa import Recipe, UsageError, train
from hf_jepa.common.cards import Cards
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.run import rehearsal
from tests.helpers import ROOT, TINY, run_command

SMALL = {"objective.name": "classify", "model.size": "small", "model.num_hidden_layers": 2, "model.image_size": 224}


def planned(cards, *layers):
    return train(Recipe.from_layers(*layers, {"plan_for": cards}))


def test_the_published_recipe_is_planned_without_its_data_or_its_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rehearsal, "FEW_DRAWS", 1)  # The known figures are those of the first masks.
    found = planned("16xA100-80GB", read_recipe_file(ROOT / "recipes/ijepa/vith14.yaml"))
    assert found["flop_per_sample"] == pytest.approx(659e9, rel=0.01)
    # 34.8 GB in one process, and 2.6 GB of gradients, which DDP keeps between steps
    assert found["ddp"]["memory_gb"] == pytest.approx(37.4, rel=0.02) and found["ddp"]["fits"]
    assert found["fsdp2"]["memory_gb"] == pytest.approx(37.4 - 13 * 15 / 16, rel=0.03)
    assert found["hours"] == pytest.approx(300e6 * 659e9 / (16 * 0.35 * 312e12) / 3600, rel=0.01)
    said = capsys.readouterr().out
    assert "computed, not measured" in said and "for each million samples" in said and not any(tmp_path.iterdir())


def test_the_split_that_is_advised_fits_and_keeps_the_global_batch(capsys):
    first = planned("2xT4-1GB", SMALL, {"per_device_train_batch_size": 192})
    [line] = (line for line in capsys.readouterr().out.splitlines() if "DDP" in line)
    words = shlex.split(line.partition("This would: ")[2].partition(".")[0])
    advised = {key.removeprefix("--"): int(value) for key, value in zip(words[::2], words[1::2], strict=True)}
    second = planned("2xT4-1GB", SMALL, advised)
    assert not first["ddp"]["fits"] and second["ddp"]["fits"] and first["global_batch"] == second["global_batch"] == 384
    assert 0.45 < second["ddp"]["memory_gb"] <= 0.9 and second["flop"] == pytest.approx(first["flop"])


def test_memory_is_planned_for_the_largest_masks_whatever_the_seed(monkeypatch):
    masked = SMALL | {"objective.name": "ijepa", "objective.masks": "reference", "per_device_train_batch_size": 8}

    def memory():
        return [planned("T4", masked, {"seed": seed})["ddp"]["memory_gb"] for seed in range(3)]

    largest = memory()
    monkeypatch.setattr(rehearsal, "FEW_DRAWS", 1)
    assert min(largest) > max(memory()) and max(largest) < 1.1 * min(largest)


def test_checkpointing_trades_memory_for_arithmetic():
    plain, checkpointed = (planned("A100", SMALL, {"gradient_checkpointing": on}) for on in (False, True))
    assert checkpointed["ddp"]["memory_gb"] < 0.8 * plain["ddp"]["memory_gb"]
    assert 1.1 < checkpointed["flop"] / plain["flop"] < 4 / 3


def test_the_automatic_batch_counts_the_teacher(tmp_path):
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
    found = {}
    for size in (16, 512):
        transformers.Dinov2Model(transformers.Dinov2Config(**shape)).save_pretrained(tmp_path / str(size))
        transformers.ViTImageProcessor(size=size).save_pretrained(tmp_path / str(size))
        distilling = {"objective.name": "distill", "objective.teacher": tmp_path / str(size)}
        found[size] = planned("L4-1GB", distilling, {"model.size": "nano", "model.image_size": 32})
    assert (found[16]["global_batch"], found[512]["global_batch"]) == (256, 16)  # A ResNet is not accumulated.
    assert 0.35 < found[512]["ddp"]["memory_gb"] < 0.7


def test_data_that_is_at_hand_sets_the_length(photos, capsys):
    settings = {key: value for key, value in TINY.items() if key != "max_steps"}
    found = planned("1xH100", settings, {"data.train": photos, "num_train_epochs": 8})
    assert found["steps"] == len(list(photos.rglob("*.png"))) and "million" not in capsys.readouterr().out


@pytest.mark.parametrize("text", ["16xA100-80GB", "16 x a100 80 GB", " 16X A100-80gb", "16\u00d7A100-80GB"])
def test_cards_are_read_as_people_type_them(text):
    assert Cards.named(text)[:] == (80, 312, True, "A100", 16)
    assert Cards.named("RTX 4090") == Cards.named("1xrtx-4090-24GB")


@pytest.mark.parametrize("text", ["", "16", "0xA100", "8xA1000", "A100-0GB", "99999999xT4", "2xA100 + 2xT4"])
def test_other_cards_are_refused(text):
    done = run_command("train", "--plan_for", text)
    assert done.returncode == 2 and "plan_for: give" in done.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_minutes": 5}, "steps or epochs"),
        ({"bf16": True}, "no bf16"),
        ({"per_device_train_batch_size": 10**6}, "batch"),
    ],
)
def test_what_cannot_be_planned_is_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        planned("T4", SMALL, settings)
