"""Train a UperNet segmentation model of transformers on an exported backbone.

    hf-jepa export out backbone --format backbone
    python examples/train_segmenter.py backbone scenes/ segmenter

`scenes/train` and `scenes/test` each have `images/` and `masks/`. A mask is a grey or palette PNG of class numbers,
with 255 for unlabelled pixels. Images are resized to the size of the first. The backbone may be any but timm's.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import (
    MODEL_FOR_BACKBONE_MAPPING,
    AutoConfig,
    AutoImageProcessor,
    UperNetConfig,
    UperNetForSemanticSegmentation,
)

IGNORED, BATCH_SIZE = 255, 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for name in ("backbone", "data", "out"):
    parser.add_argument(name, type=Path)
parser.add_argument("--steps", type=int, default=500)
given = parser.parse_args()
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"

# `AutoBackbone.from_pretrained` takes only ids on the Hub, so a folder is loaded by its own class.
backbone_config = AutoConfig.from_pretrained(given.backbone)
backbone = MODEL_FOR_BACKBONE_MAPPING[type(backbone_config)].from_pretrained(given.backbone)
first = Image.open(min((given.data / "train/images").iterdir()))
patch = getattr(backbone_config, "patch_size", 1)
height, width = (side // patch * patch for side in (first.height, first.width))
processor = AutoImageProcessor.from_pretrained(
    given.backbone, size={"height": height, "width": width}, do_center_crop=False
)


def load(files: list[Path]) -> tuple[torch.Tensor, torch.Tensor]:
    pixel_values = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    masks = [Image.open(file.parent.parent / "masks" / f"{file.stem}.png") for file in files]
    labels = np.stack([np.array(mask.resize((width, height), Image.Resampling.NEAREST)) for mask in masks])
    return pixel_values.to(device), torch.from_numpy(labels).long().to(device)


train, test = (sorted((given.data / split / "images").iterdir()) for split in ("train", "test"))
values = {
    int(value) for file in (given.data / "train/masks").iterdir() for value in np.unique(np.array(Image.open(file)))
}
classes = 1 + max(values - {IGNORED})

config = UperNetConfig(backbone_config=backbone_config, num_labels=classes, hidden_size=64, use_auxiliary_head=False)
model = UperNetForSemanticSegmentation(config)
model.backbone.load_state_dict(backbone.state_dict())  # UperNet builds its own with random weights.
model.to(device).train()
groups = [{"params": model.backbone.parameters(), "lr": 1e-5}, {"params": model.decode_head.parameters(), "lr": 2e-3}]
optimizer = torch.optim.AdamW(groups)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, given.steps)
for _ in range(given.steps):
    pixel_values, labels = load([train[row] for row in torch.randint(len(train), [BATCH_SIZE])])
    model(pixel_values, labels=labels).loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()

model.eval()
confusion = torch.zeros(classes, classes, device=device)
with torch.no_grad():
    for file in test:
        pixel_values, labels = load([file])
        pairs = (labels * classes + model(pixel_values).logits.argmax(dim=1))[labels < classes]
        confusion += pairs.bincount(minlength=classes**2).view(classes, classes)
print(f"Mean IoU: {(confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean():.1%}")
model.save_pretrained(given.out)
processor.save_pretrained(given.out)
