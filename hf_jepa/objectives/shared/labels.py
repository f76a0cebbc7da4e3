"""From the names of samples' classes to their numbers."""

from collections.abc import Mapping, Sequence

from ...common.errors import UsageError
from ...data.loading import Sample


def numbered(samples: Sequence[Sample], numbers: Mapping[str, int], unlabelled: int, advice: str) -> list[int]:
    """Only a stream can bring a sample with no label, or one of a new class, for which there is `advice`."""
    if new := [sample.label for sample in samples if sample.label is not None and sample.label not in numbers]:
        raise UsageError(f"The stream has a class, {new[0]!r}, that was not among its first samples. {advice}")
    return [unlabelled if sample.label is None else numbers[sample.label] for sample in samples]
