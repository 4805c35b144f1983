"""Names the ranks whose gradients are unlike the others'."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, ranks_text, rounded


def check_odd_ranks(analysis: Analysis) -> Iterator[Finding]:
    odd_ranks = analysis.diagnosis.odd_ranks
    for odd in odd_ranks[:MAX_LISTED]:
        site = analysis.naming.site(odd.model, odd.site)
        text = (
            f"Rank {odd.rank} stands out: its gradient at {site} "
            f"is typically {_comparison(odd.factor)} the other ranks'."
        )
        fix, evidence = "Compare its data with theirs.", {"rank": odd.rank, "factor": odd.factor}
        yield Finding("warning", text, "odd_rank", fix, odd.model, odd.site, evidence=evidence)
    if rest := [odd.rank for odd in odd_ranks[MAX_LISTED:]]:
        text = f"Also out of line: {ranks_text(rest)}."
        yield Finding("warning", text, "odd_rank", evidence={"ranks": rest})


def _comparison(factor: float) -> str:
    if factor == 0:
        return "zero, unlike"
    if factor > 1:
        return f"{rounded(factor)} times larger than"
    return f"{rounded(1 / factor)} times smaller than"
