"""The progress bar of the commands that read a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[str, float], None]]:
    """Yields a `progress` for `open_run`. The bar shows only on a terminal, and leaves no trace."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    hidden = not (wanted and console.is_interactive)
    with Progress(*columns, console=console, transient=True, disable=hidden) as bar:
        task = bar.add_task("Opening the run", total=1)
        yield lambda label, done: bar.update(task, description=label, completed=done)
