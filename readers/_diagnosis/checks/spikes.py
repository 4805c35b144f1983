"""Places the steepest spike, and counts the others. Says so where passes were chained by hand."""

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
from sidecar.readers._diagnosis.measures.incidents import events_of_model
from sidecar.readers._diagnosis.measures.spikes import Spike
from sidecar.readers._diagnosis.wording import plain, rounded
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.words import counted

_CLIP = "torch.nn.utils.clip_grad_norm_ keeps one such batch from undoing the training."
_FIXES: dict[str | None, str] = {
    Cause.INPUT: f"Find that sample in your data, and drop or rescale it. {_CLIP}",
    Cause.LOSS: f"Look at that sample's target. {_CLIP}",
    Cause.BACKWARD: _CLIP,
}


def check(analysis: Analysis) -> Iterator[Finding]:
    if spikes := analysis.diagnosis.spikes:
        yield _steepest(analysis, spikes)
    for model in analysis.source.distinct("steps", "model", analysis.where):
        if events_of_model(analysis.source, analysis.where, model, EventKind.CHAINED_PASSES):
            yield Finding(
                "note",
                f"Some backward passes of {plain(model)} are chained by hand: they start from a "
                "given gradient, after one that started from a loss. Each is stored as a step of "
                "its own, so no step shows the whole way back, and they are not tested for spikes.",
                code="chained_passes",
                fix="To see the whole curve, detach once per window and call backward once.",
                model=model,
            )


def _steepest(analysis: Analysis, spikes: tuple[Spike, ...]) -> Finding:
    spike = max(spikes, key=lambda each: each.factor)
    subject = "A spike" if len(spikes) == 1 else f"The steepest of {len(spikes):,} spikes"
    sentences = [
        f"{subject} is at {when(analysis, spike)}: {where(analysis, spike)}, with "
        f"{rounded(spike.factor)} times the usual gradient."
    ]
    if spike.source == Cause.INPUT and spike.element:
        sentences.append(f"It came from the input: {element_text(spike.element, 'input')}.")
    elif spike.source == Cause.LOSS:
        sentences.append("It came from the loss, which was high too, while no input stood out.")
    elif spike.source == Cause.BACKWARD:
        sentences.append(
            "It came from the backward pass: no input stood out, and nor did the loss."
        )
    models = {each.model for each in spikes}
    if more := sum(omitted(analysis, model, IncidentKind.SPIKE) for model in models):
        sentences.append(f"Counted, and not stored: {counted(more, 'more spike')}.")
    return Finding(
        "warning",
        " ".join([*sentences, *storage_sentences(analysis, spike)]),
        code=IncidentKind.SPIKE.value,
        fix=_FIXES.get(spike.source),
        model=spike.model,
        site=spike.site,
        step=spike.step,
        evidence={**asdict(spike), "spikes": len(spikes), "omitted": more},
    )
