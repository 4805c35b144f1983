"""What `capture`, `watch` and `steer` return."""

from collections.abc import Callable
from typing import Self


class Handle:
    """Active until it is closed, or its `with` block ends."""

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close

    def close(self) -> None:
        """Stops recording or steering, and removes every hook."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
