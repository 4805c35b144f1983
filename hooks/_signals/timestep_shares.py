"""The `params` signals of a custom module that takes a whole sequence in one call.

Its backward runs again for each timestep, on that timestep's part of the output's gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.private import Node, node_id
from .._graph.module_call import ModuleCall, is_plain_linear
from .._graph.node_hooks import receivers_of
from .._graph.nodes import Edge, Key, cast_leaf, key_at
from .._graph.sequences import CallPosition, Sequence
from .._replay.scan import precise
from .blocks import ShareRows
from .collector import SitePass
from .side_backward import Grads, SideBackward

RowsFor: TypeAlias = Callable[[Sequence, str], ShareRows]
MOST_TIMESTEPS = 2048  # the time grows with their square


def hook_timestep_shares(
    at: SitePass, position: CallPosition, nodes: list[Node], rows_for: RowsFor
) -> set[str]:
    """Hooks the output of one call. Returns the signals that it will not give to `rows_for`."""
    wanted = {key: f"param.{name}" for name, key in position.parameters}
    wanted = {key: signal for key, signal in wanted.items() if at.wants(signal)}
    if not wanted or is_plain_linear(at.site.target.module):
        return set(wanted.values())
    for source, _ in (edge for node in nodes for edge in node.next_functions):
        leaf = None if source is None else cast_leaf(source)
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
        at.miss("params", "with a time_dim, shares need one output that is not changed in place")
    elif at.site.locate(position).steps > MOST_TIMESTEPS:
        at.miss("params", f"a call has over {MOST_TIMESTEPS:,} timesteps, each a backward pass")
    elif refusal := side.refusal(position.sequence.checkpointed, is_asked_for=False):
        at.miss("params", refusal.reason)
    else:
        edge = outputs[0][:2]
        hook = partial(_add_shares, at, position, side, edge, wanted, rows_for)
        at.listen(edge[0].register_prehook, hook)
        return set()
    return set(wanted.values())


@torch.no_grad()
def _add_shares(
    at: SitePass,
    position: CallPosition,
    side: SideBackward,
    output: Edge,
    wanted: dict[Key, str],
    rows_for: RowsFor,
    real: Grads,
) -> None:
    site, grad = at.site, real[output[1]]
    if grad is None:
        return
    sequence, first, steps = site.locate(position)
    try:
        whole = timed(grad, site.time_dim, steps)
        batch = batched(whole, site.time_dim, site.batch_dim).shape[1]
    except NoSuchAxis as problem:
        at.miss("params", str(problem))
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
            rows_for(sequence, signal).add(first + step, share, batch)
