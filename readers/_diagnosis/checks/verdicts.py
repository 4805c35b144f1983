"""Notes how far each site's gradient reaches. Whether that is a fault is for `health.py` to say."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.wording import MAX_LISTED, Naming, decay_text
from sidecar.terms.words import counted

_WORST_FIRST = ("exploding", "vanishing", "stable")


def check(analysis: Analysis) -> Iterator[Finding]:
    naming = analysis.naming
    judged = [site for site in analysis.diagnosis.sites if site.verdict in _WORST_FIRST]
    judged.sort(key=lambda site: _WORST_FIRST.index(site.verdict))
    for site in judged[:MAX_LISTED]:
        text = f"{naming.site(site.model, site.site)} {_course(site)}{_trend(site, naming)}"
        evidence = {"decay": site.decay, "horizon": site.horizon}
        yield Finding("note", text, "memory", None, site.model, site.site, site.step, evidence)
    if rest := [site.verdict for site in judged[MAX_LISTED:]]:
        counts = [f"{rest.count(verdict)} {verdict}" for verdict in _WORST_FIRST if verdict in rest]
        yield Finding("note", f"The other sites: {', '.join(counts)}.", "memory")


def _course(site: Site) -> str:
    span = counted(site.horizon or 0, "timestep")
    rate = f"its gradient is multiplied by {decay_text(site)} per timestep back, on average"
    if site.verdict == "exploding":
        return f"amplifies: {rate}."
    if site.horizon_reached:
        return f"forgets after {span}: under 1% of its gradient reaches further back."
    if site.verdict == "vanishing":
        return f"fades: {rate}. Over 1% is left after all {span}."
    return f"is stable over all {span}: {rate}."


def _trend(site: Site, naming: Naming) -> str:
    """A sentence on the site's first judged step, if it differed from the latest."""
    first = next((point for point in site.history if point.horizon is not None), None)
    if first is None:
        return ""
    step = naming.step(first.attempt, first.step)
    if first.verdict != site.verdict:
        return f" At {step} it was {first.verdict}."
    if site.horizon_reached and first.horizon != site.horizon:
        return f" At {step} its horizon was {first.horizon}."
    return ""
