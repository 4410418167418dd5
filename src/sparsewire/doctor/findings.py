"""What the doctor has to say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "fault"]
    text: str
    """May quote other hosts."""
    remedy: str = ""


class Fault(Exception):
    """A fault that ends the examination."""

    def __init__(self, text: str, remedy: str) -> None:
        super().__init__(text)
        self.finding = Finding("fault", text, remedy)
