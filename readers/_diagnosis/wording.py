"""Names and numbers as people read them."""

from collections.abc import Sequence

from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.terms.words import shortlist

MAX_LISTED = 8
"""The most items of one kind that findings name one by one."""


class Naming:
    """Names sites and steps, with the model and the attempt only where a run has several."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        models = {site.model for site in diagnosis.sites} | {drop.model for drop in diagnosis.drops}
        self.shows_model = len(models) > 1
        self.shows_attempt = any(
            site.attempt or any(point.attempt for point in site.history) for site in diagnosis.sites
        )
        self._own_rows = {(site.model, site.site) for site in diagnosis.sites if site.own_rows}

    def sample(self, model: str, site: str | None, index: int) -> str:
        """A sample of a site, with a caveat where its index may not be the user's."""
        if (model, site) in self._own_rows:
            return f"sample {index} (its row in that call; not yours if you sort or cut the batch)"
        return f"sample {index}"

    def site(self, model: str, site: str) -> str:
        return f"{plain(model)}:{plain(site)}" if self.shows_model else plain(site)

    def step(self, attempt: int, step: int) -> str:
        return f"step {step} of attempt {attempt}" if self.shows_attempt else f"step {step}"


def plain(text: object, most: int = 200) -> str:
    """Text from a run, on one line of bounded length, with nothing that a terminal would obey."""
    whole = str(text)
    cut = whole if len(whole) <= most else whole[: most - 3] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in cut)


def rounded(number: float) -> str:
    """Two digits or so, with no exponent in the everyday range."""
    return f"{number:,.0f}" if 10 <= number < 1e6 else f"{number:.2g}"


def decay_text(site: Site) -> str:
    """A site's decay for a table, or "-" if it has none."""
    if site.decay is None:
        return "-"
    return f"{site.decay:.3f}" if 0.01 <= site.decay < 100 else f"{site.decay:.2g}"


def ranks_text(ranks: Sequence[int]) -> str:
    """As in "rank 3" or "ranks 0, 3"."""
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {shortlist(ranks, MAX_LISTED)}"


def detail_text(detail: dict[str, object]) -> str:
    """An event's detail on one line."""
    parts = []
    for key, value in detail.items():
        if isinstance(value, list):
            value = shortlist(value)
        parts.append(f"{key}: {value}")
    return plain("; ".join(parts), 400)
