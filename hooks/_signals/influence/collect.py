"""`influence` in one backward pass of one model."""

from functools import partial

from sidecar.terms.signals import Group

from ..._base.private import Node
from ..._graph.backward import BackwardPass, Graph
from ..._graph.targets import Target
from ..._intercept.process import TRACER
from ..._sites.site import Site
from ..blocks import SignalBlock, Sink
from ..choice import SignalChoice
from ..shadow import refusal
from .calls import Exit, WholeCall, exits_in
from .carry import Carried, Carry, way_back
from .sites import InfluenceSites
from .spread import Spread, along_time

_NEEDS_GRADIENT = "Call .requires_grad_() on the input"
_RAW = f"its input has no gradient, and the module is frozen in part or compiled. {_NEEDS_GRADIENT}"
_COMPILED = "torch.compile made its backward, which cannot be run twice. Leave it uncompiled"
_OVERWRITTEN = "what the gradient of its input needs was changed in place"
_PARTIAL = "the backward pass does not compute the gradient of its input"
_NO_AXIS = "its input and output have no time axis in common. Check time_dim and batch_dim"
_NO_SPREAD = "its gradient spreads along no axis that looks like time. Give its time_dim"


class InfluencePass:
    """Follows the sites' calls, and in a searching step those of every module that may be one."""

    def __init__(
        self, sites: InfluenceSites, backward: BackwardPass, choice: SignalChoice, sink: Sink
    ) -> None:
        self._sites, self._backward, self._choice, self._sink = sites, backward, choice, sink
        self._index = sites.index
        self._carries: list[Carry] = []
        self._spreads: dict[Target, list[Spread]] = {}
        self._results: list[tuple[WholeCall, int, list[Carried]]] = []
        self._refused: dict[Target, str] = {}
        self._checkpointed: set[Target] = set()

    def attach(self, graph: Graph) -> None:
        """Hooks the nodes of each call in a graph that the engine is about to run."""
        for node, way_out in exits_in(graph, self._sites):
            if way_out.call.target in self._index.paths:
                self._sites.last_pass = TRACER.passes.begun
                self._follow(node, way_out)

    def _follow(self, start: Node, way_out: Exit) -> None:
        call, sites = way_out.call, self._sites
        path = self._index.paths[call.target]
        is_site = path in sites.found or sites.is_named(path)
        if call.is_checkpointed:
            self._checkpointed.add(call.target)
        elif not call.inputs:
            self._refused[call.target] = _RAW
            return
        axes = sites.axes_to_try(call) if call.inputs else []
        if call.inputs and not axes:
            if is_site:
                self._refused[call.target] = _NO_AXIS
            return
        way = way_back(call, start)
        if (refused := refusal(way, call.is_checkpointed, allow_functions=True)) is not None:
            is_compiled = refused.reason.startswith("CompiledFunction")
            self._refused[call.target] = _COMPILED if is_compiled else refused.reason
            return
        if not way:
            return
        # Until there is a site, any module may turn out to be one in this very step.
        recorded = axes if sites.is_chosen(path) and (is_site or not sites.found) else []
        probed = axes if sites.is_searching or path not in sites.found else []
        carry = Carry(way_out, way, recorded, probed, self._on_arrival)
        for node in way:
            TRACER.passes.listen(self._backward, node.register_prehook, partial(carry.visit, node))
        self._carries.append(carry)

    def _on_arrival(self, carry: Carry) -> None:
        """Keeps the little that is needed of a call, so that its gradients can be freed."""
        call, spreads = carry.call, carry.spreads()
        axis = self._sites.stated_axis(call)
        if axis is not None:
            spread = next((each for each in spreads if each.is_sound), None)
        elif (spread := along_time(spreads, call.target.module, call.shape)) is not None:
            axis = spread.axis
        if spread is not None:
            self._spreads.setdefault(call.target, []).append(spread)
        if axis is not None:
            self._results.append((call, axis, carry.influence(axis)))
        elif self._sites.is_named(self._index.paths[call.target]):
            self._refused[call.target] = _NO_SPREAD

    def reduce(self) -> set[Target]:
        """Gives the sites' blocks to the sink, and returns the targets that it has followed."""
        sites, paths = self._sites, self._index.paths
        followed = {carry.call.target for carry in self._carries if carry.has_begun}
        for carry in self._carries:
            if carry.has_begun and not carry.has_arrived:
                self._refused[carry.call.target] = carry.refusal or _PARTIAL
        sites.learn(self._spreads)
        for call, axis, carried in self._results:
            path = paths[call.target]
            if sites.is_named(path):
                sites.found.setdefault(path, axis)
            if path not in sites.found:
                continue
            if call.overwritten is not None and call.overwritten.happened:
                self._refused[call.target] = _OVERWRITTEN
            else:
                self._add_blocks(call, axis, carried)
        for target, reason in self._refused.items():
            if sites.is_chosen(paths[target]) and self._is_worth_naming(target, reason):
                self._sink.miss(self._site(target, None), Group.INFLUENCE, reason)
        sites.steps += 1
        return followed | set(self._refused)

    def discard(self) -> None:
        """Lets go of the tensors now: each carry leads back here, which is a cycle."""
        self._carries.clear()
        self._results.clear()

    def _site(self, target: Target, time_dim: int | None) -> Site:
        path, names = self._index.paths[target], self._index.names(target)
        return Site(path, target, names, named=True, time_dim=time_dim)

    def _add_blocks(self, call: WholeCall, axis: int, carried: list[Carried]) -> None:
        site = self._site(call.target, axis)
        for number, values, mask in carried:
            signal = "influence" if len(carried) == 1 else f"influence.{number}"
            if self._choice.wants(site, signal):
                block = SignalBlock(site, signal, call.sequence, 0, values, mask.shape[1], mask)
                self._sink.add(block)

    def _is_worth_naming(self, target: Target, reason: str) -> bool:
        """A site is named. Of other modules, only the one that best shows where the cause is."""
        index, sites = self._index, self._sites
        path = index.paths[target]
        if path in sites.found or sites.is_named(path):
            return True
        if target in self._checkpointed:
            return self._checkpointed.isdisjoint(index.ancestors(target))
        if reason is _RAW and sites.found:
            return False
        inner = [each for each in index.paths if target in index.ancestors(each)]
        return not any(each in self._refused or index.paths[each] in sites.found for each in inner)
