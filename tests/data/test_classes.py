"""Labels that are no classes are refused, and unusual classes are not."""

import json

import datasets
import numpy as np
import pytest

from hf_jepa import UsageError, embed, evaluate
from hf_jepa.data.classes import class_names
from hf_jepa.data.opening import open_data
from hf_jepa.data.settings import DataSettings
from tests.data.makers import FILES, opened, write_files, write_tar
from tests.helpers import run_command, tiny_flags, write_pictures

IMAGE = FILES["cat/0.png"]
TAGS = ["Forest;road", "Forest", "road;water", "water"]
MEASURED = np.random.default_rng(0).normal(500, 100, 108)


def listed(root, labels, name="a.csv"):
    rows = "".join(f'{number}.png,"{label}"\n' for number, label in enumerate(labels))
    return write_files(root, {name: f"path,label\n{rows}".encode()}) / name


def in_folder(root, labels):
    return listed(write_pictures(root, [f"{n}.png" for n in range(len(labels))]), labels, "metadata.csv").parent


def in_shard(root, labels):
    samples = ({f"{n}.png": IMAGE, f"{n}.cls": label.encode()} for n, label in enumerate(labels))
    return write_tar(root / "a.tar", {name: content for sample in samples for name, content in sample.items()})


def in_parquet(root, labels):
    datasets.Dataset.from_dict({"image": [IMAGE] * len(labels), "label": labels}).to_parquet(root / "a.parquet")
    return root


FORMS = {
    "list": lambda root, labels, **given: opened(listed(root, labels), **given),
    "folder": lambda root, labels, **given: opened(in_folder(root, labels), **given),
    "shard": lambda root, labels, **given: opened(in_shard(root, labels), **given),
    "stream": lambda root, labels, **given: opened(in_shard(root, labels), streaming=True, **given),
    "parquet": lambda root, labels, **given: opened(in_parquet(root, labels), **given),
    "pairs": lambda _, labels, **given: opened("unused", [(IMAGE, label) for label in labels], **given),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("labels", "cause"),
    [(TAGS, "several labels, such as 'Forest;road'"), ([f"{value:.2f}" for value in MEASURED], "measurements: 108")],
    ids=["tags", "measurements"],
)
def test_they_are_refused_in_every_source_with_a_way_on(labels, cause, form, tmp_path):
    with pytest.raises(UsageError, match=f"{cause}.*--data.label_column off"):
        FORMS[form](tmp_path, labels)
    data = FORMS[form](tmp_path, labels, label_column="off")
    assert (len(data.train), data.train.labels) == (len(labels), None)


@pytest.mark.parametrize(
    "labels",
    [
        *([label.replace(";", separator) for label in TAGS] for separator in ("|", ", ", "+", " ")),
        [label.split(";") for label in TAGS],
        ["sea;sand", "water;urban", "rock"],
        [round(value) for value in MEASURED],
        [f"{value:.1f} kg".replace(".", ",") for value in MEASURED] + ["n/a"],
    ],
    ids=lambda labels: str(labels[0]),
)
def test_other_ways_to_write_them(labels, tmp_path):
    with pytest.raises(UsageError, match=r"several labels|measurements"):
        opened(listed(tmp_path, labels))


@pytest.mark.parametrize("name", ["a.csv", "metadata.csv"])
def test_a_row_for_each_label_is_several_labels_too(name, tmp_path):
    root = write_files(tmp_path, {"a.png": IMAGE, name: b"path,label\na.png,cat\na.png,dog\n"})
    with pytest.raises(UsageError, match="several labels, such as 'cat;dog'"):
        opened(root if name == "metadata.csv" else root / name)


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "dog", "bird, small"],
        ["crane", "crane, bird", "tench, Tinca tinca"],
        ["apple, healthy", "apple, scab", "grape, healthy", "grape, scab"],
        ["helmet", "no helmet", "vest", "no vest"],
        ["hot dog", "hot pot", "dog", "pot", "T-shirt/top"],
        ["3+3", "3+4", "4+3", "4+4"],
        ["WT/WT", "WT/KO", "KO/KO"],
        [f"C{number}.0" for number in range(30)],
        [1.5, 2, 2.5, 3, 3.5, 4] * 5,
        list(range(1000)),
        list(range(5000, 12000, 7)) * 2,
    ],
    ids=lambda labels: str(labels[-1]),
)
def test_unusual_classes_are_kept(labels, tmp_path):
    assert class_names(opened(listed(tmp_path, labels)).train) == set(map(str, labels))


def test_a_folder_for_each_case_is_no_measurement(tmp_path):
    assert opened(write_files(tmp_path, {f"{round(value)}/0.png": b"" for value in MEASURED})).size > 80


@pytest.mark.parametrize("slip", ["Red Fox", "red\xa0fox", "red fox.", "red fox\0", "\x1b[32mred fox\x1b[0m", "N/A"])
def test_classes_that_look_like_slips_are_pointed_out(slip, tmp_path):
    [note] = opened(listed(tmp_path, ["red fox", slip, "dog"])).notes
    assert repr(slip) in note


def test_each_command_does_what_it_can(finished_run, tmp_path):
    root = in_folder(tmp_path / "data", TAGS * 2)
    assert embed(finished_run, root).labels == TAGS * 2
    with pytest.raises(UsageError, match="several labels"):
        evaluate(finished_run, root, holdout=0.5)
    with pytest.raises(UsageError, match=r"another column with --data\.label_column\.$"):
        open_data(DataSettings(train=str(root)), supervised=True)
    assert run_command("train", *tiny_flags(root, tmp_path / "run", {"data.label_column": "off"})).returncode == 0
    assert "knn" not in json.loads((tmp_path / "run/results.json").read_text())


def test_a_stray_table_of_numbers_does_not_stop_pretraining(tmp_path):
    sizes = "".join(f"{number}.png {value:.2f}\n" for number, value in enumerate(MEASURED))
    data = opened(
        write_files(tmp_path, {f"{number}.png": IMAGE for number in range(108)} | {"sizes.txt": sizes.encode()})
    )
    assert (data.size, data.train.labels) == (108, None) and "sizes.txt are not used" in data.notes[0]


def test_with_labels_off_an_unrelated_metadata_file_is_only_noted(tmp_path):
    root = write_files(tmp_path, FILES | {"metadata.csv": b"camera,site\nA,north\n"})
    assert "metadata.csv is not used" in opened(root, label_column="off").notes[0]


def test_a_list_with_no_labels_takes_nothing_from_training(tmp_path):
    root = write_files(
        tmp_path, {f"pics/{number}.png": IMAGE for number in range(5)} | {"a.csv": b"path,defect\npics/0.png,dent\n"}
    )
    assert opened(root / "pics", eval=root / "a.csv").size == 5
