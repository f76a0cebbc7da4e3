"""`predict`, `eval` and `select` on the features that `embed` wrote."""

import shutil

import numpy as np
import pytest

from hf_jepa import UsageError, anomalies, embed, evaluate, predict, select
from tests.helpers import picture, run_command, write_stripes
from tests.labelled import write_parts


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    root = write_stripes(tmp_path_factory.mktemp("stripes") / "train", 12).parent
    for file in sorted(root.glob("train/*/*"))[::3]:
        (folder := root / "test" / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    return root


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".npy", ".safetensors"])
def test_features_give_the_answers_of_their_pictures(suffix, stripes, stock_models, tmp_path):
    model, options, copy = stock_models / "dinov2", {"pooling": "cls", "image_size": 12}, tmp_path / "copy"
    embed(model, shutil.copytree(stripes, copy), features := tmp_path / f"features{suffix}", **options)
    shutil.rmtree(copy)
    expected = predict(model, stripes, train=stripes, **options)
    for data, train in [(features, features), (stripes, features), (features, stripes)]:
        found = predict(model, data, train=train)
        assert (found.ids, found.labels) == (expected.ids, expected.labels)
        assert found.confidences == pytest.approx(expected.confidences, abs=1e-3)
    scores, on_pictures = evaluate(model, features), evaluate(model, stripes, **options)
    assert all(scores[key] == on_pictures[key] for key in ("knn", "linear", "train_images", "test_images"))
    assert select(model, features, count=5) == select(model, stripes, count=5, **options)


def test_a_classifier_that_is_fitted_to_features_takes_pictures(stripes, stock_models, tmp_path):
    embed(stock_models / "dinov2", stripes, features := tmp_path / "a.parquet", pooling="cls")
    fitted = predict(stock_models / "dinov2", features, train=features, save=tmp_path / "classifier")
    assert predict(tmp_path / "classifier", stripes).confidences == pytest.approx(fitted.confidences, abs=1e-3)


def test_eval_joins_a_table_to_features_and_says_what_it_cannot_compare(finished_run, tmp_path):
    parts, table = write_parts(tmp_path)
    table.write_text(table.read_text().replace("parts/", ""))
    embed(finished_run, parts, features := tmp_path / "a.npy")
    shutil.rmtree(parts)
    flags = ["--train", table, "--data.root", features, "--data.label_column", "kind"]
    for more in ([], ["--data.holdout", 0.25, "--shots", 2]):
        done = run_command("eval", finished_run, *flags, *more)
        assert done.returncode == 0 and "no baseline is scored" in done.stdout and "100.0%" in done.stdout


def test_features_are_not_mistaken_for_other_pictures_of_their_names(finished_run, tmp_path):
    parts, table = write_parts(tmp_path)
    table.write_text(table.read_text().replace("parts/", ""))
    embed(finished_run, parts, features := tmp_path / "a.npy")
    expected = predict(finished_run, features, train=table, label_column="kind").labels
    for file in parts.iterdir():
        picture(int(file.stem)).save(file)
    assert predict(finished_run, features, train=table, label_column="kind", root=str(features)).labels == expected
    for command in (predict, select):
        with pytest.raises(UsageError, match=r"--data\.root"):
            command(finished_run, features, train=table, label_column="kind")


def test_copies_among_features_do_not_raise_the_score(finished_run, tmp_path):
    random = np.random.default_rng(0)
    vectors = (random.normal(size=(30, 1, 16)) + 0.01 * random.normal(size=(30, 3, 16))).reshape(90, 16)
    np.save(tmp_path / "a.npy", vectors.astype(np.float32))
    (tmp_path / "a.npy.ids.csv").write_text("id,label\n" + "".join(f"{n}.png,{'ab'[n // 3 % 2]}\n" for n in range(90)))
    results = evaluate(finished_run, tmp_path / "a.npy")
    assert results["test_groups"] == 30 and results["knn"] < 0.8


def test_mistakes_are_refused(stripes, finished_run, stock_models, tmp_path):
    embed(finished_run, stripes, features := tmp_path / "a.csv")
    predict(finished_run, stripes, train=stripes, save=tmp_path / "classifier")
    for call, cause in [
        (lambda: predict(stock_models / "dinov2", features, train=stripes), "was not made by"),
        (lambda: select(stock_models / "dinov2", features, count=2), "was not made by"),
        (lambda: evaluate(stock_models / "dinov2", features), "was not made by"),
        (lambda: predict(finished_run, features, train=stripes, pooling="last4"), "another pooling"),
        (lambda: predict(tmp_path / "classifier", features), "needs the pictures"),
        (lambda: predict(finished_run, stripes, features, train=features), "also an input"),
        (lambda: evaluate(finished_run, features, stripes), "both --train and --test"),
        (lambda: evaluate(finished_run, features, baselines=[stock_models / "dinov2"]), "need the pictures"),
        (lambda: anomalies(finished_run, features, good=stripes), "needs the pictures"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()


def test_a_picture_in_an_array_is_no_file_of_features(stripes, finished_run, tmp_path):
    np.save(tmp_path / "picture.npy", np.full((16, 16), 100, np.uint8))
    assert predict(finished_run, tmp_path / "picture.npy", train=stripes).ids == ["picture.npy"]
