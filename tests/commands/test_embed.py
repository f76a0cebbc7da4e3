import csv
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file, save_file
from transformers import AutoImageProcessor, AutoModel, BitImageProcessor

from hf_jepa import UsageError, embed
from hf_jepa.cli import main
from hf_jepa.evaluation.features import feature_files
from tests.data.makers import FILES, OTHERS, table, under, write_files, write_tar
from tests.helpers import run_script, train_tiny
from tests.processes import DDP, TWO_PROCESSES, launch


@torch.no_grad()
def plain_transformers(folder, photos, processor_options=None, **options):
    images = [Image.open(path) for path in sorted(photos.rglob("*.png"))]
    inputs = AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt", **(processor_options or {}))
    model = AutoModel.from_pretrained(folder)
    return model, getattr(model, "vision_model", model)(**inputs, output_hidden_states=True, **options)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (3, 2), (64, 0)])
def test_embeddings_equal_those_of_plain_transformers(batch_size, workers, finished_run, odd_photos):
    ours = embed(finished_run, odd_photos, batch_size=batch_size, num_workers=workers)
    assert ours.ids == [path.relative_to(odd_photos).as_posix() for path in sorted(odd_photos.rglob("*.png"))]
    assert ours.labels == ["cat"] * 4 + ["dog"] * 3
    assert_close(ours.features, plain_transformers(finished_run, odd_photos)[1].last_hidden_state.mean(1))


def test_two_processes_keep_the_order_and_add_no_rows(finished_run, odd_photos, tmp_path):
    words = ["hf_jepa", "embed", finished_run, odd_photos, "--batch_size", 3, "--out", tmp_path / "a.npy"]
    launch(("--config_file", DDP, *TWO_PROCESSES[1:]), words, script="-m")
    assert_close(np.load(tmp_path / "a.npy"), plain_transformers(finished_run, odd_photos)[1].last_hidden_state.mean(1))


def test_the_dense_grid_at_another_resolution(finished_run, odd_photos):
    larger = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}
    _, theirs = plain_transformers(finished_run, odd_photos, larger, interpolate_pos_encoding=True)
    assert_close(
        embed(finished_run, odd_photos, pooling="dense", image_size=24).features,
        theirs.last_hidden_state.view(7, 6, 6, 16),
    )


@pytest.mark.parametrize("name", ["dinov2", "vit", "clip", "resnet"])
def test_stock_encoders(name, stock_models, odd_photos):
    states = plain_transformers(stock_models / name, odd_photos)[1].last_hidden_state
    assert_close(
        embed(stock_models / name, odd_photos).features,
        states.mean((2, 3)) if name == "resnet" else states[:, 1:].mean(1),
    )
    assert embed(stock_models / name, odd_photos, pooling="dense", image_size=32).features.shape[1] == (
        4 if name == "resnet" else 8
    )


def test_a_masked_autoencoder_keeps_all_its_patches_in_order(stock_models, odd_photos):
    model = AutoModel.from_pretrained(stock_models / "mae", mask_ratio=0.0)
    image = Image.open(odd_photos / "cat/0.png")
    inputs = AutoImageProcessor.from_pretrained(stock_models / "mae")(image, return_tensors="pt")
    theirs = model(**inputs)
    gather_in_order = theirs.last_hidden_state[0, 1:][theirs.ids_restore[0]].detach()
    assert_close(embed(stock_models / "mae", odd_photos, pooling="dense").features[0], gather_in_order.view(4, 4, 16))


def test_a_processor_that_does_not_crop_is_made_to(stock_models, odd_photos, tmp_path):
    folder = shutil.copytree(stock_models / "dinov2", tmp_path / "model")
    BitImageProcessor(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained(folder)
    assert embed(folder, odd_photos, pooling="dense").features.shape == (7, 4, 4, 16)


def test_damaged_weights_are_refused(finished_run, odd_photos, tmp_path):
    weights = shutil.copytree(finished_run, tmp_path / "model") / "model.safetensors"
    save_file({name: array * np.nan for name, array in load_file(weights).items()}, weights)
    with pytest.raises(UsageError, match="not finite"):
        embed(tmp_path / "model", odd_photos)


def test_the_last_four_layers_and_the_class_token(stock_models, odd_photos):
    model, theirs = plain_transformers(stock_models / "dinov2", odd_photos)
    joined = torch.cat([model.layernorm(layer)[:, 1:].mean(1) for layer in theirs.hidden_states[-4:]], dim=1).detach()
    assert_close(embed(stock_models / "dinov2", odd_photos, pooling="last4").features, joined)
    assert_close(embed(stock_models / "dinov2", odd_photos, pooling="cls").features, theirs.pooler_output)


@pytest.mark.parametrize("pooling", ["mean", "dense"])
@pytest.mark.parametrize("suffix", [".parquet", ".npy", ".safetensors"])
def test_each_format_holds_the_same(suffix, pooling, finished_run, odd_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_files, "ROW_GROUP_BYTES", 100)
    out = tmp_path / "new" / f"features{suffix}"
    assert (
        main(
            ["embed", str(finished_run), str(odd_photos), "--out", str(out), "--pooling", pooling, "--batch_size", "2"]
        )
        == 0
    )
    if suffix == ".parquet":
        rows = pq.read_table(out).to_pylist()
        features = [row.pop("embedding") for row in rows]
        assert pq.ParquetFile(out).num_row_groups > 1
    else:
        rows = list(csv.DictReader(out.with_name(f"{out.name}.ids.csv").read_text().splitlines()))
        features = np.load(out) if suffix == ".npy" else load_file(out)["embedding"]
    expected = embed(finished_run, odd_photos, pooling=pooling)
    assert rows == [{"id": name, "label": label} for name, label in zip(expected.ids, expected.labels, strict=True)]
    assert_close(features, expected.features)
    assert not list(out.parent.glob(".*"))


def test_other_sources_give_the_same_features(finished_run, tmp_path):
    expected = embed(finished_run, write_files(tmp_path / "folder", FILES)).features
    from_python = embed(finished_run, table())
    assert from_python.ids == list(range(6))
    assert_close(from_python.features, expected)
    assert_close(
        embed(finished_run, write_tar(tmp_path / "a.tar", FILES), streaming=True, num_workers=2, batch_size=2).features,
        expected,
    )


def test_every_split_is_embedded_unless_one_is_named(finished_run, tmp_path):
    root = write_files(tmp_path / "data", under("train", FILES) | under("test", OTHERS))
    embed(finished_run, root, tmp_path / "a.parquet")
    assert sorted(pq.read_table(tmp_path / "a.parquet")["split"].to_pylist()) == ["test"] * 2 + ["train"] * 6
    assert embed(finished_run, root, split="test").ids == ["test/cat/8.png", "test/dog/9.png"]


def test_an_unreadable_image_is_named_and_gets_no_row(finished_run, tmp_path, capsys):
    assert embed(finished_run, write_files(tmp_path, FILES | {"cat/bad.png": b""}), batch_size=1).ids == list(FILES)
    assert "skipped cat/bad.png: an empty file" in capsys.readouterr().out


def test_bands_are_read_as_in_training(tmp_path):
    (root := tmp_path / "data").mkdir()
    for number in range(3):
        np.save(root / f"{number}.npy", np.random.default_rng(number).normal(50, 10, (20, 20, 5)))
    run = train_tiny(root, tmp_path / "run", {"data.intensity_window": "40 60"})
    before = embed(run, root).features
    np.save(root / "0.npy", np.load(root / "0.npy").clip(40, 60))
    assert_close(embed(run, root).features, before)
    assert not np.allclose(before[0], before[1], atol=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--out", "a.txt"], "must end in .parquet"),
        (["--image_size", "18"], "multiple of the model's patch size"),
        (["--pooling", "cls"], "no class token"),
        (["--batch_size", "0"], "at least 1"),
        (["--data.splt", "x"], "Did you mean data.split?"),
        (["--data.split", "test"], "has no test split"),
    ],
)
def test_mistakes(words, message, finished_run, odd_photos, tmp_path, capsys):
    assert main(["embed", str(finished_run), str(odd_photos), "--out", str(tmp_path / "a.parquet"), *words]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_folder_that_is_not_a_model(finished_run, odd_photos, tmp_path, capsys):
    shutil.copy(finished_run / "config.json", tmp_path)
    for model, message in (
        (tmp_path, "Cannot load"),
        (tmp_path / "missing", "does not exist"),
        (finished_run / "checkpoint-4", "is a checkpoint"),
    ):
        assert main(["embed", str(model), str(odd_photos), "--out", str(tmp_path / "a.npy")]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("similarity_search", "1.000 cat/0.png"),
        ("map_a_dataset", "20 rows with 16 features"),
        ("sklearn_classifier", "Accuracy: "),
    ],
)
def test_the_examples_run(example, expected, finished_run, photos):
    query = [photos / "cat/0.png"] * (example == "similarity_search")
    assert expected in run_script(f"examples/{example}.py", finished_run, photos, *query)
