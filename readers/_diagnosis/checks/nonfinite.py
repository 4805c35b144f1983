"""Places the first NaN or infinity, and says where to look for its cause."""

from collections.abc import Iterator
from dataclasses import asdict

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.incident_words import (
    element_text,
    omitted,
    storage_sentences,
    when,
    where,
)
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.wording import plain, ranks_text
from sidecar.terms.causes import Cause
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.signals import Group, group_of
from sidecar.terms.words import counted

_FIXES: dict[str | None, str] = {
    Cause.INPUT: "Find that sample in your data, and drop it or fill the gap before the model.",
    Cause.FORWARD: (
        "Look for a division, log, square root or exp that can overflow there, and at the size of "
        "the weights."
    ),
    Cause.LOSS: "Look at that sample's target, and for a log or a division by zero in the loss.",
    Cause.BACKWARD: (
        "Look for a square root, norm or power at 0, or a torch.where over a NaN, whose value is "
        "finite and whose slope is not. torch.autograd.detect_anomaly() names the operation."
    ),
}


def check(analysis: Analysis) -> Iterator[Finding]:
    origin = analysis.diagnosis.first_nonfinite
    if origin is None:
        return
    value = "forward state" if origin.phase == "forward" else "gradient"
    if origin.site is None and origin.phase == "forward":
        value = "forward pass"
    place = f"{when(analysis, origin)}: {where(analysis, origin)}"
    sentences = [f"The first NaN or infinity is in the {value} at {place}.", _cause(origin)]
    if not origin.backward_ran:
        sentences.append("Backward never reached that forward pass.")
    if others := [rank for rank in origin.ranks if rank != origin.rank]:
        sentences.append(f"The same step is also affected on {ranks_text(others)}.")
    if not origin.exact:
        sentences.append(
            "The step before was not fully recorded, so the exact origin needs --every 1."
        )
    if more := omitted(analysis, origin.model, IncidentKind.NONFINITE):
        sentences.append(f"Counted, and not stored: {counted(more, 'more non-finite step')}.")
    sentences += storage_sentences(analysis, origin)
    yield Finding(
        "fault",
        " ".join(sentences),
        code=IncidentKind.NONFINITE.value,
        fix=_FIXES.get(origin.source),
        model=origin.model,
        site=origin.site,
        step=origin.step,
        evidence={**asdict(origin), "omitted": more},
    )


def _cause(origin: Nonfinite) -> str:
    if origin.source == Cause.INPUT and origin.element:
        return f"It came from the input: {element_text(origin.element, 'input')}."
    if origin.source == Cause.FORWARD:
        return "It came from the forward pass: the model's inputs were finite."
    if origin.source == Cause.LOSS and origin.element:
        gradient = element_text(origin.element, "the gradient of output")
        return f"It came from the loss: the model's output was finite, and {gradient}."
    if origin.source == Cause.LOSS:
        return "It came from the loss: the recorded states were finite."
    if origin.source == Cause.BACKWARD:
        return "It came from the backward pass: the inputs, the output and the loss were finite."
    if origin.site is None:
        return (
            "The loss was not finite, and no module's inputs or outputs show why. Record with "
            "--every 1 to place it."
        )
    if origin.phase == "forward":
        return "Look at the input there, and at the weights."
    if group_of(origin.signal or "") == Group.STATE:
        return (
            "The forward state was finite, so the gradient overflowed in the recurrence, or came "
            "that way from the loss or a later layer."
        )
    return f"It shows in {plain(origin.signal)}."
