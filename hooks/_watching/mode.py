"""What a watcher keeps of the next step."""

from dataclasses import replace
from typing import NamedTuple

from .._graph.spec import CaptureSpec
from .._graph.targets import Target
from .._incidents import standby


class StepMode(NamedTuple):
    """The watcher's state for one step. Its specs are asked for again only when this changes."""

    is_due: bool
    """The schedule has selected the step, so it is recorded."""
    is_on_standby: bool
    """The step is kept, and recorded only if it turns out to be an incident."""
    follows_incident: bool
    """An incident came just before, so even sites that are costly to keep are on standby."""
    health: CaptureSpec | None
    """What the health checks need of each site."""
    checks_wiring: bool
    """The arguments of calls are checked for a state that is not passed on."""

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

    def narrow(self, spec: CaptureSpec, target: Target, is_site: bool) -> CaptureSpec:
        """What to keep of a target in this step, given what a recorded step keeps."""
        if self.health is not None and spec.groups and (self.is_due or is_site):
            merged = CaptureSpec.merged([spec, self.health])
            return replace(merged, may_summarise=spec.may_summarise, inner_hooks=spec.inner_hooks)
        if self.is_due:
            return spec
        if not (is_site and self.is_on_standby) or standby.why_not_kept(
            target, self.follows_incident
        ):
            return CaptureSpec()
        if not target.kept_on_standby:
            return spec
        return standby.standby_spec(target, spec)
