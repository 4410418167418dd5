"""A run's folder: which one it is, whose it is, and putting files into it whole."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparsewire.recipes.files import DESCRIPTION

RUNS = Path("runs")


def default_folder(name: str, *settings: Any) -> Path:
    """The same for the same settings, so that a command resumes its own run and never meets another's."""
    return RUNS / f"{name}-{hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]}"


def read_description(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        return {**description, "settings": {"recipe": description["settings"]["recipe"], **description["settings"]}}
    except FileNotFoundError as error:
        raise ValueError(f"{folder} is not the folder of a `sparsewire train` run: it has no {DESCRIPTION}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{folder / DESCRIPTION} is damaged: {error!r}") from error


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """Mark the folder as this run's, unless it holds what another has saved. `fit` checks checkpoints as well."""
    described = (folder / DESCRIPTION).exists()
    saved = [file for pattern in ("*.safetensors", "config.json", "tokenizer.json") for file in folder.glob(pattern)]
    if described and (saved or any(folder.glob("checkpoints/*.ckpt"))):
        theirs = read_description(folder)["settings"]
        if changes := [
            f"{key} was {theirs.get(key)!s:.100} and is now {settings.get(key)!s:.100}"
            for key in theirs | settings
            if theirs.get(key) != settings.get(key)
        ]:
            raise ValueError(f"{folder} holds a different run ({'; '.join(changes[:4])}). Choose another --out")
    elif saved:
        raise ValueError(f"{saved[0]} is not from this run, and could be overwritten. Choose another --out")
    else:
        with publishing(folder, {"settings": settings}):
            pass


@contextmanager
def publishing(folder: Path, description: dict[str, Any]) -> Iterator[Path]:
    """Yields a place to write files. They move into `folder` once all are complete, and the description goes last."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        yield (staging := Path(name))
        files = list(staging.iterdir())
        (staging / DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")
        for file in [*files, staging / DESCRIPTION]:
            file.chmod((staging / DESCRIPTION).stat().st_mode)  # safetensors makes its files private.
            file.replace(folder / file.name)
