"""Finding a user's files."""

import os
from collections.abc import Iterator
from pathlib import Path

DESCRIPTION = "sparsewire.json"
"""The file that marks a run's folder, and tells `sparsewire predict` what is in it."""

_CLUTTER = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini"}


def visible(folder: Path) -> list[Path]:
    """What is in a folder, sorted, without hidden files, the system's clutter and the folders of earlier runs."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".")
        and path.name.lower() not in _CLUTTER
        and not os.path.exists(path / DESCRIPTION)
    ]


def walk(path: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The path if it is a file, or else the visible files below it. Links are followed, but not in circles."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in _above:
        for child in visible(path):
            yield from walk(child, _above | {real})
