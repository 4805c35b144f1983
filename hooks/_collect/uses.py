"""The shares of a bare tensor."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.private import CHECKPOINT_NODE, number
from .._replay.scan import precise
from .._sites import Site
from .._trace.graph import cast_leaf, key_at, key_of
from .._trace.passes import Graph, Pass
from .._trace.sequences import Sequence
from .edges import keys_at
from .pieces import Rows, Sink, dense


class Uses:
    """A bare tensor: each node that uses it is one timestep."""

    def __init__(self, sink: Sink, site: Site, now: Pass, tensor: Tensor) -> None:
        self._sink, self._site, self._now, self._tensor = sink, site, now, tensor
        self._aliases = {key_of(tensor): tensor}
        self._checkpoints: set[float] = set()
        """Those that were given the tensor, and are recomputed with a detached one."""
        self._sequence = Sequence()
        self._rows = Rows(sink, site, "param", self._sequence, share=True)
        self._order: list[tuple[float, ...]] = []
        self._held: dict[tuple[float, ...], Tensor] | None = None
        self._times: dict[tuple[float, ...], int] = {}

    def attach(self, graph: Graph) -> None:
        if graph.recomputation is not None and graph.recomputation.number in self._checkpoints:
            self._find_aliases(graph)
        for node in graph.nodes:
            edges = node.next_functions if cast_leaf(node) is None else ()
            found = [
                k
                for k, (source, output) in enumerate(edges)
                if source is not None
                and not self._aliases.keys().isdisjoint(keys_at(source, output))
            ]
            if type(node) is CHECKPOINT_NODE:
                # The uses inside it are not known until it is recomputed, and so nor is any t.
                self._held = {} if self._held is None else self._held
                casts = [k for k in found if key_at(*edges[k]) not in self._aliases]
                if casts != found:
                    self._checkpoints.add(number(node))
                found = casts
            if found:
                when = (*self._now.nesting, number(node))
                self._order.append(when)
                self._now.listen(node.register_hook, partial(self._add, when, found))
        self._times = {when: t for t, when in enumerate(sorted(self._order))}
        self._sequence.shapes[:] = [()] * len(self._order)

    def _find_aliases(self, graph: Graph) -> None:
        for source, _ in (edge for node in graph.nodes for edge in node.next_functions):
            leaf = getattr(source, "variable", None)
            if (
                leaf is not None
                and leaf.device == self._tensor.device
                and leaf.is_set_to(self._tensor)
            ):
                self._aliases[key_of(leaf)] = leaf

    def _add(self, when: tuple[float, ...], found: list[int], sent: Any, _: Any) -> None:
        grads = [dense(sent[k].detach()) for k in found if sent[k] is not None]
        if grads:
            share = torch.stack(grads).sum(0, dtype=precise(grads[0].dtype))
            if self._held is None:
                self._rows.add(self._times[when], share, batch=1)
            else:
                self._held[when] = share

    def finish(self) -> None:
        for when, share in (self._held or {}).items():
            self._rows.add(self._times[when], share, batch=1)
        self._rows.flush()
