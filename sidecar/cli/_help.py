"""Help that groups a command's options."""

from collections.abc import Mapping
from typing import Any

import click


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
