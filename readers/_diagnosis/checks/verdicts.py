"""Puts each site's verdict into words, the worst sites first."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.wording import (
    MAX_LISTED,
    Naming,
    counted,
    decay_text,
)
from sidecar.terms.signals import Group, group_of

_WORST_FIRST = ("exploding", "vanishing", "stable")


def check(analysis: Analysis) -> Iterator[Finding]:
    diagnosis, naming = analysis.diagnosis, analysis.naming
    steered = {(clipped.model, clipped.site) for clipped in diagnosis.clipped}
    judged = [site for site in diagnosis.sites if site.verdict in _WORST_FIRST]
    judged.sort(key=lambda site: _WORST_FIRST.index(site.verdict))
    for site in judged[:MAX_LISTED]:
        if site.verdict != "exploding":
            yield _fading_or_stable(site, naming)
        elif (site.model, site.site) in steered:
            yield _exploding_under_rules(site, naming)
        else:
            yield _exploding(site, naming)
    if rest := [site.verdict for site in judged[MAX_LISTED:]]:
        counts = [f"{rest.count(verdict)} {verdict}" for verdict in _WORST_FIRST if verdict in rest]
        yield Finding("note", f"The other sites: {', '.join(counts)}.")


def _exploding(site: Site, naming: Naming) -> Finding:
    text = f"{naming.site(site.model, site.site)} explodes: {_rate(site)}. Bound it with --clamp"
    if site.truncation and site.truncation != site.horizon:
        text += f", or truncate backpropagation to {counted(site.truncation, 'timestep')}"
    return Finding("fault", f"{text}.{_trend(site, naming)}")


def _exploding_under_rules(site: Site, naming: Naming) -> Finding:
    label = naming.site(site.model, site.site)
    if group_of(site.signals[0]) == Group.REACH:  # reach ignores rules
        return Finding("warning", f"{label} would explode without its rules: {_rate(site)}.")
    return Finding("warning", f"{label} explodes despite its rules: {_rate(site)}.")


def _fading_or_stable(site: Site, naming: Naming) -> Finding:
    label, trend = naming.site(site.model, site.site), _trend(site, naming)
    span = counted(site.horizon or 0, "timestep")
    if site.horizon_reached:
        text = f"{label} forgets after {span}: under 1% of its gradient reaches further back."
        return Finding("warning", text + trend)
    if site.verdict == "vanishing":
        text = f"{label} fades: {_rate(site)}. Over 1% is left after all {span}."
        return Finding("warning", text + trend)
    return Finding("note", f"{label} is stable over all {span}: {_rate(site)}.{trend}")


def _rate(site: Site) -> str:
    return f"its gradient is multiplied by {decay_text(site)} per timestep back, on average"


def _trend(site: Site, naming: Naming) -> str:
    """A sentence on the site's first judged step, if it differed from the latest."""
    first = next(point for point in site.history if point.horizon is not None)
    step = naming.step(first.attempt, first.step)
    if first.verdict != site.verdict:
        return f" At {step} it was {first.verdict}."
    if site.horizon_reached and first.horizon != site.horizon:
        return f" At {step} its horizon was {first.horizon}."
    return ""
