"""`sidecar report`: the findings and figures of a run, or of several, as one HTML file."""

from pathlib import Path
from typing import Any

import click

from sidecar.cli import _options
from sidecar.cli._progress import progress_bar


@click.command("report", short_help="Write the findings and figures as one HTML file.")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to write it.  [default: RUN/report.html, or comparison.html in the last RUN]",
)
@_options.step
@_options.steps
@_options.model
@_options.attempt
def command(runs: tuple[Path, ...], output: Path | None, **filters: Any) -> None:
    """Write the findings and figures as one HTML file that works offline. Or compare runs.

    \b
      sidecar report runs/a
      sidecar report runs/before runs/after -o fix.html
    """
    from sidecar.readers import compare, open_run

    with progress_bar() as progress:
        opened = [open_run(path, progress=progress) for path in runs]
        if len(opened) == 1:
            target = opened[0].report(output, **filters)
        else:
            target = compare(*opened, **filters).report(output)
    for run in opened:
        if not (diagnosis := run.diagnose(**filters)).sites:
            click.echo(f"{click.format_filename(run.path)}: {diagnosis}", err=True)
    click.echo(f"Wrote {click.format_filename(target)} ({target.stat().st_size / 1e6:.1f} MB)")
