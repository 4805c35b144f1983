"""How many samples, at each timestep, get a gradient from outside the recurrence.

The diagnosis needs it: with a loss at every step, a flat curve does not mean a long memory.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.devices import send
from .._base.private import LEAF, Node, node_id
from .._base.trees import Path
from .._graph.backward import BackwardPass
from .._graph.builtin_call import FINAL_H, OUTPUT, FusedCall
from .._graph.calls import CallGradients
from .._graph.memory import as_rows
from .._graph.nodes import PASSES_ON, limit_recursion
from .._graph.sequences import CallPosition, Sequence
from .._graph.targets import Fused
from .._intercept.process import TRACER
from .._sites.site import Site
from .masks import nonzero, resized, stacked

_Size = Callable[[Tensor, int], Tensor]
"""Reduces all but the first few axes, as `nonzero` does."""


_Entrance: TypeAlias = tuple[CallPosition, Path | None]
"""A call's tensor that the loss's gradient reaches without passing through another call.

It has no path if the call did not return it, but kept it on the module.
"""


class Entering:
    """Counts them for one target in one pass. In a loop, it hooks the edges into the calls."""

    def __init__(self, site: Site, backward: BackwardPass, is_wanted: bool) -> None:
        self._site, self._is_wanted = site, is_wanted
        self._by_timestep: dict[Sequence, dict[int, list[tuple[Path, Tensor, int]]]]
        self._by_timestep = defaultdict(dict)
        """Under a call's first timestep: a tensor's path, its gradient, and the call's length."""
        self._kept_on_module: set[Sequence] = set()
        """The sequences whose state is kept on the module, so that we do not know its axes."""
        self._counts: dict[Sequence, Tensor | None] = {}
        history = site.target.history
        is_loop = not isinstance(site.target, Fused) or history.longest > 1
        if is_wanted and is_loop and history.owners.calls:
            self._hook_entrances(backward)

    def _hook_entrances(self, backward: BackwardPass) -> None:
        """Walks back from the loss as far as the target's calls, and hooks the edges into those."""
        history = self._site.target.history
        floor = history.owners.first_node
        nodes: list[Node] = []
        seen: set[Node] = set()

        def visit(node: Node, output: int) -> _Entrance | None:
            while True:  # a closure that called itself would be a cycle, and keep the graph alive
                at = node_id(node)
                position = history.owners.at(at)
                if position is not None:
                    key = at, output
                    if key in position.finals:
                        return position, (FINAL_H + position.finals.index(key),)
                    for path, returned in position.outputs:
                        if returned == key:
                            return position, path
                    if not history.is_weight(node):
                        return position, None
                if not floor <= at != LEAF or node in seen:
                    return None
                if PASSES_ON not in node.metadata:
                    seen.add(node)
                    nodes.append(node)
                    return None
                node, output = node.next_functions[0]

        for edge, grad in backward.graph.roots:
            if (entrance := visit(*edge)) is not None and grad is not None:
                self._keep(entrance, grad.detach())
        for node in nodes:
            limit_recursion(node)
            entrances = [
                (k, entrance)
                for k, edge in enumerate(node.next_functions)
                if edge[0] is not None and (entrance := visit(*edge))
            ]
            if entrances:
                TRACER.passes.listen(backward, node.register_hook, partial(self._note, entrances))

    def _note(self, entrances: list[tuple[int, _Entrance]], sent: Any, _: Any) -> None:
        for k, entrance in entrances:
            if (grad := sent[k]) is not None:
                if entrance[0].summaries is not None:  # a large loop keeps one number per sample
                    grad = as_rows(grad).abs().amax(1, keepdim=True)
                self._keep(entrance, grad)

    def _keep(self, entrance: _Entrance, grad: Tensor) -> None:
        position, path = entrance
        sequence, first, steps = self._site.locate(position)
        if path is None:
            self._kept_on_module.add(sequence)
        else:
            self._by_timestep[sequence].setdefault(first, []).append((path, grad, steps))

    def of_builtin(
        self, site: Site, sequence: Sequence, calls: list[tuple[Any, CallGradients]]
    ) -> Tensor | None:
        """The count at each timestep of one layer of a built-in, or None if it is not known."""
        call, gradients = calls[0]
        if self._is_wanted and isinstance(call, FusedCall) and len(sequence.shapes) == 1:
            return _of_one_call(site, call, gradients)
        return self.of_loop(sequence)

    def of_loop(self, sequence: Sequence) -> Tensor | None:
        """The count at each timestep of a sequence of calls, or None if it is not known."""
        if sequence not in self._counts:
            self._counts[sequence] = self.of_timesteps(sequence, None)
        return self._counts[sequence]

    def of_timesteps(self, sequence: Sequence, times: range | None) -> Tensor | None:
        """The counts at timesteps that the pass has been through. It may still be running."""
        hits = self.by_sample(sequence, nonzero, times)
        return None if hits is None else (hits > 0).sum(1)

    def by_sample(
        self, sequence: Sequence, size: _Size, times: range | None = None
    ) -> Tensor | None:
        """`[timesteps, samples]`: the `size` of the gradients that enter, or None if not known."""
        if not self._is_wanted or sequence.checkpointed:
            return None
        try:
            return self._table(sequence, size, times or range(sequence.length(self._site.time_dim)))
        except NoSuchAxis:
            return None

    def _table(self, sequence: Sequence, size: _Size, wanted: range) -> Tensor | None:
        by_timestep = self._by_timestep.get(sequence)
        if not by_timestep or sequence in self._kept_on_module:
            return None
        alike: dict[Any, list[tuple[int, Tensor]]] = {}
        for first in wanted:
            for path, grad, steps in by_timestep.get(first, ()):
                key = path, grad.shape, grad.dtype, steps
                alike.setdefault(key, []).append((first - wanted.start, grad))
        times: list[int] = []
        hits = []
        for (path, _, _, steps), group in alike.items():
            offset, rows = self._orient(stacked([grad for _, grad in group]), path, steps)
            offsets = range(offset, offset + rows.shape[1])
            times += [first + k for first, _ in group for k in offsets]
            hits.append(size(rows, 3).flatten(0, 1))
        if not hits:
            _, grad, _ = next(iter(by_timestep.values()))[0]
            return grad.new_zeros((len(wanted), 1), dtype=torch.float32)
        batch = max(hit.shape[1] for hit in hits)
        rows = torch.cat([resized(hit, 1, batch) for hit in hits]).to(torch.float32)
        table = rows.new_zeros((len(wanted), batch))
        return table.index_add_(0, send(times, torch.int64, rows.device), rows)

    def _orient(self, calls: Tensor, path: Path, steps: int) -> tuple[int, Tensor]:
        """The timestep of its call at which each gradient begins, and `[calls, steps, samples]`."""
        site = self._site
        if isinstance(site.target, Fused):
            module = site.target.module
            if module.bidirectional or calls.dim() != 4:
                raise NoSuchAxis
            if path != (OUTPUT,):
                return steps - 1, calls.transpose(1, 2)[:, None]
            return 0, calls.transpose(1, 2) if module.batch_first else calls
        if site.time_dim is None:
            return 0, batched(calls, None, site.batch_dim)[:, None]
        each = [timed(grad, site.time_dim, steps) for grad in calls]
        return 0, torch.stack([batched(grad, site.time_dim, site.batch_dim) for grad in each])


def _of_one_call(site: Site, call: FusedCall, gradients: CallGradients) -> Tensor:
    """The counts for one fused call. In a one-way stack, what the layer above sends is left out."""
    layout, top = call.layout, len(call.layers) - 1
    is_one_way = call.directions == 1
    if is_one_way and layout.dense and all(slot == OUTPUT for _, slot in gradients.grads):
        grad = gradients.grads.get((top, OUTPUT))
        if grad is not None and grad.dim() == 3:  # the usual case, in fewer operations
            return nonzero(grad, 2).sum(1)
    hit = torch.zeros(layout.rows, dtype=torch.float32, device=layout.device)
    for layer in range(top + 1) if is_one_way else [site.layer]:
        incoming = call.incoming(layer, gradients.grads)
        if incoming is None:
            continue
        if incoming.rows[0] is not None and (layer == top or not is_one_way):
            hit += nonzero(incoming.rows[0], 1)
        for grad in incoming.final:
            if grad is not None:
                rows = layout.final_rows(reverse=bool(layer % call.directions))
                hit.index_add_(0, rows, nonzero(grad, 1).to(hit.dtype))
    return layout.pad(hit > 0).sum(1)
