"""The `inputs` and `params` signals of a custom module: the gradients that each call sends back.

Read-only hooks on the graph's edges see each part before autograd adds them up.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .._base.axes import NoSuchAxis, sample_axis
from .._base.private import CHECKPOINT_NODE, Node, node_id
from .._base.trees import Path
from .._graph.backward import Graph
from .._graph.nodes import Key, keys_at
from .._graph.sequences import CallPosition, Sequence
from .._graph.targets import CustomModule
from .._replay.scan import precise
from .blocks import SampleRows, ShareRows, dense
from .collector import Collector, Reached, SitePass
from .timestep_shares import hook_timestep_shares


@dataclass(slots=True)
class _Sum:
    """The sum over the edges from one call into one tensor."""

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
        self._inputs: dict[tuple[Sequence, str], SampleRows] = {}
        self._shares: dict[tuple[Sequence, str], ShareRows] = {}
        self._sums: list[_Sum] = []
        self._checkpoints: dict[int, tuple[CallPosition, dict[Key, _Sum]]] = {}
        """By node id: the reentrant checkpoints that lie inside a call."""
        self._used_inside: set[str] = set()
        self._used_outside: set[str] = set()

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
                self._used_inside |= hook_timestep_shares(
                    self.at, position, nodes, self._share_rows
                )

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
        if not signals:
            return
        for source, output in (edge for node in nodes for edge in node.next_functions):
            if source is not None:
                keys = keys_at(source, output)
                self._used_outside.update(signals[key] for key in keys if key in signals)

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
        at = self.at
        timesteps = at.site.locate(finished.position)
        for signal, path in finished.inputs:
            key = timesteps.sequence, signal
            if key not in self._inputs:
                self._inputs[key] = SampleRows(at.sink, at.site, signal, timesteps.sequence)
            self._inputs[key].add(timesteps, total, changed.get(("input", path)), None)
        for signal in finished.shares:
            rows = self._share_rows(timesteps.sequence, signal)
            rows.add(timesteps.first, total, self._batch(finished.position))

    def _share_rows(self, sequence: Sequence, signal: str) -> ShareRows:
        self._used_inside.add(signal)
        if (sequence, signal) not in self._shares:
            self._shares[sequence, signal] = ShareRows(self.at.sink, self.at.site, signal, sequence)
        return self._shares[sequence, signal]

    def _batch(self, position: CallPosition) -> int:
        shape = position.sequence.shapes[position.index]
        try:
            axis = sample_axis(len(shape), None, self.at.site.batch_dim)
        except NoSuchAxis:
            axis = 0
        return 1 if axis is None else shape[axis]

    def reduce(self, calls: Reached) -> None:
        reached = self.at.backward.reached
        changes = {call.position: gradients.changed for call, gradients in reached.items()}
        for each in self._sums:
            self._hand_on(each, changes.get(each.position, {}))
        for inputs in self._inputs.values():
            inputs.flush()
        for shares in self._shares.values():
            shares.flush()
        for signal in filter(self.at.wants, sorted(self._used_outside - self._used_inside)):
            self.at.miss(signal, "it is used only outside the module's calls")
