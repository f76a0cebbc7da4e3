import gc
import os
import tempfile

from tests.hub_stand_in import TOKEN, HubStandIn

# Before any Hugging Face library reads them: no network, no token and none of the user's caches or configs.
_HOME = tempfile.TemporaryDirectory(prefix="hf-jepa-tests-")
for _name in [name for name in os.environ if name.startswith(("HF_", "ACCELERATE_"))]:
    del os.environ[_name]
os.environ.update(HF_HOME=_HOME.name, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
_HUB = HubStandIn()
os.environ.update(HF_ENDPOINT=_HUB.url, HF_HUB_DISABLE_XET="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from tests.backbones.makers import save_parent  # noqa: E402
from tests.data.video.makers import moving_noise, write_video  # noqa: E402
from tests.helpers import TINY_SLOTS, train_tiny, write_pictures  # noqa: E402
from tests.objectives.contrastive.makers import caption_rows, save_text_model, write_table  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


_truncated_normal = torch.nn.init._no_grad_trunc_normal_


@torch.no_grad()
def _as_in_later_torch(tensor, mean, std, a, b, generator=None):
    if min(mean - a, b - mean) < 6 * std:
        return _truncated_normal(tensor, mean, std, a, b, generator)
    return tensor.normal_(mean, std, generator=generator)  # No draw reaches the bounds.


if torch.__version__ < "2.14":  # It draws otherwise, so a seed would give the stock models other weights.
    torch.nn.init._no_grad_trunc_normal_ = _as_in_later_torch


def pytest_collection_finish():
    gc.freeze()  # Spares each collection a walk through all that was imported.


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    names = [f"{label}/{number}.png" for label in ("cat", "dog") for number in range(10)]
    return write_pictures(tmp_path_factory.mktemp("photos"), names)


@pytest.fixture(scope="session")
def finished_run(photos, tmp_path_factory):
    return train_tiny(photos, tmp_path_factory.mktemp("finished") / "run")


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for number in range(20):
        label, speed = (("left", -1), ("right", 1))[number % 2]
        write_video(root / label / f"{number}.mp4", moving_noise(number, speed), rate=10)
    return root


@pytest.fixture(scope="session")
def video_run(videos, tmp_path_factory):
    settings = {"objective.name": "vjepa", "model.num_frames": 4, "data.frame_rate": 5, "learning_rate": 0.05}
    return train_tiny(videos, tmp_path_factory.mktemp("finished") / "video", settings)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text_model"))


@pytest.fixture(scope="session")
def captioned_videos(videos, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("captions") / "clips.csv", caption_rows(videos))


@pytest.fixture(scope="session")
def slots_run(photos, finished_run, tmp_path_factory):
    return train_tiny(
        photos,
        tmp_path_factory.mktemp("finished") / "slots",
        TINY_SLOTS | {"model.init_from": finished_run, "learning_rate": 0.3},
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty stand-in, with this process and its children logged in to it."""
    with _HUB.emptied():
        for name, value in {"HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf-home")}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield _HUB


@pytest.fixture(scope="session")
def video_parent(tmp_path_factory):
    save_parent(folder := tmp_path_factory.mktemp("video_parent"), "vjepa2")
    return folder


@pytest.fixture(scope="session")
def image_parent(tmp_path_factory):
    save_parent(folder := tmp_path_factory.mktemp("image_parent"), "dinov2")
    return folder
