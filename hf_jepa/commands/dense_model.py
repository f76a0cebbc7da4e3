"""What `anomalies` and `segment` share: an encoder that may come with a fitted head, and a picture for each image."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from PIL import Image
from torch import Tensor

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.settings import DataSettings
from ..data.table import Item
from ..data.whole_view import WholeView
from ..evaluation.dense.views import DenseClipSubject, DenseSubject, Resolution
from ..hub.files import CONFIG_FILE
from ..pretrained.encoder import Encoder
from ..pretrained.feature_spec import FeatureSpec
from ..pretrained.saved_head import SavedHead
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .frozen_model import read_like
from .shared import data_settings, start


@dataclass
class DenseModel:
    """A saved encoder whose patch features a command uses. It has a `head` unless one is to be fitted."""

    command: Any
    saved: SavedModel
    head: SavedHead | None
    settings: DataSettings
    image_size: int | None
    views: VideoViews
    device: torch.device
    workers: int
    bf16: bool | None

    @classmethod
    def find(
        cls,
        command: str,
        model: Place,
        fits_anew: bool,
        image_size: int | None,
        bf16: bool | None,
        data_options: dict[str, Any],
        flags: tuple[str, ...],
    ) -> "DenseModel":
        data_settings(data_options, flags)  # A mistake in them shows before any download.
        device, workers = start(None, None)
        saved, views = SavedModel.find(model), VideoViews()
        if head := None if fits_anew else SavedHead.of_command(saved, command):
            if image_size:
                raise UsageError(f"{saved.name} has the resolution that it was fitted at. Leave --image_size out.")
            data_options, views = read_like(head.spec, saved, data_options, views)
            image_size = head.values["image_size"]
        settings = data_settings(data_options, flags)
        saved.expect_its_data(settings)
        return cls(command, saved, head, settings, image_size, views, device, workers, bf16)

    @cached_property
    def encoder(self) -> Encoder:
        """Ask for it once the data is open, which tells images from videos."""
        encoder = self.saved.load_encoder(self.settings, self.device, self.image_size, self.views, self.bf16)
        if self.head:
            self.head.check_encoder(encoder, self.saved.name)
        return encoder

    def subject(
        self, view: Resolution | WholeView, encoder: Encoder | None = None, name: str = "encoder"
    ) -> DenseSubject:
        """The patch features of the model's encoder, or of another that takes the same images."""
        encoder = encoder or self.encoder
        if isinstance(encoder, VideoEncoder):
            return DenseClipSubject.of_video(encoder, name, view)
        return DenseSubject.of_encoder(encoder, name, encoder.prepare.reader.settings, view)

    def fitted_subject(self) -> DenseSubject:
        assert self.head
        return self.subject(self.head.view)

    def save(
        self,
        outputs: Outputs,
        folder: Path,
        view: WholeView,
        values: dict[str, Any],
        tensors: dict[str, Tensor],
        description: str,
    ) -> None:
        spec, values = FeatureSpec.of(self.encoder, "dense"), values | {"image_size": self.image_size}
        head = SavedHead(self.command, spec, view, values, tensors)
        if PartialState().is_main_process:
            with outputs.writing_into(folder, last=CONFIG_FILE) as staging:
                head.write(staging, self.saved, description)
        say(f"Saved it in {folder}. Give that as the model from now on.")


class PictureFolder:
    """Gets a PNG file for each image, under the image's own path with .png added."""

    def __init__(self, staging: Path) -> None:
        self.staging = staging

    def write(self, item: Item, picture: Image.Image) -> None:
        parts: Iterable[str] = filter(None, item.name.replace(":", "_").replace("\\", "/").split("/"))
        path = self.staging / ("/".join("__" if part == ".." else part for part in parts) + ".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)


@contextmanager
def picture_folder(outputs: Outputs, folder: Path | None) -> Iterator[PictureFolder | None]:
    """None where nothing is to be written."""
    if folder and PartialState().is_main_process:
        with outputs.writing_into(folder) as staging:
            yield PictureFolder(staging)
    else:
        yield None
