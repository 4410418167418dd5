"""The options that the `train` commands share. This module is loaded for `--help`, so it does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer


def option(panel: str, help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


_RUN, _RATE, _UPDATE, _SHARING = "Run", "Learning rate", "Updates", "Sharing (share()'s defaults unless given)"

TRACKERS = {
    "fixed": (),
    "factor": ("decay_at", "factor", "final_lr"),
    "multi-factor": ("decay_at", "factor"),
    "cosine": ("final_lr",),
    "linear": ("final_lr",),
    "polynomial": ("final_lr", "power"),
    "cyclical": ("decay_at", "final_lr"),
}
"""Each tracker, and the options that it takes besides the rate and the warm-up."""

SCHEDULE = (
    "lr",
    "tracker",
    "warmup_steps",
    "warmup_begin_lr",
    "warmup_mode",
    "decay_at",
    "factor",
    "final_lr",
    "power",
)
SHARING = ("density", "threshold", "boundary", "exact", "memory", "queue_size", "timeout")
INCIDENTAL = (
    *("workers", "out", "device", "precision", "evaluate_every", "checkpoint_seconds", "checkpoint_every"),
    *("tensorboard", "memory", "queue_size", "timeout"),
)
"""What may change when a run resumes."""

EPILOG = (
    "Normalization modes: none, renormalize-l2-per-layer, renormalize-l2-per-param-type, clip-l2-per-layer, "
    "clip-l2-per-param-type, clip-element-wise-absolute-value."
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """`None` leaves a choice to the recipe, or else to `fit` or `share`."""

    workers: Annotated[int, option(_RUN, "Processes on this machine. Under torchrun, that decides.", min=1)] = 1
    steps: Annotated[int | None, option(_RUN, "Optimizer steps for each worker.", min=1)] = None
    epochs: Annotated[float | None, option(_RUN, "Passes over the data, in place of --steps.")] = None
    out: Annotated[
        Path | None,
        option(_RUN, "The run's folder. By default one under runs/, named after the settings.", file_okay=False),
    ] = None
    seed: Annotated[int, option(_RUN, "For the starting weights and the order of the data.", min=0)] = 0
    device: Annotated[str | None, option(_RUN, "cpu, cuda, cuda:1, mps... By default a GPU if there is one.")] = None
    precision: Annotated[str | None, option(_RUN, "fp32 (the default), or mixed: bf16 or fp16.")] = None
    evaluate_every: Annotated[int | None, option(_RUN, "Steps between evaluations.", min=1)] = None
    checkpoint_seconds: Annotated[float | None, option(_RUN, "Time between checkpoints.")] = None
    checkpoint_every: Annotated[int | None, option(_RUN, "Steps between further checkpoints.", min=1)] = None
    tensorboard: Annotated[bool | None, typer.Option("--tensorboard", help="Also log there.", rich_help_panel=_RUN)] = (
        None
    )

    lr: Annotated[float | None, option(_RATE, "The highest learning rate.")] = None
    tracker: Annotated[str | None, option(_RATE, f"The schedule: {', '.join(TRACKERS)}.")] = None
    warmup_steps: Annotated[int | None, option(_RATE, "By default 5% of the run.", min=0)] = None
    warmup_begin_lr: Annotated[float | None, option(_RATE, "The rate at which the warm-up begins.")] = None
    warmup_mode: Annotated[str | None, option(_RATE, "linear or constant.")] = None
    decay_at: Annotated[
        list[int] | None,
        option(_RATE, "factor: its period. multi-factor: a step, once for each. cyclical: half a cycle.", min=1),
    ] = None
    factor: Annotated[float | None, option(_RATE, "What each decay multiplies the rate by; 0.1 by default.")] = None
    final_lr: Annotated[float | None, option(_RATE, "The lowest learning rate.")] = None
    power: Annotated[float | None, option(_RATE, "Of the polynomial; 2 by default.")] = None

    accumulate: Annotated[int | None, option(_UPDATE, "Batches for each step.", min=1)] = None
    normalization: Annotated[str | None, option(_UPDATE, "Of gradients: one of the modes below.")] = None
    normalization_threshold: Annotated[float | None, option(_UPDATE, "Where to clip; 1 by default.")] = None

    density: Annotated[str | None, option(_SHARING, "The share of elements in a message, or auto.")] = None
    threshold: Annotated[float | None, option(_SHARING, "A fixed threshold, in place of --density.")] = None
    boundary: Annotated[float | None, option(_SHARING, "The largest share of elements in a message.")] = None
    exact: Annotated[bool | None, typer.Option("--exact", help="Send whole updates.", rich_help_panel=_SHARING)] = None
    memory: Annotated[int | None, option(_SHARING, "Bytes for queued messages.", min=1)] = None
    queue_size: Annotated[int | None, option(_SHARING, "Messages that may be queued.", min=1)] = None
    timeout: Annotated[float | None, option(_SHARING, "Seconds of silence after which a worker is lost.")] = None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named options, or of all, that have a value."""
        return {name: value for name in names or vars(self) if (value := getattr(self, name)) is not None}
