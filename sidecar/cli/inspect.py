"""`sidecar inspect`: the findings of a run, in the terminal."""

import io
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sidecar.cli._progress import progress_bar

if TYPE_CHECKING:
    from sidecar.readers import Run

_REFRESH_SECONDS = 1.0
_PATIENCE = 10  # refreshes to wait for a crashed sidecar, which `sidecar run` restarts


@click.command("inspect")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --follow, one line each.")
@click.option("--follow", is_flag=True, help="Refresh until the run ends, or until Ctrl-C.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Only this attempt.")
def command(run: Path, as_json: bool, follow: bool, model: str | None, attempt: int | None) -> None:
    """Say where gradients vanish, explode or turn to NaN."""
    from rich.console import Console
    from rich.live import Live

    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(highlight=False)
    snapshots = _snapshots(run, model, attempt, follow)
    summaries = (opened.summary(model=model, attempt=attempt) for opened in snapshots)
    try:
        if as_json:
            for opened in snapshots:
                found = opened.diagnose(model=model, attempt=attempt).to_dict()
                click.echo(json.dumps(found, indent=None if follow else 2))
        elif follow and console.is_interactive:
            with Live(next(summaries), console=console, auto_refresh=False) as screen:
                for summary in summaries:
                    screen.update(summary, refresh=True)
        else:
            for summary in summaries:
                console.print(summary)
                if follow:
                    console.print()
    except KeyboardInterrupt:
        if not follow:
            raise


def _snapshots(path: Path, model: str | None, attempt: int | None, follow: bool) -> "Iterator[Run]":
    """The run as it is now and, when following, again whenever its diagnosis changes.

    Each is diagnosed already, and a `Run` keeps its last diagnosis, so showing it reads nothing.
    """
    from sidecar.readers import open_run

    started = time.monotonic()
    with progress_bar() as progress:
        run = open_run(path, progress=progress)
        shown = run.diagnose(model=model, attempt=attempt)
    yield run
    if not follow or run.state != "live":
        return
    patience = _PATIENCE
    while patience and run.state != "finished":
        # A long run is slow to read, and training may share this machine: rest most of the time.
        time.sleep(max(_REFRESH_SECONDS, 3 * (time.monotonic() - started)))
        started = time.monotonic()
        run = open_run(path)
        patience = _PATIENCE if run.state == "live" else patience - 1
        latest = run.diagnose(model=model, attempt=attempt)
        if latest != shown:
            shown = latest
            yield run
