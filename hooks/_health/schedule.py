"""When health checks run, and what runs in them."""

import math
from typing import Any

from .._base.options import Scale
from .._graph.backward import BackwardPass, Graph
from .._graph.spec import CaptureSpec
from .._graph.targets import Custom
from .._recording.payload import Measure
from .._recording.recorder import Recorder
from .._signals.choice import SignalChoice
from .._signals.tape import Tape
from .._sites.site import Site
from .bypass import Bypass
from .forward_pass import ForwardPass
from .sites import ModelCheck, ModelMemory, SiteHealth
from .wiring import Wiring

HEALTH_COLLECTORS = (SiteHealth, Wiring, Bypass)
_GAPS = ((0, 10), (200, 20), (400, 50), (1000, 100))
"""From this many steps into a run, checks are at least this many steps apart."""
_SIGNALS = SignalChoice(("reach",))
_CHECK_SPEC = CaptureSpec(records=True, statistics=True, groups=_SIGNALS.groups)


class HealthPass:
    """The check of one pass. It has its own tape, so that a failure does not cost the record."""

    def __init__(self, tape: Tape, check: ModelCheck) -> None:
        self._tape, self._check = tape, check

    def extend(self, graph: Graph) -> None:
        """Hooks a reentrant checkpoint's recomputed graph."""
        self._tape.extend(graph)

    def finish(self) -> list[Measure]:
        """Computes the measures. Called only if the pass turned out to be a step of the model."""
        self._tape.reduce()
        self._check.flush()
        self._check.memory.checks += self._check.is_measuring
        return self._check.measures()

    def discard(self) -> None:
        """Frees the tensors. Always called, last."""
        self._tape.discard()


class HealthChecks:
    """The checks of one model. They fall on recorded steps, and depend on no clock."""

    def __init__(self, recorder: Recorder[Any], every: int) -> None:
        self._recorder, self._every = recorder, every
        self._first_step: int | None = None
        self._next_check = -1
        self._memory, self._forward = ModelMemory(), ForwardPass(recorder)
        self.hooks = self._forward.hooks

    def follow(self, every: int) -> None:
        """Moves the checks to the steps that are recorded from now on."""
        self._every, self._next_check = every, -1

    def _steps_to_check(self, step: int) -> int:
        if self._first_step is None:
            self._first_step = step
        gap = max(gap for age, gap in _GAPS if step - self._first_step >= age)
        return -step % (math.ceil(gap / self._every) * self._every)

    def spec(self, step: int) -> CaptureSpec | None:
        """What a step's forward pass must keep at each site, beyond the user's signals.

        Where a state is carried from step to step, the steps just before a check are kept too.
        """
        if step > self._next_check:
            self._next_check = step + self._steps_to_check(step)
        is_kept = self._next_check - step <= self._memory.steps_before.host[0]
        return _CHECK_SPEC if is_kept else None

    def postpone(self, step: int) -> None:
        """Moves a check to the next step, if this one was to have it and gave no record."""
        self._next_check += step == self._next_check

    def begin(
        self, backward: BackwardPass, step: int, sites: list[Site], scale: Scale
    ) -> HealthPass:
        """Called before the engine starts, if `spec` gave something for this step."""
        check = ModelCheck(scale, step, step == self._next_check, self._memory)
        self._forward.has_custom_site = any(isinstance(each.target, Custom) for each in sites)
        check.cuts = self._forward.end(check)
        collectors = HEALTH_COLLECTORS if check.is_measuring else (SiteHealth,)
        tape = Tape(self._recorder, backward, sites, _SIGNALS, check, collectors)
        return HealthPass(tape, check)
