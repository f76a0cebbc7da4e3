"""Image encoders read videos, a clip's vector keeps its motion, and all of a video is read."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from transformers import AutoModelForVideoClassification, AutoVideoProcessor, pipeline

from hf_jepa import UsageError, anomalies, embed, evaluate, export, predict, search
from hf_jepa.data.transforms import clip_views
from hf_jepa.models.time_pooling import narrowed, pool_time
from tests.backbones.makers import save_convnet, save_parent
from tests.data.video.makers import moving_noise, write_video
from tests.helpers import picture, run_command, run_python, train_tiny

RED, BLUE = (200, 40, 40), (40, 40, 200)
WITHOUT_HF_JEPA = """
import json, sys
sys.modules["hf_jepa"] = None
import numpy as np
from transformers import AutoModelForVideoClassification, AutoVideoProcessor

name, frames = sys.argv[1:]
model, report = AutoModelForVideoClassification.from_pretrained(name, trust_remote_code=True, output_loading_info=True)
assert not any(report.values()), report
inputs = AutoVideoProcessor.from_pretrained(name, trust_remote_code=True)(np.load(frames), return_tensors="pt")
print(json.dumps(model(**inputs).logits.softmax(1)[0].tolist()))
"""


def coloured(colours, seed=0):
    """A frame for each colour."""
    noise = np.random.default_rng(seed).normal(0, 4, (len(colours), 20, 24, 3))
    return (np.array(colours)[:, None, None] + noise).clip(0, 255).astype(np.uint8)


def fading(is_rising, seed):
    """A second of a scene of its own, which gets brighter or darker. Only the order of its frames tells which."""
    scene, light = moving_noise(seed)[0] // 2, np.linspace(0, 100, 8).astype(np.uint8)
    return scene + light[:: 1 if is_rising else -1, None, None, None]


@pytest.fixture(scope="module")
def fades(tmp_path_factory):
    root = tmp_path_factory.mktemp("fades")
    for number in range(24):
        write_video(root / ("down", "up")[number % 2] / f"{number}.mp4", fading(number % 2, number), rate=8)
    return root


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    for number in range(12):
        name, colour = (("red", RED), ("blue", BLUE))[number % 2]
        write_video(root / name / f"{number}.mp4", coloured([np.add(colour, 4 * number)] * 8, number), rate=8)
    return root


def test_the_time_poolings():
    steps = 5 + 0.5 * torch.randn(3, 8, 6, generator=torch.Generator().manual_seed(0))
    both = pool_time(steps, "both")
    for name in ("mean", "motion"):
        torch.testing.assert_close(narrowed(both, name), pool_time(steps, name))
    torch.testing.assert_close(pool_time(steps, "mean"), steps.mean(1))
    torch.testing.assert_close(pool_time(steps.flip(1), "both"), both.view(3, 4, 6).flip(1).flatten(1))
    shares = pool_time(steps, "motion").norm(dim=1) / pool_time(steps, "mean").norm(dim=1) / 2
    assert ((shares > 0.4) & (shares <= 0.5)).all()
    assert pool_time(steps[:, :1], "motion").eq(0).all() and pool_time(0 * steps, "both").eq(0).all()
    assert pool_time(5 + (steps - 5) / 1000, "motion").norm() < 0.01 * pool_time(steps, "motion").norm()


def test_the_mean_over_time_is_that_of_the_frames_as_images(tmp_path):
    save_parent(tmp_path, "dinov2")
    frames = moving_noise(0, count=8)
    crops = clip_views(torch.from_numpy(frames).permute(0, 3, 1, 2), 16, 1)[0]
    of_video = embed(tmp_path, [frames], media="video", time_pooling="mean").features[0]
    np.testing.assert_allclose(of_video, embed(tmp_path, list(crops)).features.mean(0), atol=1e-5)


@pytest.mark.parametrize("model", ["image_parent", "video_parent"])
def test_the_default_vector_shows_the_order_of_frames(model, fades, request):
    is_blind_to_order, model = model == "image_parent", request.getfixturevalue(model)
    chosen, mean = evaluate(model, fades), evaluate(model, fades, time_pooling="mean")
    assert chosen["knn"] >= 0.9 and chosen["baselines"]["pixels"]["knn"] == 1
    assert chosen["time_poolings"]["encoder"] != "mean" and mean["baselines"]["pixels"]["knn"] < 0.75
    assert (mean["knn"] < 0.75) == is_blind_to_order
    assert evaluate(model, fades, time_pooling="both")["linear"] >= 0.9


def test_any_model_is_a_baseline(video_run, image_parent, video_parent, fades):
    results = evaluate(video_run, fades, baselines=[image_parent, video_parent])
    for own in results["baselines"]["models"].values():
        assert own["knn"] >= 0.9 and own["methods"]["knn"]["time_pooling"] != "mean"
    assert "--time_pooling" in results["recommendation"]["command"]


def test_a_video_model_is_no_baseline_for_images(finished_run, video_parent, photos):
    with pytest.raises(UsageError, match="takes videos"):
        evaluate(finished_run, photos, baselines=[video_parent])


def test_the_data_decides_between_images_and_videos(image_parent, fades, tmp_path, capsys):
    folder = shutil.copytree(fades / "up", tmp_path / "data")
    picture(0).save(folder / "cover.png")
    (table := tmp_path / "list.csv").write_text("file\ndata/1.mp4\ndata/3.mp4\n")
    (ids := folder.with_name("ids.csv")).write_text("video_id,label\ndata/1,a\ndata/3,b\n")
    for data, rows in [
        (folder, 12),
        (table, 2),
        (ids, 2),
        (folder / "1.mp4", 1),
        ([folder / "1.mp4", folder / "3.mp4"], 2),
    ]:
        assert embed(image_parent, data).features.shape == (rows, 4 * 16)
    assert embed(image_parent, folder, media="image").ids == ["cover.png"]
    for number in range(12):
        picture(number).save(folder / f"{number}.png")
    assert len(embed(image_parent, folder).ids) == 13 and "--data.media video" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["image_parent", "video_parent", "video_run"])
def test_a_long_video_is_judged_by_all_of_it(model, colours, tmp_path, request):
    write_video(tmp_path / "long.mp4", coloured([RED] * 228 + [BLUE] * 24 + [RED] * 228), rate=8)
    write_video(tmp_path / "short.mp4", coloured([BLUE] * 8), rate=8)
    assert predict(request.getfixturevalue(model), tmp_path, train=colours).labels == ["red", "blue"]


def test_a_table_about_videos_does_not_make_frames_of_photos(image_parent, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "sources.csv").write_text("video,year\na.mp4,2020\nb.mp4,2021\n")
    assert embed(image_parent, folder).ids == embed(image_parent, photos).ids


def test_a_short_video_is_not_mostly_its_last_frame(tmp_path):
    save_parent(tmp_path, "vjepa2", frames_per_clip=16)
    videos = [coloured([RED] * 14 + [BLUE] * 2), coloured([RED] * 16), coloured([BLUE] * 16)]
    mostly_red, red, blue = embed(tmp_path, videos, time_pooling="mean").features
    assert np.linalg.norm(mostly_red - red) < np.linalg.norm(mostly_red - blue) / 2


@pytest.mark.parametrize("kind", ["dinov2", "siglip_vision_model", "vjepa2", "resnet"])
def test_from_a_few_labels_to_a_timeline_and_a_graph(kind, fades, tmp_path):
    (save_convnet if kind == "resnet" else save_parent)(model := tmp_path / "model", kind)
    rises = [True, False, False, True]
    long = write_video(tmp_path / "long.mp4", np.concatenate([fading(each, 99) for each in rises]), rate=8)
    first, again, saved = tmp_path / "first.csv", tmp_path / "again.csv", tmp_path / "classifier"
    done = run_command("predict", model, long, "--train", fades, "--window_step", 1, "--out", first, "--save", saved)
    assert done.returncode == 0, done.stderr
    rows = list(csv.DictReader(first.open()))
    assert list(rows[0]) == ["id", "start", "end", "label", "confidence"]
    assert [(row["id"], float(row["start"]), float(row["end"]), row["label"]) for row in rows] == [
        ("long.mp4", second, second + 1, "up" if each else "down") for second, each in enumerate(rises)
    ]
    assert run_command("predict", saved, long, "--window_step", 1, "--out", again).returncode == 0
    assert again.read_text() == first.read_text()

    frames, config = fading(True, 99), json.loads((saved / "config.json").read_text())
    answer = predict(saved, [frames])
    [top, _] = pipeline("video-classification", model=str(saved))(frames)
    assert (top["label"], top["score"]) == ("up", pytest.approx(answer.confidences[0], abs=1e-4))
    count, size = config["num_frames"], AutoVideoProcessor.from_pretrained(saved).crop_size["height"]
    chosen = frames[((np.arange(count) + 0.5) * 8 / count).astype(int)]  # as the graph's notes say
    graph = onnxruntime.InferenceSession(export(saved, tmp_path / "model.onnx")["path"])
    assert f"floor((i + 0.5) * n / {count})" in (tmp_path / "model.onnx.md").read_text()
    clip = clip_views(torch.from_numpy(chosen).permute(0, 3, 1, 2), size, 1)[0]
    [logits] = graph.run(["logits"], {"pixel_values": clip[None].numpy()})
    assert float(torch.tensor(logits).softmax(1)[0, 1]) == pytest.approx(answer.confidences[0], abs=1e-4)
    if kind == "dinov2":
        np.save(tmp_path / "frames.npy", chosen)
        done = run_python("-c", WITHOUT_HF_JEPA, saved, tmp_path / "frames.npy")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)[1] == pytest.approx(answer.confidences[0], abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"model.factorized": True}])
def test_predict_takes_a_trained_video_classifier(settings, videos, tmp_path):
    settings = {"objective.name": "classify", "model.num_frames": 4, "learning_rate": 0.05} | settings
    model = train_tiny(videos, tmp_path / "run", settings)
    frames = moving_noise(0, count=4)
    inputs = AutoVideoProcessor.from_pretrained(model)(frames, return_tensors="pt")
    stock = AutoModelForVideoClassification.from_pretrained(model)
    confidence, number = stock(**inputs).logits.softmax(1)[0].max(0)
    found = predict(model, [frames], frame_stride=1)
    assert found.labels == [stock.config.id2label[int(number)]]
    assert found.confidences[0] == pytest.approx(confidence.item(), abs=1e-5) and confidence > 0.5001
    assert export(model, tmp_path / "model.onnx")["differences"].keys() == {"logits", "embedding"}


def test_an_image_classifier_labels_a_video_by_its_frames(image_parent, colours, tmp_path):
    stills = [
        (coloured([np.add(colour, 4 * n)], n)[0], name)
        for n in range(6)
        for name, colour in (("red", RED), ("blue", BLUE))
    ]
    predict(image_parent, stills, train=stills, save=tmp_path / "classifier")
    found = predict(tmp_path / "classifier", colours)
    assert found.labels == [id.partition("/")[0] for id in found.ids]


def test_the_graph_of_an_image_encoder_takes_clips_if_asked(image_parent, tmp_path):
    frames = moving_noise(0, count=4)
    graph = onnxruntime.InferenceSession(export(image_parent, tmp_path, num_frames=4)["path"])
    clip = clip_views(torch.from_numpy(frames).permute(0, 3, 1, 2), 16, 1)[0]
    [found] = graph.run(["embedding"], {"pixel_values": clip[None].numpy()})
    np.testing.assert_allclose(found, embed(image_parent, [frames], media="video", num_frames=4).features, atol=1e-4)


def test_a_query_is_read_as_its_gallery_was(image_parent, fades, tmp_path):
    embed(image_parent, fades, gallery := tmp_path / "fades.npy", num_frames=4, time_pooling="motion")
    assert json.loads((tmp_path / "fades.npy.spec.json").read_text())["views"]["time_pooling"] == "motion"
    matches = search(image_parent, gallery, like=fades / "up/1.mp4", top=4)
    assert (matches[0].id, matches[0].similarity) == ("up/1.mp4", pytest.approx(1, abs=1e-5))
    with pytest.raises(UsageError, match="another time_pooling"):
        search(image_parent, gallery, like=fades / "up/1.mp4", time_pooling="both")


@pytest.mark.parametrize("model", ["image_parent", "video_parent"])
def test_odd_motion_is_an_anomaly(model, fades, tmp_path, request):
    for number in range(8):
        write_video(
            tmp_path / "new" / ("odd", "good")[number % 2] / f"{number}.mp4", fading(number % 2, 50 + number), rate=8
        )
    found = anomalies(request.getfixturevalue(model), tmp_path / "new", good=fades / "up", maps=tmp_path / "maps")
    assert found.results["image_auroc"] == found.results["baselines"]["pixels"]["image_auroc"] == 1
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 8


def test_a_brief_event_in_a_long_video_is_an_anomaly_at_its_time(image_parent, colours, tmp_path):
    write_video(tmp_path / "long.mp4", coloured([RED] * 32 + [BLUE] * 8 + [RED] * 200), rate=1)
    found = anomalies(image_parent, tmp_path / "long.mp4", good=colours / "red")
    assert len(found.ids) == 30 and found.ids[0] == "long.mp4 from 32.00 to 40.00 s"


def test_a_classifier_reads_a_long_video_at_the_pace_of_its_labelled_clips(image_parent, fades, tmp_path):
    """Seen once a second, its brightness falls."""
    seconds = [(fading(True, 99) * (1 - 0.05 * second)).astype(np.uint8) for second in range(8)]
    long = write_video(tmp_path / "long.mp4", np.concatenate(seconds), rate=8)
    assert predict(image_parent, long, train=fades, save=tmp_path / "saved").labels == ["up"]
    assert predict(tmp_path / "saved", long).labels == ["up"]


def test_show_takes_a_video(image_parent, fades, tmp_path):

    assert run_command("show", image_parent, fades / "up/1.mp4", "--out", tmp_path / "picture.png").returncode == 0
    assert Image.open(tmp_path / "picture.png").height // 224 == 4
