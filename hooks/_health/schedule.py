"""When a health check runs, and its part in that step's backward pass."""

from .._base.options import Scale
from .._graph.backward import BackwardPass, Graph
from .._graph.needs import Needs
from .._recording.payload import Measure
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site
from .registry import HEALTH_COLLECTORS
from .sites import CheckSink, SiteHealth, SiteMemory

_EARLY_STEPS, _EARLY_GAP, _LATER_GAP = 1000, 10, 50
_SIGNALS = SignalChoice(("reach",))
_CHECK_NEEDS = Needs(records=True, statistics=True, groups=_SIGNALS.groups)


class HealthPass:
    """One check. It has a tape of its own, so that its failure costs the step nothing."""

    def __init__(
        self, recorder: object, backward: BackwardPass, sites: list[Site], sink: CheckSink
    ) -> None:
        self._sink = sink
        collectors = HEALTH_COLLECTORS if sink.is_check else (SiteHealth,)
        self._tape = Tape(recorder, backward, sites, _SIGNALS, sink, collectors)

    def extend(self, graph: Graph) -> None:
        """Hooks a reentrant checkpoint's recomputed graph."""
        self._tape.extend(graph)

    def finish(self) -> list[Measure]:
        """Called if the pass turned out to be a step of the model."""
        self._tape.reduce()
        return self._sink.measures

    def discard(self) -> None:
        """Always called, last."""
        self._tape.discard()


class HealthChecks:
    """The checks of one model. Which steps they run on depends on the step's number alone."""

    def __init__(self, recorder: object, every: int) -> None:
        self._recorder, self._every = recorder, every
        self._memories: dict[str, SiteMemory] = {}

    def _is_check(self, step: int) -> bool:
        gap = _EARLY_GAP if step < _EARLY_STEPS else _LATER_GAP
        period = -(-gap // self._every) * self._every
        return step % period == 0

    def needs(self, step: int) -> Needs | None:
        """What a step's forward pass must keep at each site, beyond the user's signals.

        Where a state is carried from step to step, the windows before a check are kept too.
        """
        before = max((each.earlier.steps_wanted for each in self._memories.values()), default=0)
        if any(self._is_check(step + ahead) for ahead in range(before + 1)):
            return _CHECK_NEEDS
        return None

    def begin(
        self, backward: BackwardPass, step: int, sites: list[Site], scale: Scale
    ) -> HealthPass | None:
        """Called before the engine starts, if `needs` gave something for this step."""
        sink = CheckSink(scale, step, self._is_check(step), self._memories)
        return HealthPass(self._recorder, backward, sites, sink)
