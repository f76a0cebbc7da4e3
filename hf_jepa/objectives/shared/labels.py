"""From the names of samples' classes to their numbers."""

from collections.abc import Mapping, Sequence

from ...common.errors import UsageError
from ...data.loading import Sample


def numbered(samples: Sequence[Sample], numbers: Mapping[str, int], unlabelled: int, advice: str) -> list[int]:
    """Map labels to class ids, or to `unlabelled`. A new class, which only a stream can bring, raises with `advice`."""
    check_known([sample.label for sample in samples if sample.label and sample.label not in numbers], advice)
    return [unlabelled if sample.label is None else numbers[sample.label] for sample in samples]


def check_known(new_classes: Sequence[str], advice: str) -> None:
    if new_classes:
        raise UsageError(f"The stream has a class, {new_classes[0]!r}, that was not among its first samples. {advice}")
