"""`hf-jepa export --format backbone`: writes an image encoder as a stock backbone of transformers."""

from pathlib import Path
from typing import Any

from ..common.console import say
from ..common.errors import JepaError
from ..common.outputs import Outputs
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CONFIG_FILE, MODEL_PLACEHOLDER
from ..hub.lineage import Lineage
from ..pretrained.export import export_processor
from ..pretrained.feature_maps import difference, write_backbone
from ..pretrained.saved_model import SavedModel

LARGEST_ERROR = 1e-3  # as a share of the largest feature
USAGE = """\
name = {model}

{loading}
maps = backbone(pixel_values).feature_maps  # each (batch, channels, rows, columns), with channels {channels}"""


def export_backbone(saved: SavedModel, outputs: Outputs, folder: Path, image_size: int | None) -> dict[str, Any]:
    encoder, _ = saved.load_whole(image_size)
    lineage = Lineage.read(
        saved.download(), saved.kind.model_class or type(encoder.backbone.model).__name__, saved.hub_id
    )
    with outputs.writing_into(folder, last=CONFIG_FILE) as staging:
        backbone, loading = write_backbone(saved, encoder.image_size, staging)
        error, largest = difference(backbone, encoder)
        if not error <= LARGEST_ERROR * largest:
            raise JepaError(f"The backbone's features differ from the model's by {error:.2g}, so it was not written.")
        export_processor(staging, encoder.image_size, encoder.prepare.as_settings())
        name = type(backbone).__name__
        introduction = f"{lineage.sentence('Its weights come from')} hf_jepa wrote it as a stock `{name}`."
        usage = USAGE.format(model=MODEL_PLACEHOLDER, loading=loading, channels=list(backbone.channels))
        card = card_text("Image backbone", short_body(introduction, usage, lineage.terms()), lineage.licence, [lineage])
        (staging / CARD_FILE).write_text(card, encoding="utf-8")
    say(f"Wrote a {name} to {folder}, and how to load it in {CARD_FILE}.")
    say(f"Largest difference between its last feature map and the model's: {error:.1e}")
    return {"path": str(folder), "class": name, "differences": {"feature_map": error}}
