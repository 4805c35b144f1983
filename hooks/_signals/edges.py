"""The `inputs` and `params` signals of a custom module: the gradients that each call sends back.

Read-only hooks on the graph's edges see each part before autograd adds them up. If one call covers
many timesteps, its backward runs again for each, on that timestep's part of the output's gradient.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, sample_axis, timed
from .._base.private import CHECKPOINT_NODE, Node, node_id
from .._base.trees import Path
from .._graph.backward import Graph
from .._graph.module_call import ModuleCall, is_plain_linear
from .._graph.node_hooks import receivers_of
from .._graph.nodes import Edge, Key, cast_leaf, edges_from, key_at, keys_at
from .._graph.sequences import CallPosition
from .._graph.targets import CustomModule
from .._replay.scan import precise
from .blocks import RowsBySignal, SampleRows, ShareRows, dense
from .collector import Collector, Reached, SitePass
from .side_backward import Grads, SideBackward

_MOST_TIMESTEPS = 2048  # in one call, if each runs its backward: the time grows with their square


@dataclass(slots=True)
class _Sum:
    """Adds up the gradients that one call's nodes send to one input or parameter."""

    position: CallPosition
    inputs: list[tuple[str, Path]] = field(default_factory=list)
    """The signals of that tensor as an input."""
    shares: list[str] = field(default_factory=list)
    """Its signals as a parameter."""
    edges_left: int = 0
    total: Tensor | None = None


class InputsAndShares(Collector):
    """The groups `inputs` and `params` of a custom module."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._inputs = RowsBySignal(SampleRows, at.sink, at.site)
        self._shares = RowsBySignal(ShareRows, at.sink, at.site)
        self._sums: list[_Sum] = []
        self._checkpoints: dict[int, tuple[CallPosition, dict[Key, _Sum]]] = {}
        """By node id: the reentrant checkpoints that lie inside a call."""
        self._used_outside: set[str] = set()
        """The signals of the parameters that are used outside the module's calls."""
        self._not_hooked: set[str] = set()
        """Those that `Outputs` gives, or that are known to be missing for another reason."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        is_wanted = not at.choice.groups.isdisjoint(("inputs", "params"))
        return is_wanted and isinstance(target, CustomModule) and bool(target.history.owners.calls)

    def attach(self, graph: Graph) -> None:
        target = self.at.site.target
        owners = graph.owners(target)
        sums: dict[CallPosition, dict[Key, _Sum]] = {}
        inside: dict[CallPosition, list[Node]] = {}
        outside, around = [], None
        if graph.checkpoint in self._checkpoints:
            around, its_sums = self._checkpoints[graph.checkpoint]
            sums[around] = its_sums
        for node in graph.nodes:
            if target.history.is_weight(node):
                continue  # shared by all calls, so its sum belongs to none
            position = owners.at(node_id(node)) or around
            if position is None:
                outside.append(node)
                continue
            if position not in sums:
                sums[position] = self._new_sums(position)
            inside.setdefault(position, []).append(node)
            self._hook_edges(node, position, sums[position])
        self._sums += [each for of_call in sums.values() for each in of_call.values()]
        self._note_outside_uses(outside, list(sums))
        if self.at.site.time_dim is not None and around is None:
            for position, nodes in inside.items():
                self._hook_timesteps(position, nodes)

    def _new_sums(self, position: CallPosition) -> dict[Key, _Sum]:
        at = self.at
        sums: dict[Key, _Sum] = {}
        returned = {key for _, key in position.outputs}
        for path, key in position.inputs:
            signal = at.site.names.name("input", path)
            if at.wants(signal) and key in returned:
                at.miss(signal, "the module returns it unchanged")
            elif at.wants(signal):
                sums.setdefault(key, _Sum(position)).inputs.append((signal, path))
        if at.site.time_dim is None:
            for name, key in position.parameters:
                if at.wants(f"param.{name}"):
                    sums.setdefault(key, _Sum(position)).shares.append(f"param.{name}")
        return sums

    def _hook_edges(self, node: Node, position: CallPosition, sums: dict[Key, _Sum]) -> None:
        edges: list[tuple[int | None, _Sum]] = []
        if type(node) is CHECKPOINT_NODE:  # its edges appear only when it is recomputed
            self._checkpoints[node_id(node)] = position, sums
            edges += [(None, each) for each in sums.values()]
        for k, (source, output) in enumerate(node.next_functions):
            if source is not None:
                edges += [(k, sums[key]) for key in keys_at(source, output) if key in sums][:1]
        for _, each in edges:
            each.edges_left += 1
        if edges:
            self.at.listen(node.register_hook, partial(self._add, edges))

    def _note_outside_uses(self, nodes: list[Node], positions: list[CallPosition]) -> None:
        signals = {key: f"param.{name}" for each in positions for name, key in each.parameters}
        if signals:
            for edge in edges_from(nodes):
                self._used_outside.update(signals[key] for key in keys_at(*edge) if key in signals)

    def _add(self, edges: list[tuple[int | None, _Sum]], sent: Any, _: Any) -> None:
        for k, each in edges:
            if k is not None and sent[k] is not None:
                grad = dense(sent[k].detach())
                if each.total is None:
                    each.total = grad.to(precise(grad.dtype), copy=True)
                else:
                    each.total += grad
            each.edges_left -= 1
            if not each.edges_left and not each.inputs:
                self._hand_on(each, {})  # at once, so that the shares never pile up

    def _hand_on(self, finished: _Sum, changed: dict[Any, Tensor]) -> None:
        total, finished.total = finished.total, None
        if total is None:
            return
        timesteps = self.at.site.locate(finished.position)
        for signal, path in finished.inputs:
            rows = self._inputs[timesteps.sequence, signal]
            rows.add(timesteps, total, changed.get(("input", path)), None)
        for signal in finished.shares:
            shares = self._shares[timesteps.sequence, signal]
            shares.add(timesteps.first, total, self._batch(finished.position))

    def _batch(self, position: CallPosition) -> int:
        shape = position.sequence.shapes[position.index]
        try:
            axis = sample_axis(len(shape), None, self.at.site.batch_dim)
        except NoSuchAxis:
            axis = 0
        return 1 if axis is None else shape[axis]

    def _hook_timesteps(self, position: CallPosition, nodes: list[Node]) -> None:
        """Hooks the output of a call that covers many timesteps, to find the share of each."""
        at = self.at
        wanted = {key: f"param.{name}" for name, key in position.parameters}
        wanted = {key: signal for key, signal in wanted.items() if at.wants(signal)}
        if not wanted or is_plain_linear(at.site.target.module):
            self._not_hooked.update(wanted.values())
            return
        for source, _ in edges_from(nodes):
            leaf = cast_leaf(source)
            if leaf is not None and key_at(leaf, 0) in wanted:  # autocast's copy stands for it
                wanted[key_at(source, 0)] = wanted[key_at(leaf, 0)]
        outputs = [
            (node, output, call)
            for node in nodes
            for call, slot, output in receivers_of(node)
            if isinstance(call, ModuleCall) and call.position is position and slot[0] == "output"
        ]
        side = SideBackward(nodes, ends=wanted)
        if len(outputs) != 1 or outputs[0][2].has_changed_view():
            reason = "with a time_dim, shares need one output that is not changed in place"
        elif at.site.locate(position).steps > _MOST_TIMESTEPS:
            reason = f"a call has over {_MOST_TIMESTEPS:,} timesteps, each a backward pass"
        elif refusal := side.refusal(position.sequence.checkpointed, is_asked_for=False):
            reason = refusal.reason
        else:
            edge = outputs[0][:2]
            hook = partial(self._add_timesteps, position, side, edge, wanted)
            at.listen(edge[0].register_prehook, hook)
            return
        at.miss("params", reason)
        self._not_hooked.update(wanted.values())

    @torch.no_grad()
    def _add_timesteps(
        self,
        position: CallPosition,
        side: SideBackward,
        output: Edge,
        wanted: dict[Key, str],
        real: Grads,
    ) -> None:
        """Runs the call's backward once for each timestep of its output's `real` gradient."""
        site, grad = self.at.site, real[output[1]]
        if grad is None:
            return
        sequence, first, steps = site.locate(position)
        try:
            whole = timed(grad, site.time_dim, steps)
            batch = batched(whole, site.time_dim, site.batch_dim).shape[1]
        except NoSuchAxis as problem:
            self.at.miss("params", str(problem))
            return
        latest_first = sorted(side.nodes, key=node_id, reverse=True)
        for step in range(steps):
            alone = side.grads[key_at(*output)] = torch.zeros_like(grad)
            timed(alone, site.time_dim, steps)[step] = whole[step]
            for node in latest_first:
                side.run(node)
            shares: dict[str, Tensor] = {}
            for key in wanted.keys() & side.grads.keys():
                share = side.grads.pop(key)
                shares[wanted[key]] = share.to(precise(share.dtype)) + shares.get(wanted[key], 0)
            for signal, share in shares.items():
                self._shares[sequence, signal].add(first + step, share, batch)

    def reduce(self, calls: Reached) -> None:
        reached = self.at.backward.reached
        changes = {call.position: gradients.changed for call, gradients in reached.items()}
        for each in self._sums:
            self._hand_on(each, changes.get(each.position, {}))
        for inputs in self._inputs.values():
            inputs.flush()
        for shares in self._shares.values():
            shares.flush()
        used_inside = self._not_hooked.union(signal for _, signal in self._shares)
        for signal in filter(self.at.wants, sorted(self._used_outside - used_inside)):
            self.at.miss(signal, "it is used only outside the module's calls")
