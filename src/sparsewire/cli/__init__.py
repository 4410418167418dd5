"""The `sparsewire` command. Each public module here adds its commands through `register(app)`.

Those modules import torch only inside their commands, so that `--help` is quick.
"""

from importlib import import_module
from pkgutil import iter_modules

import typer


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback()
    def sparsewire() -> None:
        """Data-parallel PyTorch training over ordinary networks."""

    for module in iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").register(app)
    return app


def main() -> None:
    build_app()(prog_name="sparsewire")
