"""The code that shows how to use a model, for its card and for the end of its run."""

from ..data.settings import DataSettings

STOCK = """\
from transformers import AutoModel, pipeline

name = {model}
encoder = AutoModel.from_pretrained(name)  # last_hidden_state: one vector for each patch

embed = pipeline("image-feature-extraction", model=name, trust_remote_code=True)
vector = embed("photo.jpg", pool=True)[0]  # the mean of those vectors"""

OWN_PIXELS = """\
# The stock processor and pipeline take 8-bit RGB, and would clip or drop this model's data. Use this instead.
import numpy as np
import tifffile
import torch
from torchvision.transforms.v2 import functional as F
from transformers import AutoModel

encoder = AutoModel.from_pretrained({model})


def embed(array):
    \"\"\"One vector for an array of (height, width) or (height, width, channels), in the file's own values.\"\"\"
    image = torch.from_numpy(np.atleast_3d(array).astype("float32")).permute(2, 0, 1)
    {scale}
    image = image.nan_to_num(0, 0, 0).expand({channels}, -1, -1){resize}
    top, left = ((side - {size}) // 2 for side in image.shape[1:])
    image = F.normalize(image[:, top : top + {size}, left : left + {size}], {mean}, {std})
    with torch.no_grad():
        return encoder(image[None]).last_hidden_state.mean(dim=1)[0]


vector = embed(tifffile.imread("image.tif"))  # or np.load("image.npy"), or np.array(PIL.Image.open("image.png"))"""

WHOLE_RANGE = 'image /= np.iinfo(array.dtype).max if array.dtype.kind in "ui" and array.itemsize <= 2 else 1'
WINDOW = "image = ((image - {0}) / ({1} - {0})).clamp(0, 1)"
RESIZE = "\n    image = F.resize(image, [{0}], F.InterpolationMode.BICUBIC)"


def usage_code(model: str, data: DataSettings, image_size: int) -> str:
    """`model` is a string literal."""
    if data.is_plain_rgb:
        return STOCK.format(model=model)
    return OWN_PIXELS.format(
        model=model,
        scale=WINDOW.format(*data.intensity_window) if data.intensity_window else WHOLE_RANGE,
        channels=data.num_channels,
        resize="" if data.native_crop else RESIZE.format(image_size),
        size=image_size,
        mean=data.image_mean,
        std=data.image_std,
    )
