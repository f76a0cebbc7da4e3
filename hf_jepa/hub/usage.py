"""The code that shows how to use a model, for its card and for the end of its run."""

from ..data.settings import DataSettings

STOCK = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name{trust})  # last_hidden_state: one vector for each patch

embed = pipeline("image-feature-extraction", model=name, trust_remote_code=True)
vector = embed("photo.jpg", pool=True)[0]  # the mean of those vectors"""

CLASS_TOKEN = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name)  # last_hidden_state: the class token, then one vector for each patch

embed = pipeline("image-feature-extraction", model=name)
vector = embed("photo.jpg", return_tensors=True)[0, 1:].mean(dim=0)  # Only the patches had a loss."""

VIDEO = """\
from transformers import AutoModel, AutoVideoProcessor, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name{trust})  # last_hidden_state: one vector for each tubelet
processor = AutoVideoProcessor.from_pretrained(name{trust})  # takes the frames of a clip

import hf_jepa  # adds this pipeline, which also chooses and decodes the frames

embed = pipeline("video-feature-extraction", model=name)
vector = embed("clip.mp4", pool=True)[0]  # the mean of those vectors"""

CLASSIFIER = """\
{first}from transformers import pipeline

classify = pipeline("{media}-classification", model={model}{trust})
print(classify("{file}"))  # the likeliest labels, with their scores"""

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

model = {auto_class}.from_pretrained({model}{trust})


def {verb}(array):
    \"\"\"For an array of (height, width) or (height, width, channels), in the file's own values.\"\"\"
    image = torch.from_numpy(np.atleast_3d(array).astype("float32")).permute(2, 0, 1)
    {scale}
    image = image.nan_to_num(0, 0, 0).expand({channels}, -1, -1){resize}
    top, left = ((side - {size}) // 2 for side in image.shape[1:])
    image = F.normalize(image[:, top : top + {size}, left : left + {size}], {mean}, {std})
    with torch.no_grad():
        return {answer}


{result} = {verb}(tifffile.imread("image.tif"))  # or np.load("image.npy"), or np.array(PIL.Image.open("image.png"))"""

WHOLE_RANGE = 'image /= np.iinfo(array.dtype).max if array.dtype.kind in "ui" and array.itemsize <= 2 else 1'
WINDOW = "image = ((image - {0}) / ({1} - {0})).clamp(0, 1)"
RESIZE = "\n    image = F.resize(image, [{0}], F.InterpolationMode.BICUBIC)"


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
    image_size: int,
    is_classifier: bool,
    has_remote_code: bool,
    has_class_token: bool = False,
) -> str:
    shared = {"model": model, "trust": ", trust_remote_code=True" * has_remote_code}
    if is_classifier and (data.is_video or data.is_plain_rgb):
        first = "import hf_jepa  # has the pipeline choose and decode frames as in training\n" * data.is_video
        file = "clip.mp4" if data.is_video else "photo.jpg"
        return CLASSIFIER.format(**shared, first=first, media=data.media, file=file)
    if data.is_video or data.is_plain_rgb:
        return (VIDEO if data.is_video else CLASS_TOKEN if has_class_token else STOCK).format(**shared)
    features = f"model(image[None]).last_hidden_state[0{', 1:' * has_class_token}].mean(dim=0)"
    return OWN_PIXELS.format(
        **shared,
        auto_class="AutoModelForImageClassification" if is_classifier else "AutoModel",
        verb="classify" if is_classifier else "embed",
        result="label" if is_classifier else "vector",
        answer="model.config.id2label[int(model(image[None]).logits.argmax())]" if is_classifier else features,
        scale=WINDOW.format(*data.intensity_window) if data.intensity_window else WHOLE_RANGE,
        channels=data.num_channels,
        resize="" if data.native_crop else RESIZE.format(image_size),
        size=image_size,
        mean=data.image_mean,
        std=data.image_std,
    )
