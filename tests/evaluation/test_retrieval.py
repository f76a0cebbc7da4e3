import pickle

import numpy as np
import pytest
import torch

from hf_jepa import UsageError
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Description, Item, SampleTable
from hf_jepa.evaluation.text import retrieval
from hf_jepa.evaluation.text.retrieval import average_precision, class_relevance, normalized_dcg, retrieval_scores
from hf_jepa.evaluation.text.tasks import Candidates, TextTasks

RELEVANCE = torch.tensor([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]])
SIMILARITY = torch.tensor([[0.8, 0.9, 0.1], [0.2, 0.7, 0.4], [0.3, 0.6, 0.5]])


def test_one_query():
    ranked = torch.tensor([[0.5, 1, 0, 1]])
    assert float(average_precision(ranked)) == 0.6875
    assert float(normalized_dcg(ranked)) == pytest.approx(0.601261, abs=1e-6)


@pytest.mark.parametrize("at_once", [1, 100])
def test_both_directions(monkeypatch, at_once):
    monkeypatch.setattr(retrieval, "VALUES_AT_ONCE", at_once)
    scores = retrieval_scores(SIMILARITY, RELEVANCE, RELEVANCE == 1)
    wanted = {"map_to_text": 0.75, "map_from_text": 0.916667, "ndcg_to_text": 0.539969, "ndcg_from_text": 0.873302}
    wanted |= {"map": 0.833333, "ndcg": 0.706636, "recall_at_1_to_text": 1 / 3, "recall_at_1_from_text": 2 / 3}
    assert {key: scores[key] for key in wanted} == pytest.approx(wanted, abs=1e-6)
    perfect = retrieval_scores(RELEVANCE, RELEVANCE, RELEVANCE == 1)
    assert {perfect[key] for key in wanted} == {1}


def test_queries_with_no_match_are_counted_and_ties_keep_their_order():
    relevance = torch.tensor([[0, 1.0], [0.5, 0], [0, 0]])
    scores = retrieval_scores(torch.zeros(3, 2), relevance, relevance == 1)
    assert (scores["skipped_queries_to_text"], scores["skipped_queries_from_text"]) == (2, 1)
    assert (scores["map_to_text"], scores["ndcg_to_text"], scores["recall_at_5_to_text"]) == (0.5, 0.5, 1)


def test_relevance_from_classes():
    sample = Description(("",), "cut", frozenset("ab"))
    others = [sample, sample._replace(nouns=frozenset("a")), Description(("",), "wash", frozenset("bc"))]
    assert class_relevance([sample], others)[0].tolist() == pytest.approx([1, 0.75, 1 / 6])
    assert class_relevance(
        [Description(("",), "cut")], [Description(("",), verb) for verb in ("cut", "x")]
    ).tolist() == [[1, 0]]


def items(*captions):
    return [Item(row, text[0], bytes, None, Description((text,))) for row, text in enumerate(captions)]


def test_equal_captions_are_one_sentence_and_prompts_are_averaged():
    tasks = TextTasks(items("a", "b", "a"), range(3), Candidates(), "ab", ["{}", "the {}"], DataSettings())
    assert (tasks.sentences, tasks.relevance.tolist()) == (["a", "b"], [[1, 0], [0, 1], [1, 0]])
    known = {"a": [1.0, 0], "b": [0, 1.0], "the a": [0, 1.0], "the b": [-1.0, 0]}
    vectors = torch.tensor([[1.0, 0], [0.6, 0.8], [0.6, 0.8]])
    scores, _ = tasks.scores(vectors, lambda texts: torch.tensor([known[text] for text in texts]))
    assert (scores["zero_shot"], scores["recall_at_1_to_text"]) == pytest.approx((2 / 3, 2 / 3))


def test_listed_sentences_take_the_classes_of_their_samples(tmp_path):
    rows = [
        item._replace(description=Description(item.captions, "cut", frozenset(item.captions)))
        for item in items("a", "b")
    ]
    (tmp_path / "s.csv").write_text("narration_id,narration\n1,b\n2,a\n")
    settings = DataSettings(sentences=tmp_path / "s.csv")
    settings.expect_captions(True, "")
    tasks = TextTasks(rows[:1], [0], Candidates.open(SampleTable.of(rows), settings), (), (), settings)
    assert tasks.relevance.tolist() == [[0.5, 1]]


def test_two_right_answers_are_no_certainty():
    assert retrieval_scores(torch.eye(2), torch.eye(2), torch.eye(2).bool())["map_margin"] > 0.5


def test_relevance_from_an_array(tmp_path):
    images = SampleTable.of(items("a", "b", "c"))
    np.save(tmp_path / "r.npy", RELEVANCE[:, 1:])
    (tmp_path / "s.txt").write_text("b\nc\n")
    settings = DataSettings(relevance=tmp_path / "r.npy", sentences=tmp_path / "s.txt")
    tasks = TextTasks(list(images.items())[::-2], [2, 0], Candidates.open(images, settings), (), (), settings)
    assert (tasks.sentences, tasks.relevance.tolist()) == (["b", "c"], [[0, 1], [0.5, 0]])


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps(np.eye(2))), "pickle is never loaded"),
        (lambda path: np.save(path, np.eye(2).astype(object)), "pickle is never loaded"),
        (lambda path: np.save(path, np.eye(3)), r"shape \(3, 3\), and there are 2 samples"),
        (lambda path: np.save(path, np.full((2, 2), np.nan)), "from 0 to 1"),
        (lambda path: None, "cannot read"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, save, message):
    save(tmp_path / "r.npy")
    with pytest.raises(UsageError, match=message):
        Candidates.open(SampleTable.of(items("a", "b")), DataSettings(relevance=tmp_path / "r.npy"))
