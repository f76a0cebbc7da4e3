"""What the `objective.*` settings of every method can do."""

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from ..data.settings import DataSettings
from ..settings import Settings
from .model_settings import ModelSettings

if TYPE_CHECKING:
    from ..training.objective import Objective


class ObjectiveSettings(Settings):
    name: str

    title: ClassVar[str]
    summary: ClassVar[str]  # a paragraph of Markdown for the model card

    @abstractmethod
    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        """Choose the "auto" values to suit the encoder and the data, and refuse what cannot work."""

    @abstractmethod
    def build(self, model: ModelSettings, data: DataSettings) -> "Objective": ...
