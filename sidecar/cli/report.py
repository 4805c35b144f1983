"""`sidecar report`: the findings and figures of a run, as one HTML file."""

from pathlib import Path

import click

from sidecar.cli._progress import progress_bar


@click.command("report")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to write it.  [default: RUN/report.html]",
)
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Only this attempt.")
def command(run: Path, output: Path | None, model: str | None, attempt: int | None) -> None:
    """Write the findings and figures as one HTML file that works offline."""
    from sidecar.readers import open_run

    with progress_bar() as progress:
        opened = open_run(run, progress=progress)
        target = opened.report(output, model=model, attempt=attempt)
        diagnosis = opened.diagnose(model=model, attempt=attempt)
    if not diagnosis.sites:
        click.echo(diagnosis, err=True)
    click.echo(f"Wrote {click.format_filename(target)} ({target.stat().st_size / 1e6:.1f} MB)")
