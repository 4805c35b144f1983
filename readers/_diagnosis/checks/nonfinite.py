"""Places the first NaN or infinity, and says where to look for its cause."""

from collections.abc import Iterator

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.wording import (
    Naming,
    plain,
    ranks_text,
)
from sidecar.terms.signals import Group, group_of


def check(analysis: Analysis) -> Iterator[Finding]:
    origin = analysis.diagnosis.first_nonfinite
    if origin is None:
        return
    sentences = [_place(origin, analysis.naming), _cause(origin)]
    if others := [rank for rank in origin.ranks if rank != origin.rank]:
        sentences.append(f"The same step is also affected on {ranks_text(others)}.")
    if not origin.exact:
        sentences.append(
            "The step before was not fully recorded, so the exact origin needs --every 1."
        )
    yield Finding("fault", " ".join(sentences))


def _place(origin: Nonfinite, naming: Naming) -> str:
    place = [f"rank {origin.rank}", naming.site(origin.model, origin.site)]
    if origin.sequence:
        place.append(f"sequence {origin.sequence}")
    if origin.sample is not None:
        place.append(f"sample {origin.sample}")
    place.append(f"timestep {origin.t}")
    value = "forward state" if origin.phase == "forward" else "gradient"
    step = naming.step(origin.attempt, origin.step)
    return f"The first NaN or infinity is in the {value} at {step}: {', '.join(place)}."


def _cause(origin: Nonfinite) -> str:
    if origin.phase == "forward":
        return "Look at the input there, and at the weights."
    if group_of(origin.signal) == Group.STATE:
        return (
            "The forward state was finite, so the gradient overflowed in the recurrence, or came "
            "that way from the loss or a later layer."
        )
    return f"It shows in {plain(origin.signal)}."
