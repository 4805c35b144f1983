"""Follows one execution of one loop, from its first iteration to its last.

A run starts undecided: it notes which tensors each iteration leaves in the loop's variables. After
a few iterations, a `StateDetector` finds the state among them. If there is any, the iterations so
far and all later ones go to an `IterationTracer`.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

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
    transforming,
    without_function_modes,
)
from ..._graph.events import LoopsHidden, Obstacle
from ..._graph.memory import StateSummary
from ..._graph.nodes import Edge
from ..contexts import plan_for
from ..tracer import TRACER
from .bytecode import LoopCode
from .detector import EdgeId, InnerCall, Iteration, StateDetector, is_covered_by_sites
from .iteration_tracer import Change, IterationTracer
from .known import KnownLoops, location_of
from .operations import assigned_parts, written_values
from .target import Loop, LoopLocation
from .variables import Scope, Variable, scan

_SHORTEST = 3
"""The fewest iterations that make a loop a site."""
_JUDGED_AFTER = (4, 20, 64, 256)
"""The iteration counts at which state is looked for. The later ones find state that starts late."""
_MOST_COPIED = 1 << 20  # elements, while a run is undecided
_MOST_REJECTIONS = 16  # of one loop in one step, as an inner loop may run at every timestep
_MOST_CALLS = 10_000  # noted of one iteration


class TraceConfig(NamedTuple):
    """Which loops are followed: all if `is_searching`, or else only the known ones in `loops`."""

    is_searching: bool
    may_pause: bool
    loops: frozenset[LoopCode]
    codes: dict[int, CodeType]
    """The code objects of `loops`, and of the functions that fold over them, by `id`."""


class LoopRuns:
    """The runs of one thread until its next backward pass. `Session` adds Python's line events."""

    def __init__(self, known: KnownLoops, config: TraceConfig) -> None:
        self.known, self.config = known, config
        self.undecided: list[LoopRun] = []
        """The running loops that may or may not be sites."""
        self.hidden: list[LoopsHidden] = []
        self.rejections: Counter[tuple[LoopCode, int]] = Counter()
        """How often a loop was judged to be no site, by its code and the `id` of its caller's."""
        self._runs: set[weakref.ref[LoopRun]] = set()

    def new_run(self, code: LoopCode, start: int, frame: FrameType) -> "LoopRun | None":
        """Starts to follow a loop, from the node id `start`. None if it is not wanted."""
        caller = None if frame.f_back is None else frame.f_back.f_code
        if self.config.is_searching:
            is_wanted = self.rejections[code, id(caller)] < _MOST_REJECTIONS
        else:
            is_wanted = code in self.config.loops
        if not (is_wanted or self.known.of(code)) or transforming():
            return None
        run = LoopRun(self, code, start, caller)
        self.undecided.append(run)
        self._runs.add(weakref.ref(run, self._runs.discard))
        return run

    def note_inner(self, call: InnerCall) -> None:
        """Tells the undecided runs of a call inside them."""
        for run in self.undecided:
            if len(run.calls) < _MOST_CALLS:
                run.calls.append(call)

    def hide(self, event: LoopsHidden) -> None:
        """Notes a loop that cannot be traced. The listeners are told when backward begins."""
        if event not in self.hidden:
            self.hidden.append(event)


class LoopRun:
    """Reads a loop's variables at the end of each iteration.

    An iteration that changes no tensor is counted with the next one that does.
    """

    def __init__(
        self, session: LoopRuns, code: LoopCode, start: int, caller: CodeType | None
    ) -> None:
        self.code, self._caller = code, caller
        self._session, self._start, self._checked = session, start, start
        self._names = tuple(dict.fromkeys((*code.carried, *code.assigned)))
        first_pass = TRACER.thread.first_pass
        self._placeholders = None if first_pass is None else first_pass.placeholders
        self.calls: list[InnerCall] = []
        """The calls made during the current iteration, while the run is undecided."""
        self.iterations: list[Iteration] = []
        self.is_undecided = True
        self._reads = self._copied = 0
        self._initial: set[EdgeId] = set()
        self._held: list[Node] = []
        self._location: LoopLocation | None = None
        self._is_checkpointed = False
        self._variables: list[Variable] = []
        self._iteration_tracer: IterationTracer | None = None
        self._as_call: InnerCall | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether a pause in the tracing could lose timesteps."""
        return self._iteration_tracer is not None or (self.is_undecided and bool(self.iterations))

    def begin(self, frame: FrameType) -> None:
        """Notes where the initial state is in the graph, as it may come from an earlier run."""
        earlier = [loop for loop in self._session.known.of(self.code) if loop.history.last]
        if earlier:
            scope = variables_of(frame, self._names)
            with without_function_modes():
                for variable in {each for loop in earlier for each in loop.variables}:
                    if edge := self._edge(variable.fetch(scope)):
                        self._initial.add((node_id(edge[0]), edge[1]))

    def end_iteration(self, frame: FrameType, scope: Scope | None = None) -> None:
        """Reads the variables, from the frame if no `scope` is given."""
        if next_node_id() == self._checked or not (self._iteration_tracer or self.is_undecided):
            return
        if scope is None:
            scope = variables_of(frame, self._names)
        with without_function_modes():
            if self._iteration_tracer is not None:
                hidden_from_modes(self._add_timestep, self._iteration_tracer, scope)
            else:
                hidden_from_modes(self._observe, frame, scope)
        self._checked = next_node_id()

    def finish(self, frame: FrameType, scope: Scope | None = None, cut_short: bool = False) -> None:
        """Called when the loop has ended, or backward begins inside it."""
        roots: list[Node] = []
        if self.is_undecided and self._is_long_enough():
            scope = scope or variables_of(frame, self._names)
            with without_function_modes():
                found = self._scan(scope, self.iterations[-1].calls)
            roots = [edge[0] for _, _, edge in found]
        self.finish_from(roots, cut_short)

    def finish_from(self, roots: Iterable[Node], cut_short: bool = False) -> None:
        """Like `finish`, given nodes that lead back to the iterations."""
        if self.is_undecided and self._is_long_enough():
            self._judge(roots, is_last=True, is_cut_short=cut_short)
        elif self.is_undecided:
            self._decide()
        self._iteration_tracer = None

    def _is_long_enough(self) -> bool:
        return len(self.iterations) >= (1 if self._session.known.of(self.code) else _SHORTEST)

    def _edge(self, tensor: Tensor | None) -> Edge | None:
        if tensor is None:
            return None
        if self._placeholders is not None:
            return self._placeholders.edge(tensor)
        try:
            node = tensor.grad_fn
        except own_errors(RuntimeError):  # torch refuses this view, as its base has changed
            return None
        return None if node is None else (node, tensor.output_nr)

    def _add_timestep(self, iteration_tracer: IterationTracer, scope: Scope) -> None:
        """Traces one iteration of a loop that is known to be a site."""
        changes: list[Change] = []
        for variable in self._variables:
            tensor = variable.fetch(scope)
            edge = self._edge(tensor)
            if tensor is not None and edge is not None and node_id(edge[0]) >= self._start:
                edges = written_values(edge, self._start, self.code)
                values = [tensor] if edges == [edge] else []
                if iteration_tracer.wants_values and not values:
                    values = assigned_parts(edge[0], tensor, edges)
                changes.append((variable, edges, [*values]))
        if changes:
            nodes = range(self._start, next_node_id())
            iteration_tracer.add(nodes, changes)
            self._start = nodes.stop
            if self._as_call is not None:
                self._as_call.end_node = nodes.stop

    def _scan(self, scope: Scope, calls: list[InnerCall]) -> list[tuple[Variable, Tensor, Edge]]:
        called = {id(call.target.module) for call in calls}
        missed_calls = self.code.is_one_line and not self.iterations
        tensors = scan(self.code, scope, None if missed_calls else called)
        return [(name, each, edge) for name, each in tensors if (edge := self._edge(each))]

    def _observe(self, frame: FrameType, scope: Scope) -> None:
        """Notes one iteration of an undecided run, and judges the loop when it is time to."""
        found = self._scan(scope, self.calls)
        changed = [each for each in found if node_id(each[2][0]) >= self._start]
        self._reads += 1
        if changed:
            self._add_iteration(frame, changed)
        count = len(self.iterations)
        if self._reads >= 2 * _JUDGED_AFTER[-1]:
            self.finish_from(edge[0] for _, _, edge in found)
        elif changed and count in _JUDGED_AFTER:
            was_rejected = self.code in self._session.known.rejected
            longest = _JUDGED_AFTER[1] if was_rejected else _JUDGED_AFTER[-1]
            self._judge([edge[0] for _, _, edge in found], is_last=count >= longest)

    def _add_iteration(self, frame: FrameType, found: list[tuple[Variable, Tensor, Edge]]) -> None:
        """Notes the tensors that an iteration made, with copies or summaries of their values."""
        known = self._session.known
        if self._location is None:
            self._location = location_of(frame, self._caller if self.code.is_fold else None)
            self._is_checkpointed = checkpoint_frame()[0] is not None
        iteration = Iteration(range(self._start, next_node_id()), {}, {}, {}, self.calls)
        states = {variable for each in known.of(self.code) for variable in each.variables}
        needs_whole = known.needs_whole_states(self.code)
        may_copy = self._placeholders is None and not capturing()
        for variable, tensor, (node, output) in found:
            if tensor.is_nested or tensor.layout is not torch.strided:
                continue
            edge_id = iteration.edge_ids[variable] = node_id(node), output
            iteration.shapes[variable] = tensor.shape
            if variable in states:
                self._held.append(node)  # a later `detach` must not hide it from the detector
            if may_copy and edge_id not in iteration.values:
                self._copied += tensor.numel()
                if self._copied <= _MOST_COPIED or (variable in states and needs_whole):
                    iteration.values[edge_id] = tensor.detach().clone()
                else:
                    iteration.values[edge_id] = StateSummary.of(tensor, with_sample=True)
        self.iterations.append(iteration)
        self._start, self.calls = iteration.nodes.stop, []

    def _judge(self, roots: Iterable[Node], is_last: bool, is_cut_short: bool = False) -> None:
        """Makes the loop a site, rejects it, or leaves it undecided for more iterations."""
        assert self._location is not None
        session, roots = self._session, [*roots, *self._held]
        detector = StateDetector(self.code, self.iterations, roots)
        is_short = len(self.iterations) < _SHORTEST
        if not is_short and detector.is_stack_of_layers():
            return self._reject()
        weights = frozenset(detector.weights)
        loop = session.known.match(self.code, self._location, weights)
        state = []
        if not is_short and (loop is None or session.config.is_searching):
            state = detector.state(is_cut_short)
        if loop is None:
            if state and all(is_covered_by_sites(detector, variable) for variable in state):
                return self._reject()
            # Some state may change only every few iterations.
            if not is_last and (not state or len(self.iterations) < _JUDGED_AFTER[1]):
                return None
            if not state:
                return self._decide() if is_short else self._reject()
        if self._placeholders is not None:
            session.hide(LoopsHidden(self._location.owner, Obstacle.REENTRANT_LOOP))
            return self._reject()
        is_new = loop is None
        if loop is None:
            loop = Loop(self.code, self._location, weights)
            session.known.add(loop, roots)
        self._accept(loop, detector, state, is_new)

    def _accept(
        self, loop: Loop, detector: StateDetector, state: list[Variable], is_new: bool
    ) -> None:
        """Makes the loop a site, and traces the iterations that have run so far."""
        iterations, variables = self.iterations, loop.variables
        taken = {variable.label() for variable in variables}
        edge_ids = {each.edge_ids.get(variable) for each in iterations for variable in variables}
        for variable in state:
            is_alias = all(each.edge_ids.get(variable) in {None, *edge_ids} for each in iterations)
            if variable.label() not in taken and not is_alias:
                variables.append(variable)
        loop.inner.update(call.target for each in iterations for call in each.calls)
        self._decide()
        self._as_call = InnerCall(loop, iterations[0].nodes.start, end_node=self._start)
        self._session.note_inner(self._as_call)
        if (entry := self._session.known.offer(loop, is_new)) is None:
            return
        owners = loop.history.owners
        initial = [
            node for edge_id, node in detector.sources.items() if edge_id in self._initial
        ] or [node for (at, _), node in detector.sources.items() if owners.at(at) is not None]
        traced = IterationTracer(loop, plan_for(entry), initial, self._is_checkpointed)
        if not traced.is_active:
            self._as_call.end_node = 1 << 62
            return
        self._variables, self._iteration_tracer = list(variables), traced
        for iteration in iterations:
            changed = [variable for variable in self._variables if variable in iteration.edge_ids]
            if changed:
                changes = [_change(detector, iteration, v, traced.wants_values) for v in changed]
                traced.add(iteration.nodes, changes)

    def _reject(self) -> None:
        """Decides that the loop is no site, so that less time is spent on its later runs."""
        self._session.rejections[self.code, id(self._caller)] += 1
        self._session.known.rejected.add(self.code)
        self._decide()

    def _decide(self) -> None:
        """Stops noting iterations."""
        self.is_undecided = False
        if self in self._session.undecided:
            self._session.undecided.remove(self)
        self.iterations, self.calls, self._held = [], [], []


def _change(
    detector: StateDetector, iteration: Iteration, variable: Variable, wants_values: bool
) -> Change:
    edge_id, edges = iteration.edge_ids[variable], detector.edges(iteration, variable)
    value = iteration.values.get(edge_id)
    if value is not None and [(node_id(node), output) for node, output in edges] == [edge_id]:
        return variable, edges, [value]
    if wants_values and isinstance(value, Tensor):
        return variable, edges, [*assigned_parts(detector.nodes[edge_id[0]], value, edges)]
    return variable, edges, []
