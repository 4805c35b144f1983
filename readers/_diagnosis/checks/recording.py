"""Findings on how the run was made: what is missing and why, and what steering rules changed."""

from collections.abc import Iterator
from typing import Any

from sidecar.readers._data.events import StoredEvent, parse_detail
from sidecar.readers._data.select import Patterns
from sidecar.readers._data.timeline import Drop
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.result import Finding
from sidecar.readers._diagnosis.wording import MAX_LISTED, detail_text, plain, ranks_text, rounded
from sidecar.terms.events import EventKind
from sidecar.terms.reasons import NO_SITE_REASONS, DropReason
from sidecar.terms.signals import STEERABLE, Group, group_of, matches
from sidecar.terms.spikes import WARM_UP_STEPS
from sidecar.terms.words import LOOKED_FOR, counted, shortlist

# The health checks say for themselves what they had too few steps for.
_STEPS_NEEDED = {"state_not_detached": 4, "spike": WARM_UP_STEPS + 1}
_DETAILS = 3
_INTERRUPTED = 130  # the status after Ctrl-C
_WARNINGS: dict[str, str] = {
    EventKind.NOT_CAPTURED: "A site could not be captured",
    EventKind.CAPTURE_ERROR: "Capturing failed",
    EventKind.NO_MATCH: "An option matched nothing",
    EventKind.RANK_LOST: "A rank vanished, and its last steps may be missing",
    EventKind.RECORDS_LOST: "Records were lost",
    EventKind.SIDECAR_STOPPED: "The sidecar was stopped before training ended",
    EventKind.DISK_FULL: "The disk was full",
    EventKind.WRITE_FAILED: "The sidecar could not write",
    EventKind.EVENTS_OMITTED: "There were too many events to keep",
    EventKind.ROWS_OMITTED: "A full ring left out rows",
    EventKind.JOURNAL_DAMAGED: "The journal was damaged",
    EventKind.REFUSED: "The sidecar refused a message",
    EventKind.RANKS_UNPAIRED: "`aggregate` may join the wrong ranks or steps",
    EventKind.LATE: "A record came too late for `aggregate`, and is only in `stats`",
}

_CLIPPING_RULES = ("clamp", "clip_norm", "rule")  # the others do not show in `clipped`


def check_command(analysis: Analysis) -> Iterator[Finding]:
    """Says that the command of `sidecar run` failed, unless a rank has joined since."""
    kinds = Patterns("kind", (EventKind.COMMAND_ENDED, EventKind.RANK_JOINED), exact=True)
    where = {name: chosen for name, chosen in analysis.where.items() if name == "attempt"}
    rows = analysis.source.read("events", where | {"kind": kinds}, ["kind", "detail"])
    for row in rows.slice(max(len(rows) - 1, 0)).to_pylist():
        ended = parse_detail(row["detail"])
        status, signal = ended.get("status"), ended.get("signal")
        is_asked_for = ended.get("stopped") or status == _INTERRUPTED
        if row["kind"] == EventKind.COMMAND_ENDED and status and not is_asked_for:
            how = (
                f"was killed by {plain(signal)}" if signal else f"ended with status {plain(status)}"
            )
            fix = "Its own output says why."
            if signal == "SIGKILL":
                fix = "Look for a lack of memory, or a scheduler's time limit."
            evidence = {"status": status, "signal": signal}
            yield Finding("fault", f"The command {how}.", "command_failed", fix, evidence=evidence)


def check_empty(analysis: Analysis) -> Iterator[Finding]:
    """Says why a run has no stored step."""
    diagnosis = analysis.diagnosis
    if diagnosis.sites:
        return
    fix = f"Looked for: {LOOKED_FOR}."
    if not analysis.asked_for(Group.INFLUENCE):
        fix += " For a module that takes a whole sequence, such as a scan, use --signals influence."
    if not analysis.setting("sites"):
        fix += " Name any other module with --sites."
    if diagnosis.drops and all(_lost_nothing(analysis, drop) for drop in diagnosis.drops):
        text = "No gradient reached a recurrent site. Only the loss and parameters were checked."
        yield Finding("note", text, "empty_run", None if analysis.models_with_sites else fix)
    elif reasons := [drop.reason for drop in diagnosis.drops]:
        text = f"No step was stored: {shortlist(map(plain, reasons), _DETAILS)}."
        has_no_site = set(reasons) == {DropReason.UNREACHED}
        yield Finding("warning", text, "empty_run", fix if has_no_site else None)
    elif diagnosis.state == "live":
        text = "No step has been recorded yet. The first comes with a backward pass."
        yield Finding("note", text, "empty_run")
    else:
        text = "No step was recorded. Recording needs a backward pass through a recurrent module."
        yield Finding("warning", text, "empty_run", fix)


def _lost_nothing(analysis: Analysis, drop: Drop) -> bool:
    """Whether steps were dropped only because no site had a gradient: it is frozen, or absent."""
    if drop.model not in analysis.learning_checks or drop.reason not in NO_SITE_REASONS:
        return False
    return drop.reason == DropReason.UNREACHED or drop.model not in analysis.models_with_sites


def check_drops(analysis: Analysis) -> Iterator[Finding]:
    """Counts the chosen steps that were dropped, by reason."""
    drops = [drop for drop in analysis.diagnosis.drops if not _lost_nothing(analysis, drop)]
    for drop in drops[:MAX_LISTED]:
        steps = counted(drop.count, "chosen step")
        if analysis.naming.shows_model:
            steps += f" of {plain(drop.model)}"
        text = f"Dropped {steps} on {ranks_text(drop.ranks)} ({plain(drop.reason)})."
        fix = None
        if drop.reason == DropReason.RING_FULL:
            fix = "Raise --every."
            if analysis.setting("on_full") != "block":
                fix = "Raise --every, or let training wait with --on-full block."
        evidence = {"reason": drop.reason, "count": drop.count, "ranks": list(drop.ranks)}
        yield Finding("warning", text, "dropped", fix, drop.model, evidence=evidence)
    if rest := sum(drop.count for drop in drops[MAX_LISTED:]):
        text = f"Dropped {counted(rest, 'more step')} for other reasons."
        yield Finding("warning", text, "dropped", evidence={"count": rest})


def check_unfinished(analysis: Analysis) -> Iterator[Finding]:
    """Says that the sidecar did not finish the run, or had not when it was copied."""
    if analysis.diagnosis.state == "crashed":
        text = "The sidecar did not finish this run. All that it acknowledged is read here."
        fix = "`sidecar recover` writes the rest of the Parquet files."
        yield Finding("warning", text, "crashed", fix)
    elif analysis.diagnosis.state == "copied":
        text = "This is a copy, made while the run was being written."
        yield Finding("note", text, "copied", "Copy the run again for its later steps.")


def check_few_steps(analysis: Analysis) -> Iterator[Finding]:
    """Says which findings a run is too short for."""
    if analysis.source.narrows("step"):  # the user chose these steps
        return
    steps = _steps_trained(analysis, max(_STEPS_NEEDED.values()))
    if steps and (needs := {code: n for code, n in _STEPS_NEEDED.items() if steps < n}):
        listed = " and ".join(f"`{code}` needs {needed}" for code, needed in needs.items())
        text = f"Some findings need more steps: {listed}, and there "
        text += "was only one step." if steps == 1 else f"were {counted(steps, 'step')}."
        yield Finding("note", text, "few_steps", evidence={"steps": steps, "needed": needs})
    if analysis.diagnosis.steps == 1 and steps != 1:
        text = "Only one step was recorded, so there is nothing on trends. Train for longer"
        text += "." if analysis.setting("every") == 1 else ", or lower --every."
        yield Finding("note", text, "single_step")


def _steps_trained(analysis: Analysis, enough: int) -> int:
    """The steps in `metrics`, counted no further than `enough`. A run of format 1 has none."""
    steps: set[int] = set()
    for batch in analysis.source.scan("metrics", analysis.where, ["step"]):
        steps.update(batch["step"].unique()[:enough].to_pylist())
        if len(steps) >= enough:
            break
    return len(steps)


def check_events(analysis: Analysis) -> Iterator[Finding]:
    """Warns of the events which mean that something was not recorded."""
    log = analysis.events
    for kind, text in _WARNINGS.items():
        kept = [event for event in log.kept if event.kind == kind]
        if not kept:
            continue
        context = []
        if log.counts[kind] > 1:
            context.append(counted(log.counts[kind], "time"))
        if ranks := sorted({event.rank for event in kept if event.rank is not None}):
            context.append(ranks_text(ranks))
        if context:
            text += f" ({', '.join(context)})"
        # Every rank reports the same site or option, and once is enough.
        details = list(dict.fromkeys(detail_text(event.detail) for event in kept))
        if shown := [detail for detail in details[:_DETAILS] if detail]:
            text += f": {' | '.join(shown)}"
        model, site = (_shared(kept, key) for key in ("model", "site"))
        evidence = {"count": log.counts[kind], "ranks": ranks}
        yield Finding("warning", f"{text}.", str(kind), None, model, site, kept[0].step, evidence)


def _shared(events: list[StoredEvent], key: str) -> str | None:
    """The name under a key of the events' details, if all have the same."""
    first = events[0].detail.get(key)
    if isinstance(first, str) and all(event.detail.get(key) == first for event in events):
        return first
    return None


def check_clipped(analysis: Analysis) -> Iterator[Finding]:
    """Notes how much of each signal the rules changed."""
    shares = []
    for clipped in sorted(analysis.diagnosis.clipped, key=lambda clipped: -clipped.share):
        site = analysis.naming.site(clipped.model, clipped.site)
        shares.append(f"{rounded(100 * clipped.share)}% of {site} {plain(clipped.signal)}")
    if shares:
        yield Finding("note", f"Rules changed {shortlist(shares, MAX_LISTED)}.", "clipped")


def check_idle(analysis: Analysis) -> Iterator[Finding]:
    """Notes the rules that changed nothing that was recorded."""
    # Each rank announces a rule, and does so again when it meets more sites.
    rules: dict[tuple[str, str], dict[str, Any]] = {}
    for event in analysis.events_of_kind(EventKind.RULES):
        for rule in event.detail.get("rules", []):
            if isinstance(rule, dict) and rule.get("kind") in _CLIPPING_RULES:
                rules[event.detail["model"], rule["rule"]] = rule
    notes = (_idle_rule(analysis, model, rule) for (model, _), rule in rules.items())
    yield from [note for note in notes if note is not None][:MAX_LISTED]


def _idle_rule(analysis: Analysis, model: str, rule: dict[str, Any]) -> Finding | None:
    if model not in analysis.sites_by_model:
        return None
    stats = analysis.sites_by_model[model][0].stats
    counts = [
        (clipped, count)
        for (site, signal), (clipped, count) in stats.elements.items()
        if site in rule["sites"]
        and group_of(signal) in STEERABLE
        and any(matches(pattern, signal) for pattern in rule["signals"])
    ]
    if any(clipped for clipped, _ in counts):
        return None
    elements = int(sum(count for _, count in counts))
    text = f"The rule {plain(rule['rule'])} changed nothing that was recorded"
    if elements:
        text += f": none of {elements:,} elements."
        fix = "Tighten it, unless it is only there to catch a rare spike."
    else:
        text += ", as none of its signals was."
        fix = f"To see what it does, record its sites with {plain(','.join(rule['signals']))} "
        fix += "among the --signals."
    site = rule["sites"][0] if len(rule["sites"]) == 1 else None
    evidence = {"rule": rule["rule"], "sites": rule["sites"], "elements": elements}
    return Finding("note", text, "idle_rule", fix, model, site, evidence=evidence)
