"""Labels and splits that exist are used, or the run says why not."""

import json

import datasets
import pytest

from hf_jepa import UsageError, embed, evaluate
from tests.data.makers import (
    FILES,
    LABELS,
    OTHERS,
    as_webdataset,
    assert_clean,
    fed,
    ids,
    opened,
    table,
    under,
    write_files,
    write_tar,
    write_zip,
)
from tests.helpers import run_command, tiny_flags, train_tiny, write_pictures

WRITERS = {"folder": write_files, "a.zip": write_zip, "a.tar": write_tar, "a.tar.gz": write_tar}
FLAT = {f"images/{name[4:]}": content for name, content in (FILES | OTHERS).items()}
ROWS = [(name[4], name[:3], "train" if name in FILES else "test") for name in FILES | OTHERS]


def csv(header, pattern="images/{0}.png,{1},{2}", rows=ROWS):
    return "\n".join([header, *(pattern.format(*row) for row in rows)]).encode()


def labels_of(images):
    return [images.label(row) for row in range(len(images))]


def notes_of(data):
    return " ".join(data.notes)


@pytest.fixture
def pics(tmp_path):
    return write_pictures(tmp_path / "pics", [f"{number}.png" for number in range(30)])


def write_labels(path, header="path,label", folder="pics/"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(csv(header, folder + "{0}.png,{1}", [(n, ("cat", "dog")[n % 2]) for n in range(12)]))
    return path


@pytest.mark.parametrize(
    ("place", "folder"), [("labels.csv", "pics/"), ("labels.csv", ""), ("pics/labels.csv", ""), ("far/labels.csv", "")]
)
def test_an_evaluation_list_labels_some_training_images(place, folder, pics, tmp_path):
    data = opened(pics, eval=write_labels(tmp_path / place, folder=folder))
    labelled = {item.id: item.label for item in data.train.items() if item.label}
    assert (data.size, data.eval, labelled) == (30, None, {f"{n}.png": ("cat", "dog")[n % 2] for n in range(12)})


def test_a_run_is_scored_on_the_labels_of_its_evaluation_list(pics, tmp_path):
    run = train_tiny(pics, tmp_path / "run", {"data.eval": write_labels(tmp_path / "labels.csv")})
    assert "knn" in json.loads((run / "results.json").read_text())


def test_an_unknown_column_is_named_and_can_then_be_chosen(pics, tmp_path):
    labels = write_labels(tmp_path / "labels.csv", "path,defect")
    plan = run_command("train", *tiny_flags(pics, tmp_path / "run", {"data.eval": labels}), "--dry_run").stdout
    assert "pass --data.label_column defect" in plan and "the data has no labels" not in plan
    assert opened(pics, eval=labels, label_column="defect").train.class_names() == {"cat", "dog"}
    with pytest.raises(UsageError, match="Did you mean defect"):
        opened(pics, eval=labels, label_column="defekt")
    with pytest.raises(UsageError, match="has no table or sidecars with 'defect'"):
        opened(pics, label_column="defect")


def test_eval_takes_a_column_that_only_its_test_list_has(finished_run, photos, tmp_path):
    (write_files(tmp_path, OTHERS) / "a.csv").write_text("path,kind\ncat/8.png,cat\ndog/9.png,dog\n")
    assert "knn" in evaluate(finished_run, photos, tmp_path / "a.csv", probes=["knn"], label_column="kind")


def test_labelled_evaluation_images_serve_as_their_own_neighbours(pics, tmp_path):
    data = opened(pics, eval=write_files(tmp_path / "other", FILES))
    assert (data.size, data.train.labels, len(data.eval.class_names())) == (30, None, 2)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", ["metadata.csv", "labels.csv", "annotations/truth.csv"])
@pytest.mark.parametrize(
    "cell",
    [
        "images/{0}.png",
        "{0}.png",
        "/old/disk/images/{0}.png",
        "C:\\shots\\{0}.png",
        "Images\\{0}.PNG",
        "{0}.jpg",
        "{0}",
    ],
)
def test_a_table_among_the_images_gives_labels_and_splits(cell, name, kind, tmp_path):
    data = opened(WRITERS[kind](tmp_path / kind, FLAT | {name: csv("file_name,label,split", cell + ",{1},{2}")}))
    assert_clean(data)
    assert labels_of(data.eval) == ["cat", "dog"]


@pytest.mark.parametrize("kind", WRITERS)
def test_metadata_that_matches_nothing_is_refused(kind, tmp_path):
    files = FLAT | {"metadata.csv": csv("file_name,label,split", "x1{0}.png,{1},{2}")}
    with pytest.raises(UsageError, match=r"metadata.csv names none of the images: it has 'x10.png'.*'images/0.png'"):
        opened(WRITERS[kind](tmp_path / kind, files))


def test_a_name_that_fits_two_files_is_refused_unless_its_row_tells_which(tmp_path):
    root = write_pictures(tmp_path, ["cat/0.png", "dog/0.png"])
    (root / "metadata.csv").write_text("file_name,label\n0.png,x\n")
    with pytest.raises(UsageError, match=r"0.png could be cat/0.png or dog/0.png"):
        opened(root)
    (root / "metadata.csv").write_text("file_name,label,split\n0.png,cat,train\n0.png,dog,test\n")
    assert ids(opened(root).eval) == ["dog/0.png"]


def test_a_no_break_space_in_a_name(tmp_path):
    (write_pictures(tmp_path, ["a b.png"]) / "metadata.csv").write_bytes("path,label\na\xa0b.png,cat\n".encode())
    assert labels_of(opened(tmp_path).train) == ["cat"]


def test_the_row_of_a_missing_file_does_not_go_to_a_namesake(tmp_path):
    root = write_pictures(tmp_path, ["train/a/0.png", "train/a/1.png", "test/2.png"])
    (root / "train/metadata.csv").write_text("file_name,label\na/0.png,cat\ngone/1.png,dog\n2.png,dog\na/0.jpg,dog\n")
    data = opened(root)
    assert (labels_of(data.train), labels_of(data.eval)) == (["cat", None], [None])
    assert data.skipped == {"rows of train/metadata.csv that match no file": 3}


def test_class_folders_come_before_a_table_unless_its_column_is_named(tmp_path):
    root = write_files(tmp_path, FILES | {"labels.csv": csv("path,label", "{1}/{0}.png,big {1}", ROWS[:6])})
    assert_clean(data := opened(root))
    assert "labels.csv are not used" in notes_of(data) and "--data.label_column label" in notes_of(data)
    assert opened(root, label_column="label").train.class_names() == {"big cat", "big dog"}


def test_a_competition_with_ids_and_a_form_for_predictions(tmp_path):
    files = {f"{split}/{n}.png": FLAT[f"images/{n}.png"] for n, _, split in ROWS}
    files |= {
        "train_labels.csv": csv("id,label", "{0},{1}", ROWS[:6]),
        "form.csv": csv("id,label", "{0},cat", ROWS[6:]),
    }
    assert_clean(data := opened(write_files(tmp_path, files)))
    assert data.eval.labels is None and "form.csv are not used" in notes_of(data)


def test_a_table_of_class_numbers_labels_no_image(tmp_path):
    data = opened(write_files(tmp_path, FLAT | {"classes.csv": b"id,label\n0,cat\n1,dog\n"}))
    assert "cat" not in data.train.class_names() and "classes.csv is not used" in notes_of(data)


def test_tables_that_disagree_are_both_named(tmp_path):
    tables = {"a.csv": csv("path,label", "{0}.png,{1}"), "b.csv": csv("path,label", "{0}.png,{2}")}
    notes = notes_of(opened(write_files(tmp_path, FLAT | tables)))
    assert "a.csv are not used" in notes and "b.csv are not used" in notes


@pytest.mark.parametrize("kind", ["folder", "a.zip"])
@pytest.mark.parametrize(
    "names",
    [
        ["annotations/instances.json"],
        ["Annotations/0.xml", "Annotations/1.xml"],
        ["labels/0.txt", "labels/1.txt"],
        ["images/0.json", "images/1.json"],
        ["labels.xlsx"],
        ["labels.csv"],
    ],
    ids=lambda names: names[0],
)
def test_annotations_that_are_not_read_are_named(names, kind, tmp_path):
    data = opened(WRITERS[kind](tmp_path / kind, FLAT | dict.fromkeys(names, b"Car 0.0 0 1.5 10 20 30 40")))
    assert data.size == 8 and names[0] in notes_of(data) and "not used" in notes_of(data).lower()


def test_commands_name_them_too(finished_run, tmp_path, capsys):
    embed(finished_run, write_files(tmp_path, FLAT | {"instances.json": b"{}"}))
    assert "Note: Not used: instances.json" in capsys.readouterr().out


def test_the_plan_counts_what_the_evaluation_data_skips(photos, tmp_path):
    data = opened(photos, eval=write_files(tmp_path, FILES | {"a.mp4": b""}))
    assert data.notes[-1] == f"Skipped in {tmp_path}: videos: 1" and "--data.media video" in data.notes[0]


def test_a_table_next_to_an_unlabelled_folder_is_pointed_out(pics, tmp_path):
    labels = write_labels(tmp_path / "labels.csv")
    assert f"{labels} is not used, because it lies outside" in notes_of(opened(pics))
    assert "is not used" not in notes_of(opened(pics, eval=labels))


def test_a_deeper_list_of_stems_holds_its_images_out(tmp_path):
    assert ids(opened(write_files(tmp_path, FLAT | {"sets/main/val.txt": b"8\n"})).eval) == ["images/8.png"]


def test_an_evaluation_list_with_splits_of_its_own(tmp_path):
    write_files(tmp_path, FLAT | {"a.csv": csv("path,label,split", rows=ROWS[:7])})
    data = opened(tmp_path / "images", eval=tmp_path / "a.csv")
    assert (labels_of(data.train), labels_of(data.eval)) == ([*LABELS, None], ["cat"])


def test_a_readme_is_no_label_table(tmp_path):
    assert not opened(write_files(tmp_path, FILES | {"README.txt": b"Some pets.\nOf mine."})).notes


def test_a_table_beside_an_archive_is_named_and_can_score_it(tmp_path):
    write_zip(tmp_path / "pics.zip", FLAT)
    (labels := tmp_path / "labels.csv").write_bytes(csv("path,label", "{0}.png,{1}"))
    assert "labels.csv is not used" in notes_of(opened(tmp_path))
    assert labels_of(opened(tmp_path / "pics.zip", eval=labels).train) == [*LABELS, "cat", "dog"]


def test_a_streamed_tar_warns_of_its_table(tmp_path):
    with pytest.warns(UserWarning, match=r"\.csv files in a streamed tar are not used"):
        opened(write_tar(tmp_path / "a.tar", {"metadata.csv": csv("file_name,label,split")} | FLAT), streaming=True)


@pytest.mark.parametrize("cell", ["{0}.png", "IMAGES/{0}.PNG", "/old/disk/images/{0}.png", "{0}"])
def test_a_list_finds_files_that_it_spells_otherwise(cell, tmp_path):
    assert_clean(opened(write_files(tmp_path, FLAT | {"a.csv": csv("path,label,split", cell + ",{1},{2}")}) / "a.csv"))


def test_split_lists_with_bare_names_skip_nothing(tmp_path):
    lists = {"train.csv": ROWS[:6], "test.csv": ROWS[6:]}
    files = {name: csv("path,label", "{0}.png,{1}", rows) for name, rows in lists.items()}
    assert_clean(data := opened(write_files(tmp_path, FLAT | files)))
    assert not data.skipped


@pytest.mark.parametrize("column", ["split", "Subset"])
@pytest.mark.parametrize("form", ["a.csv", "metadata.csv", "a.parquet", "stream", "class labels", "dictionaries"])
def test_marks_around_a_split_do_not_make_another(form, column, tmp_path):
    cells = ["train", "train.", " Train ", "'train'", "TRAINING", "\uff54rain", "test.", " Test"]
    if form.endswith(".csv"):
        rows = [(*row[:2], cell) for row, cell in zip(ROWS, cells, strict=True)]
        root = write_files(tmp_path, FLAT | {form: csv(f"path,label,{column}", rows=rows)})
        data = opened(root if form == "metadata.csv" else root / form)
    elif form == "dictionaries":
        entries = zip(FLAT.values(), ROWS, cells, strict=True)
        data = opened("unused", [{"image": image, "label": row[1], column: cell} for image, row, cell in entries])
    else:
        rows = table(FILES | OTHERS, **{column: cells})
        (rows.class_encode_column(column) if form == "class labels" else rows).to_parquet(tmp_path / "a.parquet")
        data = opened(tmp_path, streaming=form == "stream")
    assert_clean(data)
    assert "left out of the stream" in notes_of(data) if form == "stream" else len(data.eval) == 2


def test_a_split_of_another_name_is_pointed_out(tmp_path):
    root = write_files(tmp_path, FLAT | {"a.csv": csv("path,label,split").replace(b"train", b"trian", 1)})
    assert "'trian' are not train, validation or test" in notes_of(opened(root / "a.csv"))


@pytest.mark.filterwarnings("ignore:.*streamed tar")
@pytest.mark.parametrize("streaming", [False, True])
def test_a_split_in_the_sidecars_of_a_shard(streaming, tmp_path):
    members = as_webdataset(FILES | OTHERS) | {f"{n}.json": json.dumps({"split": s}).encode() for n, _, s in ROWS}
    assert_clean(opened(write_tar(tmp_path / "a.tar", dict(sorted(members.items()))), streaming=streaming))


def test_the_unused_columns_of_a_data_set_are_named():
    rows = table(defect=LABELS, boxes=[[1, 2]] * 6).remove_columns("kind")
    notes = notes_of(opened("unused", rows))
    assert "--data.label_column defect" in notes and "not used: boxes" in notes


def test_a_folder_and_a_list_of_some_of_its_files(pics, tmp_path):
    sources = [pics, write_labels(tmp_path / "labels.csv")]
    for data in (opened(sources), opened(sources[::-1]), opened(sources, weights=[1, 3])):
        assert (data.size, data.skipped) == (30, {"files that are given twice": 12})
        assert labels_of(data.train).count("cat") == 6
    assert len({item.fetch() for item in fed(opened(sources), 30)}) == 30


def test_a_bare_list_keeps_the_classes_of_its_folder(tmp_path):
    (tmp_path / "some.txt").write_text("pets/cat/0.png\npets/dog/3.png\n")
    assert_clean(opened([write_files(tmp_path / "pets", FILES), tmp_path / "some.txt"]))


def test_two_lists_or_nested_folders_that_overlap(tmp_path):
    root = write_files(tmp_path / "pets", FILES)
    for name, rows in {"a.csv": ROWS[:4], "b.csv": ROWS[2:6]}.items():
        (tmp_path / name).write_bytes(csv("path,label", "pets/{1}/{0}.png,{1}", rows))
    (tmp_path / "link").symlink_to(root)
    for places in ([tmp_path / "a.csv", tmp_path / "b.csv"], [root, root / "cat"], [root, tmp_path / "link"]):
        assert_clean(opened(places))


@pytest.mark.parametrize("form", ["evaluation list", "split lists"])
def test_held_out_files_are_not_trained_on(form, tmp_path):
    write_files(tmp_path, under("pets", FILES | OTHERS))
    for name, rows in {"train.csv": ROWS, "test.csv": ROWS[6:]}.items():
        (tmp_path / name).write_bytes(csv("path,label", "pets/{1}/{0}.png,{1}", rows))
    data = opened(tmp_path) if form == "split lists" else opened(tmp_path / "pets", eval=tmp_path / "test.csv")
    assert_clean(data)
    assert (len(data.eval), data.skipped) == (2, {"files that are also held out": 2})


def test_scoring_on_the_training_folder_is_pointed_out(photos):
    data = opened(photos, eval=photos)
    assert data.size == 20 and "20 files are both trained on and held out" in notes_of(data)


def test_a_streamed_array_keeps_its_dtype():
    for feature in (
        datasets.Array3D((2, 2, 3), "uint8"),
        datasets.List(datasets.List(datasets.List(datasets.Value("uint8")))),
    ):
        rows = datasets.Dataset.from_dict({"image": [[[[200] * 3] * 2] * 2]}, datasets.Features(image=feature))
        assert opened("unused", rows.to_iterable_dataset()).train.item(0).fetch().dtype == "uint8"


def test_a_run_is_scored_on_labelled_images_that_it_does_not_train_on(pics, photos, tmp_path):
    assert "knn" in json.loads((train_tiny(pics, tmp_path / "run", {"data.eval": photos}) / "results.json").read_text())


def test_eval_does_not_fit_to_its_test_files(finished_run, photos, tmp_path):
    (tmp_path / "a.csv").write_text(f"path,label\n{photos}/cat/0.png,cat\n{photos}/dog/0.png,dog\n")
    assert evaluate(finished_run, photos, tmp_path / "a.csv", probes=["knn"])["train_images"] == 18
