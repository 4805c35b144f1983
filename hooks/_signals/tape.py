"""Runs the collectors of one recorder in one backward pass, and afterwards computes the signals."""

from .._graph.backward import BackwardPass, Graph
from .._graph.stack_call import unstack
from .._graph.targets import Target
from .._replay.scan import plain_maths
from .._sites.site import Site
from .blocks import Sink
from .builtin import BuiltinSignals
from .choice import SignalChoice
from .collector import Collector, Reached, SitePass
from .edges import InputsAndShares
from .entering import Entering
from .graph_reach import ReachThroughGraph
from .influence.collect import InfluencePass
from .influence.sites import InfluenceSites
from .outputs import Outputs
from .streamed import StreamedStates
from .uses import TensorUses
from .values import Values

COLLECTORS: tuple[type[Collector], ...] = (
    BuiltinSignals,
    Outputs,
    StreamedStates,
    InputsAndShares,
    TensorUses,
    ReachThroughGraph,
    Values,
)


class Tape:
    """Made before the engine starts. It holds the pass's tensors until `discard`."""

    def __init__(
        self,
        recorder: object,
        backward: BackwardPass,
        sites: list[Site],
        choice: SignalChoice,
        sink: Sink,
        collectors: tuple[type[Collector], ...] = COLLECTORS,
        influence: InfluenceSites | None = None,
    ) -> None:
        self.backward, self.sites = backward, sites
        self._influence: InfluencePass | None = None
        if influence is not None:
            self._influence = InfluencePass(influence, backward, choice, sink)
        self._recorder = recorder
        self._collectors: list[Collector] = []
        counts_entering = sink.entering and "state" in choice.groups
        entering: dict[Target, Entering] = {}
        for site in sites:
            backward.recorded.add(site.target)
            if site.target not in entering:
                entering[site.target] = Entering(site, backward, is_wanted=counts_entering)
            at = SitePass(site, backward, choice, sink, entering[site.target])
            self._collectors += [kind(at) for kind in collectors if kind.applies(at)]
        self.extend(backward.graph)
        backward.hold()

    def extend(self, graph: Graph) -> None:
        """Lets the collectors hook a graph that the engine is about to run."""
        for collector in self._collectors:
            collector.attach(graph)
        if self._influence is not None:
            self._influence.attach(graph)

    def reached(self) -> dict[Target, Reached]:
        """The calls that got a gradient, for each target that has any."""
        found: dict[Target, Reached] = {site.target: [] for site in self.sites}
        for call, gradients in self.backward.reached.items():
            if call.target in found and self._recorder in call.recorders:
                if gradients.failure is not None:
                    raise gradients.failure
                if gradients.grads:
                    found[call.target].append((call, gradients))
        return {target: calls for target, calls in found.items() if calls}

    def reduce(self) -> set[Target]:
        """Gives every block to the sink, and returns the targets that the pass reached.

        Raises ChangedInPlace if a kept tensor has changed, and whatever failed in a hook.
        """
        if self.backward.failure is not None:
            raise self.backward.failure
        reached = self.reached()
        for calls in reached.values():
            for call, _ in calls:
                call.saved.check()
            unstack(calls)
        return plain_maths(self._run_collectors, reached)

    def _run_collectors(self, reached: dict[Target, Reached]) -> set[Target]:
        for collector in self._collectors:
            collector.reduce(reached.get(collector.at.site.target, []))
        followed = set() if self._influence is None else self._influence.reduce()
        return followed.union(reached)

    def discard(self) -> None:
        """Lets go of the tensors. Call it once, whether or not the tape was reduced."""
        self._collectors, self._influence = [], None
        self.backward.release()
