"""Names a state that is never handed on, and one that is never detached. Ranks report both."""

from collections.abc import Iterator

from sidecar.readers._data.events import Event
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding, Level
from sidecar.readers._diagnosis.measures.reported import read_reported
from sidecar.readers._diagnosis.measures.shapes import module_of
from sidecar.readers._diagnosis.wording import plain
from sidecar.terms.events import EventKind

_GIVEN = {
    "nothing": "None",
    "zeros": "zeros",
    "the same": "the same tensor",
    "detached": "a detached tensor",
}


def check(analysis: Analysis) -> Iterator[Finding]:
    latest = {
        (event.detail["model"], event.detail.get("site"), event.detail.get("code")): event
        for event in read_reported(analysis.source, analysis.where, EventKind.WIRING)
    }
    for (model, path, code), event in latest.items():
        if code not in _WORDS:
            continue
        text, fix = _WORDS[code](analysis.naming.site(model, str(path)), event)
        names = (site.site for site in analysis.diagnosis.sites if site.model == model)
        sites = [name for name in names if path in (name, module_of(name))]
        evidence = {k: v for k, v in event.detail.items() if k not in ("model", "site", "code")}
        site = sites[0] if sites else path
        evidence["sites"] = sites
        level: Level = "warning"
        if event.detail.get("trained") is False:
            level = "note"
            text += " No update was seen in between, so that may be what you meant."
        yield Finding(level, text, code, fix, model, site, event.step, evidence)


def _not_passed(label: str, event: Event) -> tuple[str, str]:
    calls, given, argument = (plain(event.detail.get(k)) for k in ("calls", "given", "argument"))
    text = (
        f"{label} is called {calls} times in a step, and no call gets a gradient from the next: "
        f"each is given {_GIVEN.get(given, given)} as `{argument}`."
    )
    if given == "detached":
        return text, (
            "Hand the state on as it is returned, with no `.detach()` or `.data` inside the loop. "
            "Detach it only after a backward pass."
        )
    return text, f"Keep the state that each call returns, and give it to the next as `{argument}`."


def _not_detached(label: str, event: Event) -> tuple[str, str]:
    first, last, steps = (plain(event.detail.get(key)) for key in ("first", "timesteps", "steps"))
    text = (
        f"The sequence of {label} grows at every step, from {first} timesteps to {last} in {steps} "
        "steps: its state is never detached, so each backward pass goes through all earlier "
        "ones again, and takes longer."
    )
    return text, (
        "Detach the state after each backward pass, as in `h = h.detach()`, and an LSTM's "
        "`c` too. Then remove `retain_graph=True`."
    )


_WORDS = {"state_not_passed": _not_passed, "state_not_detached": _not_detached}
