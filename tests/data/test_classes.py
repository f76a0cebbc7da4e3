"""Telling classes, tags and numbers apart, and reading each as people write them."""

import json

import datasets
import numpy as np
import pytest

from hf_jepa import UsageError, embed, evaluate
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


def read(data):
    return [json.loads(label) if (label := data.train.label(row)) else None for row in range(len(data.train))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("labels", "label_type", "expected"),
    [
        (TAGS, "multilabel", [label.split(";") for label in TAGS]),
        ([f"{value:.2f}" for value in MEASURED], "regression", MEASURED.round(2).tolist()),
    ],
    ids=["tags", "measurements"],
)
def test_tags_and_numbers_are_read_from_every_source(labels, label_type, expected, form, tmp_path):
    data = FORMS[form](tmp_path, labels)
    assert (data.targets.label_type, sorted(read(data))) == (label_type, sorted(expected))
    data = FORMS[form](tmp_path, labels, label_column="off")
    assert (len(data.train), data.train.labels) == (len(labels), None)


@pytest.mark.parametrize("written", [*(separator.join for separator in ("|", ", ", " ; ")), str, json.dumps])
def test_other_ways_to_write_tags(written, tmp_path):
    sets = [label.split(";") for label in TAGS]
    assert read(opened(listed(tmp_path, [written(tags).replace('"', '""') for tags in sets]))) == sets


@pytest.mark.parametrize(
    ("labels", "label_type", "first"),
    [
        *(([label.replace(";", separator) for label in TAGS], "multilabel", ["Forest", "road"]) for separator in "+ "),
        ([round(value) for value in MEASURED], "regression", round(MEASURED[0])),
        (["1,2", "2", "1", "2,1"], "regression", 1.2),
    ],
)
def test_labels_that_could_mean_either_get_a_question(labels, label_type, first, tmp_path):
    with pytest.raises(UsageError, match=f"Say which: --data.label_type [a-z ]*{label_type}.*label_column off"):
        opened(listed(tmp_path, labels))
    assert read(opened(listed(tmp_path, labels), label_type=label_type))[0] == first
    assert opened(listed(tmp_path, labels), label_type="multiclass").train.class_names() == set(map(str, labels))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,5 kg", "2,25 kg", "n/a", "1.234,5 kg", "3"], [1.5, 2.25, None, 1234.5, 3]),
        (["$1,234.50", "$12", "$.5"], [1234.5, 12, 0.5]),
        (["-1", "\N{MINUS SIGN}2.5", "1e-3", "1 000", "1.234"], [-1, -2.5, 0.001, 1000, 1.234]),
    ],
)
def test_other_ways_to_write_numbers(cells, numbers, tmp_path):
    assert read(opened(listed(tmp_path, cells), label_type="regression")) == numbers


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1 kg", "300 g"], "one unit"),
        (["1,234", "5"], "thousands or decimals"),
        (["1", "heavy"], "'heavy' is no"),
        (["1", "4.5-"], "is no usable"),
    ],
)
def test_numbers_that_cannot_be_trusted_are_refused(cells, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        opened(listed(tmp_path, cells), label_type="regression")


@pytest.mark.parametrize("name", ["a.csv", "metadata.csv"])
def test_a_row_for_each_label_is_tags_unless_it_may_be_a_slip(name, tmp_path):
    root = write_files(tmp_path, {"a.png": IMAGE, name: b"path,label\na.png,cat\na.png,sea lion\n"})
    place = root if name == "metadata.csv" else root / name
    with pytest.raises(UsageError, match=r"several labels, such as 'cat;sea lion'\. If that is a slip"):
        opened(place)
    assert read(opened(place, label_type="multilabel")) == [["cat", "sea lion"]]
    with pytest.raises(UsageError, match="several labels"):
        opened(place, label_type="multiclass")


def test_a_column_for_each_tag(tmp_path):
    table = write_files(
        tmp_path, {"a.csv": b"path,dent,rust,lot\na.png,1,0,7\nb.png,0,0,7\nc.png,TRUE,x,7\nd.png,,,7\n"}
    )
    assert read(opened(table / "a.csv", label_column="dent, rust")) == [["dent"], [], ["dent", "rust"], None]
    with pytest.raises(UsageError, match="The column lot holds '7'"):
        opened(table / "a.csv", label_column="dent,lot")


@pytest.mark.parametrize(
    ("cells", "feature", "expected"),
    [
        ([[0, 1], [1], []], datasets.List(datasets.ClassLabel(names=["b", "a"])), [["a", "b"], ["a"], []]),
        ([[0, 1, 1], [1, 0, 0], [0, 0, 0]], datasets.List(datasets.Value("float32")), [["1", "2"], ["0"], []]),
        ([["x", "y"], ["y"], ["x"]], datasets.List(datasets.Value("string")), [["x", "y"], ["y"], ["x"]]),
    ],
)
def test_lists_in_a_data_set_are_tags_where_labels_are_needed(cells, feature, expected):
    dataset = datasets.Dataset.from_dict({"image": [IMAGE] * 3, "labels": cells}).cast_column("labels", feature)
    assert opened("unused", dataset).train.labels is None
    assert read(open_data(DataSettings(holdout=0), dataset, supervised=True)) == expected


def test_several_measurements_are_not_taken_for_tags(tmp_path):
    with pytest.raises(UsageError, match="one number for each"):
        opened(listed(tmp_path, ["[0.31, 0.72]", "[0.5, 0.1]"]))


def test_a_table_of_some_of_the_numbers_is_held_out(tmp_path):
    data = opened(listed(tmp_path, MEASURED), eval=str(listed(tmp_path, MEASURED[:20], "b.csv")))
    assert (len(data.train), len(data.eval)) == (88, 20)


def test_a_test_set_may_have_one_sample_of_each_numbered_class(finished_run, tmp_path):
    classes = range(1001, 1031)
    train = write_pictures(tmp_path / "train", [f"{name}/0.png" for name in classes])
    test = listed(write_pictures(tmp_path / "test", [f"{n}.png" for n in range(30)]), classes)
    assert evaluate(finished_run, train, test, probes=["knn"])["knn"] == 1


def test_minus_one_is_a_number_among_measurements():
    numbers = [-1.0, *MEASURED.tolist()]
    assert read(opened("unused", datasets.Dataset.from_dict({"image": [IMAGE] * 109, "label": numbers}))) == numbers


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
    assert opened(listed(tmp_path, labels)).train.class_names() == set(map(str, labels))


def test_a_folder_for_each_case_is_no_measurement(tmp_path):
    assert opened(write_files(tmp_path, {f"{round(value)}/0.png": b"" for value in MEASURED})).size > 80


@pytest.mark.parametrize("slip", ["Red Fox", "red\xa0fox", "red fox.", "red fox\0", "\x1b[32mred fox\x1b[0m", "N/A"])
def test_classes_that_look_like_slips_are_pointed_out(slip, tmp_path):
    [note] = opened(listed(tmp_path, ["red fox", slip, "dog"])).notes
    assert repr(slip) in note


def test_each_command_does_what_it_can(finished_run, tmp_path):
    root = in_folder(tmp_path / "data", TAGS * 2)
    assert embed(finished_run, root).labels == TAGS * 2
    assert evaluate(finished_run, root, holdout=0.5)["metric"] == "mean_average_precision"
    with pytest.raises(UsageError, match="attentive probe predicts only classes"):
        evaluate(finished_run, root, holdout=0.5, probes=["attentive"])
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


def test_numbers_that_are_kept_as_classes_are_pointed_out(tmp_path):
    [note] = opened(listed(tmp_path, ["1.5", "2.5", "\N{MINUS SIGN}3.5", "(4.5)"])).notes
    assert "--data.label_type regression" in note
