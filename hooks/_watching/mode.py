"""What a watcher keeps of one step."""

from dataclasses import replace
from typing import NamedTuple

from .._graph.needs import Needs
from .._graph.targets import Target
from .._incidents import standby


class StepMode(NamedTuple):
    """The tracer asks a watcher for new `Needs` only when its mode changes."""

    is_due: bool
    """The step is recorded."""
    is_on_standby: bool
    """It is kept, and recorded only if it turns out to be an incident."""
    follows_incident: bool
    """An incident came just before, so on standby even costly sites are kept."""
    health: Needs | None
    """What the health checks need of each site."""
    checks_wiring: bool
    """The arguments of calls are looked at, for a state that is not passed on."""

    @property
    def sees_boundary(self) -> bool:
        """Whether the model's outermost calls are observed."""
        return self.is_due or self.is_on_standby

    @property
    def traces(self) -> bool:
        """Whether any call may be traced."""
        return self.sees_boundary or self.health is not None

    @property
    def follows_loops(self) -> bool:
        """Whether loops without a module are traced."""
        return self.is_due or self.follows_incident or self.health is not None

    def narrow(self, needs: Needs, target: Target, is_site: bool) -> Needs:
        """The needs of a target in this step, from those in a step that is due."""
        if self.health is not None and needs.groups and (self.is_due or is_site):
            merged = Needs.merged([needs, self.health])
            return replace(merged, may_summarise=needs.may_summarise, inner_hooks=needs.inner_hooks)
        if self.is_due:
            return needs
        if not (is_site and self.is_on_standby) or standby.why_not_kept(
            target, self.follows_incident
        ):
            return Needs()
        if not target.kept_on_standby:
            return needs
        return standby.standby_needs(target, needs)
