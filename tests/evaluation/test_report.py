import json
from html.parser import HTMLParser

import pytest
from huggingface_hub import ModelCard

from hf_jepa.evaluation.probes.evaluator import RunProbes
from hf_jepa.run import monitor
from tests.data.makers import FILES, OTHERS, opened, under, write_files
from tests.helpers import assert_same_weights, read_metrics, train_tiny

HOSTILE = '"><img src=x onerror=alert(1)><script>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    files = {
        name.replace("cat", HOSTILE).replace("4.png", f"{HOSTILE}.png"): content for name, content in FILES.items()
    }
    page = Page(
        train_tiny(write_files(tmp_path / "data", files), tmp_path / "run", {"run_name": HOSTILE}) / "report.html"
    )
    for expected in (
        HOSTILE,
        "kNN accuracy is",
        "pixels",
        "start",
        "Masks on training crops",
        "Patch features",
        "Nearest neighbours",
    ):
        assert expected in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "a"}
    assert all(attributes["src"].startswith("data:image/png") for tag, attributes in page.tags if tag == "img")
    assert not any("onerror" in attributes for _, attributes in page.tags)


def test_without_labels_there_is_health_and_a_report_but_no_best(tmp_path):
    run = train_tiny(write_files(tmp_path / "data", {"a.png": FILES["cat/0.png"]}), tmp_path / "run")
    assert "there are no labels" in Page(run / "report.html").text and not (run / "best").exists()
    health = json.loads((run / "results.json").read_text())["health"]
    assert set(health) == {"feature_std", "effective_rank", "top_two_share", "feature_covariance", "position_share"}


def test_the_report_is_refreshed_during_the_run(photos, tmp_path, monkeypatch):
    titles, write = [], monitor.write_report
    monkeypatch.setattr(
        monitor, "write_report", lambda *parts: (write(*parts), titles.append(Page(tmp_path / "report.html").text))
    )
    train_tiny(photos, tmp_path, {"eval_steps": 2})
    assert [f"step {step} of 4" in text for step, text in zip((0, 2, 4), titles, strict=True)] == [True] * 3


def test_best_is_the_export_of_the_step_that_scored_best(photos, tmp_path, monkeypatch):
    scores, probe = iter([0.1, 0.9, 0.5, 0.1, 0.9]), RunProbes.measure
    monkeypatch.setattr(
        RunProbes,
        "measure",
        lambda *parts: (own := probe(*parts))._replace(scores=own.scores | {"selection_score": next(scores)}),
    )
    flat = {"eval_steps": 2, "warmup_steps": 0, "lr_scheduler_type": "constant", "final_ema_momentum": 0.99}
    longer, shorter = (train_tiny(photos, tmp_path / str(steps), flat | {"max_steps": steps}) for steps in (4, 2))
    assert_same_weights(longer / "best", shorter)


def test_which_held_out_images_count_as_a_test_split(tmp_path):
    root = write_files(tmp_path, under("train", FILES) | under("test", OTHERS))
    assert opened(root).eval_is_test and opened(root / "train", eval=root / "test").eval_is_test
    assert not opened(root, holdout=0.3).eval_is_test
    assert not opened(write_files(root, under("val", OTHERS))).eval_is_test


def test_scores_reach_the_model_index(finished_run):
    results = ModelCard.load(finished_run / "README.md").data.eval_results
    last = read_metrics(finished_run, "knn")[-1]
    assert [result.metric_value for result in results] == [last["knn"], last["linear"]]


@pytest.mark.parametrize(("objective", "predicts"), [("lejepa", False), ("ijepa", True)])
def test_captions_and_titles_say_what_is_shown(objective, predicts, photos, tmp_path):
    text = Page(train_tiny(photos, tmp_path, {"objective.name": objective, "learning_rate": 0.02}) / "report.html").text
    assert "clear patches" in text and ("orange" in text) == predicts
    peak = max(line["learning_rate"] for line in read_metrics(tmp_path))
    assert peak > 0 and f"Learning rate: up to {peak:.3g}" in text
