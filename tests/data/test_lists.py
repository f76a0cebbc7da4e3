import json

import pytest

from hf_jepa import UsageError
from tests.data.makers import FILES, OTHERS, assert_clean, opened, under, write_files


def rows(pattern, files=FILES):
    return "".join(
        pattern.format(path=f"été, 2026/{name}", label=name[:3], number=n) + "\n" for n, name in enumerate(files)
    )


CLEAN = "path,label\n" + rows('"{path}",{label}')
FORMS = {
    "clean.csv": CLEAN.encode(),
    "bom-crlf.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CLEAN.replace("\n", "\r").encode(),
    "excel.csv": CLEAN.encode("cp1252"),
    "unicode.txt": ("path\tlabel\n" + rows("{path}\t{label}")).encode("utf-16"),
    "semicolons.csv": ("File Name;Label\n" + rows("{path};{label}")).encode(),
    "declared.csv": ("sep=;\nPATH;CLASS\n" + rows("{path};{label}")).encode(),
    "titles-and-gaps.csv": ("My photos,,\n,,\n path , label ,\n" + rows(' "{path}" , {label} ,\n,,')).encode(),
    "backslashes.csv": CLEAN.replace("/", "\\").encode(),
    "decomposed.csv": CLEAN.replace("é", "e\u0301").encode(),
    "more-columns.csv": (",label,note,Foto\n" + rows('{number},{label},"a, b","{path}"')).encode(),
    "no-header.csv": rows('"{path}",{label}').encode(),
    "spaces.txt": rows("{path} {label}").encode(),
    "with-splits.csv": (
        "path,label,split\n" + rows('"{path}",{label},Train') + rows('"{path}",{label},val', OTHERS)
    ).encode(),
    "lines.jsonl": rows('{{"Image": "{path}", "label": "{label}"}}\n').encode("utf-8-sig"),
}


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, under("été, 2026", FILES | OTHERS))


@pytest.mark.parametrize("name", FORMS)
def test_a_list_reads_like_the_clean_one(name, root):
    assert_clean(opened(write_files(root, {name: FORMS[name]}) / name))


def test_a_bare_list_of_paths_with_commas(root):
    (root / "list.txt").write_text(rows("{path}"))
    assert opened(root / "list.txt").train.item(0).id == "été, 2026/cat/0.png"


def test_lists_named_for_splits_divide_their_folder(root):
    data = opened(
        write_files(root, {"train.csv": CLEAN.encode(), "test.csv": rows('"{path}",{label}', OTHERS).encode()})
    )
    assert_clean(data)
    assert len(data.eval) == 2


def test_metadata_labels_a_folder_and_drops_nothing(root):
    data = opened(write_files(root, {"metadata.csv": CLEAN.encode()}))
    assert (data.size, data.train.labels.names, sorted(data.train.labels.ids)[:3]) == (8, ["cat", "dog"], [-1, -1, 0])


def test_numbers_are_one_class_however_they_are_written(root):
    (root / "a.csv").write_text("path;label\na.png;2\nb.png;2.0\nc.png;2,00\nd.png;10\ne.png;\n;2\n")
    data = opened(root / "a.csv")
    assert (data.train.labels.names, data.train.labels.ids.tolist()) == (["2", "10"], [0, 0, 0, 1, -1])
    assert data.skipped == {"rows with no file": 1}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "path,label\na.png,cat\nb.png,dog,brown\n", "line 3: 3 cells under 2 headings"),
        ("a.csv", 'path,label\n"a.png,cat\nb.png,dog\n', "quotation marks"),
        ("a.csv", "path,label,label\na.png,cat,dog\n", "two columns named 'label'"),
        ("a.csv", "left,right\na.png,b.png\n", "--data.image_column"),
        ("a.csv", "path,label\n", "lists no files"),
        ("a.jsonl", json.dumps({"path": "a.png"}) + "\n{oops\n", "line 2: not valid JSON"),
    ],
)
def test_a_list_that_cannot_be_understood_names_the_cause(name, text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        opened(write_files(tmp_path, {name: text.encode()}) / name)
