"""What the commands' options share: errors that name the option, and help in sections."""

from collections.abc import Callable, Mapping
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


class SectionedCommand(click.Command):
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
