"""An anomaly detector or a segmenter as it is saved: its encoder's own files, and one more with what was fitted."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..common.errors import UsageError
from ..data.whole_view import WholeView
from ..hub.card import card_text, short_body
from ..hub.client import hub_timeout
from ..hub.files import CARD_FILE, HEAD_FILE, MODEL_PLACEHOLDER, PREDICTOR_FOLDER, PUBLISHED_FILES, RESULTS_FILE
from ..hub.lineage import Lineage
from .encoder import Encoder
from .feature_spec import FeatureSpec, sum_of_weights
from .loading import INDEX_FILE, PICKLED_FILE, loading
from .saved_model import SavedModel

FORMAT = 1
METADATA_KEY = "hf_jepa"
TITLES = {"anomalies": "Anomaly detector", "segment": "Segmenter"}
USAGE = """\
import hf_jepa

found = hf_jepa.{command}({model}, "pictures/")"""


@dataclass(frozen=True)
class SavedHead:
    """What turns a frozen encoder's patch features into answers."""

    command: Literal["anomalies", "segment"]  # which wrote it, and can use it
    spec: FeatureSpec
    view: WholeView
    values: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def find(cls, saved: SavedModel) -> "SavedHead | None":
        path = Path(saved.name, HEAD_FILE)
        with loading(f"{HEAD_FILE} of {saved.name}"):
            if saved.hub_id:
                with suppress(EntryNotFoundError), hub_timeout():
                    path = Path(hf_hub_download(saved.hub_id, HEAD_FILE))
            if not path.is_file():
                return None
            with safe_open(path, "pt") as file:
                stored = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
                if stored is None:  # Another program's file of that name
                    return None
                if stored["format"] > FORMAT:
                    raise UsageError(f"{saved.name} was saved by a newer hf_jepa. Upgrade it.")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            view = WholeView(**stored["view"])
            view = replace(view, shape=view.shape and (view.shape[0], view.shape[1]))
            return cls(stored["command"], FeatureSpec(**stored["spec"]), view, stored["values"], tensors)

    @classmethod
    def of_command(cls, saved: SavedModel, command: str) -> "SavedHead | None":
        head = cls.find(saved)
        return head if head and head.command == command else None

    def check_encoder(self, encoder: Encoder, name: str) -> None:
        if not math.isclose(self.spec.weights, sum_of_weights(encoder.dual or encoder.backbone.model), rel_tol=1e-9):
            raise UsageError(f"{HEAD_FILE} in {name} was fitted to other weights than those beside it. Fit it again.")

    def write(self, folder: Path, encoder: SavedModel, description: str) -> None:
        """Write it to `folder`, with a copy of its `encoder` and a card that opens with `description`."""
        source = encoder.download()
        names = {*PUBLISHED_FILES, INDEX_FILE, *(file.name for file in source.glob("model-*-of-*.safetensors"))}
        if not any(source.glob("model*.safetensors")):
            names.add(PICKLED_FILE)
        for name in names - {CARD_FILE, RESULTS_FILE}:
            if (source / name).is_file() and not name.startswith(PREDICTOR_FOLDER):
                shutil.copyfile(source / name, folder / name)

        stored = {"format": FORMAT, "command": self.command, "spec": json.loads(self.spec.to_json())}
        stored |= {"view": asdict(self.view), "values": self.values}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / HEAD_FILE, {METADATA_KEY: json.dumps(stored)})

        lineage = Lineage.read(source, encoder.kind.model_class or "encoder", encoder.hub_id)
        introduction = (
            f"{description} {lineage.sentence('The encoder is')} transformers loads only that. The rest is in "
            f"`{HEAD_FILE}`, and `hf-jepa export` writes both as one ONNX graph."
        )
        usage = USAGE.format(command=self.command, model=MODEL_PLACEHOLDER)
        body = short_body(introduction, usage, f"{lineage.terms()} The terms of the training data may apply as well.")
        card = card_text(TITLES[self.command], body, lineage.licence, [lineage], tags=["hf_jepa"])
        (folder / CARD_FILE).write_text(card, encoding="utf-8")
