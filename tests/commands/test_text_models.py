"""A dual encoder's run, its export and the commands that take it."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoProcessor, pipeline

from hf_jepa import Recipe, embed, embed_text, evaluate, search, train
from hf_jepa.cli import main
from hf_jepa.hub.files import DUAL_FILES
from tests.backbones.makers import starting_from
from tests.helpers import (
    TINY,
    assert_same_run,
    picture,
    read_metrics,
    run_command,
    run_python,
    run_script,
    tiny_flags,
    train_tiny,
)
from tests.objectives.contrastive.makers import contrastive, save_text_model

LEARNS = {"max_steps": 120, "eval_steps": 60, "model.num_frames": 4, "objective.crop_scale": "1 1"}
LEARNS |= {"objective.prompts": "a video of noise moving {}", "model.initializer_range": 0.2}
PLAIN_LOAD = """
import sys, torch
from transformers import AutoModel, AutoProcessor
model, processor = (each.from_pretrained(sys.argv[1], trust_remote_code=True) for each in (AutoModel, AutoProcessor))
frames = torch.zeros(4, 3, 20, 24, dtype=torch.uint8)
output = model(**processor(text=["a cat", "a dog moving"], videos=[frames], padding=True, return_tensors="pt"))
assert "hf_jepa" not in sys.modules
print(torch.cat([output.image_embeds, output.text_embeds]).tolist())
"""


@pytest.fixture(scope="module")
def run(captioned_videos, text_model, tmp_path_factory):
    settings = contrastive(text_model, LEARNS | {"data.eval": captioned_videos})
    return train_tiny(captioned_videos, tmp_path_factory.mktemp("aligned"), settings)


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_it_learns_and_says_so(run):
    results = results_of(run)
    assert results["map"] > results["baselines"]["untrained"]["map"] + 0.25
    assert results["verdict"].startswith("Learning: retrieval mAP") and results["zero_shot"] > 0.9
    assert results["negatives"] == 7 and "map" not in results["health"]
    assert results_of(run / "best")["selection_score"] == max(line["map"] for line in read_metrics(run, "map"))
    assert "Retrieval mAP" in (run / "report.html").read_text()


def test_eval_gives_the_runs_own_scores(run, captioned_videos, tmp_path, capsys):
    words = [
        "eval",
        run,
        "--test",
        captioned_videos,
        "--prompts",
        LEARNS["objective.prompts"],
        "--json",
        tmp_path / "s",
    ]
    assert main(list(map(str, words))) == 0
    scores, own = json.loads((tmp_path / "s").read_text()), results_of(run)
    for key in ("map", "ndcg", "zero_shot"):
        assert scores[key] == pytest.approx(own[key], abs=1e-3)
    assert scores["map"] > scores["baselines"]["untrained"]["map"]
    assert "40 videos and 22 sentences, with relevance from verbs and nouns" in capsys.readouterr().out


def test_class_folders_get_zero_shot_scores_or_probes(run, videos):
    assert evaluate(run, test=videos).keys() & {"zero_shot", "map", "knn"} == {"zero_shot"}
    assert evaluate(run, videos, holdout=0.3).keys() & {"zero_shot", "map", "knn"} == {"knn"}


def test_the_pushed_model_loads_without_hf_jepa(run, text_model, videos, hub, tmp_path):
    assert run_command("push", run, "org/model").returncode == 0
    files = hub.repositories["org/model"].files
    assert set(DUAL_FILES) <= set(files)
    assert not any(str(text_model.parent).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert "| mAP " in card.text and "began as a local model" in card.text
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)

    done = run_python("-c", PLAIN_LOAD, tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    black = embed(run, [np.zeros((4, 20, 24, 3), np.uint8)]).features
    ours = np.concatenate([black, embed_text(run, ["a cat", "a dog moving"]).features])
    np.testing.assert_allclose(json.loads(done.stdout), ours, atol=1e-5)


def test_saving_a_loaded_model_changes_nothing(run, tmp_path):
    model, report = AutoModel.from_pretrained(run, output_loading_info=True)
    model.save_pretrained(tmp_path)
    AutoProcessor.from_pretrained(run).save_pretrained(tmp_path)
    assert not any(report.values())
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), model.state_dict())
    np.testing.assert_array_equal(embed_text(tmp_path, "a cat").features, embed_text(run, "a cat").features)


def test_embedding_text(run, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("a cat\n\n" + "a dog " * 20)
    assert main(["embed", str(run), "--text_file", str(tmp_path / "a.txt"), "--out", str(tmp_path / "a.parquet")]) == 0
    assert "1 texts are cut off at the model's 16 tokens" in capsys.readouterr().out
    assert main(["embed", str(run), "--text", "a cat", "--out", str(tmp_path / "a.npy")]) == 0
    first, _ = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert first["id"] == "a cat" and np.linalg.norm(first["embedding"]) == pytest.approx(1)
    np.testing.assert_allclose(np.load(tmp_path / "a.npy")[0], first["embedding"], atol=1e-6)


def test_the_processor_cuts_text_where_training_did(captioned_videos, tmp_path):
    stored = json.loads((file := save_text_model(tmp_path / "text") / "tokenizer.json").read_text())
    own_limit = {"direction": "Right", "max_length": 12, "strategy": "LongestFirst", "stride": 0}
    file.write_text(json.dumps(stored | {"truncation": own_limit}))
    run = train_tiny(captioned_videos, tmp_path / "run", contrastive(file.parent, {"objective.max_text_length": 6}))
    assert len(AutoProcessor.from_pretrained(run)(text=["a " * 20], padding=True, truncation=True)["input_ids"][0]) == 6


def test_embedding_a_table_keeps_its_spans(run, captioned_videos, tmp_path):
    assert main(["embed", str(run), "--out", str(tmp_path / "a.parquet"), str(captioned_videos)]) == 0
    rows = pq.read_table(tmp_path / "a.parquet").to_pylist()
    assert [(row["start"], row["end"]) for row in rows[:2]] == [(0, 0.6), (0.6, 1.2)]


def test_the_search_example(run, videos):
    output = run_script("examples/search_videos.py", run, videos, "a video of noise moving right", 0.6)
    assert [line.split()[1][:6] for line in output.splitlines()[-5:]] == ["right/"] * 5


def test_a_run_goes_on_from_a_dual_encoder(run, captioned_videos, tmp_path):
    child = train_tiny(captioned_videos, tmp_path, starting_from(run, {"objective.name": "contrastive"}))
    torch.testing.assert_close(*(AutoModel.from_pretrained(each).state_dict() for each in (run, child)))
    assert results_of(child)["baselines"].keys() == {"start", "untrained", "pixels"}


def test_a_resume_needs_no_text_model(captioned_videos, tmp_path):
    settings = contrastive(save_text_model(tmp_path / "text"), {"save_steps": 2})
    unbroken = train_tiny(captioned_videos, tmp_path / "unbroken", settings)
    shutil.rmtree(tmp_path / "text")
    settings |= {"resume_from_checkpoint": unbroken / "checkpoint-2"}
    assert_same_run(unbroken, train_tiny(captioned_videos, tmp_path / "resumed", settings))


def test_a_resume_notices_other_captions(run, captioned_videos, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(captioned_videos.read_text().replace("a video", "the video", 1))
    words = ["--resume_from_checkpoint", run, "--output_dir", tmp_path / "fork", "--data.train", tmp_path / "a.csv"]
    assert main(["train", *map(str, words)]) == 2
    assert "data.train does not hold" in capsys.readouterr().err


def test_images_from_python_over_a_frozen_encoder(finished_run, text_model, tmp_path, capsys):
    pairs = [(picture(seed), f"a photo of {seed} " + "cat " * 30 * (seed % 2)) for seed in range(20)]
    settings = contrastive(text_model, {"objective.freeze_vision": True, "output_dir": tmp_path})
    results = train(Recipe.from_layers(TINY, {"model.init_from": finished_run}, settings), dataset=pairs)
    assert results["text_protocols"] == {"retrieval": "2 images and 2 sentences, with relevance from equal captions"}
    assert "7 negatives for each pair" in capsys.readouterr().out
    assert 0 < read_metrics(tmp_path)[0]["truncated_share"] < 1
    np.testing.assert_array_equal(embed(tmp_path, pairs, pooling="mean").features, embed(finished_run, pairs).features)

    answers = pipeline("zero-shot-image-classification", model=tmp_path)(
        picture(0), candidate_labels=["cat", "dog"], hypothesis_template="{}"
    )
    logits = embed(tmp_path, pairs[:1]).features @ embed_text(tmp_path, ["cat", "dog"]).features.T
    wanted = (torch.from_numpy(logits[0]) * AutoModel.from_pretrained(tmp_path).logit_scale.exp()).softmax(0).max()
    assert answers[0]["score"] == pytest.approx(wanted.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective.freeze_vision": True}, "would keep random weights"),
        ({"objective.slow_frames": 3}, "a multiple of model.tubelet_size"),
        ({"objective.max_text_length": 17}, "at most 16 tokens"),
        ({"data.caption_column": "txet"}, "Did you mean text?"),
        ({"data.root": "/no/such"}, "is not a folder"),
        ({"data.relevance": "r.npy"}, "need held-out samples"),
        ({"objective.name": "vjepa", "objective.text_model": None, "data.verb_column": "verb"}, "reads no captions"),
    ],
)
def test_refusals(captioned_videos, text_model, tmp_path, capsys, settings, message):
    assert main(["train", *tiny_flags(captioned_videos, tmp_path / "run", contrastive(text_model, settings))]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_what_has_no_text_is_refused(finished_run, photos, captioned_videos, text_model, tmp_path, capsys):
    for words, message in (
        (["train", *tiny_flags(photos, tmp_path, contrastive(text_model))], "has no captions"),
        (["train", *tiny_flags(captioned_videos, tmp_path, contrastive(finished_run))], "text"),
        (["embed", finished_run, "--text", "a cat", "--out", tmp_path / "a.npy"], "contrastive has trained"),
        (["embed", finished_run, "--out", tmp_path / "a.npy"], "Give one of DATA"),
        (["eval", finished_run, "--test", photos], "Probes need --train"),
    ):
        assert main(list(map(str, words))) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("is_video_model", [True, False])
def test_a_search_by_text_ranks_as_the_vectors_do(
    is_video_model, videos, photos, captioned_videos, text_model, tmp_path
):
    (table := tmp_path / "captions.csv").write_text(
        "path,text\n" + "".join(f"{path},a {path.parent.name}\n" for path in sorted(photos.rglob("*.png")))
    )
    settings = {"objective.name": "contrastive", "objective.text_model": text_model}
    model = train_tiny(captioned_videos if is_video_model else table, tmp_path / "run", settings)
    found, sentences = embed(model, videos), ["a cat", "noise moving left"]
    similarities = embed_text(model, sentences).features @ found.features.T
    expected = [
        (text, found.ids[row])
        for text, own in zip(sentences, similarities, strict=True)
        for row in np.argsort(-own)[:3]
    ]
    assert [match[:2] for match in search(model, videos, text=sentences, top=3)] == expected

    embed(model, videos, gallery := tmp_path / "videos.parquet")
    done = run_command("search", model, gallery, "--text", *sentences, "--top", "3", "--out", tmp_path / "matches.csv")
    assert done.returncode == 0, done.stderr
    assert [tuple(line.split(",")[:2]) for line in (tmp_path / "matches.csv").read_text().splitlines()[1:]] == expected


def test_a_search_by_text_needs_a_dual_encoder(finished_run, photos):
    done = run_command("search", finished_run, photos, "--text", "a cat")
    assert done.returncode == 2 and "--objective.name contrastive" in done.stderr
