"""The measures that a health check takes from a site's calls, after the backward pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sidecar.terms.health import FEWEST_SAMPLES, POOL_BELOW, POOLED_SAMPLES, Measured, Skipped

from .._base.options import Scale
from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Custom
from .._replay.scan import Incoming, LayerTape
from .._signals.collector import Collector, Reached, SitePass
from .._signals.stretches import stretches_of
from . import trajectory
from .activations import measure_layer
from .dependence import Lagged, measure_dependence
from .guard import guarded, skip
from .measures import HealthSink, measure
from .memory import EarlierWindows
from .reach import ReachNorms, few_samples, measure_reach, replay_few
from .repeats import SeenSamples
from .trajectory import CALLS_AT_ONCE, MOST_SAMPLES, MOST_TIMESTEPS, Trajectory

_MOST_SEQUENCES = 8


@dataclass
class SiteMemory:
    """What one site's checks keep between them."""

    checks: int = 0
    earlier: EarlierWindows = field(default_factory=EarlierWindows)
    seen: SeenSamples = field(default_factory=SeenSamples)
    pool: Lagged | None = None
    """The samples of the latest checks, if batches are small."""


class CheckSink(HealthSink):
    """Also gives the collectors the step's number, and the memory of each site by its name."""

    def __init__(
        self, scale: Scale, step: int, is_check: bool, memories: dict[str, SiteMemory]
    ) -> None:
        super().__init__(scale)
        self.step, self.memories = step, memories
        self.is_check = is_check
        """False on a step whose window is only kept, for the check that follows."""


class SiteHealth(Collector):
    """Tests the dependence of any site. Of a built-in, it also measures reach and saturation."""

    def __init__(self, at: SitePass) -> None:
        super().__init__(at)
        assert isinstance(at.sink, CheckSink)
        self._sink = at.sink
        self._norms: list[ReachNorms] = []
        self._initial: Tensor | None = None

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Custom):
            return target.history.longest > 1 and at.site.time_dim is None
        return isinstance(target, Builtin)

    def reduce(self, calls: Reached) -> None:
        if sequences := self._longest_sequences(calls):
            with guarded(self.at):
                self._measure(sequences)

    def _longest_sequences(self, calls: Reached) -> list[tuple[Sequence, Reached]]:
        site = self.at.site
        found: dict[Sequence, Reached] = {}
        for call, gradients in sorted(calls, key=lambda pair: pair[0].position.index):
            if isinstance(site.target, Builtin):
                layer = site.layer // call.directions
                if not (call.layers and any(k == layer for k, _ in gradients.grads)):
                    continue
            found.setdefault(call.position.sequence, []).append((call, gradients))
        by_length = sorted(found.items(), key=lambda item: (-len(item[1]), item[0].serial))
        return by_length[:_MOST_SEQUENCES]

    def _measure(self, sequences: list[tuple[Sequence, Reached]]) -> None:
        at, sink = self.at, self._sink
        memory = sink.memories.setdefault(at.site.name, SiteMemory())
        windows: list[Trajectory] = []
        for sequence, calls in sequences:
            if isinstance(at.site.target, Builtin):
                pieces = list(self._of_builtin(sequence, calls, memory.checks, not windows))
            else:
                pieces = list(trajectory.of_custom_calls(calls, at.site.batch_dim))
            if pieces:
                windows.append(trajectory.concatenated(pieces, 0))
            if sum(window.present.shape[1] for window in windows) >= POOLED_SAMPLES:
                break
        if not windows:
            return
        before = memory.earlier.advance(sink.step, windows[0], self._initial, not sink.is_check)
        if sink.is_check:
            memory.checks += 1
            if not any(each[:2] == (at.site.name, Measured.REACH) for each in sink.measures):
                measure_reach(at, self._norms)
            parts = [Lagged.of(windows[0], before), *(Lagged.of(w, None) for w in windows[1:])]
            self._test(Lagged.pooled(parts, MOST_SAMPLES), memory)

    def _test(self, lagged: Lagged, memory: SiteMemory) -> None:
        samples = lagged.inside[0].sum()
        lengths = lagged.inside.sum(0)
        measure(self.at, Measured.WINDOW, lengths.amax(), samples)
        measure(self.at, Measured.LENGTH, lengths.sum() / samples.clamp_min(1), samples)
        window = lagged.inputs[: len(lagged.inside)]
        if (repeated := memory.seen.share_repeated(window, lagged.inside)) is not None:
            measure(self.at, Measured.REPEATED, repeated, samples)
        pool, memory.pool = memory.pool, None
        if lagged.inside.shape[1] < POOL_BELOW:
            if pool is not None and pool.inputs.device == lagged.inputs.device:
                lagged = Lagged.pooled([lagged, pool], POOLED_SAMPLES)
            memory.pool = lagged
        if lagged.inside.shape[1] >= FEWEST_SAMPLES:
            measure_dependence(self.at, lagged)

    def _of_builtin(
        self, sequence: Sequence, calls: Reached, turn: int, is_first: bool
    ) -> Iterator[Trajectory]:
        """The trajectory in pieces. On the way it measures what needs the layer's maths."""
        at, is_check = self.at, self._sink.is_check
        reach, samples = ReachNorms(at, sequence), None
        is_replayed = is_check and sequence.direct  # if not direct, it is followed in the graph
        if is_replayed and any(call in at.backward.second_order for call, _ in calls):
            skip(at, Skipped.GRAPH)
            is_replayed = False
        timesteps = 0
        for tape, incoming in self._stretches_backwards(calls):
            if is_check and is_first and not timesteps:
                measure_layer(at, tape)
            if is_replayed:
                total = min(sum(shape[0] for shape in sequence.shapes), MOST_TIMESTEPS)
                samples = samples or few_samples(tape, total, turn)
                replay_few(reach, tape, incoming, samples)
            yield trajectory.of_layer(tape, incoming)
            if is_first:
                self._initial = _initial_state(tape)
            timesteps += tape.layout.steps
            if timesteps >= MOST_TIMESTEPS:
                break
        self._norms.append(reach)

    def _stretches_backwards(self, calls: Reached) -> Iterator[tuple[LayerTape, Incoming]]:
        for end in range(len(calls), 0, -CALLS_AT_ONCE):
            some = calls[max(end - CALLS_AT_ONCE, 0) : end]
            for stretch in reversed(stretches_of(self.at.site, some)):
                yield stretch.chained_tape(), stretch.incoming()


def _initial_state(tape: LayerTape) -> Tensor:
    """The sketch of the first `h`, in the caller's order. No window leads into a reverse one."""
    initial = trajectory.sketch(tape.initial[0], trajectory.NARROW)
    if tape.reverse:
        initial = torch.zeros_like(initial)
    elif tape.layout.order is not None:
        initial = torch.empty_like(initial).index_copy_(0, tape.layout.order, initial)
    return initial[:MOST_SAMPLES]
