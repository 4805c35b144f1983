"""`sidecar export`: a run on a dashboard, or as Arrow IPC files."""

from pathlib import Path
from typing import Any

import click

from sidecar.cli import _options
from sidecar.cli._progress import progress_bar
from sidecar.terms.exports import EXPORT_FORMATS


def _check_tables(
    context: click.Context, option: click.Parameter, tables: tuple[str, ...]
) -> tuple[str, ...]:
    """As a `click.Choice` would, which could not wait to import pyarrow until it is needed."""
    for table in tables:
        from sidecar.store.schemas import SCHEMAS

        click.Choice(list(SCHEMAS)).convert(table, option, context)
    return tables


@click.command("export", short_help="Copy a run to a dashboard, or to Arrow files.")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--to",
    type=click.Choice(EXPORT_FORMATS),
    default="arrow",
    show_default=True,
    help="The tables as Arrow files, or curves, metrics and findings on a dashboard.",
)
@click.option("--follow", is_flag=True, help="Feed the dashboard until the run ends, or Ctrl-C.")
@_options.steps
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to write to.  [default: RUN-arrow, RUN-tensorboard, ...]",
)
@click.option(
    "--axis",
    type=click.Choice(["update", "step"]),
    help="Count the optimizer's updates, or backward passes.  [default: update]",
)
@click.option(
    "--table",
    "tables",
    metavar="NAME",
    multiple=True,
    callback=_check_tables,
    help="Only this table, such as stats or metrics, for Arrow. May be repeated.",
)
@click.option("--sites", "site", metavar="PATTERNS", help="Only these sites, for Arrow.")
@click.option("--signals", "signal", metavar="PATTERNS", help="Only these signals, for Arrow.")
@_options.model
@_options.attempt
def command(run: Path, to: str, follow: bool, output: Path | None, **options: Any) -> None:
    """Copy a run to TensorBoard, Weights & Biases or MLflow, or to Arrow files.

    A dashboard gets only what it lacks, so the same export can be run again.

    \b
      sidecar export runs/a --to tensorboard --follow
      sidecar export runs/a --table metrics --steps 1000:2000
    """
    from sidecar.readers import open_run

    if to != "arrow" and (options["tables"] or options["site"] or options["signal"]):
        raise click.UsageError(f"--table, --sites and --signals are for --to arrow, not {to}")
    if to == "arrow" and (follow or options["axis"]):
        raise click.UsageError("--follow and --axis need --to tensorboard, wandb or mlflow")
    with progress_bar(wanted=not follow) as progress:
        opened = open_run(run, progress=progress)
        if follow and opened.state != "finished":
            click.echo(f"Following {click.format_filename(run)}. Ctrl-C stops.", err=True)
        exported = opened.export(output, to=to, follow=follow, **options)
    click.echo(click.format_filename(str(exported)))  # a path may hold bytes that are not UTF-8
