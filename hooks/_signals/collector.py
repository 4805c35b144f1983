"""The interface of a collector, which produces some signals of one site in one backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._graph.backward import BackwardPass, Graph
from .._graph.calls import CallGradients
from .._intercept.process import TRACER
from .._sites.site import Site
from .blocks import Sink
from .choice import SignalChoice
from .entering import Entering

Reached: TypeAlias = list[tuple[Any, CallGradients]]
"""The calls of one target that a pass reached, each with its gradients."""


@dataclass(frozen=True, slots=True)
class SitePass:
    """One site in one backward pass: all that a collector needs."""

    site: Site
    backward: BackwardPass
    choice: SignalChoice
    sink: Sink
    entering: Entering

    def wants(self, signal: str) -> bool:
        """Whether a signal of this site is to be recorded."""
        return self.choice.wants(self.site, signal)

    def miss(self, signal: str, reason: str) -> None:
        """Notes a signal that cannot be captured, so that the user is told why."""
        self.sink.miss(self.site, signal, reason)

    def listen(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        """Adds a read-only hook for this pass, as in `listen(node.register_hook, hook)`."""
        TRACER.passes.listen(self.backward, register, hook)


class Collector:
    """Gives some signals of one site. Each subclass that `applies` is made before a pass runs."""

    def __init__(self, at: SitePass) -> None:
        self.at = at

    @classmethod
    def applies(cls, at: SitePass) -> bool:
        """Whether it has anything to give for this kind of site and these signals."""
        raise NotImplementedError

    def attach(self, graph: Graph) -> None:
        """Hooks nodes, if the calls' own hooks are not enough. Called again for each checkpoint."""

    def reduce(self, calls: Reached) -> None:
        """Gives its blocks to the sink. It runs after the pass, under `plain_maths`, if at all."""
        raise NotImplementedError
