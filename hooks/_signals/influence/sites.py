"""Which modules of one model are sites of `influence`, and when to look for more."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from sidecar.terms.events import EventKind

from ..._graph.forward_hooks import AfterForward, ForwardCall
from ..._graph.targets import Target
from ..._sites.index import SiteIndex
from ..._sites.select import Patterns, chooses
from .calls import Input, OpenCall, SequenceCall
from .spread import FEW_POSITIONS, Spread, is_normalisation, known_time_axis, may_mix

# A gate that starts at zero hides a module from the first search.
_EARLY_SEARCHES, _LATER_GAP = (0, 1, 4, 16, 64), 256  # in recorded steps
_WIDER = 1.5


class Axes(NamedTuple):
    """Where time and the samples are in a call's tensors."""

    time: int
    batch: int | None
    """None for a single sample."""

    def arranged(self, tensor: Tensor) -> Tensor:
        """A view as `[time, samples, ...]`."""
        if self.batch is None:
            return tensor.movedim(self.time, 0)[:, None]
        return tensor.movedim((self.time, self.batch), (0, 1))

    def inputs_of(self, call: SequenceCall) -> list[Input]:
        """The inputs that have the timesteps and samples of the call's output."""
        axes = [self.time] if self.batch is None else [self.time, self.batch]

        def matches(shape: torch.Size) -> bool:
            dims = min(len(shape), len(call.shape))
            return all(axis < dims and shape[axis] == call.shape[axis] for axis in axes)

        return [each for each in call.inputs if matches(each.shape)]


class InfluenceSites:
    """Hooks the calls of the model's modules. Once a module is a site, it stays one."""

    def __init__(
        self,
        index: SiteIndex,
        patterns: Patterns,
        emit_event: Callable[[EventKind, dict[str, Any]], None],
    ) -> None:
        self.index, self._patterns, self._emit_event = index, patterns, emit_event
        self.found: dict[str, int] = {}
        """The time axis of each site, by its path. The patterns need not choose it."""
        self.steps = 0
        """How many steps have been recorded."""
        self.last_pass = -1
        """The number of the latest backward pass that reached one of the calls."""
        self._read_future: set[str] = set()

    @property
    def is_searching(self) -> bool:
        """Whether every module that may mix a sequence is probed in this step."""
        return self.steps in _EARLY_SEARCHES or self.steps % _LATER_GAP == 0

    def names(self) -> list[str]:
        """The sites, in the model's order."""
        paths = dict.fromkeys(self.index.paths.values())
        return [path for path in paths if path in self.found and self.is_chosen(path)]

    def is_chosen(self, path: str) -> bool:
        """Whether `sites` allows a module."""
        return self._patterns is None or any(chooses(each, path) for each in self._patterns)

    def is_named(self, path: str) -> bool:
        """Whether the user made a module a site."""
        is_given = path in (self._patterns or ()) or path in self.index.options.time_dim
        return is_given and self.is_chosen(path)

    def follows(self, target: Target) -> bool:
        """Whether a target's calls are ever of interest."""
        if target.module is None or target.key != id(target.module):
            return False
        return may_mix(target.module) or self.is_named(self.index.paths[target])

    def before_call(self, call: ForwardCall) -> AfterForward | None:
        """The forward hook. It follows the calls of sites, and all calls in a searching step."""
        path = self.index.paths.get(call.target)
        if path is None or not (self.is_searching or path in self.found or self.is_named(path)):
            return None
        if any(isinstance(each, PackedSequence) for each in (*call.args, *call.kwargs.values())):
            return None  # its rows are not timesteps
        return OpenCall(self, call).leave

    def stated_axis(self, call: SequenceCall) -> int | None:
        """The time axis, if the user, an earlier search or the module's class says which it is."""
        path, dims = self.index.paths[call.target], len(call.shape)
        given, _ = self.index.options.dims(path)
        if given is not None:
            return given + dims if -dims <= given < 0 else given
        if path in self.found:
            return self.found[path]
        return known_time_axis(call.target.module, dims)

    def axes_to_try(self, call: SequenceCall) -> list[Axes]:
        """Each axis that may be time. An input must have it too."""
        dims, stated = len(call.shape), self.stated_axis(call)
        times = [axis for axis, size in enumerate(call.shape) if size > FEW_POSITIONS]
        if stated is not None:
            times = [stated] if 0 <= stated < dims else []
        _, given = self.index.options.dims(self.index.paths[call.target])
        has_batch = max(dims, *(len(each.shape) for each in call.inputs)) > 2
        found = []
        for time in times:
            batch = int(time == 0) if has_batch else None
            if given is not None and -dims <= given < dims:
                batch = given % dims
            if batch != time and Axes(time, batch).inputs_of(call):
                found.append(Axes(time, batch))
        return found

    def learn(self, spreads: dict[Target, list[Spread]]) -> None:
        """Finds new sites, and modules that read the future, from the probes of one step."""
        index = self.index
        for target in sorted(spreads, key=lambda target: -len(index.ancestors(target))):
            path, ours = index.paths[target], spreads[target]
            inner = [each for each in spreads if target in index.ancestors(each)]
            widest = max(ours, key=lambda spread: len(spread.positions))
            inner_sites = [
                spread
                for each in inner
                if index.paths[each] in self.found
                for spread in spreads[each]
            ]
            if self.is_named(path) or self._mixes(target, widest, inner_sites):
                self.found.setdefault(path, widest.axis)
            leak = max(ours, key=lambda spread: spread.future)
            is_inherited = any(spread.future for each in inner for spread in spreads[each])
            if leak.future and not is_inherited and path not in self._read_future:
                self._read_future.add(path)
                detail = {"site": path, "share": leak.future, "ahead": leak.ahead}
                self._emit_event(EventKind.READS_FUTURE, detail | {"time_dim": leak.axis})

    def _mixes(self, target: Target, spread: Spread, inner_sites: list[Spread]) -> bool:
        """Whether a module mixes more timesteps than the sites inside it explain."""
        if is_normalisation(target.module) or len(spread.positions) <= FEW_POSITIONS:
            return False
        return len(spread.positions) > _WIDER * sum(each.extent for each in inner_sites)
