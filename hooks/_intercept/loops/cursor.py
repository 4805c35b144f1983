"""Follows one Python frame through its loops."""

from types import FrameType
from typing import Any

from ..._base.private import eager, next_node_id
from .bytecode import LoopCode
from .frames import CodeInfo
from .run import LoopRun, LoopRuns


class Cursor:
    """Turns a frame's lines and jumps into the beginnings and ends of iterations."""

    def __init__(self, session: LoopRuns, info: CodeInfo, since: int | None = None) -> None:
        """For a frame that is already running, `since` is the first node id of its loop."""
        self._new_run, self.info = session.new_run, info
        self._loops_at = info.loops_at
        self._loops: tuple[LoopCode, ...] = ()
        self._runs: list[LoopRun | None] = []
        self._heads: frozenset[int] = frozenset()
        self._offset, self._since = -1, next_node_id()
        self._joined_at = since
        self._fold: tuple[LoopRun | None, int, LoopCode] | None = None
        self._folded: Any = None
        """What the fold's function last returned."""

    @eager
    def at(self, frame: FrameType, offset: int) -> None:
        """Handles a line event or a backward jump, which may start, advance or end loops."""
        if self._fold is not None:
            self._end_fold(frame)
        loops = self._loops_at.get(offset, ())
        if loops is not self._loops:
            self._move(frame, loops)
        if offset in self._heads:
            for loop, run in zip(loops, self._runs, strict=True):
                if run is not None and offset in loop.heads:
                    run.end_iteration(frame)
        self._offset, self._since = offset, next_node_id()

    def join(self, frame: FrameType) -> None:
        """Starts a `LoopRun` for each loop that an already running frame is inside."""
        offset = frame.f_lasti
        while offset > 0 and offset not in self._loops_at and _is_cache(frame, offset):
            offset -= 2
        self._move(frame, self._loops_at.get(offset, ()))
        self._joined_at = None

    def _move(self, frame: FrameType, loops: tuple[LoopCode, ...]) -> None:
        """Ends the loops that the frame has left, and starts a run for each that it has entered."""
        depth = 0
        while depth < min(len(loops), len(self._loops)) and loops[depth] is self._loops[depth]:
            depth += 1
        self._leave(frame, depth, cut_short=False)
        for loop in loops[depth:]:
            start = self._joined_at
            if start is None and loop.is_one_line:
                start = self._since
            run = self._new_run(loop, next_node_id() if start is None else start, frame)
            if run is not None and not loop.is_one_line:
                run.begin(frame)
            self._runs.append(run)
        self._loops = loops
        self._heads = frozenset().union(*(loop.heads for loop in loops))

    def _leave(self, frame: FrameType, depth: int, cut_short: bool) -> None:
        while len(self._runs) > depth:
            loop, run = self._loops[len(self._runs) - 1], self._runs.pop()
            if run is not None:
                # What follows a comprehension on its line may assign the same variable.
                if cut_short or not (loop.is_for and self._offset in loop.heads):
                    run.end_iteration(frame)
                run.finish(frame, cut_short=cut_short)

    def suspend(self, frame: FrameType) -> None:
        """Ends the current iteration when a generator yields, as it may never resume."""
        if self._runs and (run := self._runs[-1]) is not None:
            run.end_iteration(frame)

    def close(self, frame: FrameType, cut_short: bool = False) -> None:
        """Ends all the frame's loops, when it returns or backward begins."""
        self._end_fold(frame)
        self._leave(frame, 0, cut_short)
        self._loops, self._heads = (), frozenset()

    def before_fold(self, frame: FrameType, callee: FrameType, body: LoopCode) -> None:
        """Called when the frame calls a function. Repeated calls from one place are a fold."""
        if self._fold is None or self._fold[1:] != (frame.f_lasti, body):
            self._end_fold(frame)
            run = self._new_run(body, next_node_id(), callee)
            self._fold = run, frame.f_lasti, body
            if run is not None:
                run.begin(callee)

    def after_fold(self, callee: FrameType, result: Any) -> None:
        """Ends one iteration of a fold, with what the function returned."""
        if self._fold is not None and self._fold[2].code is callee.f_code:
            run, _, body = self._fold
            if run is not None:
                self._folded = {body.carried[0]: result}
                run.end_iteration(callee, self._folded)

    def _end_fold(self, frame: FrameType) -> None:
        if self._fold is not None:
            run, scope = self._fold[0], self._folded
            self._fold = self._folded = None
            if run is not None:
                run.finish(frame, scope)


def _is_cache(frame: FrameType, offset: int) -> bool:
    """Whether an offset is in an instruction's inline cache, as `f_lasti` is during a call."""
    return frame.f_code.co_code[offset] == 0
