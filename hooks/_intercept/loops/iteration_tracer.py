"""Turns each iteration of a loop that is a site into a call, and hooks its state."""

from collections.abc import Iterable

from torch import Tensor

from ..._base.devices import capturing
from ..._base.private import LEAF, Node, node_id
from ..._base.trees import Path
from ..._graph.events import CallHidden, Obstacle
from ..._graph.memory import StateSummary
from ..._graph.module_call import ModuleCall, Paths
from ..._graph.node_hooks import hook_edge
from ..._graph.nodes import Edge, limit_recursion
from ..plans import Plan
from ..running import CallContext
from ..tracer import TRACER
from .target import Loop
from .variables import Variable

Change = tuple[Variable, list[Edge], list[Tensor | StateSummary]]
"""A variable, the edges of the tensors that an iteration put into it, and their known values."""


class IterationTracer:
    """Traces the iterations of one run. They form one sequence, unless the state is detached."""

    def __init__(
        self, loop: Loop, plan: Plan, initial: Iterable[Node], is_checkpointed: bool
    ) -> None:
        """If the `initial` state comes from an earlier run, that run's sequence is continued."""
        self._loop, self._is_checkpointed = loop, is_checkpointed
        if plan.recorders and capturing():
            TRACER.send_event(list(plan.recorders), CallHidden(self._loop, Obstacle.CUDA_GRAPH))
            plan = plan.without_recording()
        self._context = CallContext(self._loop, plan)
        self.is_active, self.wants_values = plan.is_active, "values" in plan.spec.groups
        self._loop.last_called = TRACER.passes.begun
        self._last = self._loop.history.latest(initial)
        self._paths: dict[Variable, Paths] = {}
        self._first_node: int | None = None
        self._is_linked = False
        """An iteration of the present sequence has taken something from an earlier one."""

    def add(self, nodes: range, changes: list[Change]) -> None:
        """Makes a call of one iteration, which made `nodes` and changed the state."""
        loop, plan = self._loop, self._context.plan
        if self._is_cut(nodes, changes):
            self._last = None
        position = self._last = loop.history.add(self._last, nodes.start, nodes.stop, ())
        position.sequence.checkpointed |= self._is_checkpointed
        rewrite = self._context.begin_rewrite()
        rules = None if rewrite is None else rewrite.rules
        call = ModuleCall(loop, position, plan.spec, plan.recorders, rules, order_token=None)
        tensors: dict[Edge, Paths] = {}
        values: dict[Path, Tensor | StateSummary] = {}
        for variable, edges, known in changes:
            paths = self._paths_of(variable, len(edges))
            for edge, path in zip(edges, paths, strict=True):
                tensors[edge] = (*tensors.get(edge, ()), path)
            values.update(zip(paths, known, strict=False))
        if plan.spec.statistics:
            self._keep(call, values)
        outputs = []
        for (node, output), paths in tensors.items():
            hook_edge(TRACER.passes, call, ("output", paths), node, output)
            outputs += [(path, (node_id(node), output)) for path in paths]
        position.outputs = outputs

    def _keep(self, call: ModuleCall, values: dict[Path, Tensor | StateSummary]) -> None:
        """Copies the states, as the loop may change them in place, or else summarises them."""
        whole = {path: value for path, value in values.items() if isinstance(value, Tensor)}
        is_large = call.must_summarise(TRACER.passes, list(whole.values()))
        must_copy = call.rules or not call.spec.may_summarise
        if not is_large and (must_copy or len(whole) == len(values)):
            call.values = {path: value.detach().clone() for path, value in whole.items()}
            return
        is_checked = "reach" in call.spec.groups
        summaries = {path: StateSummary.of(value, is_checked) for path, value in whole.items()}
        call.values = call.position.summarise(values | summaries)  # type: ignore[arg-type]

    def _is_cut(self, nodes: range, changes: list[Change]) -> bool:
        """Whether the whole state was detached or reset, which ends a sequence.

        The first iterations of a sequence need not be linked: a dilated loop's are not.
        """
        if self._first_node is None:
            self._first_node = nodes.start
            return False
        states = [node for _, edges, _ in changes for node, _ in edges]
        if _leads_to(states, range(self._first_node, nodes.start)):
            self._is_linked = True
        elif self._is_linked and states and len(changes) >= len(self._paths):
            self._is_linked = False
            return True
        return False

    def _paths_of(self, variable: Variable, count: int) -> Paths:
        """The output paths of a variable. A buffer has one for each of `count` writes."""
        if count != 1:
            return tuple(self._loop.path_of(f"{variable.label()}.{k}") for k in range(count))
        if variable not in self._paths:
            self._paths[variable] = (self._loop.path_of(variable.label()),)
        return self._paths[variable]


def _leads_to(nodes: list[Node], earlier: range) -> bool:
    """Whether these nodes depend on any node with an id in `earlier`."""
    seen = set(nodes)
    for node in nodes:
        limit_recursion(node)
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                at = node_id(source)
                if at in earlier:
                    return True
                if earlier.stop <= at != LEAF:
                    seen.add(source)
                    nodes.append(source)
    return False
