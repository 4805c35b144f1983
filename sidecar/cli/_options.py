"""The options that choose a part of a run, and errors that name their option."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from sidecar.terms.errors import UsageError

_T = TypeVar("_T")


def checked_option(name: str, parse: Callable[..., _T], *given: Any) -> _T:
    """An option's value. If it is wrong, the command ends as click would end it."""
    try:
        return parse(*given)
    except UsageError as error:
        raise click.BadParameter(str(error), param_hint=f"'{name}'") from None


def _parse_steps(context: click.Context, option: click.Parameter, text: str | None) -> slice | None:
    """A:B as a slice. Either end may be left out."""
    if text is None:
        return None
    match = re.fullmatch(
        r"([0-9]{0,18}):([0-9]{0,18})", text.replace(" ", "").replace("_", "").replace(",", "")
    )
    if not match:
        raise click.BadParameter(f"{text!r} is no range of steps. Write 100:200, 100: or :200")
    start, stop = int(match[1] or 0), int(match[2]) if match[2] else None
    if stop is not None and stop <= start:
        raise click.BadParameter(f"{text!r} has no step: a range stops before its second number")
    return slice(start, stop)


steps = click.option(
    "--steps", metavar="A:B", callback=_parse_steps, help="Only steps from A, and before B."
)
step = click.option("--step", type=click.IntRange(min=0), metavar="N", help="Show this step alone.")
model = click.option("--model", metavar="NAME", help="Only this model.")
attempt = click.option(
    "--attempt", type=click.IntRange(min=0), metavar="N", help="Only this attempt."
)
