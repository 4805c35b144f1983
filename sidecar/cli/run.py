"""`sidecar run`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from sidecar.cli._options import checked_option
from sidecar.launch.options import parse_clamp, parse_dims, parse_sites
from sidecar.protocol.launch import Destination, Launch, RecordConfig
from sidecar.terms.incidents import parse_trace
from sidecar.terms.signals import ALL, GROUPS, Group, parse_signals
from sidecar.terms.sizes import AUTO, parse_max_size

_F = TypeVar("_F", bound=Callable[..., Any])


class _SectionedCommand(click.Command):
    """`sections` maps the name of the first option of each group to the group's heading."""

    def __init__(self, *args: Any, sections: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        heading = "Options"
        for option in self.get_params(ctx):
            heading = self._sections.get(option.name or "", heading)
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                rows.setdefault(heading, []).append(row)
        for heading, section in rows.items():
            with formatter.section(heading):
                formatter.write_dl(section, col_max=18)


def _repeated(
    *names: str, parse: Callable[[tuple[str, ...]], object], **more: Any
) -> Callable[[_F], _F]:
    """An option that may be given several times, and whose errors name it."""

    def callback(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> object:
        return checked_option(names[0], parse, texts)

    return click.option(*names, multiple=True, callback=callback, **more)


def _check_loss_scale(context: click.Context, option: click.Parameter, scale: float | None) -> Any:
    if scale is not None and not 0 < scale < math.inf:
        raise click.BadParameter(f"{scale} is not a finite number above 0, such as 1024")
    return scale


@click.command(
    "run",
    cls=_SectionedCommand,
    sections={"out": "Common options", "sites": "What is recorded", "resume": "Where it goes"},
    context_settings={"allow_interspersed_args": False},
    options_metavar="[OPTIONS] --",
)
@click.option("--out", metavar="DIR", help="The run's folder.  [default: a new one under runs/]")
@click.option(
    "--every",
    type=click.IntRange(min=1),
    metavar="N",
    help="Store steps 0, N, 2N... A step with a NaN or a spike is always stored.  [default: 10]",
)
@click.option(
    "--max-size",
    default=AUTO,
    metavar="SIZE|none",
    help="Record less and less often, to stay under it.  [default: 10GB, unless --every is given]",
)
@_repeated(
    "--signals",
    parse=lambda texts: parse_signals(",".join(texts or [Group.STATE])),
    metavar="S,...",
    help=f"Which gradients: {', '.join(GROUPS)}, {ALL}, or names such as h and gate.f.  "
    f"[default: {Group.STATE}]",
)
@_repeated(
    "--clamp",
    "clamps",
    parse=lambda texts: tuple(map(parse_clamp, texts)),
    metavar="SITES:SIGNALS=BOUND",
    help="Clamp gradients at every timestep, as in rnn:c=1.0. This changes training.",
)
@_repeated(
    "--sites",
    parse=lambda texts: parse_sites(texts) if texts else None,
    metavar="P,...",
    help="Only these modules, such as encoder.rnn or 'decoder.*'.  [default: all that recur]",
)
@click.option("--tensors", is_flag=True, help="Store full gradients, as well as statistics.")
@click.option(
    "--incidents",
    type=click.Choice(["off", "locate", "save"]),
    default="locate",
    show_default=True,
    help="Store every step with a NaN or a spike. `save` also stores its data and weights.",
)
@_repeated(
    "--trace",
    parse=lambda texts: parse_trace(texts[-1]) if texts else None,
    metavar="A[:B]",
    help="Check every operation of step A, or of A to B, to name the line that made a NaN. Slow.",
)
@click.option("--health/--no-health", default=True, help="Test whether the model learns well.")
@click.option("--loops/--no-loops", default=True, help="Look for loops that have no cell module.")
@_repeated(
    "--time-dim",
    parse=parse_dims,
    metavar="SITE=N",
    help="The time axis of a module that takes a whole sequence in one call.",
)
@_repeated("--batch-dim", parse=parse_dims, metavar="SITE=N", help="A module's axis of samples.")
@click.option(
    "--loss-scale",
    type=float,
    callback=_check_loss_scale,
    metavar="X",
    help="The factor by which the script scales its loss by hand.  [default: the GradScaler's]",
)
@click.option("--resume", is_flag=True, help="Add to the run that is in --out.")
@click.option(
    "--start-step",
    type=click.IntRange(0, 2**40),
    default=0,
    metavar="N",
    help="The number of the first step, for a job that goes on from a checkpoint.",
)
@click.option("--connect", metavar="ADDR", help="Send to `sidecar serve`, for several hosts.")
@click.option("--key", metavar="FILE", help="The key for --connect, from `sidecar keygen`.")
@click.option(
    "--job",
    metavar="NAME",
    help="The job's name, alike on all hosts.  [default: the scheduler's or torchrun's id]",
)
@click.option(
    "--on-full",
    type=click.Choice(["drop", "block"]),
    default="drop",
    show_default=True,
    help="When the sidecar falls behind: drop steps and count them, or wait.",
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="COMMAND...")
def command(words: tuple[str, ...], clamps: tuple[Any, ...], **options: Any) -> None:
    """Run a training command, and record its gradients.

    The script needs no edit. For example:

    \b
      sidecar run --out runs/a -- python train.py
      sidecar run --out runs/b -- torchrun --nproc-per-node 2 train.py
    """
    where = Destination(**{name: options.pop(name) for name in Destination.__struct_fields__})
    if not words:
        raise click.UsageError("no command was given. Put it after --, as in: -- python train.py")
    if where.out is not None and where.connect is not None:
        raise click.UsageError("give --out or --connect, and not both")
    if options["trace"] is not None and options["incidents"] == "off":
        raise click.UsageError("--trace needs incidents. Leave out --incidents off")
    if where.out == "":
        raise click.UsageError("--out is empty. Give a folder, such as runs/a")
    if where.resume and where.out is None:
        raise click.UsageError("--resume needs --out, the folder of the run to add to")
    if where.key is not None and where.connect is None:
        raise click.UsageError("--key goes with --connect. The sidecar of --out needs none")
    every, max_size = options["every"], options["max_size"]
    options["max_size"] = checked_option("--max-size", parse_max_size, max_size, every is not None)
    options["every"] = every or RecordConfig().every

    from sidecar.launch.launcher import run

    raise SystemExit(
        run(Launch(destination=where, config=RecordConfig(**options), clamps=clamps), words)
    )
