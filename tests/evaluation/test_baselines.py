import json

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from hf_jepa import UsageError, embed, evaluate
from hf_jepa.evaluation.advice import recommendation
from hf_jepa.evaluation.features.labelled_features import LabelledFeatures
from hf_jepa.evaluation.probes.knn import KnnProbe
from hf_jepa.evaluation.report.tables import confusion_matrix
from hf_jepa.hub.privacy import without_local_names
from tests.backbones.makers import adapting, save_parent, starting_from
from tests.helpers import run_command, tiny_flags, train_tiny, write_pictures, write_stripes


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("stripes"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("secret-place")
    for kind in ("dinov2", "vit", "siglip"):
        save_parent(root / kind, kind)
    return root


@pytest.fixture(scope="module")
def adapted(data, models, tmp_path_factory):
    settings = {"model.image_size": 12, "baselines": models / "vit"}
    return train_tiny(data, tmp_path_factory.mktemp("adapted"), adapting(models / "dinov2", settings))


def knn_by_hand(model, data, pooling, size, is_centered):
    embedded = embed(model, data, pooling=pooling, image_size=size)
    features = embedded.features - is_centered * embedded.features.mean(axis=0)
    labels = np.unique(embedded.labels, return_inverse=True)[1]
    return (KnnProbe().cross_predict(LabelledFeatures.of(features, labels)) == labels).mean()


@pytest.mark.parametrize(("kind", "own"), [("vit", "cls"), ("siglip", "pooler")])
def test_a_baseline_gets_its_best_pooling_centring_and_resolution(kind, own, adapted, data, models):
    entry = evaluate(adapted, data, probes=["knn"], baselines=models / kind)["baselines"]["models"][str(models / kind)]
    ways = [(pooling, size, centred) for pooling in (own, "mean") for size in (12, 16) for centred in (False, True)]
    scores = {way: knn_by_hand(models / kind, data, *way) for way in ways}
    method = entry["methods"]["knn"]
    assert len(set(scores.values())) > 2 and entry["knn"] == max(scores.values())
    assert entry["knn"] == scores[method["pooling"], method["image_size"], method["is_centered"]]
    assert entry["parameters"] > 1000 and entry["milliseconds"] > 0


def test_a_run_and_eval_agree_and_both_include_the_parent(adapted, data, models):
    run, again = json.loads((adapted / "results.json").read_text()), evaluate(adapted, data, baselines=[models / "vit"])
    names = [str(models / "dinov2"), str(models / "vit")]
    assert list(run["baselines"]["models"]) == list(again["baselines"]["models"]) == names
    assert run["knn"] == evaluate(adapted, data, baselines=[])["knn"] and "the class token" in run["protocols"]["knn"]
    for name in names:
        assert run["baselines"]["models"][name]["knn"] == again["baselines"]["models"][name]["knn"]
        assert run["baselines"]["models"][name]["methods"] == again["baselines"]["models"][name]["methods"]
    assert run["verdict"].endswith(run["recommendation"]["text"])


def test_eval_scores_an_adapted_models_parent_unless_told_not_to(adapted, data, models, finished_run, tmp_path):
    assert list(evaluate(adapted, data, probes=["knn"])["baselines"]["models"]) == [str(models / "dinov2")]
    assert "models" not in evaluate(finished_run, data, probes=["knn"])["baselines"]
    done = run_command("eval", adapted, "--train", data, "--probes", "knn", "--baselines", "none")
    assert done.returncode == 0 and "(parent)" not in done.stdout


def test_the_table_has_intervals_sizes_and_speeds_also_with_few_labels(adapted, data, models, tmp_path):
    words = ["--data.holdout", 0.4, "--shots", 2, "--baselines", models / "vit", "--json", tmp_path / "scores.json"]
    printed = run_command("eval", adapted, "--train", data, *words).stdout
    results = json.loads((tmp_path / "scores.json").read_text())
    entry, (low, _) = (
        each["baselines"]["models"][str(models / "vit")]["knn"] for each in (results, results["intervals"])
    )
    row = next(line for line in printed.splitlines() if line.startswith(f"| `{models / 'vit'}`"))
    assert f"{entry:.1%} ({100 * low:.1f} to" in row and "| Parameters | ms per image |" in printed
    assert str(models / "vit") in results["low_shot"]["2"]["baselines"]["models"]
    assert printed.rstrip().endswith(results["recommendation"]["text"])


def test_local_names_reach_neither_the_card_nor_published_results_nor_a_public_checkpoint(adapted):
    results = json.loads((adapted / "results.json").read_text())
    assert "secret-place" in json.dumps(results) and "secret-place" not in json.dumps(without_local_names(results))
    assert "`local-parent` (parent)" in (card := (adapted / "README.md").read_text()) and "secret-place" not in card
    assert "secret-place" not in (adapted / "checkpoint-4/checkpoint.json").read_text()


def test_a_wrong_baseline_is_refused_before_any_work(adapted, data, tmp_path):
    done = run_command("train", *tiny_flags(data, tmp_path / "out", {"baselines": tmp_path / "absent"}))
    assert done.returncode == 2 and "does not exist" in done.stderr and not (tmp_path / "out").exists()
    save_parent(tmp_path / "video", "vjepa2")
    with pytest.raises(UsageError, match="takes videos"):
        evaluate(adapted, data, baselines=[tmp_path / "video"])


def test_other_objectives_score_their_parent_only_beside_named_baselines(data, models, tmp_path):
    window = {"data.intensity_window": "10 200"}
    parent = train_tiny(data, tmp_path / "parent", window)
    for number, names in enumerate([[], [str(models / "vit")]]):
        out = train_tiny(
            data, tmp_path / str(number), starting_from(parent, {"baselines": names[0] if names else None})
        )
        scored = json.loads((out / "results.json").read_text())["baselines"].get("models", {})
        assert list(scored) == (names and [str(parent), *names])


def test_a_model_scores_the_same_as_its_own_baseline_on_chosen_bands(data, models):
    options = {"probes": ["knn"], "bands": [3, 2, 1], "intensity_window": (0, 200)}
    entry = evaluate(models / "vit", data, baselines=models / "vit", **options)["baselines"]["models"]
    scores = []
    for pooling in ("cls", "mean"):
        embedded = embed(models / "vit", data, pooling=pooling, bands=[3, 2, 1], intensity_window=(0, 200))
        labels = np.unique(embedded.labels, return_inverse=True)[1]
        for features in (embedded.features, embedded.features - embedded.features.mean(axis=0)):
            scores.append((KnnProbe().cross_predict(LabelledFeatures.of(features, labels)) == labels).mean())
    assert entry[str(models / "vit")]["knn"] == max(scores)


def test_baselines_that_would_use_up_the_time_are_refused_before_they_are_scored(data, models, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_jepa.run.monitor.unscored_seconds", lambda *_: 700.0)
    done = run_command("train", *tiny_flags(data, tmp_path, {"baselines": models / "vit", "max_minutes": 10}))
    assert done.returncode == 2 and "about 12 minutes, and max_minutes is 10" in done.stderr


def test_a_run_with_no_labels_says_that_it_cannot_score_them(models, tmp_path):
    data = write_pictures(tmp_path / "data", [f"{number}.png" for number in range(8)])
    done = run_command("train", *tiny_flags(data, tmp_path / "out", {"baselines": models / "vit"}))
    assert "the baselines cannot be scored" in done.stdout and f"--baselines {models / 'vit'}" in done.stdout


def test_eval_on_images_without_labels_says_so(adapted, tmp_path):
    with pytest.raises(UsageError, match="have no labels"):
        evaluate(adapted, write_pictures(tmp_path, [f"{number}.png" for number in range(8)]))


def test_a_run_from_random_weights_ends_with_the_command_that_compares_it(data, tmp_path):
    done = run_command("train", *tiny_flags(data, tmp_path / "my run"))
    assert done.stdout.rstrip().endswith(
        f"eval '{tmp_path / 'my run'}' --train {data} --baselines facebook/dinov2-small"
    )


@pytest.mark.parametrize(
    ("standing", "theirs", "model", "words"),
    [
        ("above", {"knn": 0.7}, None, "Use this encoder: it is above `org/model`"),
        ("below", {"knn": 0.9}, "org/model", "adapt it: hf-jepa train --model.init_from org/model"),
        ("below", {"knn": 0.9, "is_parent": True}, "org/model", "--objective.name classify"),
        ("level", {"knn": 0.81, "parameters": 1000}, None, "costs no more"),
        ("level", {"knn": 0.79, "parameters": 10}, "org/model", "costs no more"),
        ("too few labels to tell", {"knn": 0.9}, "org/model", "label more images"),
    ],
)
def test_the_advice_names_a_model_and_a_next_step(standing, theirs, model, words):
    advice = recommendation(results_beside(theirs, standing))
    assert advice["model"] == model and words in advice["text"]


@pytest.mark.parametrize(("knn", "words"), [(0.8, "read as they scored best"), (0.81, "They score higher with")])
def test_the_advice_says_whether_a_kept_parent_is_at_its_best(knn, words):
    advice = recommendation(results_beside({"knn": knn, "is_parent": True}, "level"), is_the_parent=True)
    assert advice["model"] is None and words in advice["text"]


def results_beside(theirs, standing):
    method = {"pooling": "cls", "is_centered": True, "image_size": 224}
    entry = {"parameters": 100, "is_parent": False, "methods": {"knn": method}} | theirs
    return (
        {"knn": 0.8, "parameters": 100, "image_size": 224, "protocols": {"knn": ""}}
        | {"baselines": {"models": {"org/worse": entry | {"knn": 0.1, "is_parent": False}, "org/model": entry}}}
        | {"comparisons": {"models": {"org/model": {"knn": {"standing": standing}}}}}
    )


def test_the_confusion_matrix_counts_each_pair_and_keeps_the_worst_of_many_classes():
    table = confusion_matrix(np.array([0, 0, 0, 1, -1]), np.array([0, 1, 1, 1, 0]), ["dog", "cat"]).table
    assert [[cell.text for cell in row] for row in table] == [["", "cat", "dog"], ["cat", "1", ""], ["dog", "2", "1"]]
    labels = np.arange(100)
    many = confusion_matrix(labels, np.where(labels == 77, 91, labels), [f"{number:02}" for number in labels]).table
    assert len(many) == 17 and [cell.text for cell in many[0][-3:]] == ["77", "91", "others"]


def test_the_report_has_the_table_the_matrix_and_file_names(adapted):
    page = (adapted / "report.html").read_text()
    assert "Beside other models" in page and "Confusion matrix" in page and '<figcaption class="file">a/' in page


def test_centring_is_applied_to_every_chunk():
    rows = LabelledFeatures.of(np.arange(24, dtype=np.float32).reshape(6, 4), np.zeros(6, dtype=int))
    half = rows.columns(slice(2, 4))
    centred = torch.cat([features for features, _ in rows.columns(slice(2, 4), half.mean()).chunks(4)])
    assert F.l1_loss(centred[:, 0], torch.arange(-10.0, 11, 4)) == 0
