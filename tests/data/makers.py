"""Six labelled pictures, kept in many ways, and what reading them should give."""

import io
import itertools
import tarfile
import zipfile

import datasets
import numpy as np

from hf_jepa.data.opening import open_data
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from tests.helpers import picture


def encoded(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


LABELS = ["cat"] * 3 + ["dog"] * 3
FILES = {f"{label}/{number}.png": encoded(picture(number)) for number, label in enumerate(LABELS)}
CLEAN = sorted((label, np.array(picture(number)).tobytes()) for number, label in enumerate(LABELS))
OTHERS = {"cat/8.png": encoded(picture(8)), "dog/9.png": encoded(picture(9))}


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def as_webdataset(files):
    members = {}
    for name, content in files.items():
        label, _, file = name.partition("/")
        members |= {file: content, file.replace(".png", ".cls"): f"{label}\n".encode()}
    return members


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def table(files=FILES, **more_columns):
    columns = {"photo": [{"bytes": content, "path": None} for content in files.values()]}
    columns |= {"kind": [int(name.startswith("dog")) for name in files], **more_columns}
    rows = datasets.Dataset.from_dict(columns).cast_column("photo", datasets.Image())
    return rows.cast_column("kind", datasets.ClassLabel(names=["cat", "dog"]))


def opened(location, dataset=None, **settings):
    return open_data(DataSettings(train=location, **settings), dataset)


def fed(data, count, first=0, seed=0):
    return [next(data.sampler.items_at(position, seed)) for position in range(first, first + count)]


def contents(items):
    reader = ImageReader(DataSettings())
    return sorted((item.label, reader.read(item).permute(1, 2, 0).numpy().tobytes()) for item in items)


def assert_clean(data):
    """Each of two epochs is the six pictures with their labels."""
    assert data.size in (6, None)
    assert contents(fed(data, 6)) == contents(fed(data, 6, first=6)) == CLEAN


def ids(images):
    return [item.id for item in images.items()]


def in_pieces(files, *sizes):
    entries = iter(files.items())
    return [dict(itertools.islice(entries, size)) for size in sizes]
