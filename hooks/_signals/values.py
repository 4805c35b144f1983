"""The `values` group: the forward states, and the gates after their activation."""

from collections.abc import Iterator

from torch import Tensor

from sidecar.terms.signals import VALUE, Group

from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Custom
from .._replay.scan import Replay, plain_maths
from .blocks import SampleRows, SignalBlock
from .collector import Collector, Reached, SitePass
from .segments import CallSegment, by_sequence, segments_of


class Values(Collector):
    """Gives the values of the calls that the pass reached, laid out as their gradients are."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return Group.VALUES in at.choice.groups and isinstance(at.site.target, Builtin | Custom)

    def reduce(self, calls: Reached) -> None:
        if isinstance(target := self.at.site.target, Builtin):
            plain_maths(self._add_segments, calls, target)
        else:
            plain_maths(self._add_outputs, calls)

    def _add_segments(self, calls: Reached, target: Builtin) -> None:
        for reached in by_sequence(self.at.site, calls).values():
            for segment in segments_of(self.at.site, reached):
                self._add_segment(segment, target)

    def _add_outputs(self, calls: Reached) -> None:
        """Of a custom module, a loop or a tap."""
        at, site = self.at, self.at.site
        streams: dict[tuple[Sequence, str], SampleRows] = {}
        for call, gradients in calls:
            timesteps = site.locate(call.position)
            for path in {**call.values, **gradients.grads}:
                signal = VALUE + site.names.name("output", path)
                if not at.wants(signal):
                    continue
                if path not in call.values:
                    at.miss(signal, "the value of one of its timesteps could not be kept")
                    continue
                key = timesteps.sequence, signal
                if key not in streams:
                    streams[key] = SampleRows(at.sink, site, signal, timesteps.sequence)
                streams[key].add(timesteps, call.values[path], None, None)
        for rows in streams.values():
            rows.flush()

    def _add_segment(self, segment: CallSegment, target: Builtin) -> None:
        at, layout, (sequence, first, _) = self.at, segment.layout, segment.timesteps
        family = target.family
        if not any(at.wants(VALUE + name) for name in (*family.states, *family.gates)):
            return
        replay = segment.replay() if len(segment.calls) == 1 else Replay(segment.parallel_tape())
        for name, rows in self._rows(replay):
            if at.wants(VALUE + name):
                where = at.site, VALUE + name, sequence, first
                values, dtype = layout.pad(rows), replay.tape.h.dtype
                at.sink.add(SignalBlock(*where, values, layout.batch, layout.mask, dtype=dtype))

    def _rows(self, replay: Replay) -> Iterator[tuple[str, Tensor]]:
        """Each state and gate, as `[rows, features]`."""
        family, (h, *others) = replay.tape.family, replay.states
        # `h` may be the user's own output, and a device copies it out some time later.
        yield from zip(family.states, (h if h.is_cpu else h.clone(), *others), strict=True)
        if any(self.at.wants(VALUE + name) for name in family.gates):
            yield from zip(family.gates, replay.gate_values(), strict=True)
