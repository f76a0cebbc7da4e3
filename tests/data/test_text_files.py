import pytest

from hf_jepa import UsageError
from hf_jepa.common.text_files import decode_text
from hf_jepa.recipe.yaml_file import read_recipe_file
from tests.data.makers import opened

TEXTS = ["a.png,café", "a.png,Å\n", "ÄÖÜ.png;Öl\nß.png;süß\n", "a.png,“x” €5\n", "a.png,x\n" * 40_000 + "é.png,ñ\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", TEXTS, ids=lambda text: text[:10])
def test_text_is_read_in_every_usual_encoding(text, encoding):
    assert decode_text(text.encode(encoding), "a.csv") == text
    assert decode_text(f"{text}\x1a".encode(encoding), "a.csv") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "a", "é"])
def test_the_shortest_files(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text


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
