"""How many samples, at each timestep, get a gradient from outside the recurrence.

The diagnosis needs it: with a loss at every step, a flat curve does not mean a long memory.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.devices import send
from .._base.private import LEAF, Node, number
from .._sites import Site
from .._trace.builtin import FINAL_H, OUTPUT, BuiltinCall
from .._trace.graph import is_weight
from .._trace.passes import Arrival, Pass
from .._trace.sequences import Place, Sequence
from .reach import nonzero, resized


class Entering:
    """For a loop: the edges by which the way from the loss first meets one of its calls."""

    def __init__(self, site: Site, now: Pass) -> None:
        self._site = site
        self._found: list[tuple[Place, Any, Tensor]] = []
        self._counts: dict[Sequence, Tensor | None] = {}
        spans = site.track.history.spans
        floor = spans.starts[0] if spans.starts else LEAF
        nodes, seen = list[Node](), set[Node]()

        def meet(node: Node, output: int) -> tuple[Place, Any] | None:
            at = number(node)
            place = spans.at(at)
            if place is not None and not is_weight(node):
                if (at, output) in place.finals:
                    return place, (FINAL_H + place.finals.index((at, output)),)
                return place, next((p for p, key in place.outputs if key == (at, output)), None)
            if floor <= at != LEAF and node not in seen:
                seen.add(node)
                nodes.append(node)
            return None

        for edge, grad in now.graph.roots:
            if (met := meet(*edge)) is not None and grad is not None:
                self._found.append((*met, grad.detach()))
        for node in nodes:
            edges = enumerate(node.next_functions)
            hits = [(k, met) for k, edge in edges if edge[0] is not None and (met := meet(*edge))]
            if hits:
                now.listen(node.register_hook, partial(self._add, hits))

    def _add(self, hits: list[tuple[int, tuple[Place, Any]]], sent: Any, _: Any) -> None:
        self._found += [(*met, sent[k]) for k, met in hits if sent[k] is not None]

    def counts(self, sequence: Sequence) -> Tensor | None:
        if sequence not in self._counts:
            try:
                self._counts[sequence] = None if sequence.checkpointed else self._count(sequence)
            except NoSuchAxis:
                self._counts[sequence] = None
        return self._counts[sequence]

    def _count(self, sequence: Sequence) -> Tensor | None:
        site = self._site
        alike: dict[Any, list[tuple[int, Tensor]]] = {}
        for place, path, grad in self._found:
            found, first, steps = site.locate(place)
            if found is sequence:
                if path is None:
                    return None  # through state kept on the module, whose axes we do not know
                alike.setdefault((path, grad.shape, grad.dtype, steps), []).append((first, grad))
        times, hits = list[int](), []
        for (path, _, _, steps), group in alike.items():
            stacked = torch.stack([grad for _, grad in group])
            offset, rows = self._orient(stacked, path, steps)
            times += [first + offset + k for first, _ in group for k in range(rows.shape[1])]
            hits.append(nonzero(rows, 3).flatten(0, 1))
        if not hits:
            return None
        batch = max(hit.shape[1] for hit in hits)
        rows = torch.cat([resized(hit, 1, batch) for hit in hits]).to(torch.float32)
        table = rows.new_zeros((sequence.length(site.time_dim), batch))
        return (table.index_add_(0, send(times, torch.int64, rows.device), rows) > 0).sum(1)

    def _orient(self, calls: Tensor, path: Any, steps: int) -> tuple[int, Tensor]:
        """`[calls, steps, samples, ...]`, and the step of its call at which each begins."""
        site = self._site
        if site.track.fused:
            module = site.track.module()
            if module.bidirectional or calls.dim() != 4:
                raise NoSuchAxis
            if path == (OUTPUT,):
                return 0, calls.transpose(1, 2) if module.batch_first else calls
            return steps - 1, calls.transpose(1, 2)[:, None]
        if site.time_dim is None:
            return 0, batched(calls, None, site.batch_dim)[:, None]
        each = [timed(grad, site.time_dim, steps) for grad in calls]
        return 0, torch.stack([batched(grad, site.time_dim, site.batch_dim) for grad in each])


def of_one_call(site: Site, call: BuiltinCall, arrival: Arrival) -> Tensor | None:
    """For one call of a fused module. A one-way stack is taken as a whole."""
    layout = call.layout
    assert layout is not None
    top = len(call.layers) - 1
    hit = torch.zeros(layout.rows, dtype=torch.float32, device=layout.device)
    for layer in range(top + 1) if call.directions == 1 else [site.layer]:
        incoming = call.incoming(layer, arrival.grads)
        if incoming is None:
            continue
        if incoming.rows[0] is not None and (layer == top or call.directions > 1):
            hit += nonzero(incoming.rows[0], 1)
        for grad in incoming.final:
            if grad is not None:
                rows = layout.final_rows(reverse=bool(layer % call.directions))
                hit.index_add_(0, rows, nonzero(grad, 1).to(hit.dtype))
    return layout.pad(hit > 0).sum(1)
