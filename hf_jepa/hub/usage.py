"""The code that shows how to use a model, for its card and for the end of its run."""

from typing import NamedTuple

from ..data.arrays import USUAL_MARKERS
from ..data.settings import DataSettings


class ClipReadout(NamedTuple):
    """How the features of a clip's moments become one vector."""

    num_frames: int
    time_pooling: str
    is_by_frame: bool  # whether the export is an image model
    stretches: bool = True  # whether a clip's frames are spread over a video that is too short for their pace


class Readout(NamedTuple):
    """How the features that were scored are read from an export."""

    image_size: int
    pooling: str = "mean"
    leading_tokens: int = 0  # the class token and registers, which come before the patches
    patch_axes: tuple[int, ...] = (0,)  # of one image's `last_hidden_state`
    clips: ClipReadout | None = None

    @property
    def from_tokens(self) -> str:
        """Python that takes the first image's features from a `last_hidden_state`."""
        if self.pooling == "cls":
            return "[0, 0]"
        axes = self.patch_axes if len(self.patch_axes) > 1 else self.patch_axes[0]
        return f"[0, {self.leading_tokens}:].mean(dim={axes})" if self.leading_tokens else f"[0].mean(dim={axes})"

    @property
    def from_output(self) -> str:
        return ".pooler_output[0]" if self.pooling == "pooler" else f".last_hidden_state{self.from_tokens}"


POOLING_WORDS = {"mean": "the mean of the patches", "cls": "the class token", "pooler": "the pooled output"}
TIME_POOLING_WORDS = {"both": "appearance and motion", "motion": "motion alone", "mean": "the mean over time"}

STOCK = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name{trust})  # last_hidden_state: one vector for each patch

embed = pipeline("image-feature-extraction", model=name, trust_remote_code=True)
vector = embed("photo.jpg", pool=True)[0]  # the mean of those vectors"""

CLASS_TOKEN = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name)  # last_hidden_state: {leading}, then one vector for each patch

embed = pipeline("image-feature-extraction", model=name)
vector = embed("photo.jpg", return_tensors=True){features}  # {words}"""

OWN_CLASS_TOKEN = """\
from transformers import AutoImageProcessor, AutoModel

name = {model}
encoder = AutoModel.from_pretrained(name{trust})
processor = AutoImageProcessor.from_pretrained(name)

vector = encoder(**processor("photo.jpg", return_tensors="pt")).class_token[0]"""

TOWER = """\
from transformers import AutoImageProcessor, AutoModel

name = {model}
encoder = AutoModel.from_pretrained(name){tower}
processor = AutoImageProcessor.from_pretrained(name)

vector = encoder(**processor("photo.jpg", return_tensors="pt")){features}  # {words}"""

VIDEO = """\
from transformers import AutoModel, AutoVideoProcessor

name = {model}
encoder = AutoModel.from_pretrained(name{trust})  # last_hidden_state: one vector for each tubelet
processor = AutoVideoProcessor.from_pretrained(name{trust})  # takes the frames of a clip

import hf_jepa  # which also chooses and decodes the frames

vector = hf_jepa.embed(name, "clip.mp4").features[0]  # {words}"""

FRAMES = """\
import hf_jepa

name = {model}
vector = hf_jepa.embed(name, "clip.mp4").features[0]  # {words}, from {frames} frames

# Without hf_jepa, it is an image encoder for single frames. `hf-jepa export` writes an ONNX file that takes clips.
from transformers import AutoImageProcessor, AutoModel

encoder = AutoModel.from_pretrained(name{trust}){tower}
processor = AutoImageProcessor.from_pretrained(name{trust})"""

CLASSIFIER = """\
{first}from transformers import pipeline

classify = pipeline("{media}-classification", model={model}{trust})
print(classify("{file}"))  # {answer}"""

DUAL = """\
from transformers import AutoModel, AutoProcessor

name = {model}
model = AutoModel.from_pretrained(name, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(name, trust_remote_code=True)

# {what}
inputs = processor(text=["a cat", "a dog"], {pixels}, padding=True, truncation=True, return_tensors="pt")
output = model(**inputs)  # image_embeds and text_embeds are unit vectors
print(output.logits_per_image.softmax(dim=1))"""

SLOTS = """\
from transformers import AutoImageProcessor, AutoModel

name = {model}
tokenizer = AutoModel.from_pretrained(name, trust_remote_code=True)
processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=True)

slots = tokenizer.encode(processor("photo.jpg", return_tensors="pt")["pixel_values"])
images = tokenizer.decode(slots[:, :2])  # from the first two slots, as (1, 3, side, side) from 0 to 1"""

PRIOR = """\
from transformers import AutoModel

prior = AutoModel.from_pretrained({model}, trust_remote_code=True)
images = prior.generate([0, 1])  # of the first two classes in prior.config.id2label, from 0 to 1"""

OWN_PIXELS = """\
# The stock processor and pipeline take 8-bit RGB, and would clip or drop this model's data. Use this instead.
import numpy as np
import tifffile
import torch
from torchvision.transforms.v2 import functional as F
from transformers import {auto_class}

model = {auto_class}.from_pretrained({model}{trust}){tower}


def {verb}(array, no_data=None):
    \"\"\"For an array in the file's own values, with any channels first or last.\"\"\"
    image = torch.from_numpy(np.atleast_3d(array).astype("float32"))
    first, middle, last = image.shape
    if array.ndim == 2 or not (middle == last != first or middle != first < last):
        image = image.permute(2, 0, 1)
    missing = ~(image.abs() < 1e36) | (image == float(no_data or "nan"))
    lowest = image.masked_fill(missing, 0).min()
    if lowest in torch.tensor({markers}) and not ((lowest < image) & (image < lowest / 2)).any():
        missing |= image == lowest  # a usual marker for no data
    {scale}
    image = image.masked_fill(missing, 0){bands}.expand({channels}, -1, -1){resize}
    top, left = ((side - {size}) // 2 for side in image.shape[1:])
    image = F.normalize(image[:, top : top + {size}, left : left + {size}], {mean}, {std})
    with torch.no_grad():
        return {answer}


# Or pass np.load("image.npy"), or np.array(PIL.ImageOps.exif_transpose(PIL.Image.open("image.png"))).
with tifffile.TiffFile("image.tif") as file:
    {result} = {verb}(file.asarray(), file.pages[0].tags.valueof("GDAL_NODATA"))"""

WHOLE_RANGE = 'image /= np.iinfo(array.dtype).max if array.dtype.kind in "ui" and array.itemsize <= 2 else 1'
WINDOW = "image = ((image - {0}) / ({1} - {0})).clamp(0, 1)"
RESIZE = "\n    image = F.resize(image, {0}, F.InterpolationMode.{1})"


def dual_usage(model: str, is_video: bool) -> str:
    """Return example code for a dual encoder. `model` is the model's name as a string literal."""
    if is_video:
        what = "`frames` are those of one clip. hf_jepa.embed also decodes them from files."
        return DUAL.format(model=model, pixels="videos=[frames]", what=what)
    what = "The processor takes 8-bit RGB. hf_jepa.embed reads all that training did."
    return DUAL.format(model=model, pixels='images="photo.jpg"', what=what)


def encoder_usage(
    model: str,
    data: DataSettings,
    readout: Readout,
    is_classifier: bool = False,
    has_remote_code: bool = False,
    *,
    pools_itself: bool = False,
    tower: str = "",
) -> str:
    """Return example code for an encoder or a classifier.

    A model that `pools_itself` has remote code whose `pooler_output` is the mean. `tower` leads to a model's encoder.
    """
    shared = {"model": model, "trust": ", trust_remote_code=True" if has_remote_code else "", "tower": tower}
    if is_classifier and (data.is_video or data.is_plain_rgb):
        first = "import hf_jepa  # has the pipeline choose and decode frames as in training\n" if data.is_video else ""
        file = "clip.mp4" if data.is_video else "photo.jpg"
        is_number = data.label_type == "regression"
        answer = "the number, as its score" if is_number else "the likeliest labels, with their scores"
        return CLASSIFIER.format(**shared, first=first, media=data.media, file=file, answer=answer)
    if clips := readout.clips:
        template = FRAMES if clips.is_by_frame else VIDEO
        return template.format(**shared, words=TIME_POOLING_WORDS[clips.time_pooling], frames=clips.num_frames)
    if data.is_video:
        return VIDEO.format(**shared, words="the mean of those vectors")
    if not data.is_plain_rgb:
        return _own_pixels_usage(shared, data, readout, is_classifier)
    if pools_itself:
        return STOCK.format(**shared) if readout.pooling == "mean" else OWN_CLASS_TOKEN.format(**shared)
    words = POOLING_WORDS[readout.pooling]
    if tower or readout.pooling == "pooler" or not readout.leading_tokens:
        return TOWER.format(**shared, features=readout.from_output, words=words)
    leading = "the class token and registers" if readout.leading_tokens > 1 else "the class token"
    return CLASS_TOKEN.format(**shared, leading=leading, features=readout.from_tokens, words=words)


def _own_pixels_usage(shared: dict[str, str], data: DataSettings, readout: Readout, is_classifier: bool) -> str:
    label = {
        "multiclass": "model.config.id2label[int(model(image[None]).logits.argmax())]",
        "multilabel": "[model.config.id2label[int(tag)] for tag in (model(image[None]).logits[0] > 0).nonzero()]",
        "regression": "float(model(image[None]).logits)",
    }[data.label_type]
    resizing = data.resizing
    side = resizing.side_for(readout.image_size)
    sides = [side, side] if resizing.squashes else [side]
    return OWN_PIXELS.format(
        **shared,
        auto_class="AutoModelForImageClassification" if is_classifier else "AutoModel",
        verb="classify" if is_classifier else "embed",
        result="label" if is_classifier else "vector",
        answer=label if is_classifier else f"model(image[None]){readout.from_output}",
        bands=f"[{[band - 1 for band in data.bands]}]" if data.bands else "",
        scale=WINDOW.format(*data.intensity_window) if data.intensity_window else WHOLE_RANGE,
        markers=[float(marker) for marker in USUAL_MARKERS],
        channels=data.num_channels,
        resize="" if data.native_crop else RESIZE.format(sides, resizing.interpolation.upper()),
        size=readout.image_size,
        mean=data.image_mean,
        std=data.image_std,
    )
