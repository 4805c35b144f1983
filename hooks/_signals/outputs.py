"""The `state` signals of custom modules and taps: the gradients of their outputs."""

import torch
from torch import Tensor

from .._base.axes import NoSuchAxis, batched, timed
from .._base.trees import Path
from .._graph.module_call import ModuleCall
from .._graph.targets import Custom
from .._replay.scan import precise
from .blocks import RowsBySignal, SampleRows, ShareRows
from .collector import Collector, Reached, SitePass


class Outputs(Collector):
    """Gives the `output` signals, and the `params` of an nn.Linear that takes a whole sequence."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return isinstance(at.site.target, Custom)

    def reduce(self, calls: Reached) -> None:
        at, site = self.at, self.at.site
        passed_on = {path for call, _ in calls for path in call.passed_on}
        signals: dict[Path, str | None] = {}
        found = RowsBySignal(SampleRows, at.sink, site)
        for call, gradients in calls:
            if call.position.summaries is not None:
                continue  # `StreamedStates` has had its gradients
            timesteps = site.locate(call.position)
            for path, grad in gradients.grads.items():
                if path not in signals:
                    signals[path] = output_signal(at, path, is_passed_on=path in passed_on)
                if (signal := signals[path]) is not None:
                    changed, value = gradients.changed.get(("output", path)), call.values.get(path)
                    found[timesteps.sequence, signal].add(timesteps, grad, changed, value)
            if call.linear_input is not None and () in gradients.grads:
                self._add_linear_shares(call, gradients.grads[()])
        for rows in found.values():
            rows.flush(at.entering.of_loop(rows.sequence))

    def _add_linear_shares(self, call: ModuleCall, grad: Tensor) -> None:
        """A timestep's share of the weight's gradient is the outer product of `grad` and `x`."""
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
                rows = ShareRows(at.sink, site, f"param.{name}", timesteps.sequence)
                rows.send_products(timesteps.first, grad, x if name == "weight" else None, batch)


def output_signal(at: SitePass, path: Path, is_passed_on: bool) -> str | None:
    """The signal of the output at a path. None if it is not wanted, or cannot be captured."""
    signal = at.site.names.name("output", path)
    if not at.wants(signal):
        return None
    if is_passed_on:
        at.miss(signal, "every call returns the same tensor, which it was given")
        return None
    return signal
