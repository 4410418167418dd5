"""`sparsewire doctor`."""

import math
import shutil
import textwrap
from typing import Annotated

import typer

from sparsewire.cli._output import show
from sparsewire.doctor.findings import Finding
from sparsewire.doctor.forecast import Forecast, own_work

_COLOURS = {"ok": "green", "note": "yellow", "fault": "red"}
_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9"}
_THIN = 0.001


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def _count(text: str) -> int:
    try:
        count = round(float(text[:-1] + _SUFFIXES.get(text[-1:].lower(), text[-1:])))
    except (ValueError, OverflowError):
        count = 0
    if count < 1:
        raise typer.BadParameter(f"{text!r} is not a count such as 3200000, 82M or 1.5B")
    return count


def doctor(
    master_addr: Annotated[
        str | None, typer.Option(help="Node 0's address. Without it, look at this host only.")
    ] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="This host's number, from 0.")] = None,
    nnodes: Annotated[int, typer.Option(min=2, max=256, help="The number of hosts.")] = 2,
    master_port: Annotated[int, typer.Option(min=1, max=65535, help="The port on node 0.")] = 29500,
    nproc_per_node: Annotated[int, typer.Option(min=1, help="Workers on each host, for the forecast.")] = 1,
    parameters: Annotated[
        int | None, typer.Option(parser=_count, metavar="COUNT", help="Trainable parameters, such as 82M.")
    ] = None,
    step_ms: Annotated[float | None, typer.Option(help="One worker's step time when it trains alone.")] = None,
    wait: Annotated[int, typer.Option(min=1, max=86400, help="Seconds to wait for the other hosts.")] = 60,
) -> None:
    """Check that your hosts can train together, measure their links and forecast the step time.

    Run it on every host at once, with the options that you would give torchrun.
    """
    from sparsewire.doctor.examination import examine, examine_alone
    from sparsewire.doctor.meeting import Plan

    if (parameters is None) != (step_ms is None) or (step_ms is not None and not 0 < step_ms < math.inf):
        raise typer.BadParameter("a forecast needs both --parameters and a positive --step-ms")
    if master_addr is None and node_rank is None and parameters is None:
        return examine_alone(_show)
    if not master_addr or node_rank is None or node_rank >= nnodes:
        raise typer.BadParameter(f"give --master-addr, and a --node-rank from 0 to {nnodes - 1}")
    findings: list[Finding] = []

    def say(finding: Finding) -> None:
        findings.append(finding)
        _show(finding)

    typer.echo(f"Waiting up to {wait} s for the other hosts...")
    plan = Plan(master_addr=master_addr, master_port=master_port, nnodes=nnodes, node_rank=node_rank, wait=wait)
    link = examine(plan, say)
    if link is None or any(finding.level == "fault" for finding in findings):
        typer.echo("\nThese hosts are not ready to train together.")
        raise typer.Exit(1)
    typer.echo("\nThese hosts can train together.")
    if parameters is None or step_ms is None:
        return typer.echo("For a forecast of the step time, add --parameters and --step-ms.")
    work = own_work(parameters, nproc_per_node)
    _show_forecast(
        Forecast(
            link=link,
            hosts=nnodes,
            workers_per_host=nproc_per_node,
            parameters=parameters,
            step=step_ms / 1e3,
            own_work=work,
        )
    )


def _show(finding: Finding) -> None:
    width = max(40, shutil.get_terminal_size((1000, 0)).columns - 7)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    typer.secho(f"{finding.level:7}", fg=_COLOURS[finding.level], bold=True, nl=False)
    show(f"\n{'':7}".join(wrapper.wrap(finding.text) + wrapper.wrap(finding.remedy)))
    typer.echo()


def _show_forecast(forecast: Forecast) -> None:
    workers = forecast.hosts * forecast.workers_per_host
    typer.echo(f"\nForecast for {workers} workers and {forecast.parameters:,} parameters:")
    rows = {"DDP": forecast.ddp(), "sparsewire": forecast.auto(), "sparsewire, density=0.01": forecast.fixed(0.01)}
    for name, seconds in rows.items():
        speed = workers * forecast.step / seconds
        typer.echo(f"  {name:25}{seconds * 1e3:9,.0f} ms a step {speed:6.2f}x one worker's samples a second")
    typer.echo(f"The link has room for a density of {100 * forecast.room():.3g}%.")
    if forecast.room() < _THIN:
        remedy = "Take longer steps (a larger batch, or gradient accumulation), or train fewer parameters (LoRA)."
        _show(Finding("note", "So thin a message costs quality.", remedy))
