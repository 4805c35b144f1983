"""The `state` signals of custom modules and taps: the gradients of their outputs."""

from functools import partial

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.trees import Path
from .._graph.module_call import ModuleCall
from .._graph.sequences import Sequence
from .._graph.targets import Custom
from .._replay.scan import plain_maths, precise
from .blocks import SampleRows
from .collector import Collector, Reached, SitePass
from .shares import add_products


class Outputs(Collector):
    """Also gives the shares of an nn.Linear on a whole sequence, which follow from its output's."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return isinstance(at.site.target, Custom)

    def reduce(self, calls: Reached) -> None:
        plain_maths(self._reduce, calls)

    def _reduce(self, calls: Reached) -> None:
        site = self.at.site
        passed_on = {path for call, _ in calls for path in call.passed_on}
        streams: dict[tuple[Sequence, Path], SampleRows | None] = {}
        for call, gradients in calls:
            if call.position.summaries is not None:
                continue  # `StreamedStates` has had its gradients
            timesteps = site.locate(call.position)
            for path, grad in gradients.grads.items():
                key = timesteps.sequence, path
                if key not in streams:
                    streams[key] = self._new_stream(*key, is_passed_on=path in passed_on)
                if (rows := streams[key]) is not None:
                    changed = gradients.changed.get(("output", path))
                    rows.add(timesteps, grad, changed, call.values.get(path))
            if call.linear_input is not None and () in gradients.grads:
                self._add_linear_shares(call, gradients.grads[()])
        for rows in streams.values():
            if rows is not None:
                rows.flush()

    def _new_stream(self, sequence: Sequence, path: Path, is_passed_on: bool) -> SampleRows | None:
        at = self.at
        signal = at.site.names.name("output", path)
        if not at.wants(signal):
            return None
        if is_passed_on:
            at.miss(signal, "every call returns the same tensor, which it was given")
            return None
        return SampleRows(
            at.sink, at.site, signal, sequence, partial(at.entering.of_loop, sequence)
        )

    def _add_linear_shares(self, call: ModuleCall, grad: Tensor) -> None:
        """Each timestep's share is an outer product."""
        at, site, x = self.at, self.at.site, call.linear_input
        if site.time_dim is None or x is None:
            return
        timesteps = site.locate(call.position)
        try:
            grad, x = (timed(tensor, site.time_dim, timesteps.steps) for tensor in (grad, x))
            batch = batched(grad, site.time_dim, site.batch_dim).shape[1]
        except NoSuchAxis as problem:
            at.miss("params", str(problem))
            return
        dtype = precise(torch.promote_types(grad.dtype, x.dtype))
        grad, x = (
            each.reshape(timesteps.steps, -1, each.shape[-1]).to(dtype) for each in (grad, x)
        )
        for name, _ in call.position.parameters:
            if at.wants(f"param.{name}"):
                right = x if name == "weight" else None
                add_products(at, f"param.{name}", timesteps, grad, right, batch)
