"""Finds a recurrent state that is never detached, so that its graph grows with every step."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sidecar.terms.events import EventKind

from .._base.private import readable
from .._graph.targets import Target
from .._recording.recorder import Recorder
from .._sites.site import Site

_FEWEST_GROWTHS = 3
_SAMPLED = 64


@dataclass(slots=True)
class _Growth:
    """A site's latest sequence, as it was at the last backward pass with `retain_graph=True`."""

    serial: int
    first: int
    """The sequence's length at the first such pass."""
    timesteps: int
    times: int = 0
    updates: int = 0
    """How many of the `times` that the sequence grew came after an update of the model."""
    weights: list[Any] = field(default_factory=list)


class GrowthWatch:
    """Reports a sequence that has grown three times, and again each time that count doubles."""

    def __init__(self, recorder: Recorder[Any]) -> None:
        self._recorder = recorder
        self._growths: dict[Target, _Growth] = {}
        self._reported: dict[Target, tuple[bool, int]] = {}

    def before_pass(self) -> None:
        """Called before each backward pass with `retain_graph=True`."""
        for site in {site.target: site for site in self._recorder.sites()}.values():
            last = site.target.history.last
            if last is None:
                continue
            serial, timesteps = last.sequence.serial, last.sequence.length(site.time_dim)
            growth = self._growths.get(site.target)
            if growth is None or growth.serial != serial:
                self._growths[site.target] = _Growth(serial, timesteps, timesteps)
            elif timesteps > growth.timesteps:
                growth.timesteps = timesteps
                growth.times += 1
                growth.updates += _was_trained(site.target, growth)
                self._report(site, growth)

    def _report(self, site: Site, growth: _Growth) -> None:
        is_trained = growth.updates > 1
        was_trained, times = self._reported.get(site.target, (False, 0))
        if growth.times < _FEWEST_GROWTHS or (is_trained, growth.times) < (was_trained, 2 * times):
            return
        self._reported[site.target] = is_trained, growth.times
        detail = {
            "code": "state_not_detached",
            "site": site.path,
            "first": growth.first,
            "timesteps": growth.timesteps,
            "steps": growth.times + 1,
            "trained": is_trained,
        }
        self._recorder.emit_event(EventKind.WIRING, detail)


def _was_trained(target: Target, growth: _Growth) -> bool:
    """Whether the weights changed, or their gradients were cleared, since the last pass.

    If not, the passes may only be adding up the losses of one episode. Values are compared because
    an update through `.data` leaves no other trace. Weights on a GPU are not read.
    """
    if target.module is None:
        return False
    trained = [each for each in target.module.parameters() if each.requires_grad]
    before, growth.weights = growth.weights, [_sample(each) for each in trained if readable(each)]
    is_cleared = bool(trained) and all(each.is_leaf and each.grad is None for each in trained)
    return is_cleared or (bool(before) and before != growth.weights)


def _sample(weight: Tensor) -> list[Any]:
    return weight.detach().flatten()[:_SAMPLED].tolist()
