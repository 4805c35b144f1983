"""Notes on how far each site's gradient reaches, and on what could not be measured."""

from collections.abc import Iterator

from sidecar.readers._data.events import StoredEvent
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.decay import ADD_REACH
from sidecar.readers._diagnosis.measures.dependence import (
    FEWEST_TESTS,
    independent_tests,
    times_seen,
)
from sidecar.readers._diagnosis.measures.health import RECENT
from sidecar.readers._diagnosis.measures.sites import Site, SiteAnalysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, Naming, decay_text, rounded
from sidecar.terms.events import EventKind
from sidecar.terms.health import POOL_BELOW, Measured, Skipped
from sidecar.terms.signals import Group, group_of
from sidecar.terms.words import counted, shortlist

_VERBS = {"exploding": "grew", "vanishing": "faded", "stable": "was stable"}
_WORST_FIRST = tuple(_VERBS)
_UNTESTED = "`exploding`, `vanishing`, `saturated` and `dead` may be missed"
_WEAKLY_TESTED = "`vanishing` and `truncated` are found only if they are strong"


def check_memory(analysis: Analysis) -> Iterator[Finding]:
    """Describes each site's curve. Whether that is a problem is for `check_health` to say."""
    naming = analysis.naming
    judged = [site for site in analysis.diagnosis.sites if site.verdict in _WORST_FIRST]
    judged.sort(key=lambda site: _WORST_FIRST.index(site.verdict))
    for site in judged[:MAX_LISTED]:
        text = f"{naming.site(site.model, site.site)} {_describe_curve(site)}{_trend(site, naming)}"
        evidence = {"decay": site.decay, "horizon": site.horizon}
        yield Finding("note", text, "memory", None, site.model, site.site, site.step, evidence)
    if rest := [site.verdict for site in judged[MAX_LISTED:]]:
        counts = [f"{rest.count(each)} {_VERBS[each]}" for each in _WORST_FIRST if each in rest]
        yield Finding("note", f"Of the other gradients, {', '.join(counts)}.", "memory")


def _describe_curve(site: Site) -> str:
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
        return f" At {step} it {_VERBS[first.verdict]}."
    if site.horizon_reached and first.horizon != site.horizon:
        return f" At {step} its horizon was {first.horizon}."
    return ""


def check_no_verdict(analysis: Analysis) -> Iterator[Finding]:
    """Names the sites that have no verdict, grouped by the reason."""
    by_reason: dict[str, list[SiteAnalysis]] = {}
    for site in analysis.sites:
        if site.result.reason:
            by_reason.setdefault(site.result.reason, []).append(site)
    for reason, sites in by_reason.items():
        if analysis.asked_for(Group.REACH):
            reason = reason.replace(ADD_REACH, "`reach` was asked for, but could not be recorded")
        text = f"No verdict for {shortlist(map(analysis.label, sites), MAX_LISTED)}: {reason}."
        first, evidence = sites[0], {"sites": [site.name for site in sites]}
        yield Finding("note", text, "no_verdict", None, first.model, first.name, None, evidence)


def check_untested(analysis: Analysis) -> Iterator[Finding]:
    """Says what the health checks could not test: one note for each model and reason."""
    by_reason: dict[tuple[str, str, str | None], list[SiteAnalysis]] = {}
    for site in analysis.sites:
        for text, fix in _untested(analysis, site) if site.shows_recurrence else ():
            by_reason.setdefault((site.model, text, fix), []).append(site)
    for (model, text, fix), sites in by_reason.items():
        labels = shortlist(map(analysis.label, sites), MAX_LISTED)
        text, names = f"Not all was tested for {labels}: {text}.", [site.name for site in sites]
        yield Finding("note", text, "untested", fix, model, evidence={"sites": names})


def _untested(analysis: Analysis, site: SiteAnalysis) -> Iterator[tuple[str, str | None]]:
    """Yields (a reason, its fix)."""
    health, checks = site.health, len(site.health.checked)
    if not checks:
        if not analysis.is_checked and Group.INFLUENCE not in map(group_of, site.result.signals):
            yield "the run has no health checks, so only `exploding` can be found", None
        return
    # With a verdict, the real gradient has shown what `reach` would have.
    missed = _UNTESTED if site.result.reason else "`saturated` and `dead` may be missed"
    if health.recent(Skipped.FUNCTION):
        text = "an operation that a check never runs, such as an autograd.Function, is in the way"
        fix = "If it is safe to run its backward twice, ask for it with --signals state,reach."
        yield f"{text}. So {missed}", None if analysis.asked_for(Group.REACH) else fix
    if health.recent(Skipped.GRAPH):
        text = "backward cannot be run twice, as under a checkpoint, torch.compile or create_graph"
        yield f"{text}. So {missed}", None
    if health.recent(Skipped.FAILED):
        fix = 'The logger "sidecar.health" gives the cause at the level DEBUG.'
        yield "a health check failed, so any finding may be missed", fix
    if not (windows := health.recent(Measured.WINDOW)):
        return
    batch = max(round(windows[-1].samples[0] / max(analysis.diagnosis.world_size, 1)), 1)
    tests = len(independent_tests(health, Measured.DEPENDENCE))
    had, fix = f"it had {counted(checks, 'health check')}", "Train for longer."
    if (analysis.setting("every") or 1) > RECENT:  # checks run on recorded steps
        fix = "Train for longer, or lower --every."
    if batch < POOL_BELOW:
        had += f" on batches of {batch}"
        fix = f"Train for longer, or with batches of {POOL_BELOW} or more."
    others = [each.health for each in analysis.sites_by_model[site.model]]
    if checks == 1:
        yield f"{had}, and `vanishing`, `truncated` and `learning_rate` need more steps", fix
    elif tests < FEWEST_TESTS:
        yield f"{had}, too few to test for `vanishing` and `truncated`", fix
    elif tests < RECENT and (batch < POOL_BELOW or checks < RECENT):
        yield f"{had}, so {_WEAKLY_TESTED}", fix
    elif times_seen(health, others) > len(windows) / 2:
        yield f"its batches repeat, so {_WEAKLY_TESTED}", None


def check_causality(analysis: Analysis) -> Iterator[Finding]:
    """Notes the modules whose output depends on later inputs."""
    first: dict[tuple[str, str], StoredEvent] = {}
    for event in analysis.events_of_kind(EventKind.READS_FUTURE):
        if all(isinstance(event.detail.get(key), int | float) for key in ("share", "ahead")):
            first.setdefault((str(event.detail["model"]), str(event.detail.get("site"))), event)
    fix = (
        "If it should be causal, look for a convolution that is padded on both sides, an FFT that "
        "is not padded to twice the length, a normalisation over time, or a missing mask."
    )
    for (model, site), event in list(first.items())[:MAX_LISTED]:
        evidence = {key: event.detail.get(key) for key in ("share", "ahead", "time_dim")}
        text = (
            f"{analysis.naming.site(model, site)} reads the future: its output depends on inputs "
            f"up to {counted(event.detail['ahead'], 'timestep')} later, with "
            f"{rounded(100 * event.detail['share'])}% of its strongest influence."
        )
        yield Finding("note", text, "reads_future", fix, model, site, event.step, evidence)
    if rest := [site for _, site in list(first)[MAX_LISTED:]]:
        text = f"The same holds for {counted(len(rest), 'more module')}."
        yield Finding("note", text, "reads_future", evidence={"sites": rest})
