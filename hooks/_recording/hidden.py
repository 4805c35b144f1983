"""Explains why a site got no gradients although its module's parameters did."""

from collections.abc import Collection

from sidecar.terms.reasons import DropReason

from .._base.modules import has_own_forward
from .._graph.targets import Target
from .._sites.index import SiteIndex
from .._sites.unseen import may_hide_loop, why_unseen
from .problems import Problems


def explain_unreached(
    index: SiteIndex,
    problems: Problems,
    chosen: list[Target],
    sites: set[Target],
    reached: set[Target],
    trained: Collection[Target | None],
) -> dict[Target, str]:
    """Returns the reason for each such target, and warns of those that will persist.

    `chosen` are the targets that the user's patterns allow, and `sites` those that are sites now.
    """
    reasons: dict[Target, str] = {}
    for target in chosen:
        is_site = target in sites
        if target in reached or (target.last_called >= index.since and not is_site):
            continue
        # Mixed-precision libraries replace the whole model's `forward`, which hides no site.
        is_wrapped = bool(reached) and index.is_root(target) and has_own_forward(target.module)
        reason = None
        if is_site or (may_hide_loop(target) and not is_wrapped):
            reason = why_unseen(index, target)
        if reason is None and (not is_site or target.history.last is not None):
            continue
        if not any(index.is_inside(inner, target) for inner in trained if inner is not None):
            continue
        if reason is None:
            reasons[target] = problems.reason_for(index.paths[target]) or DropReason.EARLY
        elif is_site or not any(index.is_inside(target, outer) for outer in reasons):
            reasons[target] = reason
            problems.miss(index.paths[target], reason)
    return reasons
