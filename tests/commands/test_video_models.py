"""What a user does with a video model."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoVideoProcessor, pipeline

from hf_jepa import JepaVideoEncoder, Recipe, UsageError, embed, evaluate, train
from hf_jepa.cli import main
from hf_jepa.data.transforms import Normalize, clip_views
from hf_jepa.evaluation.probes.attentive import AttentiveClassifier
from hf_jepa.training.loop import TrainingLoop
from tests.data.video.makers import moving_noise, read_clip, write_video
from tests.helpers import TINY, picture, run_command, run_python, tiny_flags

WITHOUT_HF_JEPA = """
import json, sys
sys.modules["hf_jepa"] = None
import numpy as np
from transformers import AutoModel, AutoVideoProcessor

name, frames, class_name = sys.argv[1:]
options = {} if class_name == "VJEPA2Model" else {"trust_remote_code": True}
model, report = AutoModel.from_pretrained(name, output_loading_info=True, **options)
assert type(model).__name__ == class_name and not any(report.values()), report
inputs = AutoVideoProcessor.from_pretrained(name, **options)(np.load(frames), return_tensors="pt")
print(json.dumps(model(**inputs).last_hidden_state.tolist()))
"""


@pytest.mark.parametrize(
    ("settings", "class_name"), [({}, "VJEPA2Model"), ({"model.factorized": True}, "JepaVideoEncoder")]
)
def test_plain_transformers_gives_the_features_of_the_trained_encoder(
    settings, class_name, videos, hub, tmp_path, monkeypatch
):
    trainers, train_for_real = [], TrainingLoop.train
    monkeypatch.setattr(TrainingLoop, "train", lambda self: (trainers.append(self), train_for_real(self)))
    places = {"data.train": str(videos), "output_dir": str(folder := tmp_path / "run")}
    train(Recipe.from_layers(TINY, places, {"objective.name": "vjepa", "learning_rate": 0.05}, settings))
    objective, frames = trainers[0].objective, moving_noise(0, count=8)
    [view] = clip_views(torch.from_numpy(frames).permute(0, 3, 1, 2), 16, 1)
    expected = objective.target_encoder(objective.normalize(view[None])).last_hidden_state
    pooled = pipeline("video-feature-extraction", model=str(folder))(frames, frame_stride=1, pool=True)
    torch.testing.assert_close(torch.tensor(pooled), expected.mean(1), atol=1e-4, rtol=0)
    if class_name == "VJEPA2Model":
        stock = AutoModel.from_pretrained(folder).predictor
        assert torch.equal(stock.proj.weight, objective.predictor.output_projection.weight)

    assert run_command("push", folder, "org/model").returncode == 0
    shutil.rmtree(folder)
    np.save(tmp_path / "frames.npy", frames)
    done = run_python("-c", WITHOUT_HF_JEPA, "org/model", tmp_path / "frames.npy", class_name)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), expected, atol=1e-4, rtol=0)


def test_the_cards_code_runs(video_run, videos, tmp_path):
    code = (video_run / "README.md").read_text().split("```python\n")[1].split("```")[0]
    shutil.copy(videos / "left/0.mp4", tmp_path / "clip.mp4")
    done = run_python(
        "-c", code.replace("path/to/this/folder", str(video_run)) + "\nprint(vector.tolist())", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx(
        embed(video_run, tmp_path / "clip.mp4").features[0], abs=1e-4
    )


@pytest.mark.parametrize("size", [(18, 18), (20, 31), (57, 23)])
def test_the_processor_matches_evaluation(size, video_run):
    clip = torch.randint(256, (2, 3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    processor = AutoVideoProcessor.from_pretrained(video_run)
    ours = Normalize(processor.image_mean, processor.image_std)(clip_views(clip, 16, 1)[0])
    torch.testing.assert_close(ours, processor(clip, return_tensors="pt").pixel_values_videos[0], atol=1e-5, rtol=0)


def test_three_crops_of_a_wide_frame():
    columns = torch.arange(398.0).expand(1, 1, 224, -1)
    assert [view[0, 0, 0, 0].item() for view in clip_views(columns, 224, 3)] == [0, 87, 174]


def test_the_probe_ignores_token_order():
    torch.manual_seed(0)
    probe, tokens = AttentiveClassifier(64, 3), torch.randn(2, 9, 64)
    torch.testing.assert_close(probe(tokens), probe(tokens.flip(1)))


def test_one_vector_for_each_video_or_still(video_run, videos, tmp_path):
    embeddings = embed(video_run, videos)
    assert embeddings.features.shape == (20, 4 * 16) and embeddings.labels[0] == "left" and embeddings.spans is None
    picture(0).save(tmp_path / "still.png")
    still = embed(video_run, tmp_path / "still.png")
    assert still.ids == ["still.png"]
    np.testing.assert_allclose(still.features, embed(video_run, [np.stack([picture(0)] * 9)]).features, atol=1e-5)
    assert embed(video_run, videos, time_pooling="mean").features.shape == (20, 16)
    assert embed(video_run, videos, pooling="dense", clips=2, image_size=24).features.shape == (20, 4, 6, 6, 16)
    assert embed(video_run, videos, pooling="last4", crops=3, num_frames=2).features.shape == (20, 4 * 32)


def test_sliding_windows_have_their_times(video_run, tmp_path, capsys):
    path = write_video(tmp_path / "data/long.mp4", moving_noise(0, count=25), rate=10)
    (tmp_path / "data/broken.mp4").write_bytes(b"nothing")
    out = tmp_path / "windows.parquet"
    assert main(["embed", str(video_run), str(path.parent), "--out", str(out), "--window_step", "1"]) == 0
    assert "skipped broken.mp4" in capsys.readouterr().out
    rows = pq.read_table(out).to_pydict()
    assert (rows["id"], rows["start"], rows["end"]) == (["long.mp4"] * 3, [0, 1, 1.7], [0.8, 1.8, 2.5])
    second_window = read_clip(path, 25)[10:18:2]
    expected = embed(video_run, [second_window], frame_stride=1).features[0]
    np.testing.assert_allclose(rows["embedding"][1], expected, atol=1e-5)


def test_the_pipeline_tells_frames_from_a_batch(video_run, videos):
    features, frames = pipeline("video-feature-extraction", model=str(video_run)), moving_noise(0, count=30)
    assert features(list(map(Image.fromarray, frames)), pool=True) == features(frames, pool=True)
    files = [str(videos / "left/0.mp4"), str(videos / "right/1.mp4")]
    assert features(files, pool=True, batch_size=2) == [features(file, pool=True) for file in files]


def test_frames_are_read_at_the_rate_of_training(tmp_path):
    clips = [moving_noise(seed) for seed in range(2)]
    settings = {"objective.name": "vjepa", "data.folder_frame_rate": 2, "output_dir": tmp_path}
    assert train(Recipe.from_layers(TINY, settings), dataset=clips)["verdict"].startswith("Nothing can be said")
    assert np.array_equal(embed(tmp_path, clips).features, embed(tmp_path, clips, frame_stride=1).features)


def test_several_clips_are_averaged(video_run, tmp_path):
    path = write_video(tmp_path / "long.mp4", moving_noise(0, count=24), rate=10)
    windows = embed(video_run, path, window_step=0.8).features
    assert len(windows) == 3
    np.testing.assert_allclose(embed(video_run, path, clips=3).features[0], windows.mean(0), atol=1e-5)


def test_results_have_the_keys_of_eval(video_run, videos, monkeypatch):
    monkeypatch.setattr("hf_jepa.evaluation.probes.attentive.MIN_STEPS", 10)
    scores = evaluate(video_run, videos, holdout=0.3, clips=2, crops=3, probes=["knn", "linear", "attentive"])
    assert "2 clips of 4 frames at 5 a second, in 3 crops" in scores["protocols"]["attentive"]
    assert scores["baselines"]["pixels"].keys() == {"knn", "linear", "attentive"}
    assert (
        json.loads((video_run / "results.json").read_text()).keys() >= evaluate(video_run, videos, holdout=0.3).keys()
    )


def test_show_has_a_row_for_each_moment(video_run, videos, photos, tmp_path):
    files = [str(videos / "left/0.mp4"), str(photos / "cat/0.png")]
    assert (
        main(["show", str(video_run), *files, "--data.frame_stride", "2", "--out", str(tmp_path / "picture.png")]) == 0
    )
    assert Image.open(tmp_path / "picture.png").height // 224 == 3


def test_our_class_loads_the_export(video_run):
    assert not any(JepaVideoEncoder.from_pretrained(video_run, output_loading_info=True)[1].values())


@pytest.mark.parametrize("options", [{"clips": 2}, {"window_step": 1}, {"frame_rate": 4}])
def test_images_refuse_video_options(options, finished_run, photos):
    with pytest.raises(UsageError, match=next(iter(options))):
        embed(finished_run, photos, **options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.num_frames": 5}, "Try --model.num_frames 6"),
        ({"data.frame_rate": 4, "data.frame_stride": 2}, "choose one"),
        ({"data.native_crop": True}, "data.native_crop does not apply"),
        ({"objective.group_blocks": "8 2 1"}, "needs 3 values"),
        ({"objective.num_contexts": 2}, "another objective"),
        ({"model.factorized": True, "objective.masks": "blocks"}, "rectangles"),
        ({"model.num_attention_heads": 4}, "Rotary positions need"),
        ({"objective.name": "ijepa"}, "--objective.name vjepa"),
    ],
)
def test_mistakes_are_refused(settings, message, videos, tmp_path, capsys):
    assert main(["train", *tiny_flags(videos, tmp_path / "out", {"objective.name": "vjepa"} | settings)]) == 2
    assert message in capsys.readouterr().err
