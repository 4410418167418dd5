"""`sparsewire train`."""

import inspect
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from sparsewire.cli._output import plain_errors, show
from sparsewire.recipes.options import EPILOG, Options, option

if TYPE_CHECKING:
    from sparsewire.recipes.recipe import Recipe

_DATA, _MODEL = "Data", "Model"

Inequality = Annotated[
    str, option(_DATA, "When one PATH ends first: relocate (go on without it), reset, stop-everyone or pass-null.")
]
WeightDecay = Annotated[float, option(_MODEL, "AdamW's, on all but biases and gains.", min=0)]


def text(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="UTF-8 text, JSON Lines or folders of them. By default Python's library.", exists=True),
    ] = None,
    field: Annotated[
        list[str] | None, option(_DATA, "The JSON Lines field to read; text by default. Repeat it to join several.")
    ] = None,
    batch_size: Annotated[int | None, option(_DATA, "For each worker: 16, or 4 with --model.", min=1)] = None,
    context: Annotated[int | None, option(_DATA, "A sample's length: 64 bytes, or 128 tokens.", min=4)] = None,
    inequality: Inequality = "relocate",
    model: Annotated[str | None, option(_MODEL, "Fine-tune this Hugging Face model: a name or a folder.")] = None,
    lora: Annotated[bool, typer.Option("--lora", help="Train only LoRA adapters.", rich_help_panel=_MODEL)] = False,
    lora_rank: Annotated[int | None, option(_MODEL, "8 by default.", min=1)] = None,
    width: Annotated[int | None, option(_MODEL, "Of the byte transformer; 128 by default.", min=1)] = None,
    layers: Annotated[int | None, option(_MODEL, "2 by default.", min=1)] = None,
    heads: Annotated[int | None, option(_MODEL, "4 by default.", min=1)] = None,
    weight_decay: WeightDecay = 0.01,
) -> "Recipe":
    """Train a small byte-level transformer on text, or fine-tune a Hugging Face language model."""
    shape: dict[str, Any] = {"width": width, "layers": layers, "heads": heads}
    shape = {name: value for name, value in shape.items() if value}
    own: dict[str, Any] = {"paths": paths or [], "fields": field or ["text"], "inequality": inequality}
    own |= {"weight_decay": weight_decay, **({"context": context} if context else {})}
    if model is None:
        if lora or lora_rank:
            raise ValueError("LoRA needs a pretrained model: give --model")
        from sparsewire.recipes.text import TextRecipe

        return TextRecipe(batch_size=batch_size or 16, **shape, **own)
    if shape:
        raise ValueError(f"--{next(iter(shape))} cannot change a pretrained --model")
    from sparsewire.recipes.pretrained import PretrainedRecipe

    return PretrainedRecipe(
        model=model, lora_rank=lora_rank or (8 if lora else None), batch_size=batch_size or 4, **own
    )


def images(
    paths: Annotated[
        list[Path], typer.Argument(help="Folders that hold IDX files or a folder for each class.", exists=True)
    ],
    batch_size: Annotated[int, option(_DATA, "For each worker.", min=1)] = 64,
    size: Annotated[int | None, option(_DATA, "The side to scale images to: that of IDX files, or 32.", min=8)] = None,
    inequality: Inequality = "relocate",
    width: Annotated[int, option(_MODEL, "Channels of the first convolution.", min=1)] = 16,
    weight_decay: WeightDecay = 0.05,
) -> "Recipe":
    """Train a small AlexNet to classify images."""
    from sparsewire.recipes.images import ImageRecipe

    return ImageRecipe(
        paths=paths, batch_size=batch_size, size=size, inequality=inequality, width=width, weight_decay=weight_decay
    )


def recipe(target: Annotated[str, typer.Argument(help="module:function, or file.py:function.")]) -> "Recipe":
    """Train with your own function, which returns a dict of fit()'s arguments. The word "recipe" may be left out."""
    from sparsewire.recipes.custom import CustomRecipe

    return CustomRecipe(target)


def _command(choose: Callable[..., "Recipe"]) -> Callable[..., None]:
    """A command with `choose`'s parameters followed by the `Options`, which trains the recipe that it returns."""
    own, shared = inspect.signature(choose).parameters, inspect.signature(Options).parameters

    def command(**values: Any) -> None:
        chosen = None

        def in_users_code(error: Exception) -> bool:
            file = getattr(chosen, "file", None)
            return file is not None and f'File "{file}"' in "".join(traceback.format_exception(error))

        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that files are tidied.
        try:
            with plain_errors(in_users_code):
                chosen = choose(**{name: values[name] for name in own})
                from sparsewire.recipes.run import train

                show(train(chosen, Options(**{name: values[name] for name in shared})))
        finally:
            signal.signal(signal.SIGTERM, previous)

    parameters = [*own.values(), *shared.values()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = choose.__doc__
    return command


class _Group(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        return super().resolve_command(ctx, ["recipe", *args] if ":" in args[0] else args)


def register(app: typer.Typer) -> None:
    group = typer.Typer(cls=_Group, no_args_is_help=True, help="Train on this machine, or as part of a torchrun job.")
    for choose in (text, images, recipe):
        group.command(choose.__name__, epilog=EPILOG)(_command(choose))
    app.add_typer(group, name="train")
