"""The `values` group: the forward states, and the gates after their activation."""

from sidecar.terms.signals import VALUE, Group

from .._graph.targets import Builtin, Custom
from .blocks import RowsBySignal, SampleRows
from .collector import Collector, Reached, SitePass
from .segments import CallSegment, by_sequence, segments_of


class Values(Collector):
    """Gives the values of the calls that the pass reached, laid out as their gradients are."""

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        return Group.VALUES in at.choice.groups and isinstance(at.site.target, Builtin | Custom)

    def reduce(self, calls: Reached) -> None:
        at, target = self.at, self.at.site.target
        if not isinstance(target, Builtin):
            self._add_outputs(calls)
        elif any(at.wants(VALUE + name) for name in (*target.family.states, *target.family.gates)):
            for reached in by_sequence(at.site, calls).values():
                for segment in segments_of(at.site, reached):
                    self._add_segment(segment)

    def _add_segment(self, segment: CallSegment) -> None:
        """Adds the states and gates of a built-in, which its replay computes."""
        at, replay = self.at, segment.parallel_replay()
        family, dtype, (h, *others) = replay.tape.family, replay.tape.h.dtype, replay.states
        # `h` may be the user's own output, and a device copies it out some time later.
        values = [h if h.is_cpu else h.clone(), *others]
        if any(at.wants(VALUE + name) for name in family.gates):
            values += replay.gate_values()
        for name, rows in zip((*family.states, *family.gates), values, strict=False):
            if at.wants(VALUE + name):
                at.sink.add(segment.block(VALUE + name, segment.layout.pad(rows), dtype))

    def _add_outputs(self, calls: Reached) -> None:
        """Adds the outputs of a custom module, a loop or a tap."""
        at, site = self.at, self.at.site
        found = RowsBySignal(SampleRows, at.sink, site)
        for call, gradients in calls:
            timesteps = site.locate(call.position)
            for path in {**call.values, **gradients.grads}:
                signal = VALUE + site.names.name("output", path)
                if not at.wants(signal):
                    continue
                if path in call.values:
                    found[timesteps.sequence, signal].add(timesteps, call.values[path], None, None)
                else:
                    at.miss(signal, "the value of one of its timesteps could not be kept")
        for rows in found.values():
            rows.flush()
