"""`sparsewire train module:function`: the user's function returns keyword arguments for `fit`."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

from sparsewire.recipes.recipe import Recipe, Worker
from sparsewire.training.fit import fit

_REQUIRED = ("model", "optimizer", "data", "loss")
_OFFERED = ("rank", "workers", "seed")


@dataclass
class CustomRecipe(Recipe):
    name = "recipe"

    target: str
    file: Path | None = None
    """The user's module, once it has been found."""

    def _function(self) -> Callable[..., Any]:
        where, _, name = self.target.rpartition(":")
        if not where or not name:
            raise ValueError(f"a recipe is named module:function or file.py:function, not {self.target!r}")
        folder, module_name = (Path(where).parent, Path(where).stem) if where.endswith(".py") else (Path(), where)
        sys.path.insert(0, str(folder.absolute()))
        module = import_module(module_name)
        if not callable(function := getattr(module, name, None)):
            raise ValueError(f"{module.__file__} has no function {name!r}")
        self.file = Path(module.__file__) if module.__file__ else None
        return function

    def prepare(self, scratch: BinaryIO) -> dict[str, Any]:
        self._function()
        return {"function": self.target}

    def revision(self) -> str:
        return hashlib.sha256(self.file.read_bytes()).hexdigest() if self.file else ""

    def build(self, worker: Worker) -> dict[str, Any]:
        function = self._function()
        wanted = inspect.signature(function).parameters
        arguments = function(**{name: getattr(worker, name) for name in _OFFERED if name in wanted})
        if not isinstance(arguments, Mapping) or not all(name in arguments for name in _REQUIRED):
            raise ValueError(f"{self.target} must return a dict of fit()'s arguments, with {', '.join(_REQUIRED)}")
        if unknown := arguments.keys() - (inspect.signature(fit).parameters.keys() - {"out"}):
            raise ValueError(f"{self.target} returned {sorted(unknown)}, which the command cannot pass to fit()")
        return dict(arguments)
