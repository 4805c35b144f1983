"""Everything known of a run: what a check, a figure or a section is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sidecar.readers._data.events import EventLog, StoredEvent, events_of_kind
from sidecar.readers._data.select import Where, select
from sidecar.readers._data.source import Source
from sidecar.readers._diagnosis.measures.learning import Check
from sidecar.readers._diagnosis.measures.losses import LossCurve, read_losses
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.readers._diagnosis.wording import Naming
from sidecar.terms.events import EventKind
from sidecar.terms.signals import groups_of, split

_MOST_LOSSES = 4


@dataclass(frozen=True)
class Analysis:
    """A diagnosis, the measures behind it, and the means to read more of the run."""

    source: Source
    where: Where
    """The models and attempts that the user chose. Pass it to any further read."""
    diagnosis: Diagnosis
    """Its `findings` are empty while the checks run."""
    sites: list[SiteAnalysis]
    """One for each of `diagnosis.sites`."""
    events: EventLog
    learning_checks: dict[str, list[Check]]
    """By model, the checks of its loss and its parameters."""

    @cached_property
    def naming(self) -> Naming:
        return Naming(self.diagnosis)

    @cached_property
    def sites_by_model(self) -> dict[str, list[SiteAnalysis]]:
        """The sites of each model that has any."""
        found: dict[str, list[SiteAnalysis]] = {}
        for site in self.sites:
            found.setdefault(site.model, []).append(site)
        return found

    @cached_property
    def models_with_sites(self) -> set[str]:
        """The models in which a rank found a site, whether or not a gradient ever reached it."""
        events = self.events_of_kind(EventKind.SITES)
        return {str(event.detail["model"]) for event in events if event.detail.get("sites")}

    @cached_property
    def is_checked(self) -> bool:
        """Whether any site has had a health check."""
        return any(len(site.health.checked) for site in self.sites)

    @cached_property
    def losses(self) -> dict[str, LossCurve]:
        """The loss and gradient norm through training, of the first few models."""
        baselines = {each.model: each.baseline for each in self.diagnosis.learning}
        found = {
            model: read_losses(self.source, self.where | select(model=model), baselines.get(model))
            for model in self.source.distinct("metrics", "model", self.where)[:_MOST_LOSSES]
        }
        return {model: curve for model, curve in found.items() if curve is not None}

    def label(self, site: SiteAnalysis) -> str:
        """A site's name for the user."""
        return self.naming.site(site.model, site.name)

    def events_of_kind(self, kind: str) -> list[StoredEvent]:
        """Every event of one kind about the chosen models."""
        return events_of_kind(self.source, self.where, kind)

    def setting(self, name: str) -> Any:
        """An option that the run was recorded with, so that no fix advises it again."""
        return (self.source.snapshot.manifest.get("settings") or {}).get(name)

    def asked_for(self, group: str) -> bool:
        """Whether the run's `--signals` named a group of signals."""
        return any(group in groups_of(pattern) for pattern in split(self.setting("signals") or ()))
