"""`sparsewire report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", exists=True, file_okay=False, help="Output folders of runs.")
    ],
    picture: Annotated[
        Path | None,
        typer.Option(
            "--picture",
            "-o",
            dir_okay=False,
            help="A .png, .svg or .pdf file. By default report.png: in DIR for one run, and here for several.",
        ),
    ] = None,
) -> None:
    """Summarize and draw a run's loss, learning rate, density, traffic and waiting, or compare runs."""
    from rich.console import Console

    from sparsewire.training.report import Run, draw, summarize

    picture = picture or (folders[0] if len(folders) == 1 else Path()) / "report.png"
    try:
        runs = [Run.read(folder) for folder in folders]
        Console().print(*map(summarize, runs))
        draw(runs, picture := picture if picture.suffix else picture.with_suffix(".png"))
    except ImportError:
        typer.echo("To draw the picture too: pip install 'sparsewire[report]'", err=True)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error
    else:
        typer.echo(f"Picture: {picture}")


def register(app: typer.Typer) -> None:
    app.command()(report)
