"""Findings on the first NaN, spikes and odd ranks: where each is, and where to look for a cause."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from sidecar.readers._data.select import select
from sidecar.readers._data.structure import WHOLE_MODEL
from sidecar.readers._diagnosis import fixes
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.checks.learning import explain_nonfinite_loss
from sidecar.readers._diagnosis.measures.decay import NoVerdictReason
from sidecar.readers._diagnosis.measures.incidents import count_omitted
from sidecar.readers._diagnosis.measures.nonfinite import Nonfinite
from sidecar.readers._diagnosis.measures.spikes import Spike
from sidecar.readers._diagnosis.measures.trends import usual_norm
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, ranks_text, rounded
from sidecar.terms.causes import Cause
from sidecar.terms.events import EventKind
from sidecar.terms.incidents import IncidentKind
from sidecar.terms.signals import Group, group_of
from sidecar.terms.words import counted, shortlist

_NONFINITE_FIXES: dict[str | None, str] = {
    Cause.INPUT: "Find that sample in your data, and drop it or fill the gap before the model.",
    Cause.FORWARD: (
        "Look for a division, log, square root or exp that can overflow there, and at the size of "
        "the weights."
    ),
    Cause.LOSS: "Look at that sample's target, and for a log or a division by zero in the loss.",
    Cause.BACKWARD: (
        "Look for a square root, norm or power at 0, or a torch.where over a NaN, whose value is "
        "finite and whose slope is not."
    ),
}
_AT_THE_LINE = (
    "Keep that operation's arguments where it and its slope are finite, as `clamp_min` or a small "
    "constant does, or drop the samples for which they are not."
)
_SPIKE_FIXES: dict[str | None, str] = {
    Cause.INPUT: "Find that sample in your data, and drop or rescale it. ",
    Cause.LOSS: "Look at that sample's target. ",
}


def check_nonfinite(analysis: Analysis) -> Iterator[Finding]:
    """Places the first NaN or infinity."""
    nan = analysis.diagnosis.first_nonfinite
    if nan is None:
        return
    value = "gradient"
    if nan.phase == "forward":
        value = "forward pass" if nan.site is None else "forward state"
    sentences = [f"The first NaN or infinity is in the {value} at {_place(analysis, nan)}."]
    sentences.append(_nonfinite_cause(nan))
    fix = _NONFINITE_FIXES.get(nan.source)
    if (explained := explain_nonfinite_loss(analysis, nan)) is not None:
        sentence, fix = explained
        sentences.append(sentence)
    if nan.operation is not None:
        sentences.append(f"It began in {plain(str(nan.operation), 1000)}.")
        fix = _AT_THE_LINE
    elif nan.is_traced:
        sentences.append("The step was traced: no operation made it, so it was there before.")
    elif nan.source is not None and explained is None:
        fix = f"{fix} {_trace_advice(analysis, nan)}"
    if not nan.backward_ran:
        sentences.append("Backward never reached that forward pass.")
    if others := [rank for rank in nan.ranks if rank != nan.rank]:
        sentences.append(f"The same step is also affected on {ranks_text(others)}.")
    if not nan.exact:
        sentences.append("The step before was not fully recorded, so it may have begun earlier.")
    is_unplaced = nan.site is None and nan.source is None
    if (is_unplaced or not nan.exact) and analysis.setting("every") != 1:
        sentences.append("Record with --every 1 to place it exactly.")
    where = analysis.where | select(model=nan.model)
    if more := count_omitted(analysis.source, where, IncidentKind.NONFINITE):
        sentences.append(f"Counted, and not stored: {counted(more, 'more non-finite step')}.")
    text = " ".join([*sentences, *_storage(analysis, nan)])
    evidence = {**asdict(nan), "omitted": more}
    yield Finding("fault", text, "nonfinite", fix, nan.model, nan.site, nan.step, evidence)


def _trace_advice(analysis: Analysis, nan: Nonfinite) -> str:
    """The command that names the operation."""
    words = ["sidecar", "run", "--trace", str(nan.step)]
    if analysis.setting("start_step"):
        words += ["--start-step", str(analysis.setting("start_step"))]
    command = analysis.source.snapshot.manifest.get("command") or ["python", "train.py"]
    line = plain(shlex.join([*words, "--", *map(str, command)]), 2000)
    return (
        f"To find the operation and its line, train again with the same seed (with `watch`, pass "
        f"`trace={nan.step}`): `{line}`."
    )


def _nonfinite_cause(nan: Nonfinite) -> str:
    if nan.source == Cause.INPUT and nan.element:
        return f"It came from the input: {_element(nan.element, 'input')}."
    if nan.source == Cause.FORWARD:
        return "It came from the forward pass: the model's inputs were finite."
    if nan.source == Cause.LOSS and nan.element:
        gradient = _element(nan.element, "the gradient of output")
        return f"It came from the loss: the model's output was finite, and {gradient}."
    if nan.source == Cause.LOSS:
        return "It came from the loss: the recorded states were finite."
    if nan.source == Cause.BACKWARD:
        return "It came from the backward pass: the inputs, the output and the loss were finite."
    if nan.site is None:
        return "The loss was not finite, and no module's inputs or outputs show why."
    if nan.phase == "forward":
        return "Look at the input there, and at the weights."
    if group_of(nan.signal or "") == Group.STATE:
        return (
            "The forward state was finite, so the gradient overflowed in the recurrence, or came "
            "that way from the loss or a later layer."
        )
    return f"It shows in {plain(nan.signal)}."


def check_missing_state(analysis: Analysis) -> Iterator[Finding]:
    """Warns of a NaN at a site without state signals, which alone show the forward pass."""
    nan = analysis.diagnosis.first_nonfinite
    for site in analysis.sites:
        has_nan = any(step.fit.reason is NoVerdictReason.NONFINITE for step in site.steps)
        if nan is not None:
            has_nan = (nan.model, nan.site) == (site.model, site.name)
        if has_nan and all(step.state is None for step in site.steps):
            text = (
                "The state was not recorded, so a NaN that began in the forward pass shows only "
                "where the gradient starts."
            )
            fix = None if analysis.asked_for(Group.STATE) else "Add state to --signals to find it."
            yield Finding("warning", text, "missing_state", fix)
            return


def check_overflows(analysis: Analysis) -> Iterator[Finding]:
    """Notes a GradScaler's routine overflows."""
    if overflows := analysis.diagnosis.overflows:
        steps = counted(overflows, "recorded step")
        text = f"The GradScaler overflowed on {steps}, which is routine."
        yield Finding("note", text, "overflow")


def check_spikes(analysis: Analysis) -> Iterator[Finding]:
    """Places the steepest spike, and counts the others."""
    spikes = analysis.diagnosis.spikes
    if not spikes:
        return
    spike = max(spikes, key=lambda each: each.factor)
    subject = "A spike" if len(spikes) == 1 else f"The steepest of {len(spikes):,} spikes"
    sentences = [
        f"{subject} is at {_place(analysis, spike)}, with {rounded(spike.factor)} times the usual "
        "gradient."
    ]
    if spike.source == Cause.INPUT and spike.element:
        sentences.append(f"It came from the input: {_element(spike.element, 'input')}.")
    elif spike.source == Cause.LOSS:
        sentences.append("It came from the loss, which was high too, while no input stood out.")
    elif spike.source == Cause.BACKWARD:
        sentences.append("It came from the backward pass: neither an input nor the loss stood out.")
    if more := count_omitted(analysis.source, analysis.where, IncidentKind.SPIKE):
        sentences.append(f"Counted, and not stored: {counted(more, 'more spike')}.")
    text = " ".join([*sentences, *_storage(analysis, spike)])
    first = next(each for each in spikes if each.model == spike.model)
    norm = usual_norm(analysis.source, first.model, first.attempt, first.step)
    fix = _SPIKE_FIXES.get(spike.source, "") + fixes.clip(analysis, spike.model, norm)
    evidence = {**asdict(spike), "spikes": len(spikes), "omitted": more, "clip_norm": norm}
    yield Finding("warning", text, "spike", fix, spike.model, spike.site, spike.step, evidence)


def check_chained_passes(analysis: Analysis) -> Iterator[Finding]:
    """Notes that no spike was looked for where backward passes are chained by hand."""
    events = analysis.events_of_kind(EventKind.CHAINED_PASSES)
    for model in dict.fromkeys(event.detail["model"] for event in events):
        text = (
            f"Some backward passes of {plain(model)} are chained by hand: they start from a given "
            "gradient, after one that started from a loss. Each is stored as a step of its own, so "
            "no step shows the whole way back, and they are not tested for spikes."
        )
        fix = "To see the whole curve, detach once per window and call backward once."
        yield Finding("note", text, "chained_passes", fix, model)


def _place(analysis: Analysis, incident: Nonfinite | Spike) -> str:
    """The step, and as much of rank, site, sample and timestep as is known."""
    naming, parts = analysis.naming, [f"rank {incident.rank}"]
    step = naming.step(incident.attempt, incident.step)
    # The user's own log counts updates.
    if incident.update not in (None, incident.step) and incident.micro != incident.step:
        step += f" (update {incident.update}, micro-batch {incident.micro})"
    if incident.site is not None:
        parts.append(naming.site(incident.model, incident.site))
    if isinstance(incident, Nonfinite) and incident.sequence:
        parts.append(f"sequence {incident.sequence}")
    if incident.sample is not None:
        parts.append(naming.sample(incident.model, incident.site, incident.sample))
    if incident.t is not None:
        parts.append(f"timestep {incident.t}")
    if incident.dataset_index is not None:
        parts.append(f"dataset index {incident.dataset_index}")
    elif incident.dataset_indices:
        parts.append(f"in the batch of dataset indices {shortlist(incident.dataset_indices, 32)}")
    return f"{step}: {', '.join(parts)}"


def _element(element: dict[str, Any], side: str) -> str:
    """As in "input 0 of the model is nan at [5, 13, 0]"."""
    module = "the model" if element["module"] in WHOLE_MODEL else plain(element["module"])
    value = f"{element['value']:.3g}" if element["finite"] else plain(element["value"])
    call = f", in call {element['call']}" if element["call"] else ""
    return f"{side} {element['number']} of {module} is {value} at {element['index']}{call}"


def _storage(analysis: Analysis, incident: Nonfinite | Spike) -> Iterator[str]:
    """Sentences on what was not kept of the step, and on where it is saved."""
    if incident.reason:
        yield f"Not all of the step is stored: {plain(incident.reason, 400)}."
    if incident.file:
        path = plain(os.path.join(analysis.source.snapshot.path, incident.file), 1000)
        yield f"To run it again: `sidecar.hooks.reproduce({path!r}, model)`."


def check_odd_ranks(analysis: Analysis) -> Iterator[Finding]:
    """Names the ranks whose gradients are far larger or smaller than the others'."""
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
