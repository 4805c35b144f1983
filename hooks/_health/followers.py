"""The health of a recurrence whose way back leads through the user's own operations."""

from dataclasses import fields

from sidecar.terms.health import Skipped

from .._graph.backward import Graph
from .._graph.sequences import Sequence
from .._graph.targets import Builtin, Custom
from .._signals.collector import Reached, SitePass
from .._signals.followers import ReachThroughGraph, _Follower
from .._signals.shadow import refusal
from .activations import measure_nodes
from .guard import GuardedPass, guarded, skip
from .reach import ReachNorms, measure_reach


class FollowedHealth(ReachThroughGraph):
    """Sends a second gradient through torch's own nodes, and never through a user's `Function`."""

    at: GuardedPass

    def __init__(self, at: SitePass) -> None:
        super().__init__(GuardedPass(*(getattr(at, field.name) for field in fields(at))))
        self._norms: list[ReachNorms] = []

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        target = at.site.target
        if isinstance(target, Builtin):
            return target.history.indirect
        return (
            isinstance(target, Custom) and target.history.longest > 1 and at.site.time_dim is None
        )

    def attach(self, graph: Graph) -> None:
        with guarded(self.at):
            super().attach(graph)

    def _refusal(self, follower: _Follower, sequence: Sequence) -> str | None:
        refused = refusal(follower.nodes, sequence.checkpointed, allow_functions=False)
        reason = follower.refusal() if refused is None else refused.reason
        if reason is not None:
            is_function = refused is not None and refused.is_users_function
            skip(self.at, Skipped.FUNCTION if is_function else Skipped.GRAPH)
            return reason
        if not self._norms and isinstance(self.at.site.target, Custom):
            measure_nodes(self.at, follower.nodes)
        follower.reach = ReachNorms(self.at, sequence)
        self._norms.append(follower.reach)
        return None

    def reduce(self, calls: Reached) -> None:
        if not self.at.has_failed:
            with guarded(self.at):
                super().reduce(calls)
                measure_reach(self.at, self._norms)
