import pytest

from hf_jepa import UsageError
from hf_jepa.common.text_files import decode_text
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.data.makers import opened

TEXTS = ["a.png,café", "a.png,Å\n", "ÄÖÜ.png;Öl\nß.png;süß\n", "a.png,“x” €5\n", "a.png,x\n" * 40_000 + "é.png,ñ\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:10])
def test_text_is_read_in_every_usual_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "a.csv", print) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_end_mark_of_dos_is_dropped(encoding):
    assert decode_text("a.png,café\x1a".encode(encoding), "a.csv", print) == "a.png,café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "a", "é"])
def test_the_shortest_files(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt", print) == text


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ("кошка", "собака")),
        ("cp932", ("良品", "不良")),
        ("gbk", ("合格", "缺陷")),
        ("cp949", ("정상", "불량")),
        ("cp1254", ("sağlam", "çatlak ışık")),  # noqa: RUF001
        ("cp1254", ("ağaç", "çiçek")),
        ("cp1252", ("défaut", "bon")),
        ("utf-8", ("猫", "é")),
    ],
)
def test_a_table_in_a_code_page_is_read_and_the_code_page_is_named(encoding, names, tmp_path):
    rows = "".join(f"photos/{row}.png,{names[row % 2]}\n" for row in range(20))
    (path := tmp_path / "labels.csv").write_bytes(f"file,label\n{rows}".encode(encoding))
    data = opened(path)
    assert data.train.class_names() == set(names)
    assert any("labels.csv is not UTF-8, and is read as" in note for note in data.notes) == (encoding != "utf-8")


def test_a_recipe_that_is_not_utf_8_is_pointed_out(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes("run_name: forêt\n".encode("cp1252"))
    with pytest.warns(match=r"mine\.yaml is not UTF-8"):
        assert read_recipe_file(path)["run_name"] == "forêt"


def test_a_file_that_is_no_text_is_refused_with_its_line():
    with pytest.raises(UsageError, match=r"a\.csv, line 2: the byte 0x89"):
        decode_text(b"a\n\x89" + bytes(range(8)) * 9, "a.csv", print)


@pytest.mark.parametrize("stray", [b"\xff", b"\xe9", b"\x81"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("label", ["forêt", "猫"])
def test_a_stray_byte_is_refused_with_its_file_and_line(label, encoding, stray, tmp_path):
    (path := tmp_path / "labels.csv").write_bytes(
        f"path,label\na.png,{label}\nb.png,x".encode(encoding) + stray + b"\n"
    )
    with pytest.raises(UsageError, match=rf"labels\.csv, line 3: the byte {stray[0]:#04x}"):
        opened(path)


def test_a_damaged_recipe_is_refused(tmp_path):
    (path := tmp_path / "mine.yaml").write_bytes("run_name: été\n".encode() + b"# \xff\n")
    with pytest.raises(UsageError, match=r"mine\.yaml, line 2"):
        read_recipe_file(path)
