"""Gets line events from `sys.settrace`, on Python 3.11. Only one tool at a time can use it."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from sidecar.terms.guards import own_errors

from ..._base.frames import stack
from ..._base.private import eager
from ..tracer import TRACER
from .cursor import Cursor
from .session import Session

_YIELD = dis.opmap["YIELD_VALUE"]


class SettraceSession(Session):
    """Sees every call, and the lines of the frames that it follows."""

    def _listen(self) -> bool:
        if sys.gettrace() != (self._on_call if self.is_on else None):
            return False
        sys.settrace(self._on_call)
        return True

    def is_displaced(self) -> bool:
        return bool(sys.gettrace() != self._on_call)

    def _stop_listening(self) -> None:
        if not self.is_displaced():
            sys.settrace(None)
        for frame in stack(sys._getframe(1)):
            if isinstance(frame.f_trace, _FrameTrace):
                frame.f_trace = None

    def cursor_of(self, frame: FrameType) -> Cursor | None:
        trace = frame.f_trace
        return trace.cursor if isinstance(trace, _FrameTrace) and trace.session is self else None

    def _follow(self, frame: FrameType, cursor: Cursor) -> None:
        frame.f_trace = _FrameTrace(self, cursor, None)

    @eager
    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        """The global trace function. It returns a local one for each frame that is followed."""
        try:
            self.events_left -= 1
            if self.events_left < 0:
                self.pause_if_idle()
            key, config = id(frame.f_code), self.config
            if not (config.is_searching or key in config.codes):
                return None
            info = self.known.infos.get(key) or self.info_of(frame)
            if not info.is_of_interest or self.cursor_of(frame) is not None:
                return None  # a generator that goes on keeps its trace function
            if not (torch.is_grad_enabled() or TRACER.thread.first_pass):
                return None
            fold_cursor = self.on_start(frame, info)
            cursor = Cursor(self, info) if self.follows(info) else None
            if self.is_on and (cursor or fold_cursor):
                frame.f_trace_lines = cursor is not None
                return _FrameTrace(self, cursor, fold_cursor)
        except own_errors() as error:
            self.fail(error)
        return None


@contextmanager
def without_line_tracing() -> Iterator[None]:
    """Takes our trace function out for a while, as it halves the speed of Python code."""
    trace = sys.gettrace()
    session = getattr(trace, "__self__", None)
    if not isinstance(session, SettraceSession):
        yield
        return
    try:
        sys.settrace(None)
        yield
    finally:
        if session.is_on:
            sys.settrace(trace)


@dataclass(slots=True, eq=False)
class _FrameTrace:
    """The trace function of one frame."""

    session: SettraceSession
    cursor: Cursor | None
    fold_cursor: Cursor | None
    """The cursor of its caller, if that calls it through `reduce` or the like."""

    @eager
    def __call__(self, frame: FrameType, event: str, result: Any) -> Any:
        session, cursor = self.session, self.cursor
        if not session.is_on:
            return None
        try:
            if event == "line":
                if cursor is not None:
                    cursor.at(frame, frame.f_lasti)
                session.events_left -= 1
                if session.events_left < 0:
                    session.pause_if_idle()
            elif event == "return":
                if cursor is not None and frame.f_code.co_code[frame.f_lasti] == _YIELD:
                    cursor.suspend(frame)
                elif cursor is not None:
                    cursor.close(frame)
                if self.fold_cursor is not None:
                    self.fold_cursor.after_fold(frame, result)
        except own_errors() as error:
            session.fail(error)
        return None  # the frame keeps the trace function that it has
