"""What the `objective.*` settings of every method can do."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from ..data.settings import DataSettings, Media
from ..settings import Settings
from .model_settings import ModelSettings

if TYPE_CHECKING:
    from ..hub.parent import Parent
    from ..training.objective import Objective


class ObjectiveSettings(Settings):
    name: str

    title: ClassVar[str]
    media: ClassVar[Media] = "image"
    summary: ClassVar[str]  # a paragraph of Markdown for the model card

    def inherit(self, parent: "Parent") -> None:
        """Take what must match from the model that `model.init_from` names. Called before `resolve`."""

    @abstractmethod
    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        """Choose the "auto" values to suit the encoder and the data, and refuse what cannot work."""

    def resolve_length(self, max_steps: int) -> None:
        """Choose what depends on the run's length, which is known only after `build`."""

    @abstractmethod
    def build(self, model: ModelSettings, data: DataSettings) -> "Objective": ...
