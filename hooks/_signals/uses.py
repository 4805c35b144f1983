"""The `param` signal of a tensor that was given in a dict: each operation on it is a timestep."""

from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.private import CHECKPOINT_NODE, Node, node_id
from .._graph.backward import Graph
from .._graph.nodes import cast_leaf, key_at, key_of, keys_at, leaves_of
from .._graph.sequences import Sequence
from .._graph.targets import BareTensor
from .._replay.scan import precise
from .blocks import ShareRows, dense
from .collector import Collector, Reached, SitePass

Use: TypeAlias = tuple[int, ...]
"""The ids of the checkpoints around a node, and then its own. Uses sort in order of time."""


class TensorUses(Collector):
    """Hooks every edge that leads to the tensor."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        assert isinstance(at.site.target, BareTensor)
        self._tensor = at.site.target.tensor
        self._aliases = {key_of(self._tensor): self._tensor}
        self._checkpoints: set[int] = set()
        """The reentrant checkpoints that were given the tensor. They recompute with an alias."""
        self._sequence = Sequence()
        self._rows = ShareRows(at.sink, at.site, "param", self._sequence)
        self._times: dict[Use, int] = {}
        self._held: dict[Use, Tensor] | None = None
        """Under a checkpoint no `t` is known before the end, so the shares wait here."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return isinstance(at.site.target, BareTensor)

    def attach(self, graph: Graph) -> None:
        if graph.checkpoint in self._checkpoints:
            self._find_aliases(graph)
        for node in graph.nodes:
            if edges := self._edges_to_tensor(node):
                use = (*self.at.backward.checkpoints, node_id(node))
                self._times[use] = -1
                self.at.listen(node.register_hook, partial(self._add, use, edges))
        if self._held is None:
            self._number_uses()

    def _number_uses(self) -> None:
        self._times = {use: t for t, use in enumerate(sorted(self._times))}
        self._sequence.shapes[:] = [()] * len(self._times)

    def _edges_to_tensor(self, node: Node) -> list[int]:
        if cast_leaf(node) is not None:
            return []  # the nodes that use the cast count
        edges = node.next_functions
        found = [
            k
            for k, (source, output) in enumerate(edges)
            if source is not None and not self._aliases.keys().isdisjoint(keys_at(source, output))
        ]
        if type(node) is not CHECKPOINT_NODE:
            return found
        if self._held is None:
            self._held = {}
        casts = [k for k in found if key_at(*edges[k]) not in self._aliases]
        if casts != found:
            self._checkpoints.add(node_id(node))
        return casts

    def _find_aliases(self, graph: Graph) -> None:
        tensor = self._tensor
        for leaf in leaves_of(graph.nodes):
            if leaf.device == tensor.device and leaf.is_set_to(tensor):
                self._aliases[key_of(leaf)] = leaf

    def _add(self, use: Use, edges: list[int], sent: Any, _: Any) -> None:
        grads = [dense(sent[k].detach()) for k in edges if sent[k] is not None]
        if not grads:
            return
        share = torch.stack(grads).sum(0, dtype=precise(grads[0].dtype))
        if self._held is None:
            self._rows.add(self._times[use], share, batch=1)
        else:
            self._held[use] = share

    def reduce(self, calls: Reached) -> None:
        self._number_uses()
        for use, share in (self._held or {}).items():
            self._rows.add(self._times[use], share, batch=1)
        self._rows.flush()
