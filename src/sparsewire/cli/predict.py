"""`sparsewire predict`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from sparsewire.cli._output import plain_errors, show
from sparsewire.recipes.folder import read_description


def predict(
    run: Annotated[Path, typer.Argument(help="The folder of a finished run.", exists=True, file_okay=False)],
    inputs: Annotated[
        list[str] | None, typer.Argument(help="Prompts for a text run. Images, folders or IDX files for an image run.")
    ] = None,
    length: Annotated[int, typer.Option(help="Bytes or tokens to add to each prompt.", min=1)] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest.", min=0)] = 0.7,
    seed: Annotated[int, typer.Option(help="For sampling.", min=0)] = 0,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:1, mps... auto takes a GPU if there is one.")] = "auto",
) -> None:
    """Continue prompts or classify images with the result of `sparsewire train`."""
    with plain_errors():
        description = read_description(run)
        settings = description["settings"]
        if "result" not in description:
            raise ValueError(f"the run in {run} has not finished: run its command again to resume it")
        if settings["recipe"] not in ("text", "pretrained", "images"):
            raise ValueError(f"{run} is from your own recipe: load {run / 'model.safetensors'} into its model")
        if settings["recipe"] == "images" and not inputs:
            raise ValueError(f"{run} classifies images: name at least one file or folder")
        import torch

        from sparsewire.recipes.recipe import device_named

        recipe, place = import_module(f"sparsewire.recipes.{settings['recipe']}"), device_named(device)
        torch.manual_seed(seed)
        if settings["recipe"] == "images":
            for name, label, probability in recipe.classify(run, settings, [*map(Path, inputs or ())], place):
                show(f"{name}\t{label}\t{probability:.3f}\n")
        else:
            show("\n\n".join(recipe.continuations(run, settings, inputs or [""], length, temperature, place)) + "\n")


def register(app: typer.Typer) -> None:
    app.command()(predict)
