"""Names and numbers as people read them."""

from collections.abc import Sequence

from sidecar.readers._diagnosis.measures.sites import Site
from sidecar.readers._diagnosis.result import Diagnosis
from sidecar.terms.words import shortlist

MAX_LISTED = 8
"""The most items of one kind that findings name one by one."""
LEGEND = (
    "Decay is the factor by which the gradient changes per timestep back, fitted over the whole "
    "sequence. Horizon counts the timesteps back until 1% is left; + means that the sequence ended "
    "first. Truncate suggests a length for truncated backpropagation."
)


class Naming:
    """Names sites and steps, with the model and the attempt only where a run has several."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        models = {site.model for site in diagnosis.sites} | {drop.model for drop in diagnosis.drops}
        self.shows_model = len(models) > 1
        self.shows_attempt = any(
            site.attempt or any(point.attempt for point in site.history) for site in diagnosis.sites
        )

    def site(self, model: str, site: str) -> str:
        return f"{plain(model)}:{plain(site)}" if self.shows_model else plain(site)

    def step(self, attempt: int, step: int) -> str:
        return f"step {step} of attempt {attempt}" if self.shows_attempt else f"step {step}"


def plain(text: object, most: int = 200) -> str:
    """Text from a run, on one line of bounded length, with nothing that a terminal would obey."""
    whole = str(text)
    cut = whole if len(whole) <= most else whole[: most - 3] + "..."
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in cut)


def counted(number: int, noun: str) -> str:
    """As in "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def rounded(number: float) -> str:
    """Two digits or so, with no exponent in the everyday range."""
    return f"{number:,.0f}" if 10 <= number < 1e6 else f"{number:.2g}"


def decay_text(site: Site) -> str:
    """A site's decay for a table, or "-" if it has none."""
    if site.decay is None:
        return "-"
    return f"{site.decay:.3f}" if 0.01 <= site.decay < 100 else f"{site.decay:.2g}"


def horizon_text(site: Site) -> str:
    """A site's horizon for a table, with "+" if the sequence ended first."""
    if site.horizon is None:
        return "-"
    return f"{site.horizon}" if site.horizon_reached else f"{site.horizon}+"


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


def overview(diagnosis: Diagnosis) -> str:
    """A run's state and size, as in "finished, 6 steps stored, 2 ranks"."""
    parts = [diagnosis.state, f"{counted(diagnosis.steps, 'step')} stored"]
    if dropped := sum(drop.count for drop in diagnosis.drops):
        parts.append(f"{dropped:,} dropped")
    if diagnosis.world_size:
        parts.append(counted(diagnosis.world_size, "rank"))
    return ", ".join(parts)
