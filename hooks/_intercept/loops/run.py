"""One execution of one loop: first its trial, and then its timesteps."""

from collections.abc import Iterable
from enum import Enum, auto
from types import CodeType, FrameType
from typing import Protocol

import torch
from torch import Tensor

from sidecar.terms.guards import own_errors

from ..._base.devices import capturing
from ..._base.frames import variables_of
from ..._base.private import (
    Node,
    checkpoint_frame,
    hidden_from_modes,
    next_node_id,
    node_id,
    without_function_modes,
)
from ..._graph.events import LoopsHidden, Obstacle
from ..._graph.memory import StateSummary
from ..._graph.nodes import Edge
from ..tracer import Tracer
from .bytecode import LoopCode
from .given import is_given
from .known import KnownLoop, KnownLoops, Place
from .operations import written_values
from .timesteps import Change, Timesteps
from .trial import InnerCall, Iteration, Mark, Trial
from .variables import Scope, Variable, scan

SHORTEST = 3
"""The fewest iterations that make a loop a site."""
_TRIALS = (4, 20, 64, 256)
"""After how many iterations a loop is judged. The later ones find state that starts late."""
_MOST_COPIED = 1 << 20  # elements, in a trial


class Outcome(Enum):
    """How a trial ended."""

    SITE = auto()
    NO_SITE = auto()
    TOO_SHORT = auto()


class RunSession(Protocol):
    """What a run needs of its session."""

    tracer: Tracer
    known: KnownLoops

    @property
    def is_searching(self) -> bool:
        """Whether new loops, and new state of known ones, are looked for."""

    @property
    def was_blind(self) -> bool:
        """Whether autograd work has ever been done during a pause."""

    def is_new(self, code: LoopCode) -> bool:
        """Whether a loop has never had a long trial."""

    def end_trial(self, run: "Run", outcome: Outcome) -> None:
        """Takes the news that a run is no longer under trial."""

    def note_inner(self, call: InnerCall) -> None:
        """Tells the loops under trial of a call."""

    def hide(self, event: LoopsHidden) -> None:
        """Has the listeners told of a loop that cannot be traced."""


class Run:
    """Reads a loop's variables at the end of each iteration.

    An iteration that changes no tensor is counted with the next one that does.
    """

    def __init__(
        self, session: RunSession, code: LoopCode, start: int, caller: CodeType | None = None
    ) -> None:
        self.code, self.caller = code, caller
        self._session, self._start, self._checked = session, start, start
        self._names = tuple(dict.fromkeys((*code.carried, *code.assigned)))
        first_pass = session.tracer.thread.first_pass
        self._stand_ins = None if first_pass is None else first_pass.stand_ins
        self.calls: list[InnerCall] = []
        """Those of the iteration that is running, during the trial."""
        self.iterations: list[Iteration] = []
        self.is_on_trial = True
        self._looks = self._copied = 0
        self._initial: set[Mark] = set()
        self._held: list[Node] = []
        self._place: Place | None = None
        self._is_checkpointed = False
        self._variables: list[Variable] = []
        self._timesteps: Timesteps | None = None
        self._as_call: InnerCall | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether a pause in the tracing could lose timesteps."""
        return self._timesteps is not None or (self.is_on_trial and bool(self.iterations))

    def begin(self, frame: FrameType) -> None:
        """Notes the initial state, if it may come from an earlier run."""
        earlier = [each for each in self._session.known.of(self.code) if each.loop.history.last]
        if earlier:
            scope = variables_of(frame, self._names)
            with without_function_modes():
                for variable in {each for known in earlier for each in known.variables}:
                    if edge := self._edge(variable.fetch(scope)):
                        self._initial.add((node_id(edge[0]), edge[1]))

    def end_iteration(self, frame: FrameType, scope: Scope | None = None) -> None:
        """Reads the variables, from the frame if no `scope` is given."""
        if next_node_id() == self._checked or not (self._timesteps or self.is_on_trial):
            return
        if scope is None:
            scope = variables_of(frame, self._names)
        with without_function_modes():
            if self._timesteps is not None:
                hidden_from_modes(self._add_timestep, self._timesteps, scope)
            else:
                hidden_from_modes(self._add_to_trial, frame, scope)
        self._checked = next_node_id()

    def finish(self, frame: FrameType, scope: Scope | None = None, cut_short: bool = False) -> None:
        """Called when the loop has ended, or backward begins inside it."""
        roots: list[Node] = []
        if self.is_on_trial and self._is_long_enough():
            with without_function_modes():
                found = self._scan(
                    scope or variables_of(frame, self._names), self.iterations[-1].calls
                )
            roots = [edge[0] for _, _, edge in found]
        self.finish_from(roots, cut_short)

    def finish_from(self, roots: Iterable[Node], cut_short: bool = False) -> None:
        """Like `finish`, given nodes that lead back to the iterations."""
        if self.is_on_trial and self._is_long_enough():
            self._judge(roots, is_last=True, is_cut_short=cut_short)
        elif self.is_on_trial:
            self._end_trial(Outcome.TOO_SHORT)
        self._timesteps = None

    def _is_long_enough(self) -> bool:
        return len(self.iterations) >= (1 if self._session.known.of(self.code) else SHORTEST)

    def _edge(self, tensor: Tensor | None) -> Edge | None:
        if tensor is None:
            return None
        if self._stand_ins is not None:
            return self._stand_ins.edge(tensor)
        try:
            node = tensor.grad_fn
        except own_errors(RuntimeError):  # torch refuses this view, as its base has changed
            return None
        return None if node is None else (node, tensor.output_nr)

    def _add_timestep(self, timesteps: Timesteps, scope: Scope) -> None:
        changes: list[Change] = []
        for variable in self._variables:
            tensor = variable.fetch(scope)
            edge = self._edge(tensor)
            if tensor is not None and edge is not None and node_id(edge[0]) >= self._start:
                edges = written_values(edge, self._start, self.code)
                changes.append((variable, edges, tensor if edges == [edge] else None))
        if changes:
            nodes = range(self._start, next_node_id())
            timesteps.add(nodes, changes)
            self._start = nodes.stop
            if self._as_call is not None:
                self._as_call.end_node = nodes.stop

    def _scan(self, scope: Scope, calls: list[InnerCall]) -> list[tuple[Variable, Tensor, Edge]]:
        called = {id(call.target.module) for call in calls}
        missed_calls = self.code.is_one_line and not self.iterations
        tensors = scan(self.code, scope, None if missed_calls else called)
        return [(name, each, edge) for name, each in tensors if (edge := self._edge(each))]

    def _add_to_trial(self, frame: FrameType, scope: Scope) -> None:
        found = self._scan(scope, self.calls)
        changed = [each for each in found if node_id(each[2][0]) >= self._start]
        self._looks += 1
        if changed:
            self._add_iteration(frame, changed)
        count = len(self.iterations)
        if self._looks >= 2 * _TRIALS[-1]:
            self.finish_from(edge[0] for _, _, edge in found)
        elif changed and count in _TRIALS:
            longest = _TRIALS[-1] if self._session.is_new(self.code) else _TRIALS[1]
            self._judge([edge[0] for _, _, edge in found], is_last=count >= longest)

    def _add_iteration(self, frame: FrameType, found: list[tuple[Variable, Tensor, Edge]]) -> None:
        known = self._session.known
        if self._place is None:
            self._place = known.place_of(frame, self.caller)
            self._is_checkpointed = checkpoint_frame()[0] is not None
        iteration = Iteration(range(self._start, next_node_id()), {}, {}, {}, self.calls)
        states = {variable for each in known.of(self.code) for variable in each.variables}
        needs_whole = known.needs_whole_states(self.code)
        may_copy = self._stand_ins is None and not capturing()
        for variable, tensor, (node, output) in found:
            if tensor.is_nested or tensor.layout is not torch.strided:
                continue
            mark = iteration.marks[variable] = node_id(node), output
            iteration.shapes[variable] = tensor.shape
            if variable in states:
                self._held.append(node)  # a later `detach` must not hide it from the trial
            if may_copy and mark not in iteration.values:
                self._copied += tensor.numel()
                if self._copied <= _MOST_COPIED or (variable in states and needs_whole):
                    iteration.values[mark] = tensor.detach().clone()
                else:
                    iteration.values[mark] = StateSummary.of(tensor, with_sample=True)
        self.iterations.append(iteration)
        self._start, self.calls = iteration.nodes.stop, []

    def _judge(self, roots: Iterable[Node], is_last: bool, is_cut_short: bool = False) -> None:
        """Makes the loop a site, rejects it, or lets the trial go on."""
        assert self._place is not None
        session, roots = self._session, [*roots, *self._held]
        trial = Trial(self.code, self.iterations, roots)
        is_short = len(self.iterations) < SHORTEST
        if not is_short and trial.is_stack_of_layers():
            return self._end_trial(Outcome.NO_SITE)
        weights = frozenset(trial.weights)
        known = session.known.match(self.code, self._place, weights)
        state = []
        if not is_short and (known is None or session.is_searching):
            state = trial.state(is_cut_short)
        if known is None:
            if state and all(is_given(trial, variable) for variable in state):
                return self._end_trial(Outcome.NO_SITE)
            # Some state may change only every few iterations.
            if not is_last and (not state or len(self.iterations) < _TRIALS[1]):
                return None
            if not state:
                return self._end_trial(Outcome.TOO_SHORT if is_short else Outcome.NO_SITE)
        if self._stand_ins is not None:
            session.hide(LoopsHidden(self._place.owner, Obstacle.REENTRANT_LOOP))
            return self._end_trial(Outcome.NO_SITE)
        is_new = known is None
        known = known or session.known.add(self.code, self._place, weights, roots)
        self._accept(known, trial, state, is_new)

    def _accept(self, known: KnownLoop, trial: Trial, state: list[Variable], is_new: bool) -> None:
        session, loop, iterations = self._session, known.loop, self.iterations
        taken = {variable.label() for variable in known.variables}
        marks = {each.marks.get(variable) for each in iterations for variable in known.variables}
        for variable in state:
            is_alias = all(each.marks.get(variable) in {None, *marks} for each in iterations)
            if variable.label() not in taken and not is_alias:
                known.variables.append(variable)
        loop.inner.update(call.target for each in iterations for call in each.calls)
        self._end_trial(Outcome.SITE)
        self._as_call = InnerCall(loop, iterations[0].nodes.start, end_node=self._start)
        session.note_inner(self._as_call)
        is_unseen = is_new and session.was_blind and not known.place.is_in_forward
        if (entry := session.known.offer(known, is_unseen)) is None:
            return
        owners = loop.history.owners
        initial = [node for mark, node in trial.sources.items() if mark in self._initial] or [
            node for (at, _), node in trial.sources.items() if owners.at(at) is not None
        ]
        timesteps = Timesteps(session.tracer, entry, initial, self._is_checkpointed)
        if not timesteps.is_active:
            self._as_call.end_node = 1 << 62
            return
        self._variables, self._timesteps = list(known.variables), timesteps
        for iteration in iterations:
            changed = [variable for variable in self._variables if variable in iteration.marks]
            if changed:
                timesteps.add(iteration.nodes, [_change(trial, iteration, v) for v in changed])

    def _end_trial(self, outcome: Outcome) -> None:
        self.is_on_trial = False
        self._session.end_trial(self, outcome)
        self.iterations, self.calls, self._held = [], [], []


def _change(trial: Trial, iteration: Iteration, variable: Variable) -> Change:
    mark, edges = iteration.marks[variable], trial.edges(iteration, variable)
    is_whole = [(node_id(node), output) for node, output in edges] == [mark]
    return variable, edges, iteration.values.get(mark) if is_whole else None
