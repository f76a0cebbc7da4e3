"""From the names of samples' classes to their numbers."""

from collections.abc import Mapping, Sequence

from ...common.errors import UsageError
from ...data.loading import Sample


def numbered(samples: Sequence[Sample], numbers: Mapping[str, int], unlabelled: int, advice: str) -> list[int]:
    """Map labels to class ids, or to `unlabelled`. A new class, which only a stream can bring, raises with `advice`."""
    if new := [sample.label for sample in samples if sample.label is not None and sample.label not in numbers]:
        raise UsageError(f"The stream has a class, {new[0]!r}, that was not among its first samples. {advice}")
    return [unlabelled if sample.label is None else numbers[sample.label] for sample in samples]
