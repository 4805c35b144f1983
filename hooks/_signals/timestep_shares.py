"""The shares of a custom module that takes a whole sequence in one call.

Its nodes are run again for each timestep's part of the output gradient.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.private import Node, node_id
from .._graph.module_call import ModuleCall, is_plain_linear
from .._graph.node_hooks import ports_of
from .._graph.nodes import Key, cast_leaf, key_at
from .._graph.sequences import CallPosition, Sequence
from .._replay.scan import precise
from .blocks import ShareRows
from .collector import SitePass
from .shadow import Shadow, refusal

RowsFor: TypeAlias = Callable[[Sequence, str], ShareRows]


def hook_timestep_shares(
    at: SitePass, position: CallPosition, nodes: list[Node], rows_for: RowsFor
) -> set[str]:
    """Hooks the output of one call. Returns the signals that are dealt with in some other way."""
    wanted = {key: f"param.{name}" for name, key in position.parameters}
    wanted = {key: signal for key, signal in wanted.items() if at.wants(signal)}
    if not wanted or is_plain_linear(at.site.target.module):
        return set(wanted.values())
    ports = [
        (node, output, call)
        for node in nodes
        for call, slot, output in ports_of(node)
        if isinstance(call, ModuleCall) and call.position is position and slot[0] == "output"
    ]
    if len(ports) != 1 or ports[0][2].has_changed_view():
        at.miss("params", "with a time_dim, shares need one output that is not changed in place")
        return set(wanted.values())
    if refused := refusal(nodes, position.sequence.checkpointed, allow_functions=False):
        at.miss("params", refused.reason)
        return set(wanted.values())

    for source, _ in (edge for node in nodes for edge in node.next_functions):
        leaf = None if source is None else cast_leaf(source)
        if leaf is not None and key_at(leaf, 0) in wanted:  # autocast's copy stands for it
            wanted[key_at(source, 0)] = wanted[key_at(leaf, 0)]
    port, output, _ = ports[0]
    latest_first = sorted(nodes, key=node_id, reverse=True)

    def split(grads: Any) -> None:
        if grads[output] is not None:
            with torch.no_grad():
                key = node_id(port), output
                _add_shares(at, position, latest_first, key, grads[output], wanted, rows_for)

    at.listen(port.register_prehook, split)
    return set()


def _add_shares(
    at: SitePass,
    position: CallPosition,
    nodes: list[Node],
    output: Key,
    grad: Tensor,
    wanted: dict[Key, str],
    rows_for: RowsFor,
) -> None:
    site = at.site
    sequence, first, steps = site.locate(position)
    try:
        whole = timed(grad, site.time_dim, steps)
        batch = batched(whole, site.time_dim, site.batch_dim).shape[1]
    except NoSuchAxis as problem:
        at.miss("params", str(problem))
        return
    for step in range(steps):
        shadow, alone = Shadow(), torch.zeros_like(grad)
        timed(alone, site.time_dim, steps)[step] = whole[step]
        shadow.send(output, alone)
        for node in nodes:
            shadow.run(node)
        shares: dict[str, Tensor] = {}
        for key in wanted.keys() & shadow.waiting.keys():
            share = shadow.waiting[key].to(precise(shadow.waiting[key].dtype))
            shares[wanted[key]] = share + shares.get(wanted[key], 0)
        for signal, share in shares.items():
            rows_for(sequence, signal).add(first + step, share, batch)
