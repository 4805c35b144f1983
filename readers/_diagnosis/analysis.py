"""Everything known of a run: what a check, a figure or a section is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from sidecar.readers._data.events import EventLog
from sidecar.readers._data.select import Where
from sidecar.readers._data.source import Source
from sidecar.readers._diagnosis.measures.health_rows import HealthRows
from sidecar.readers._diagnosis.measures.sites import SiteTrace
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._diagnosis.wording import Naming

T = TypeVar("T")


@dataclass(frozen=True)
class Analysis:
    """A diagnosis, the measures behind it, and the means to read more of the run."""

    source: Source
    where: Where
    """The models and attempts that the user chose. Pass it to any further read."""
    diagnosis: Diagnosis
    """Its `findings` are empty while the checks run."""
    traces: list[SiteTrace]
    """One for each of `diagnosis.sites`."""
    events: EventLog
    health: HealthRows
    _results: dict[object, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def naming(self) -> Naming:
        return Naming(self.diagnosis)

    def once(self, compute: "Callable[[Analysis], T]") -> T:
        """Calls `compute(self)` the first time, and returns the same result from then on.

        Checks and sections share a further measure this way, with no field for it here.
        """
        if compute not in self._results:
            self._results[compute] = compute(self)
        result: T = self._results[compute]
        return result
