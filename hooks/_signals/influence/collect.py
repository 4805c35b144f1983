"""Records `influence` in one backward pass of one model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sidecar.terms.signals import Group

from ..._base.private import Node
from ..._graph.backward import BackwardPass, Graph
from ..._graph.nodes import key_at
from ..._graph.targets import Target
from ..._intercept.process import TRACER
from ..._sites.site import Site
from ..blocks import SignalBlock, Sink
from ..choice import SignalChoice
from ..masks import nonzero
from ..safe_nodes import why_not_twice
from ..side_backward import Grads, SideBackward, path_between
from .calls import OutputEdge, SequenceCall, outputs_in_graph
from .sites import Axes, InfluenceSites
from .spread import Spread, along_time, seed_probe

_NEEDS_GRADIENT = "Call .requires_grad_() on the input"
_RAW = f"its input has no gradient, and the module is frozen in part or compiled. {_NEEDS_GRADIENT}"
_COMPILED = "torch.compile made its backward, which cannot be run twice. Leave it uncompiled"
_OVERWRITTEN = "what the gradient of its input needs was changed in place"
_PARTIAL = "the backward pass does not compute the gradient of its input"
_NO_AXIS = "its input and output have no time axis in common. Check time_dim and batch_dim"
_NO_SPREAD = "its gradient spreads along no axis that looks like time. Give its time_dim"


class _CallInfluence:
    """Sends second gradients from one call's output back to its inputs."""

    def __init__(
        self, backward: BackwardPass, path: list[Node], output: OutputEdge, time_axis: int | None
    ) -> None:
        self._backward, self._path, self._output = backward, path, output
        self.call, self._stated_axis = output.call, time_axis
        self.sides: list[SideBackward] = []
        self.has_begun = False
        self._spreads: list[Spread] = []
        self._origins: dict[Axes, Tensor] = {}
        self.rows: list[tuple[int, Tensor, Tensor]] = []
        """For each input: its number, its `influence`, and which of those rows exist."""

    @property
    def spread(self) -> Spread | None:
        """How a probe spread along the time axis, if one did."""
        if self._stated_axis is not None:
            return next((each for each in self._spreads if each.is_sound), None)
        return along_time(self._spreads, self.call.target.module, self.call.shape)

    @property
    def time_axis(self) -> int | None:
        """The axis of time, as it was stated or as the probes show it."""
        if self._stated_axis is None and (spread := self.spread) is not None:
            return spread.axis
        return self._stated_axis

    def probe(self, axes: Axes) -> None:
        """Tests whether an axis is time. Call it before `record`, which needs the answer."""
        self._send(axes, lambda grad: seed_probe(grad, axes.time), self._keep_spread)

    def record(self, axes: Axes) -> None:
        """Takes the `influence` along an axis, if that turns out to be time."""
        self._send(axes, partial(self._seed_origins, axes), self._keep_rows)

    def _send(
        self,
        axes: Axes,
        to_seed: Callable[[Tensor], None],
        reduce: Callable[[Axes, dict[int, Tensor]], None],
    ) -> None:
        """`to_seed` changes a copy of the output's gradient. `reduce` gets those of the inputs."""
        inputs, output, last = axes.inputs_of(self.call), self._output, self._path[-1]
        side = SideBackward(self._path, ends={each.key for each in inputs})

        def seed(node: Node, real: Grads) -> None:
            if node is last and (grad := real[output.output]) is not None:
                self.has_begun = True
                side.add(key_at(node, output.output), output.changed_copy(grad, to_seed))

        def at_inputs() -> None:
            grads = {each.number: side.grads[each.key] for each in inputs if each.key in side.grads}
            if grads:
                reduce(axes, grads)

        side.attach(partial(TRACER.passes.listen, self._backward), seed, at_inputs)
        self.sides.append(side)

    def _keep_spread(self, axes: Axes, grads: dict[int, Tensor]) -> None:
        self._spreads.append(Spread.of(list(grads.values()), axes.time))

    def _seed_origins(self, axes: Axes, grad: Tensor) -> None:
        """Leaves only each sample's last row that is not zero."""
        rows = axes.arranged(grad)
        steps = torch.arange(len(rows), device=grad.device)[:, None]
        origins = self._origins[axes] = torch.where(nonzero(rows, 2), steps, -1).amax(0)
        _keep_only(rows, steps == origins)

    def _keep_rows(self, axes: Axes, grads: dict[int, Tensor]) -> None:
        """Lines the samples up, so that each counts back from its own origin."""
        if axes.time == self.time_axis:
            for number, grad in grads.items():
                rows = axes.arranged(grad)
                lags, samples = (torch.arange(size, device=rows.device) for size in rows.shape[:2])
                positions = self._origins[axes] - lags[:, None]
                values, mask = rows[positions.clamp(min=0), samples], positions >= 0
                self.rows.append((number, _keep_only(values, mask), mask))


def _keep_only(rows: Tensor, mask: Tensor) -> Tensor:
    return rows.masked_fill_(~mask.view(*mask.shape, *[1] * (rows.dim() - 2)), 0)


class InfluencePass:
    """Measures `influence` at each site in one pass. A searching step also looks for new sites."""

    def __init__(
        self, sites: InfluenceSites, backward: BackwardPass, choice: SignalChoice, sink: Sink
    ) -> None:
        self._sites, self._backward, self._choice, self._sink = sites, backward, choice, sink
        self._index = sites.index
        self._calls: list[_CallInfluence] = []
        self._refused: dict[Target, str] = {}
        self._checkpointed: set[Target] = set()

    def attach(self, graph: Graph) -> None:
        """Hooks the nodes of each call in a graph that the engine is about to run."""
        for node, output in outputs_in_graph(graph, self._sites):
            if output.call.target in self._index.paths:
                self._sites.last_pass = TRACER.passes.begun
                if (reason := self._follow(node, output)) is not None:
                    self._refused[output.call.target] = reason

    def _follow(self, start: Node, output: OutputEdge) -> str | None:
        """Hooks the nodes of one call. Returns the reason if it cannot be followed."""
        call, sites = output.call, self._sites
        name = self._index.paths[call.target]
        is_site = name in sites.found or sites.is_named(name)
        if call.is_checkpointed:
            self._checkpointed.add(call.target)
        elif not call.inputs:
            return _RAW
        candidates = sites.axes_to_try(call) if call.inputs else []
        if call.inputs and not candidates:
            return _NO_AXIS if is_site else None
        inputs = {each.key for each in call.inputs}
        path = path_between([start], lambda edge: key_at(*edge) in inputs, call.nodes.start)
        if (refusal := why_not_twice(path, call.is_checkpointed, is_asked_for=True)) is not None:
            return _COMPILED if refusal.reason.startswith("CompiledFunction") else refusal.reason
        if path:
            followed = _CallInfluence(self._backward, path, output, sites.stated_axis(call))
            self._calls.append(followed)
            if sites.is_searching or name not in sites.found:
                for axes in candidates:
                    followed.probe(axes)
            # Until there is a site, any module may turn out to be one in this very step.
            if sites.is_chosen(name) and (is_site or not sites.found):
                for axes in candidates:
                    followed.record(axes)
        return None

    def reduce(self) -> set[Target]:
        """Gives the sites' blocks to the sink, and returns the targets that it has followed."""
        sites, paths = self._sites, self._index.paths
        begun = [each for each in self._calls if each.has_begun]
        finished: list[_CallInfluence] = []
        spreads: dict[Target, list[Spread]] = {}
        for each in begun:
            stopped = [side.failure or _PARTIAL for side in each.sides if side.nodes_left]
            if stopped:
                self._refused[each.call.target] = stopped[0]
                continue
            finished.append(each)
            if (spread := each.spread) is not None:
                spreads.setdefault(each.call.target, []).append(spread)
        sites.learn(spreads)
        for each in finished:
            self._add_blocks(each)
        for target, reason in self._refused.items():
            if sites.is_chosen(paths[target]) and self._is_worth_naming(target, reason):
                self._sink.miss(self._site(target, None), Group.INFLUENCE, reason)
        sites.steps += 1
        return {each.call.target for each in begun} | set(self._refused)

    def _site(self, target: Target, time_dim: int | None) -> Site:
        path, names = self._index.paths[target], self._index.names(target)
        return Site(path, target, names, named=True, time_dim=time_dim)

    def _add_blocks(self, followed: _CallInfluence) -> None:
        call: SequenceCall = followed.call
        sites, path, axis = self._sites, self._index.paths[call.target], followed.time_axis
        if sites.is_named(path):
            if axis is None:
                self._refused[call.target] = _NO_SPREAD
                return
            sites.found.setdefault(path, axis)
        if path not in sites.found:
            return
        if call.overwritten is not None and call.overwritten.happened:
            self._refused[call.target] = _OVERWRITTEN
            return
        site = self._site(call.target, axis)
        for number, values, mask in followed.rows:
            signal = "influence" if len(followed.rows) == 1 else f"influence.{number}"
            if self._choice.wants(site, signal):
                block = SignalBlock(site, signal, call.sequence, 0, values, mask.shape[1], mask)
                self._sink.add(block)

    def _is_worth_naming(self, target: Target, reason: str) -> bool:
        """Whether to report a module's refusal: for a site, or the module nearest to the cause."""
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
