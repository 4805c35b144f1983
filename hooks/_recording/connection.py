"""A model's outlet, which under `sidecar run` is made only when there is something to send."""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from typing import Any

from sidecar.terms.events import EventKind

from .outlet import Outlet


class Connection:
    """Holds events until there is an outlet, and has the model flushed before the link closes."""

    def __init__(
        self, open_outlet: Callable[[], Outlet | None], flush: Callable[[Outlet], None]
    ) -> None:
        self._open_outlet, self._flush = open_outlet, flush
        self.outlet: Outlet | None = None
        self._waiting: list[tuple[EventKind, dict[str, Any], int]] = []
        self._pid = os.getpid()
        self._finalizer: Any = None

    def connect(self) -> Outlet | None:
        """The outlet, asked for again if there is none yet."""
        if self.outlet is None and (outlet := self._open_outlet()) is not None:
            self.outlet = outlet
            # Each runs before the link's own. A multiprocessing child runs only the second.
            atexit.register(self.close)
            self._finalizer = multiprocessing.util.Finalize(None, self.close, exitpriority=2)
        while self.outlet is not None and self._waiting:
            self.outlet.emit_event(*self._waiting.pop(0))
        return self.outlet

    def emit_event(self, kind: EventKind, detail: dict[str, Any], step: int) -> None:
        """Stores an event, now or once there is an outlet."""
        self._waiting.append((kind, detail, step))
        self.connect()

    def close(self) -> None:
        """Stores what is still held. A forked child leaves that to its parent."""
        finalizer, self._finalizer = self._finalizer, None
        if finalizer is None or self.outlet is None:
            return
        finalizer.cancel()
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            self._flush(self.outlet)
