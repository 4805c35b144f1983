"""Loop tracing on one thread, from when a listener asks for it until the next backward pass.

Tracing slows all Python code. So a session pauses while no autograd nodes are being made, as when
data is loaded, and the next call of a module resumes it.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import FrameType

import torch

from ..._base.frames import stack
from ..._base.private import Node, next_node_id, transforming
from ..._graph.events import LoopsHidden, Obstacle
from .cursor import Cursor
from .frames import CodeInfo, FrameCopy
from .known import KnownLoops, location_of
from .run import LoopRuns, TraceConfig

EVENTS_BEFORE_PAUSE = 5000
"""How many lines and calls are traced with no autograd work, before tracing pauses."""


class Session(LoopRuns, ABC):
    """Follows the loops of one thread. A subclass gets the events, and passes them to the cursors.

    No exception of ours may reach the user's code: it ends the tracing, and is kept in `failure`.
    """

    def __init__(self, known: KnownLoops, config: TraceConfig, since: int) -> None:
        super().__init__(known, config)
        self._since = self._nodes_seen = since
        self._paused_at: int | None = None
        self.is_on = False
        self.is_closed = False
        self.missed_work = False
        """Autograd nodes were made while this session was paused."""
        self.events_left = EVENTS_BEFORE_PAUSE
        self.failure: Exception | None = None
        self.open_calls = 0
        """How many calls of modules are running that may build a graph."""

    @abstractmethod
    def _listen(self) -> bool:
        """Asks Python for the events that `config` needs. False if another tool has taken them."""

    @abstractmethod
    def _stop_listening(self) -> None:
        """Undoes `_listen`, and forgets the cursors."""

    @abstractmethod
    def cursor_of(self, frame: FrameType) -> Cursor | None:
        """A frame's cursor, if it has one."""

    @abstractmethod
    def _follow(self, frame: FrameType, cursor: Cursor) -> None:
        """Has a running frame's events sent to a cursor."""

    def is_displaced(self) -> bool:
        """Whether another tool has taken the events since `_listen`."""
        return False

    def start(self, is_resumed: bool) -> None:
        """Starts or resumes tracing, also in the frames that are already running."""
        is_locked_out = any(each.obstacle is Obstacle.OTHER_TRACER for each in self.hidden)
        if self.failure is not None or (is_locked_out and next_node_id() > self._since):
            return
        if is_locked_out:  # nothing was missed, and the debugger may have gone
            self.hidden.clear()
        frames = [(frame, self.info_of(frame)) for frame in stack(sys._getframe(1))]
        if self.config.may_pause and not is_resumed and any(i.asks_for_tracer for _, i in frames):
            self._paused_at = next_node_id()
            return
        if not self._listen():
            self.hidden.insert(0, LoopsHidden(None, Obstacle.OTHER_TRACER, self.is_on))
            return
        self.is_on, self.events_left = True, EVENTS_BEFORE_PAUSE
        self._end_pause()
        for frame, info in reversed(frames):
            if self.follows(info) and self.cursor_of(frame) is None:
                cursor = Cursor(self, info, self._since)
                cursor.join(frame)
                self._follow(frame, cursor)

    def _end_pause(self) -> None:
        if self._paused_at is not None:
            self.missed_work |= next_node_id() > self._paused_at + 2
            self._paused_at = None

    def stop(self) -> None:
        """Stops tracing, and drops the undecided loops."""
        if self.is_on:
            self.is_on, self.undecided = False, []
            self._runs.clear()
            self._stop_listening()

    def finish(self, roots: Iterable[Node]) -> None:
        """Ends the loops that are running or suspended, as a backward pass begins."""
        self._end_pause()
        if self.is_on and self.is_displaced():
            self.hidden.insert(0, LoopsHidden(None, Obstacle.OTHER_TRACER, is_cut_short=True))
        elif self.is_on:
            cursors = [(frame, self.cursor_of(frame)) for frame in stack(sys._getframe(1))]
            undecided, roots = self.undecided, list(roots)
            self.stop()
            self.undecided = undecided
            for frame, cursor in cursors:
                if cursor is not None:
                    cursor.close(frame, cut_short=True)
            for run in self.undecided[::-1]:
                run.finish_from(roots)
        self.stop()

    def fail(self, error: Exception) -> None:
        """Keeps an exception for the listeners, and stops tracing until the next step."""
        self.failure = self.failure or error
        self.stop()

    def pause_if_idle(self, is_idle: bool = False) -> None:
        """Pauses if no autograd node was made in the last `EVENTS_BEFORE_PAUSE` events."""
        self.events_left = EVENTS_BEFORE_PAUSE
        before, self._nodes_seen = self._nodes_seen, next_node_id()
        is_idle = is_idle or before == self._nodes_seen or transforming()
        if self.is_closed:
            self.stop()
        elif self.config.may_pause and is_idle and not self.is_busy():
            self._paused_at = self._nodes_seen
            self.stop()

    def close_call(self) -> None:
        """Notes that one of the `open_calls` has ended."""
        self.open_calls -= 1

    def is_busy(self) -> bool:
        """Whether a module's call or a loop is under way, so that pausing could lose timesteps."""
        if self.open_calls:
            return True
        runs = [run for ref in list(self._runs) if (run := ref()) is not None]
        return self.is_on and any(run.is_under_way for run in runs)

    def info_of(self, frame: FrameType | FrameCopy) -> CodeInfo:
        """What is known of a frame's code."""
        info = self.known.infos.get(id(frame.f_code))
        if info is None:
            info = self.known.infos[id(frame.f_code)] = CodeInfo(frame)
        return info

    def follows(self, info: CodeInfo) -> bool:
        """Whether a code's frames get a cursor."""
        is_wanted = self.config.is_searching or id(info.code) in self.config.codes
        return is_wanted and (info.has_loops or info.has_folds)

    def on_start(self, frame: FrameType, info: CodeInfo) -> Cursor | None:
        """Handles the start of a function. Returns its caller's cursor, if that may fold it."""
        if info.hides_loop and torch.is_grad_enabled():
            self.hide(LoopsHidden(location_of(frame).owner, Obstacle.COMPILED_EARLIER))
        if info.asks_for_tracer:
            self.pause_if_idle(is_idle=True)
        if info.as_fold is None or (caller := frame.f_back) is None:
            return None
        cursor = self.cursor_of(caller)
        if cursor is None or not cursor.info.has_folds:
            return None
        cursor.before_fold(caller, frame, info.as_fold)
        return cursor
