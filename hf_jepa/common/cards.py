"""GPUs that are not here, as `plan_for` names them."""

import re
from typing import NamedTuple

MAX_CARDS, MAX_GIGABYTES = 65_536, 4096


class Cards(NamedTuple):
    gigabytes: int  # of memory in each
    teraflops: float  # a second: the maker's peak in half precision, summed in fp32, without sparsity
    has_bf16: bool = True
    name: str = ""
    number: int = 1

    @classmethod
    def named(cls, text: str) -> "Cards":
        """Read a text such as `16xA100-80GB`. The number and the memory may be left out."""
        parts = re.fullmatch(r"(?:(\d{1,9})[X*\u00d7])?(.+?)(?:-(\d{1,9})GB)?", "-".join(_words(text)))
        name = parts[2].replace("-", "") if parts else ""
        if not parts or name not in KNOWN:
            raise ValueError(f"give cards as in 16xA100-80GB or 1xT4. The known ones are {', '.join(KNOWN)}")
        cards = KNOWN[name]
        number, gigabytes = int(parts[1] or 1), int(parts[3] or cards.gigabytes)
        if not (1 <= number <= MAX_CARDS and 1 <= gigabytes <= MAX_GIGABYTES):
            raise ValueError(f"give from 1 to {MAX_CARDS:,} cards, of 1 to {MAX_GIGABYTES:,} GB each")
        return cards._replace(name=name, number=number, gigabytes=gigabytes)


def _words(text: str) -> list[str]:
    return re.sub(r"(?<=\d)\s+(?=GB|[X*\u00d7])", "", text.upper()).replace("-", " ").split()


# Of a card that is made with several sizes of memory, this has the smallest.
KNOWN = {
    "T4": Cards(16, 65, has_bf16=False),
    "V100": Cards(16, 125, has_bf16=False),
    "L4": Cards(24, 121),
    "A10": Cards(24, 125),
    "A10G": Cards(24, 70),
    "L40S": Cards(48, 362),
    "A100": Cards(40, 312),
    "H100": Cards(80, 989),
    "H200": Cards(141, 989),
    "B200": Cards(180, 2250),
    "RTX3090": Cards(24, 71),
    "RTX4090": Cards(24, 165),
    "RTX5090": Cards(32, 209),
}
