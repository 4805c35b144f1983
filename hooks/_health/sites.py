"""Gathers each site's window and `reach` in a check, and measures a module's sites together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidecar.terms.health import POOLED_SAMPLES, Measured, Skipped

from .._base.options import Scale
from .._graph.backward import Graph
from .._graph.builtin_call import FusedCall
from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Custom, Target
from .._signals.collector import Reached, SitePass
from .._signals.graph_reach import SequenceReach, sequence_reaches
from .._signals.segments import CallSegment, segments_of
from .._sites.site import Site
from .activations import measure_layer, measure_nodes
from .check import Check, HealthCollector
from .dependence import AlignedWindow, DependenceTest
from .forward_pass import Cut
from .reach import ReachNorms, SlopeBackward, few_samples, measure_reach, replay_few
from .windows import (
    MOST_ROWS,
    MOST_TIMESTEPS,
    SAMPLES,
    SITES,
    TIME,
    EarlierWindows,
    StepsBefore,
    Window,
    custom_windows,
    initial_state,
    layer_window,
    padded_cat,
    samples_for,
)

_MOST_SEQUENCES = 8
# Following `reach` through the graph is slow, so after three checks only every third does it.
_FOLLOWED_EVERY = 3
_CALLS_AT_ONCE = 256
_MOST_WHOLE_ELEMENTS = 1 << 22


class _Gathered(NamedTuple):
    """What a check takes from one site."""

    window: Window
    initial: Tensor | None
    """The state before the window. None for a custom loop, where it is not known."""
    reaches: list[ReachNorms]


@dataclass
class ModelMemory:
    """What the checks of one model keep from step to step."""

    checks: int = 0
    steps_before: StepsBefore = field(default_factory=StepsBefore)
    earlier: dict[Any, EarlierWindows] = field(default_factory=lambda: defaultdict(EarlierWindows))
    tests: dict[Any, DependenceTest] = field(default_factory=lambda: defaultdict(DependenceTest))
    """Both are by the device and the names of the sites that are measured together."""


class ModelCheck(Check):
    """Measures the sites of one module in the same operations, if their windows have one size."""

    def __init__(self, scale: Scale, step: int, is_measuring: bool, memory: ModelMemory) -> None:
        super().__init__(scale, is_measuring)
        self._step, self.memory = step, memory
        self.cuts: dict[Target, Cut] = {}
        self._waiting: dict[str, _Gathered] = {}
        self._kind: object = None

    def gather(self, site: Site, gathered: _Gathered) -> None:
        """Takes one site's window, which waits for those of the module's other sites."""
        present = gathered.window.present
        kind = site.path, present.shape, present.device
        if kind != self._kind or (len(self._waiting) + 1) * present.numel() > 2 * MOST_ROWS:
            self.flush()
        self._kind, self._waiting[site.name] = kind, gathered

    def flush(self) -> None:
        """Measures the windows that are waiting."""
        if sites := list(self._waiting):
            self.guarded(sites, self._measure, sites)

    def _measure(self, sites: list[str]) -> None:
        if (aligned := self._line_up(sites)) is not None:
            self.memory.tests[aligned.inputs.device, *sites].measure(self, sites, aligned)

    def _line_up(self, sites: list[str]) -> AlignedWindow | None:
        """Reports `reach`, and joins the sites' windows. None on a step that precedes a check."""
        windows, initials, reaches = zip(*map(self._waiting.pop, sites), strict=True)
        measure_reach(self, dict(zip(sites, reaches, strict=True)))
        window = Window.joined(windows, SITES)
        initial = None if initials[0] is None else padded_cat(initials, SITES)
        self.memory.steps_before.note(window, initial)
        earlier = self.memory.earlier[window.inputs.device, *sites]
        inputs = earlier.advance(self._step, window, initial, keep=not self.is_measuring)
        return AlignedWindow.of(window, inputs) if self.is_measuring else None


class SiteHealth(HealthCollector):
    """Takes the window, the `reach` and the activations of a recurrent site."""

    check: ModelCheck

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        self._is_builtin = isinstance(at.site.target, Builtin)
        self._in_graph: list[SequenceReach] = []
        self._reaches: list[ReachNorms] = []
        self._initials: list[Tensor] = []

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Custom):
            return target.history.longest > 1 and at.site.time_dim is None
        return isinstance(target, Builtin)

    def attach(self, graph: Graph) -> None:
        """Follows `reach` through the user's operations, where those may run twice."""
        is_direct = self._is_builtin and not self.at.site.target.history.indirect
        checks = self.check.memory.checks
        is_followed = checks < _FOLLOWED_EVERY or not checks % _FOLLOWED_EVERY
        if is_direct or not (self.check.is_measuring and is_followed):
            return
        self.check.guarded(self.sites, self._follow_reach, graph)

    def _follow_reach(self, graph: Graph) -> None:
        for each in sequence_reaches(self.at, graph, ReachNorms, SlopeBackward, MOST_TIMESTEPS):
            if (refusal := each.refusal(is_asked_for=False)) is not None:
                self.report(Skipped.FUNCTION if refusal.can_be_allowed else Skipped.GRAPH, 1)
                continue
            if not (self._in_graph or self._is_builtin):
                measure_nodes(self, each.side.nodes)
            each.side.attach(self.listen, each.seed)
            self._in_graph.append(each)

    def reduce(self, calls: Reached) -> None:
        self.check.guarded(self.sites, self._gather, calls)

    def _gather(self, calls: Reached) -> None:
        for each in [] if self.has_failed else self._in_graph:
            self._keep_reach(each)
        if (window := self._window(calls)) is not None:
            initial = padded_cat(self._initials, SAMPLES) if self._initials else None
            self.check.gather(self.at.site, _Gathered(window, initial, self._reaches))

    def _keep_reach(self, followed: SequenceReach) -> None:
        reach, side = followed.reach, followed.side
        assert isinstance(reach, ReachNorms) and isinstance(side, SlopeBackward)
        followed.finish()
        if (is_right := side.is_elementwise) is not None:
            reach.pieces = [(norms, active & is_right) for norms, active in reach.pieces]
            self.report(Skipped.FUNCTION, torch.ones_like(is_right), samples=~is_right)
        self._reaches.append(reach)

    def _window(self, calls: Reached) -> Window | None:
        """The window of the longest sequence. If it has few samples, other sequences add theirs."""
        windows: list[Window] = []
        taken = 0
        for sequence, own in self._longest_sequences(calls):
            timesteps = sum(c.layout.steps if isinstance(c, FusedCall) else 1 for c, _ in own)
            samples = samples_for(timesteps) - taken
            if samples <= 0 or taken >= POOLED_SAMPLES:
                break
            if self._is_builtin:
                pieces = list(self._builtin_windows(sequence, own, timesteps, samples, not windows))
            else:
                batch_dim = None if sequence.is_large else self.at.site.batch_dim
                pieces = list(custom_windows(own, batch_dim, samples))
            if not windows:
                self._measure_cut(calls, timesteps / len(own))
            if pieces:
                windows.append(Window.joined(pieces, TIME))
                taken += windows[-1].present.shape[SAMPLES]
        return Window.joined(windows, SAMPLES) if windows else None

    def _measure_cut(self, calls: Reached, timesteps_per_call: float) -> None:
        """Reports the timesteps of this step that lie before a detach, and got no gradient."""
        cut = self.check.cuts.get(self.at.site.target)
        if cut and all(call.position.first_node >= cut.first_node for call, _ in calls):
            self.report(Measured.CUT_OFF, cut.calls_before * timesteps_per_call)

    def _longest_sequences(self, calls: Reached) -> list[tuple[Sequence, Reached]]:
        found: dict[Sequence, Reached] = {}
        for call, gradients in sorted(calls, key=lambda pair: pair[0].position.index):
            if self._is_builtin and call.position.sequence.is_large:
                self.report(Skipped.GRAPH, 1)  # under a checkpoint, its states were not kept
                continue
            if self._is_builtin:
                layer = self.at.site.layer // call.directions
                if not (call.layers and any(k == layer for k, _ in gradients.grads)):
                    continue
            found.setdefault(call.position.sequence, []).append((call, gradients))
        by_length = sorted(found.items(), key=lambda item: (-len(item[1]), item[0].serial))
        return by_length[:_MOST_SEQUENCES]

    def _builtin_windows(
        self, sequence: Sequence, calls: Reached, timesteps: int, samples: int, is_first: bool
    ) -> Iterator[Window]:
        """Yields a built-in's window in pieces, and measures its activations and `reach`."""
        at, is_measuring = self.at, self.check.is_measuring
        is_replayed = is_measuring and sequence.direct  # if not direct, `attach` followed it
        if is_replayed and any(call in at.backward.second_order for call, _ in calls):
            self.report(Skipped.GRAPH, 1)
            is_replayed = False
        reach, few, done = ReachNorms(at, sequence), None, 0
        for segment in self._segments_backwards(calls):
            tape, incoming = segment.chained_tape(), segment.incoming()
            if is_measuring and is_first and not done:
                measure_layer(self, tape)
            if is_replayed and len(calls) == 1 and _is_cheap_whole(tape.h):
                reach.advance(segment.replay(), incoming)
            elif is_replayed:
                turn = self.check.memory.checks
                few = few or few_samples(tape, min(timesteps, MOST_TIMESTEPS), turn)
                replay_few(reach, tape, incoming, few)
            reach.finish()
            yield layer_window(tape, incoming, samples)
            done += tape.layout.steps
            if done >= MOST_TIMESTEPS:
                break
        self._initials.append(initial_state(tape, samples))
        self._reaches.append(reach)

    def _segments_backwards(self, calls: Reached) -> Iterator[CallSegment]:
        for end in range(len(calls), 0, -_CALLS_AT_ONCE):
            yield from reversed(
                segments_of(self.at.site, calls[max(end - _CALLS_AT_ONCE, 0) : end])
            )


def _is_cheap_whole(h: Tensor) -> bool:
    """Whether to replay all samples. On a device, the record has already built that replay."""
    return not h.is_cpu and h.numel() <= _MOST_WHOLE_ELEMENTS
