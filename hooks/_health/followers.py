"""The health of a recurrence whose way back leads through the user's own operations."""

from dataclasses import fields

from sidecar.terms.health import Skipped

from .._graph.backward import Graph
from .._graph.targets import Builtin, Custom
from .._signals.collector import Collector, Reached, SitePass
from .._signals.graph_reach import SequenceReach, sequence_reaches
from .._signals.side_backward import SideBackward
from .activations import measure_nodes
from .guard import GuardedPass, guarded, skip
from .reach import ReachNorms, measure_reach


class FollowedHealth(Collector):
    """Sends a second gradient through torch's own nodes, and never through a user's `Function`."""

    at: GuardedPass

    def __init__(self, at: SitePass) -> None:
        super().__init__(GuardedPass(*(getattr(at, field.name) for field in fields(at))))
        self._sequences: list[SequenceReach] = []

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Builtin):
            return target.history.indirect
        return (
            isinstance(target, Custom) and target.history.longest > 1 and at.site.time_dim is None
        )

    def attach(self, graph: Graph) -> None:
        at = self.at
        with guarded(at):
            for each in sequence_reaches(at, graph, ReachNorms, SideBackward):
                if (refusal := each.refusal(is_asked_for=False)) is not None:
                    skip(at, Skipped.FUNCTION if refusal.can_be_allowed else Skipped.GRAPH)
                    continue
                if not self._sequences and isinstance(at.site.target, Custom):
                    measure_nodes(at, list(each.side.nodes))
                each.side.attach(at.listen, each.seed)
                self._sequences.append(each)

    def reduce(self, calls: Reached) -> None:
        if not self.at.has_failed:
            with guarded(self.at):
                for each in self._sequences:
                    each.finish()
                reaches = [each.reach for each in self._sequences]
                measure_reach(self.at, [each for each in reaches if isinstance(each, ReachNorms)])
