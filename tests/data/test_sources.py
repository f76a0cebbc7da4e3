import functools
import http.server
import io
import json
import threading

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torchvision

from hf_jepa import Recipe, UsageError, train
from hf_jepa.data.sources import archives
from hf_jepa.data.sources.samples import SAMPLE_FILE
from tests.data.makers import (
    FILES,
    LABELS,
    OTHERS,
    as_webdataset,
    assert_clean,
    fed,
    ids,
    in_pieces,
    opened,
    table,
    under,
    write_files,
    write_tar,
    write_zip,
)
from tests.helpers import TINY, losses, picture, run_python, tiny_flags, train_tiny
from tests.hub_stand_in import Repository

SYSTEM_FILES = dict.fromkeys([".DS_Store", "cat/Thumbs.db", "cat/._0.png", "__MACOSX/cat/._0.png"], b"litter")
SYSTEM_FILES |= {"cat/.ipynb_checkpoints/0.png": FILES["cat/0.png"], "notes.txt": b"hello"}
WITH_SPLITS = under("Train", FILES) | under("val", OTHERS) | under("test", OTHERS)
AWKWARD_NAMES = ["cat/test_001.png", "cat/val.PNG", "cat/no extension", "dog/.dot.png", "dog/犬 [1].jpg", "dog/x.dat"]
LAYOUTS = {
    "classes": FILES,
    "litter": FILES | SYSTEM_FILES,
    "wrapped": under("export/photos", FILES),
    "nested": {name.replace("/", "/2026/test/"): content for name, content in FILES.items()},
    "splits": WITH_SPLITS,
    "wrapped splits": under("data", WITH_SPLITS),
    "a stray file": under("data", WITH_SPLITS) | {"preview.png": OTHERS["cat/8.png"]},
    "longer names of splits": under("train_images", FILES) | under("test2017", OTHERS),
    "only a test folder": FILES | under("test", OTHERS),
    "awkward names": dict(zip(AWKWARD_NAMES, FILES.values(), strict=True)),
}
WRITERS = {"folder": write_files, "a.zip": write_zip, "a.tar": write_tar, "a.tar.gz": write_tar}


@pytest.fixture
def server(tmp_path):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as files:
        threading.Thread(target=files.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


def test_the_sample_is_small_balanced_and_licensed():
    data = opened("sample:fashion-mnist")
    assert np.bincount(data.train.labels.ids).tolist() == [500] * 10
    assert np.bincount(data.eval.labels.ids).tolist() == [100] * 10
    assert data.train.item(0).label == "Ankle boot"
    assert SAMPLE_FILE.stat().st_size < 3e6
    assert "Zalando" in SAMPLE_FILE.with_name("LICENSE").read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", WRITERS)
def test_folders_and_archives(kind, layout, tmp_path):
    place = WRITERS[kind](tmp_path / kind, LAYOUTS[layout])
    before = set(tmp_path.rglob("*"))
    data = opened(place)
    assert_clean(data)
    assert len(data.eval or ()) == (2 if "splits" in layout or "test" in layout or "stray" in layout else 0)
    assert set(tmp_path.rglob("*")) == before


def test_train_is_a_class_among_other_classes(tmp_path):
    names = ["train", "bullet_train", "test_tube"]
    data = opened(write_files(tmp_path, {f"{name}/0.png": FILES["cat/0.png"] for name in names}))
    assert (data.size, data.train.labels.names) == (3, sorted(names))


def test_a_flat_folder_has_no_labels(tmp_path):
    images = opened(write_files(tmp_path, dict.fromkeys(["b.JPG", "a.png", "test.png"], FILES["cat/0.png"]))).train
    assert (ids(images), images.labels) == (["a.png", "b.JPG", "test.png"], None)


def test_links_are_followed_but_not_round_in_circles(tmp_path):
    write_files(tmp_path / "elsewhere", FILES)
    (root := tmp_path / "data").mkdir()
    for name, target in {"cat": "../elsewhere/cat", "dog": "../elsewhere/dog", "up": "..", "cat/home": root}.items():
        (root / name).symlink_to(target)
    assert_clean(data := opened(root))
    assert data.skipped["links that lead back up"] == 2


def test_the_summary_says_what_was_found_and_skipped(tmp_path, capsys):
    train_tiny(write_files(tmp_path / "data", WITH_SPLITS | under("extra", OTHERS) | SYSTEM_FILES), tmp_path / "run")
    plan = capsys.readouterr().out
    for expected in (
        "6 images",
        "2 classes",
        "validation (2)",
        "outside the splits: 2",
        "not images: 1",
        "hidden folders: 1",
    ):
        assert expected in plan


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "typed", ["", "*.tar", "pets-{train-00,train-01,test-00}.tar", "pets-train-{00..01}.tar", "by the shell"]
)
def test_webdataset_shards(typed, streaming, tmp_path):
    for name, files in zip(("train-00", "train-01", "test-00"), [*in_pieces(FILES, 1, 5), OTHERS], strict=True):
        write_tar(tmp_path / f"pets-{name}.tar", as_webdataset(files))
    assert_clean(
        opened(sorted(tmp_path.iterdir()) if typed == "by the shell" else tmp_path / typed, streaming=streaming)
    )


def test_a_streamed_tar_keeps_its_test_folder_out(tmp_path):
    assert_clean(opened(write_tar(tmp_path / "a.tar.gz", WITH_SPLITS), streaming=True))


@pytest.mark.parametrize("streaming", [False, True])
def test_webdataset_columns_can_be_named(streaming, tmp_path):
    members = {}
    for number, (content, label) in enumerate(zip(FILES.values(), LABELS, strict=True)):
        members |= {
            f"{number}.png": content,
            f"{number}.mask.png": OTHERS["cat/8.png"],
            f"{number}.json": json.dumps({"kind": label}).encode(),
        }
    assert_clean(
        opened(write_tar(tmp_path / "a.tar", members), image_column="png", label_column="kind", streaming=streaming)
    )


def test_shards_at_a_url(server, tmp_path):
    for number, files in enumerate(in_pieces(FILES, 4, 2)):
        write_tar(tmp_path / f"{number}.tar", as_webdataset(files))
    assert_clean(opened(server + "/{0..1}.tar"))


def test_a_list_of_urls(server, tmp_path):
    write_files(tmp_path / "my été", FILES)
    (tmp_path / "list.csv").write_text(
        "url,label\n" + "".join(f"{server}/my été/{name}?v=1,{name[:3]}\n" for name in FILES)
    )
    assert_clean(opened(tmp_path / "list.csv"))


def test_a_cut_off_tar_gives_what_it_has(tmp_path):
    path = write_tar(tmp_path / "a.tar", FILES | OTHERS)
    content = path.read_bytes()
    path.write_bytes(content[: content.index(b"cat/8.png") + 700])
    assert "damaged parts of a.tar" in opened(path).skipped


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.parquet"])
def test_a_file_that_is_not_what_it_says_is_refused(name, tmp_path):
    with pytest.raises(UsageError, match=f"Cannot read .*{name}"):
        opened(write_files(tmp_path, {name: b"<html>404</html>"}) / name)


def test_a_large_compressed_tar_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_COMPRESSED_TAR_BYTES", 2000)
    with pytest.raises(UsageError, match=r"--data\.streaming"):
        opened(write_tar(tmp_path / "a.tar.gz", FILES))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    "names", [("train", "test"), ("data/train-00000-of-00001", "data/test-00000-of-00001"), ("train/0", "test/0")]
)
def test_parquet_splits(names, streaming, tmp_path):
    root = tmp_path / "pets [2026]"
    for name, files in zip(names, (FILES, OTHERS), strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        table(files).to_parquet(root / f"{name}.parquet")
    data = opened(root, streaming=streaming)
    assert_clean(data)
    assert len(data.eval) == 2
    assert len(opened(root / f"{names[1]}.parquet").train) == len(opened(root, split="test").train) == 2


def test_parquet_that_datasets_did_not_write(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Image": list(FILES.values()), "label": LABELS}), tmp_path / "a.parquet")
    assert_clean(opened(tmp_path / "a.parquet"))


@pytest.mark.parametrize("saved", [table, lambda: datasets.DatasetDict(train=table(), test=table(OTHERS))])
def test_save_to_disk(saved, tmp_path):
    saved().save_to_disk(tmp_path)
    assert_clean(opened(tmp_path))


def test_columns_can_be_named_and_must_be_when_ambiguous(tmp_path):
    table(depth=[picture(9, 5, 5)] * 6, word=LABELS).remove_columns("kind").save_to_disk(tmp_path)
    with pytest.raises(UsageError, match=r"photo, depth.*--data\.image_column"):
        opened(tmp_path)
    with pytest.raises(UsageError, match="Did you mean photo"):
        opened(tmp_path, image_column="foto")
    assert_clean(opened(tmp_path, image_column="photo", label_column="word"))


class Pairs(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torchvision.transforms.functional.pil_to_tensor(picture(n)), label) for n, label in enumerate(LABELS))


@pytest.mark.parametrize(
    "make",
    [
        lambda root: table(),
        lambda root: (
            table(OTHERS | {f"{name}x": content for name, content in FILES.items()})
            .select(range(7, 1, -1))
            .with_format("torch")
        ),
        lambda root: datasets.DatasetDict(train=table(), test=table(OTHERS)),
        lambda root: table().to_iterable_dataset(num_shards=2),
        lambda root: torchvision.datasets.ImageFolder(write_files(root, FILES)),
        lambda root: [{"image": np.array(picture(number)), "label": label} for number, label in enumerate(LABELS)],
        lambda root: Pairs(),
    ],
)
def test_data_sets_from_python(make, tmp_path):
    assert_clean(opened("unused", make(tmp_path)))


def test_training_from_python_equals_training_from_the_folder(tmp_path):
    from_folder = train_tiny(write_files(tmp_path / "data", FILES), tmp_path / "a")
    results = train(
        Recipe.from_layers(TINY, {"output_dir": tmp_path / "b"}), dataset=table(), eval_dataset=table(OTHERS)
    )
    assert losses(tmp_path / "b") == losses(from_folder)
    assert results["protocols"]["knn"].startswith("2 held-out images")
    with pytest.raises(UsageError, match="came from Python"):
        train(Recipe(resume_from_checkpoint=tmp_path / "b"))


CARD = """---
configs:
- {config_name: wrong, data_files: [{split: train, path: wrong.parquet}], default: true}
- {config_name: pets, data_files: [{split: unlabeled, path: a.parquet}, {split: valid, path: wrong.parquet}]}
---
"""


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_data_set_by_config_split_and_revision(streaming, hub, tmp_path):
    files = {"README.md": CARD.encode()}
    for name, rows in (("a.parquet", table()), ("wrong.parquet", table(OTHERS))):
        rows.to_parquet(content := io.BytesIO())
        files[name] = content.getvalue()
    hub.repositories["org/pets"] = Repository(files | {"a.parquet": files["wrong.parquet"]}, branches={"v1": files})
    settings = {"data.config": "pets", "data.split": "unlabeled", "data.revision": "v1", "data.streaming": streaming}
    done = run_python("-m", "hf_jepa", "train", *tiny_flags("org/pets", tmp_path / "run", settings))
    assert done.returncode == 0, done.stderr
    assert "2 held-out images against 6 training images" in done.stdout
    assert "datasets:\n- org/pets" in (tmp_path / "run/README.md").read_text()
    if not streaming:
        assert losses(tmp_path / "run") == losses(train_tiny(write_files(tmp_path / "data", FILES), tmp_path / "clean"))


def test_several_sources_are_joined(tmp_path):
    first, second = in_pieces(FILES, 2, 4)
    assert_clean(opened([write_files(tmp_path / "a", first), write_zip(tmp_path / "b.zip", second)]))


@pytest.mark.parametrize("streaming", [False, True])
def test_sources_are_mixed_by_weight(streaming, tmp_path):
    places = [write_files(tmp_path / "small", under("bird", {"0.png": b""})), write_tar(tmp_path / "a.tar", FILES)]
    labels = [item.label for item in fed(opened(places, weights=[3, 1], streaming=streaming), 3000)]
    assert [labels.count(label) for label in ("bird", "cat", "dog")] == [2250, 375, 375]
    assert len(set(labels[:50])) == 3


def test_a_holdout_is_seeded_and_never_trained_on(tmp_path):
    root = write_files(tmp_path, {f"{number}.png": b"" for number in range(100)})
    data = opened(root, holdout=0.2)
    assert (data.size, len(data.eval)) == (80, 20)
    assert not {item.id for item in fed(data, 200)} & set(ids(data.eval))
    assert ids(data.eval) == ids(opened(root, holdout=0.2).eval) != ids(opened(root, holdout=0.2, holdout_seed=1).eval)


@pytest.mark.parametrize("form", ["list", "metadata", "table"])
def test_a_holdout_keeps_groups_whole(form, tmp_path):
    files = {f"{number}.png": b"" for number in range(100)}
    listing = "file_name,Patient ID\n" + "".join(f"{name},p{number % 10}\n" for number, name in enumerate(files))
    place = write_files(tmp_path, files | {"metadata.csv": listing.encode()})
    if form == "table":
        table(files, patient_id=[number % 10 for number in range(100)]).save_to_disk(place := tmp_path / "rows")
    data = opened(place / "metadata.csv" if form == "list" else place, holdout=0.3, group_column="patient_id")
    patients = [{int(str(name).partition(".")[0]) % 10 for name in ids(images)} for images in (data.train, data.eval)]
    assert [len(group) for group in patients] == [7, 3] and not set.intersection(*patients)
