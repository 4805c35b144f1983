"""The outputs of modules that are not built in, and of taps."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.trees import Path
from .._replay.scan import precise
from .._sites import Site
from .._trace.generic import GenericCall
from .._trace.passes import Arrival
from .._trace.sequences import Sequence
from .pieces import Rows, Sink
from .shares import add_products


def collect(
    sink: Sink,
    site: Site,
    calls: list[tuple[GenericCall, Arrival]],
    entering: Callable[[Sequence], Tensor | None],
) -> None:
    streams: dict[tuple[Sequence, Path], Rows | None] = {}
    for call, arrival in calls:
        sequence, first, steps = site.locate(call.place)
        for path, grad in arrival.grads.items():
            if (sequence, path) not in streams:
                signal = site.track.signal("output", path)
                counts = cache(lambda sequence=sequence: entering(sequence))
                wanted = sink.wants(site, signal)
                if wanted and path in site.track.repeated:
                    sink.miss(
                        site, signal, "every call returns the same tensor, which it was given"
                    )
                    wanted = False
                rows = Rows(sink, site, signal, sequence, entering=counts) if wanted else None
                streams[sequence, path] = rows
            if (rows := streams[sequence, path]) is not None:
                changed = arrival.changed.get(("output", path))
                add_row(rows, first, steps, grad, changed, call.states.get(path))
        if call.linear is not None and site.time_dim is not None and () in arrival.grads:
            _linear_shares(sink, site, call, arrival.grads[()])
    for rows in streams.values():
        if rows is not None:
            rows.flush()


def add_row(
    rows: Rows, first: int, steps: int, grad: Tensor, changed: Tensor | None, state: Tensor | None
) -> None:
    time_dim = rows.site.time_dim
    if time_dim is not None:
        try:
            grad = timed(grad, time_dim, steps)
        except NoSuchAxis as problem:
            rows.sink.miss(rows.site, rows.signal, str(problem))
            return
        changed, state = (None if x is None else x.movedim(time_dim, 0) for x in (changed, state))
    rows.add(first, grad, changed, state)


def _linear_shares(sink: Sink, site: Site, call: GenericCall, grad: Tensor) -> None:
    """One call over a whole sequence: each timestep's share is an outer product."""
    assert call.linear is not None
    sequence, first, steps = site.locate(call.place)
    try:
        grad, x = (timed(tensor, site.time_dim, steps) for tensor in (grad, call.linear))
        batch = batched(grad, site.time_dim, site.batch_dim).shape[1]
    except NoSuchAxis as problem:
        sink.miss(site, "params", str(problem))
        return
    dtype = precise(torch.promote_types(grad.dtype, x.dtype))
    grad, x = (tensor.reshape(steps, -1, tensor.shape[-1]).to(dtype) for tensor in (grad, x))
    for name in call.place.parameters.values():
        if sink.wants(site, f"param.{name}"):
            right = x if name == "weight" else None
            add_products(sink, site, f"param.{name}", sequence, first, grad, right, batch, None)
