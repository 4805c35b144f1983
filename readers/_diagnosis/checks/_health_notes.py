"""Notes on what the health checks could not test."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.dependence import (
    FEWEST_TESTS,
    independent_tests,
    times_seen,
)
from sidecar.readers._diagnosis.measures.health_rows import RECENT
from sidecar.readers._diagnosis.measures.site_health import SiteHealth
from sidecar.readers._diagnosis.wording import MAX_LISTED
from sidecar.terms.health import POOL_BELOW, Measured, Skipped
from sidecar.terms.signals import Group, group_of
from sidecar.terms.words import counted, shortlist

_UNTESTED = "`exploding`, `vanishing`, `saturated` and `dead` may be missed"
_WEAKLY_TESTED = "`vanishing` and `truncated` are found only if they are strong"
_SKIPPED = {
    Skipped.FUNCTION: (
        f"a custom autograd.Function is on the way back, which a check never runs. So {_UNTESTED}",
        "If it is safe to run its backward twice, ask for it with --signals state,reach.",
    ),
    Skipped.GRAPH: (
        "the way back cannot be run a second time, as under a checkpoint, torch.compile or "
        f"create_graph. So {_UNTESTED}",
        None,
    ),
    Skipped.FAILED: (
        "a health check failed, so any finding may be missed",
        'The logger "sidecar.health" gives the cause at the level DEBUG.',
    ),
}


def untested(analysis: Analysis, sites: list[SiteHealth], ranks: int) -> Iterator[Finding]:
    """One note for each reason, with the sites of one model that it holds for."""
    by_reason: dict[tuple[str, str | None], list[SiteHealth]] = {}
    for site in sites:
        if site.trace.carries:
            for reason in _reasons(site, sites, ranks):
                by_reason.setdefault(reason, []).append(site)
    for (text, fix), some in by_reason.items():
        labels = [analysis.naming.site(site.model, site.name) for site in some]
        text = f"Not all was tested for {shortlist(labels, MAX_LISTED)}: {text}."
        evidence = {"sites": [site.name for site in some]}
        yield Finding("note", text, "untested", fix, some[0].model, evidence=evidence)


def _reasons(
    site: SiteHealth, others: list[SiteHealth], ranks: int
) -> Iterator[tuple[str, str | None]]:
    """Each is a text and its fix."""
    checks = len(site.moments)
    if not checks:
        if not site.rows and Group.INFLUENCE not in map(group_of, site.trace.site.signals):
            yield "the run has no health checks, so only `exploding` can be found", None
        return
    yield from (words for reason, words in _SKIPPED.items() if site.checks(reason))
    windows = site.checks(Measured.WINDOW)
    if not windows:
        return
    batch = max(round(windows[-1].samples[0] / ranks), 1)
    tests = len(independent_tests(site, Measured.DEPENDENCE))
    is_small = batch < POOL_BELOW
    had = f"it had {counted(checks, 'health check')}"
    fix = "Train for 100 steps or more."
    if is_small:
        had += f" on batches of {batch}"
        fix = f"Train for longer, or with batches of {POOL_BELOW} or more."
    if checks == 1:
        yield f"{had}, and `vanishing`, `truncated` and `learning_rate` need more steps", fix
    elif tests < FEWEST_TESTS:
        yield f"{had}, too few to test for `vanishing` and `truncated`", fix
    elif tests < RECENT and (is_small or checks < RECENT):
        yield f"{had}, so {_WEAKLY_TESTED}", fix
    elif times_seen(site, others) > len(windows) / 2:
        yield f"its batches repeat, so {_WEAKLY_TESTED}", None
