"""`sidecar export`: a run as Arrow IPC files, or for TensorBoard."""

from pathlib import Path

import click

from sidecar.cli._progress import progress_bar
from sidecar.terms.exports import EXPORT_FORMATS


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--to",
    "kind",
    type=click.Choice(EXPORT_FORMATS),
    default="arrow",
    show_default=True,
    help="Arrow IPC files of the tables, or each site's curves for TensorBoard.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new or empty folder.  [default: RUN-arrow or RUN-tensorboard]",
)
@click.option(
    "--table",
    "tables",
    metavar="NAME",
    multiple=True,
    help="Only this table, for Arrow. May be repeated.",
)
@click.option("--sites", metavar="PATTERNS", help="Only these sites, for Arrow.")
@click.option("--signals", metavar="PATTERNS", help="Only these signals, for Arrow.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Only this attempt.")
def command(
    run: Path,
    kind: str,
    output: Path | None,
    tables: tuple[str, ...],
    sites: str | None,
    signals: str | None,
    model: str | None,
    attempt: int | None,
) -> None:
    """Copy a run to Arrow IPC files or to TensorBoard."""
    from sidecar.readers import open_run

    if kind != "arrow" and (tables or sites or signals):
        raise click.UsageError("--table, --sites and --signals are for --to arrow")
    with progress_bar() as progress:
        exported = open_run(run, progress=progress).export(
            output, to=kind, tables=tables, site=sites, signal=signals, model=model, attempt=attempt
        )
    click.echo(click.format_filename(str(exported)))  # a path may hold bytes that are not UTF-8
