"""The base of every group of settings: strict keys, and values that may be left to "auto"."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

AUTO = "auto"


def setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting with its default and its help text."""
    return Field(default, description=description, **limits)


def auto(fallback: Any, description: str, **limits: Any) -> Any:
    """Declare a setting that a run chooses for itself unless the user sets it. `fallback` applies until then."""
    return Field(fallback, description=description, json_schema_extra={AUTO: True}, **limits)


def listed(given: Any) -> Any:
    """Wrap a single value in a list, for a setting that takes one value or several."""
    return given if isinstance(given, list | tuple) else [given]


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("give the smaller number first")
    return pair


_Share = Annotated[float, Field(gt=0, le=1)]
_Positive = Annotated[float, Field(gt=0)]
ShareRange = Annotated[tuple[_Share, _Share], AfterValidator(_ascending)]
PositiveRange = Annotated[tuple[_Positive, _Positive], AfterValidator(_ascending)]


class Settings(BaseModel):
    """A group of settings. An "auto" setting is simply one that has not been set, so field types need no "auto"."""

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    @classmethod
    def auto_keys(cls) -> set[str]:
        return {key for key, field in cls.model_fields.items() if field.json_schema_extra == {AUTO: True}}

    def is_set(self, key: str) -> bool:
        return key in self.model_fields_set

    def changed(self, keys: Iterable[str]) -> list[str]:
        """The `keys` that differ from their defaults. A saved recipe sets every key, so `is_set` cannot tell."""
        return sorted(key for key in keys if getattr(self, key) != type(self).model_fields[key].default)

    def fill(self, **choices: Any) -> None:
        """Set each of `choices` that is not set already, so that the user's values win."""
        for key, value in choices.items():
            if not self.is_set(key):
                setattr(self, key, value)

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        auto_keys = cls.auto_keys()
        return {
            key: cls._as_meant(key, value) for key, value in given.items() if not (key in auto_keys and value == AUTO)
        }

    @classmethod
    def _as_meant(cls, key: str, value: Any) -> Any:
        """Convert forms that pydantic would refuse: a `Path` for a string, and "1e4" for an integer."""
        if isinstance(value, list):
            return [cls._as_meant("", element) for element in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        counts = key in cls.model_fields and cls.model_fields[key].annotation is int
        return (
            float(value)
            if counts and isinstance(value, str) and re.fullmatch(r"[\d]+(\.\d*)?[eE]\+?\d+", value)
            else value
        )

    @model_serializer(mode="wrap")
    def _write_auto(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unset = self.auto_keys() - self.model_fields_set
        return {key: AUTO if key in unset else value for key, value in dump(self).items()}
