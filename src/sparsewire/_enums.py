"""Enums that accept their names as strings."""

from enum import Enum
from typing import Self


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


class Named(Enum):
    """An enum for which `Mode("CLIP_L2")`, `Mode("clip-l2")` and `Mode("ClipL2")` are all `Mode.CLIP_L2`."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        for member in cls:
            if isinstance(value, str) and _letters(value) == _letters(member.name):
                return member
        raise ValueError(f"{value!r} is not a {cls.__name__}; choose from {', '.join(cls.__members__)}")
