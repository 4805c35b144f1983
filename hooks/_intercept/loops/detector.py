"""Tells from the autograd graph which of a loop's variables are recurrent state.

A variable is state if it depends on its own earlier values, does not grow as a cache does, and is
used for more than accumulating. An `Iteration` holds node ids and no nodes, so an undecided loop
keeps no graph alive.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ..._base.modules import is_scripted
from ..._base.private import CHECKPOINT_NODE, LEAF, Node, node_id, own_parameters
from ..._graph.memory import StateSummary
from ..._graph.nodes import Edge, limit_recursion
from ..._graph.targets import Builtin, CustomModule, Target
from .bytecode import LoopCode, reachable
from .operations import only_gathers, only_masks, only_moves, weights_in, written_values
from .target import Loop, LoopWeight
from .variables import Variable

EdgeId: TypeAlias = tuple[int, int]
"""A node's id, and which of its outputs."""


@dataclass(slots=True)
class InnerCall:
    """The call of a module, a tap or another loop during an iteration."""

    target: Target
    first_node: int
    states: list[EdgeId] = field(default_factory=list)
    """For a built-in: its arguments after the first, where a cell takes its state."""
    outputs: list[EdgeId] = field(default_factory=list)
    end_node: int = 0
    """For an inner loop: the node id at which its last iteration ended."""


class Iteration(NamedTuple):
    """What one iteration did: the node ids that it made, and the variables that it changed."""

    nodes: range
    edge_ids: dict[Variable, EdgeId]
    """The new tensor of each variable that it changed."""
    shapes: dict[Variable, Any]
    values: dict[EdgeId, Tensor | StateSummary]
    """Copies or summaries, for the statistics of the forward pass."""
    calls: list[InnerCall]


class StateDetector:
    """Analyses the nodes that some iterations made, as far as `roots` depend on them."""

    def __init__(self, loop: LoopCode, iterations: list[Iteration], roots: Iterable[Node]) -> None:
        self._loop, self.iterations = loop, iterations
        self.nodes: dict[int, Node] = {}
        self.sources: dict[EdgeId, Node] = {}
        """The tensors, other than leaves, that the iterations took from before the loop."""
        self._users: dict[int, list[EdgeId]] = defaultdict(list)
        floor, waiting = iterations[0].nodes.start, list(roots)
        while waiting:
            node = waiting.pop()
            at = node_id(node)
            if not floor <= at != LEAF or at in self.nodes:
                continue
            self.nodes[at] = node
            limit_recursion(node)
            for source, output in node.next_functions:
                if source is not None and (made := node_id(source)) != LEAF:
                    if made >= floor:
                        self._users[made].append((at, output))
                        waiting.append(source)
                    elif at < iterations[-1].nodes.stop:
                        self.sources[made, output] = source
        self._ids = sorted(self.nodes)

    def _made_in(self, iteration: Iteration) -> list[Node]:
        first = bisect_left(self._ids, iteration.nodes.start)
        end = bisect_left(self._ids, iteration.nodes.stop)
        return [self.nodes[at] for at in self._ids[first:end]]

    def edges(self, iteration: Iteration, variable: Variable) -> list[Edge]:
        """The tensors that an iteration put into a variable, if they are still in the graph."""
        at, output = iteration.edge_ids.get(variable, (-1, 0))
        if at not in self.nodes:
            return []
        return written_values((self.nodes[at], output), iteration.nodes.start, self._loop)

    @cached_property
    def weights(self) -> dict[LoopWeight, int]:
        """The leaves that both of the last two iterations use. Inputs differ between them."""
        used = [weights_in(self._made_in(each), derived=True) for each in self.iterations[-2:]]
        return {weight: size for weight, size in used[0].items() if weight in used[-1]}

    def is_stack_of_layers(self) -> bool:
        """Whether this is `for layer in layers`: iterations use more new weights than old."""
        seen: set[LoopWeight] = set()
        new: Counter[bool] = Counter()
        reused = 0
        for number, iteration in enumerate(self.iterations):
            used = weights_in(self._made_in(iteration), derived=False)
            used |= _weights_of_calls(iteration.calls, used)
            if number:
                for weight, elements in used.items():
                    if weight in seen:
                        reused += elements
                    else:
                        new[weight.is_parameter] += elements
            seen.update(used)
        # A new leaf that is no parameter is taken for an input, unless there are no other weights.
        return new[True] > reused or (new[False] > 0 and not (reused or self.weights))

    def state(self, is_cut_short: bool) -> list[Variable]:
        """The variables that are recurrent state, with one name for each tensor.

        If backward began inside the last iteration, that one is ignored when judging accumulators,
        as it may have used the loss in any way.
        """
        whole = self.iterations[:-1] if is_cut_short else self.iterations
        carried = [each for each in self._carried() if not self._grows(each)]
        return self._without_aliases([each for each in carried if self._is_read(each, whole)])

    def _carried(self) -> list[Variable]:
        """The variables that depend, through the iterations, on their own earlier values."""
        feeds: dict[Variable, set[Variable]] = defaultdict(set)
        holders: dict[EdgeId, set[Variable]] = defaultdict(set)
        for iteration in self.iterations:
            behind: dict[int, set[Variable]] = {}
            for node in self._made_in(iteration):
                found = behind[node_id(node)] = set()
                for source, output in node.next_functions:
                    if source is not None:
                        at = node_id(source)
                        found.update(behind.get(at) or holders.get((at, output), ()))
            for variable, edge_id in iteration.edge_ids.items():
                feeds[variable].update(behind.get(edge_id[0], ()))
                holders[edge_id].add(variable)
        return [each for each in list(feeds) if each in reachable(feeds[each], feeds.__getitem__)]

    def _grows(self, variable: Variable) -> bool:
        """Whether it gets larger at each iteration, as a cache of keys or of outputs does."""
        sizes = [prod(each.shapes[variable]) for each in self.iterations if variable in each.shapes]
        return all(before < after for before, after in pairwise(sizes))

    def _is_read(self, variable: Variable, iterations: list[Iteration]) -> bool:
        """Whether later iterations compute with a variable, and do more than accumulate into it."""
        end = iterations[-1].nodes.stop
        users: list[int] = []
        for iteration in iterations:
            at, output = iteration.edge_ids.get(variable, (-1, 0))
            direct = (user for user, each in self._users.get(at, ()) if each == output)
            users += [user for user in direct if iteration.nodes.stop <= user < end]
        seen = set(users)
        for user in users:
            if not only_gathers(self.nodes[user]):
                return True
            later = {each for each, _ in self._users.get(user, ()) if each < end}
            users += later - seen
            seen |= later
        return False

    def _without_aliases(self, state: list[Variable]) -> list[Variable]:
        """Keeps one variable for each tensor: the most often changed, and then the simplest."""

        def awkwardness(variable: Variable) -> tuple[int, int, list[int]]:
            changes = sum(variable in iteration.edge_ids for iteration in self.iterations)
            return -changes, len(variable.steps), [kind for kind, _ in variable.steps]

        kept: dict[str, Variable] = {}
        taken: set[Edge] = set()
        for variable in sorted(state, key=awkwardness):
            tensors = {edge for each in self.iterations for edge in self.edges(each, variable)}
            if not tensors <= taken and variable.label() not in kept:
                kept[variable.label()] = variable
                taken |= tensors
        return [variable for variable in state if variable in kept.values()]


def _weights_of_calls(calls: list[InnerCall], used: dict[LoopWeight, int]) -> dict[LoopWeight, int]:
    """The weights that the graph does not show, such as frozen ones. A module counts as one."""
    shown, found = {weight.leaf for weight in used}, {}
    for module in {id(call.target): call.target.module for call in calls}.values():
        if module is not None:
            found[LoopWeight(id(module), (), True)] = 1
            for parameter in own_parameters(module).values():
                if parameter is not None and id(parameter) not in shown:
                    found[LoopWeight(id(parameter), (), True)] = parameter.numel()
    return found


def is_covered_by_sites(detector: StateDetector, variable: Variable) -> bool:
    """Whether each value of a variable is a site's output, or goes into a built-in as its state."""
    # The calls of the first iteration may not have been seen.
    for iteration, following in pairwise(detector.iterations[1:]):
        sites = [call for call in iteration.calls if _is_site(call.target)]
        cells = [call for call in following.calls if isinstance(call.target, Builtin)]
        if any(iteration.edge_ids.get(variable) in call.states for call in cells):
            return True
        edges = detector.edges(iteration, variable)
        if not all(_is_output(edge, iteration, sites) for edge in edges):
            return False
    return True


def _is_site(target: Target) -> bool:
    """Whether a target will be a site, given that each iteration calls it."""
    if isinstance(target, CustomModule):
        module = target.module
        return module is not None and not is_scripted(module) and target.look_for_state()
    return True


def _is_output(edge: Edge, iteration: Iteration, sites: list[InnerCall]) -> bool:
    """Whether a tensor is what the sites returned, perhaps reshaped, concatenated or masked."""
    edges, seen, has_output = [edge], {edge}, False
    for node, output in edges:
        if node_id(node) not in iteration.nodes:
            continue
        if any(_returned(call, (node, output)) for call in sites):
            has_output = True
        elif only_moves(node) or only_masks(node):
            earlier = {each for each in node.next_functions if each[0] is not None} - seen
            edges += earlier
            seen |= earlier
        else:
            return False
    return has_output


def _returned(call: InnerCall, edge: Edge) -> bool:
    at = node_id(edge[0])
    if isinstance(call.target, Loop):
        return call.first_node <= at < call.end_node
    if type(edge[0]) is CHECKPOINT_NODE:  # its node is made first, and the calls in it make none
        return call.first_node > at
    return (at, edge[1]) in call.outputs
