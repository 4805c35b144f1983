"""Detects loop iterations with `sys.monitoring` (Python 3.12+). Debuggers can run beside it."""

import sys
import threading
from types import CodeType, FrameType
from typing import Any

from sidecar.terms.guards import own_errors

from ..._base.private import eager
from .cursor import Cursor
from .session import Session

_monitoring: Any = getattr(sys, "monitoring", None)
_FREE_TOOLS = (4, 3)  # the other ids are set aside for debuggers, coverage and the like


class MonitoringSession(Session):
    """Gets line events for traced functions, and every call's event while looking for new loops."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._cursors: dict[int, Cursor] = {}
        """Each frame's loop tracker, by `id`, as holding the frame would keep its tensors alive."""

    def _listen(self) -> bool:
        return _TOOL.join(self)

    def _stop_listening(self) -> None:
        self._cursors = {}
        _TOOL.leave(self)

    def cursor_of(self, frame: FrameType) -> Cursor | None:
        cursor = self._cursors.get(id(frame))
        return cursor if cursor is not None and cursor.info.code is frame.f_code else None

    def _follow(self, frame: FrameType, cursor: Cursor) -> None:
        self._cursors[id(frame)] = cursor
        _TOOL.enable(frame.f_code)

    def on_call(self, frame: FrameType) -> bool:
        """Handles the start of a function. Returns False if its later calls need no events."""
        info = self.info_of(frame)
        if info.is_of_interest:
            # a frame that raised may have left its cursor under this id
            self._cursors.pop(id(frame), None)
            if self.on_start(frame, info) is not None:
                _TOOL.enable(info.code)
            if self.is_on and self.follows(info):
                self._follow(frame, Cursor(self, info))
            self._count_event()
        return info.is_of_interest

    def on_line(self, frame: FrameType, offset: int) -> None:
        cursor = self.cursor_of(frame)
        # A generator that started before tracing did has no cursor yet.
        if cursor is None and self.follows(info := self.info_of(frame)):
            cursor = self._cursors[id(frame)] = Cursor(self, info)
        if cursor is not None:
            cursor.at(frame, offset)
        self._count_event()

    def on_yield(self, frame: FrameType, _: Any) -> None:
        if (cursor := self.cursor_of(frame)) is not None:
            cursor.suspend(frame)

    def on_return(self, frame: FrameType, result: Any) -> None:
        if (cursor := self.cursor_of(frame)) is not None:
            del self._cursors[id(frame)]
            cursor.close(frame)
        if frame.f_back is not None and (caller := self.cursor_of(frame.f_back)) is not None:
            caller.after_fold(frame, result)

    def _count_event(self) -> None:
        self.events_left -= 1
        if self.events_left < 0:
            self.pause_if_idle()


class _Tool:
    """Our registration with `sys.monitoring`, which the sessions of all threads share."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._id: int | None = None
        self._sessions: dict[int, MonitoringSession] = {}
        self._enabled: dict[int, CodeType] = {}

    def join(self, session: MonitoringSession) -> bool:
        """Sends this thread's events to a session. False if there is no free tool id."""
        with self._lock:
            if self._id is None and not self._register():
                return False
            self._sessions[threading.get_ident()] = session
            for code in session.config.codes.values():
                self.enable(code)
            self._set_global_events()
        return True

    def leave(self, session: MonitoringSession) -> None:
        """Undoes `join`. After the last session, no code is instrumented for us."""
        with self._lock:
            self._sessions = {key: s for key, s in self._sessions.items() if s is not session}
            if self._id is None:
                return
            self._set_global_events()
            if not self._sessions:
                while self._enabled:
                    _monitoring.set_local_events(self._id, self._enabled.popitem()[1], 0)
                for event in self._callbacks():
                    _monitoring.register_callback(self._id, event, None)
                _monitoring.free_tool_id(self._id)
                self._id = None

    def enable(self, code: CodeType) -> None:
        """Asks for all events of one code object."""
        if id(code) not in self._enabled and self._id is not None:
            self._enabled[id(code)] = code
            _monitoring.set_local_events(self._id, code, sum(self._callbacks()))

    def _register(self) -> bool:
        self._id = next((each for each in _FREE_TOOLS if _monitoring.get_tool(each) is None), None)
        if self._id is not None:
            _monitoring.use_tool_id(self._id, "grad-sidecar")
            for event, callback in self._callbacks().items():
                _monitoring.register_callback(self._id, event, callback)
        return self._id is not None

    def _set_global_events(self) -> None:
        is_searching = any(session.config.is_searching for session in self._sessions.values())
        _monitoring.set_events(self._id, _monitoring.events.PY_START if is_searching else 0)

    def _callbacks(self) -> dict[int, Any]:
        events = _monitoring.events
        return {
            events.PY_START: self._on_start,
            events.LINE: self._on_line,
            events.JUMP: self._on_jump,
            events.PY_YIELD: self._on_yield,
            events.PY_RETURN: self._on_return,
        }

    def _send(self, method: Any, *args: Any) -> Any:
        session = self._sessions.get(threading.get_ident())
        if session is None:
            return None
        try:
            return method(session, *args)
        except own_errors() as error:
            session.fail(error)
            return None

    @eager
    def _on_start(self, code: CodeType, offset: int) -> Any:
        is_of_interest = self._send(MonitoringSession.on_call, sys._getframe(1))
        return _monitoring.DISABLE if is_of_interest is False else None

    @eager
    def _on_line(self, code: CodeType, line: int) -> None:
        frame = sys._getframe(1)
        self._send(MonitoringSession.on_line, frame, frame.f_lasti)

    @eager
    def _on_jump(self, code: CodeType, source: int, target: int) -> Any:
        if target > source:
            return _monitoring.DISABLE
        self._send(MonitoringSession.on_line, sys._getframe(1), target)
        return None

    @eager
    def _on_yield(self, code: CodeType, offset: int, value: Any) -> None:
        self._send(MonitoringSession.on_yield, sys._getframe(1), value)

    @eager
    def _on_return(self, code: CodeType, offset: int, value: Any) -> None:
        self._send(MonitoringSession.on_return, sys._getframe(1), value)


_TOOL = _Tool()
