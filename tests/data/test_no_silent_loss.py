"""Images are neither lost nor moved into training without a word."""

import http.server
import threading
from contextlib import contextmanager

import pytest

from hf_jepa import UsageError
from hf_jepa.data import streams
from tests.data.makers import FILES, OTHERS, assert_clean, fed, in_pieces, opened, table, under, write_files, write_tar
from tests.helpers import picture, train_tiny

SPLIT_OF = dict.fromkeys(FILES, "train") | dict.fromkeys(OTHERS, "test")


@contextmanager
def serving(root, cuts):
    """A file server that drops its next connections after `cuts` bytes, or not for None."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            content = (root / self.path[1:]).read_bytes()
            self.send_response(200)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[: cuts.pop() if cuts else None])

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("into_the_fourth", [0, 100, 700])
def test_a_dropped_connection_is_opened_again(into_the_fourth, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "RETRY_SECONDS", (0,))
    content, cuts = write_tar(tmp_path / "a.tar", FILES).read_bytes(), []
    with serving(tmp_path, cuts) as url:
        data = opened(f"{url}/a.tar")
        cuts.append(content.index(b"dog/3.png") + into_the_fourth)
        assert_clean(data)
    assert not cuts


def test_shards_at_urls_keep_their_folders(tmp_path):
    for folder, files in zip(("train/a", "train/b", "test"), [*in_pieces(FILES, 3, 3), OTHERS], strict=True):
        (tmp_path / folder).mkdir(parents=True)
        write_tar(tmp_path / folder / "0.tar", files)
    with serving(tmp_path, []) as url:
        assert_clean(opened(url + "/{train/a,train/b,test}/0.tar"))


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (lambda content, at: content[:at] + b"X" + content[at + 1 :], 5),
        (lambda content, at: content[: at + 100], 3),
        (lambda content, at: content[:at], 3),
    ],
)
def test_a_damaged_tar_is_named(damage, left, tmp_path):
    content = write_tar(path := tmp_path / "a.tar", FILES).read_bytes()
    path.write_bytes(damage(content, content.index(b"dog/3.png")))
    assert (opened(path).size, opened(path).skipped["damaged parts of a.tar"]) == (left, 1)
    assert [item.id for item in fed(opened(path, streaming=True), left + 1)].count("a.tar") == 1


@pytest.mark.parametrize("streaming", [False, True])
def test_joined_tars_are_read_through(streaming, tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(b"".join(write_tar(path, files).read_bytes() for files in in_pieces(FILES, 2, 4)))
    assert_clean(data := opened(path, streaming=streaming))
    assert not data.skipped


def test_an_unrelated_archive_does_not_switch_splits_off(tmp_path):
    for name, files in {"pets-train-0": FILES, "pets-test-0": OTHERS, "notes": {"a.txt": b""}}.items():
        write_tar(tmp_path / f"{name}.tar", files)
    assert_clean(opened(tmp_path))


@pytest.mark.parametrize(
    "listing",
    [
        {"metadata.csv": "file_name,split\n" + "".join(f"{name},{split}\n" for name, split in SPLIT_OF.items())},
        {"test.csv": "\n".join(OTHERS)},
    ],
    ids=list,
)
def test_a_list_can_take_images_of_a_folder_out_of_training(listing, tmp_path):
    data = opened(write_files(tmp_path, FILES | OTHERS | {name: text.encode() for name, text in listing.items()}))
    assert_clean(data)
    assert len(data.eval) == 2


@pytest.mark.parametrize("streaming", [False, True])
def test_a_split_column_in_parquet(streaming, tmp_path):
    table(FILES | OTHERS, split=list(SPLIT_OF.values())).to_parquet(tmp_path / "all.parquet")
    assert_clean(opened(tmp_path, streaming=streaming))


def test_splits_that_were_saved_apart(tmp_path):
    table().save_to_disk(tmp_path / "train")
    table(OTHERS).save_to_disk(tmp_path / "test")
    assert_clean(opened(tmp_path))


def test_split_folders_that_the_shell_has_listed(tmp_path):
    assert_clean(opened(sorted(write_files(tmp_path, under("train", FILES) | under("test", OTHERS)).iterdir())))


def test_evaluation_images_inside_the_training_folder_are_refused(tmp_path):
    with pytest.raises(UsageError, match="would be trained on"):
        opened(write_files(tmp_path, FILES | under("kept", OTHERS)), eval=tmp_path / "kept")


def test_the_plan_warns_of_a_folder_that_sounds_held_out(tmp_path, capsys):
    train_tiny(write_files(tmp_path / "data", FILES | under("final test shots", OTHERS)), tmp_path / "run")
    assert "the images in final test shots are trained on" in capsys.readouterr().out


def test_a_broken_item_of_a_torch_data_set_is_only_unreadable():
    class Flaky(list):
        def __getitem__(self, index):
            if index == 0:
                raise OSError("gone")
            return super().__getitem__(index)

    assert opened("unused", Flaky((picture(n), n % 2) for n in range(4))).train.labels.ids.tolist() == [-1, 1, 0, 1]
