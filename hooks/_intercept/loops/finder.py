"""Decides when loops are traced. At other times no trace function is installed."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import torch

from sidecar.terms.guards import own_errors

from ..._base.private import (
    eager,
    in_backward,
    next_node_id,
    node_id,
    transforming,
    without_function_modes,
)
from ..._base.trees import outputs_in
from ..._graph.backward import BackwardPass
from ..._graph.forward_hooks import AfterForward, ForwardCall
from ..._graph.protocols import Listener, LoopDemand
from ..._graph.targets import Builtin
from ..tracer import TRACER
from .detector import EdgeId, InnerCall
from .known import KnownLoops
from .monitoring import MonitoringSession
from .run import TraceConfig
from .session import Session
from .settrace import SettraceSession

_LONGEST_WAIT = 256  # backward passes
_TRIES = 3  # passes of several kinds may take turns


class SearchSchedule:
    """Schedules a search for new loops after a forward pass with a new number of nodes.

    It backs off exponentially, as sequences of varying length change the number at every step.
    """

    def __init__(self) -> None:
        self._searched: set[int] = set()
        self._noticed: set[int] = set()
        self._tries = self._wait = self._count = 0
        self.is_due = False
        """The next forward pass that is recorded should be searched."""

    def note_search(self, nodes: int) -> None:
        """Notes a forward pass that was searched from end to end."""
        self._tries = max(self._tries - 1, 0) if nodes in self._searched else 0
        self._searched.add(nodes)
        self._count += 1
        self._wait = min((1 << min(self._count, 16)) >> 3, _LONGEST_WAIT)
        self.is_due = self._tries > 0 and self._wait <= 0

    def note_pass(self, nodes: int, was_recorded: bool) -> None:
        """Notes a forward pass that was not searched, and makes a search due if its size is new.

        Recording adds nodes, so the new size of a pass that was not recorded gets one search only.
        """
        self._wait -= 1
        if nodes not in self._searched and was_recorded:
            self._tries = _TRIES
        elif nodes not in self._searched and nodes not in self._noticed:
            self._noticed.add(nodes)
            self._tries = max(self._tries, 1)
        self.is_due = self._tries > 0 and self._wait <= 0


class _Thread(threading.local):
    session: Session | None = None
    since: int | None = None
    """The next node id when the last backward pass ended, or the first handle opened."""
    is_in_pass = False


class LoopFinder:
    """Gives each thread that runs a forward pass a `Session`, while any listener wants one."""

    def __init__(self) -> None:
        self.is_wanted = False
        """Some listener wants loops traced until the next backward pass."""
        self._sessions: list[Session] = []
        self._forget()
        atexit.register(self._close_sessions)  # a trace function would outlive its modules
        if hasattr(os, "register_at_fork"):  # a DataLoader worker must not be slowed
            os.register_at_fork(after_in_child=self._close_sessions)

    def _forget(self) -> None:
        self._thread, self._known, self._searches = _Thread(), KnownLoops(), SearchSchedule()
        self._must_not_pause = False
        self._has_repeated_search = False
        """A search that missed work during a pause is repeated once, without pauses."""
        self._demands: dict[Listener, LoopDemand] = {}
        self._config: TraceConfig | None = None
        self._changes = -1
        """The registry's count, when the listeners were last asked."""

    def update(self) -> None:
        """Asks the listeners what they want, and starts or stops tracing."""
        thread = self._thread
        if not TRACER.is_open:
            self._close_sessions()
            self.is_wanted = False
            TRACER.registry.pause_routes(False)
            return self._forget()
        if thread.is_in_pass or in_backward():
            return None
        if thread.since is None:
            thread.since = next_node_id()
        self._demands = {each: wish for each in TRACER.everyone() if (wish := each.loop_demand())}
        self._config = self._new_config(max(self._demands.values(), default=LoopDemand.NONE))
        self.is_wanted, self._changes = self._config is not None, TRACER.registry.changes
        TRACER.registry.pause_routes(self.is_wanted)
        if self._config is None:
            return self._close_sessions()
        for session in self._sessions:
            session.config = self._config
        return self._start(is_resumed=False)

    def _new_config(self, demand: LoopDemand) -> TraceConfig | None:
        """What the sessions must trace to meet a demand. None if they need trace nothing."""
        known = self._known.wanted()
        is_due = self._searches.is_due or self._must_not_pause
        is_searching = demand > LoopDemand.RECORD or (demand is LoopDemand.RECORD and is_due)
        if not (is_searching or known):
            return None
        may_pause = demand < LoopDemand.ALL and not self._must_not_pause
        may_pause &= all(each.location.is_in_forward for each in known)
        codes = [code for each in known for code in (each.code.code, each.location.caller) if code]
        loops = frozenset(each.code for each in known)
        return TraceConfig(is_searching, may_pause, loops, {id(code): code for code in codes})

    @eager
    def resume(self) -> None:
        """Resumes tracing on this thread, as a forward pass may be about to begin."""
        thread = self._thread
        session = thread.session
        if session is not None and session.is_on and not session.is_closed:
            return
        if not (thread.is_in_pass or in_backward() or torch.compiler.is_compiling()):
            self._start(is_resumed=True)

    def session(self) -> Session | None:
        """This thread's session, resumed if need be. None if loops are not traced."""
        self.resume()
        session = self._thread.session
        return session if session is not None and session.is_on else None

    def _start(self, is_resumed: bool) -> None:
        """Starts or resumes this thread's session."""
        thread, config = self._thread, self._config
        if config is None or torch.utils.data.get_worker_info() is not None:
            return
        if thread.session is not None and thread.session.is_closed:
            thread.session.stop()
            thread.session = None
        if thread.session is None:
            kind = MonitoringSession if hasattr(sys, "monitoring") else SettraceSession
            since = next_node_id() if thread.since is None else thread.since
            thread.session = kind(self._known, config, since)
            self._sessions.append(thread.session)
        try:
            thread.session.start(is_resumed)
        except own_errors() as error:
            thread.session.fail(error)

    def _close_sessions(self, sessions: list[Session] | None = None) -> None:
        """Closes these, or all. Under `settrace`, another thread's stops at its next event."""
        for session in list(self._sessions if sessions is None else sessions):
            with suppress(ValueError):  # another thread has just closed it
                self._sessions.remove(session)
            session.is_closed, session.events_left = True, 0
            if session is self._thread.session or isinstance(session, MonitoringSession):
                session.stop()
        self._thread.session = None

    def note_call(self, call: ForwardCall) -> AfterForward | None:
        """Tells the undecided loops of a module's call. The returned hook takes its output."""
        builds_graph = torch.is_grad_enabled() or TRACER.thread.first_pass
        if builds_graph:
            self.resume()
        session = self._thread.session
        if session is None or not (builds_graph or session.undecided) or transforming():
            return None
        session.open_calls += 1  # tracing must not pause inside it
        call.on_exit += (session.close_call,)
        if not session.undecided:
            return None
        inner = InnerCall(call.target, next_node_id())
        if isinstance(call.target, Builtin):
            inner.states = _edge_ids_in(session, (call.args[1:], call.kwargs))
        session.note_inner(inner)
        return lambda _, output: inner.outputs.extend(_edge_ids_in(session, output))

    def before_pass(self, backward: BackwardPass) -> None:
        """Stops tracing, and hooks the last iterations."""
        thread = self._thread
        own, thread.is_in_pass = thread.session, True
        nodes = 0 if thread.since is None else next_node_id() - thread.since
        sessions = self._end_sessions(backward) if self._sessions else ()
        if own is not None:
            self._known.may_be_incomplete |= own.missed_work
        if own is None or not own.config.is_searching:
            self._searches.note_pass(nodes, was_recorded=bool(self._demands))
        elif own.missed_work and not self._has_repeated_search:
            self._must_not_pause = self._has_repeated_search = True
        else:
            self._must_not_pause = False
            self._searches.note_search(nodes)
        for session in sessions:
            self._report(session)

    def _end_sessions(self, backward: BackwardPass) -> list[Session]:
        own = self._thread.session
        # Another thread may be in the middle of a forward pass that this pass is no part of.
        sessions = [each for each in list(self._sessions) if each is own or not each.is_busy()]
        if own is not None:
            try:
                own.finish(edge[0] for edge, _ in backward.graph.roots)
            except own_errors() as error:
                own.fail(error)
        self._close_sessions(sessions)
        return sessions

    def _report(self, session: Session) -> None:
        """Tells the listeners what a session missed. The user's `try` cannot swallow it here."""
        for event in session.hidden:
            TRACER.send_event(TRACER.everyone(), event)
        if session.failure is not None:
            for listener in list(self._demands):
                listener.on_error(session.failure)

    def after_pass(self) -> None:
        """Called when every listener has finished a pass."""
        thread = self._thread
        thread.is_in_pass, thread.since = False, next_node_id()
        may_have_changed = self._changes != TRACER.registry.changes or self._must_not_pause
        if self.is_wanted or may_have_changed or self._searches.is_due:
            self.update()


def _edge_ids_in(session: Session, value: Any) -> list[EdgeId]:
    """The `EdgeId` of each tensor of the graph inside a value."""
    first_pass = TRACER.thread.first_pass
    try:
        with without_function_modes():
            tensors = [each for _, each in outputs_in(value)]
            if first_pass is None:
                edges = [(each.grad_fn, each.output_nr) for each in tensors]
            else:
                edges = list(filter(None, map(first_pass.placeholders.edge, tensors)))
        return [(node_id(node), output) for node, output in edges if node is not None]
    except own_errors() as error:
        session.fail(error)
        return []


LOOP_FINDER = LoopFinder()
