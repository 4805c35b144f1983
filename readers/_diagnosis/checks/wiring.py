"""Names mistakes in how a model is wired: its state, axes, directions and padding."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._diagnosis.measures.sites import SiteAnalysis
from sidecar.readers._diagnosis.measures.trends import loss_trend
from sidecar.readers._diagnosis.result import Finding, Level
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, rounded
from sidecar.terms.events import EventKind
from sidecar.terms.words import counted, shortlist

_NEARLY_ALL = 0.9
_SOME = 0.1
_SHORTEST_PADDING = 3
_SOLVED = 0.05  # of the first loss is left
_SWAPPED = {
    "samples_indexed": "only one sample gets a gradient, at every timestep",
    "samples_pooled": "the loss reads a mean or sum over the samples",
    "samples_picked": "the loss picks one sample at each timestep",
}
_GIVEN = {
    "nothing": "None",
    "the same": "the same tensor",
    "detached": "a detached tensor",
}


def check_state(analysis: Analysis) -> Iterator[Finding]:
    """A state that is never passed on, or never detached. Ranks report both as events."""
    latest = {
        (event.detail["model"], event.detail.get("site"), event.detail.get("code")): event
        for event in analysis.events_of_kind(EventKind.WIRING)
    }
    for (model, path, code), event in latest.items():
        if code not in _STATE_MISTAKES:
            continue
        evidence = {k: v for k, v in event.detail.items() if k not in ("model", "site", "code")}
        words = {key: plain(value) for key, value in evidence.items()}
        text, fix = _STATE_MISTAKES[code](analysis.naming.site(model, str(path)), words)
        own = analysis.sites_by_model.get(model, [])
        sites = [site.name for site in own if path in (site.name, site.structure.path)]
        level: Level = "warning"
        if event.detail.get("trained") is False:
            level = "note"
            text += " No update was seen in between, so that may be what you meant."
        evidence["sites"] = sites
        yield Finding(level, text, code, fix, model, [*sites, path][0], event.step, evidence)


def _not_passed(label: str, seen: dict[str, str]) -> tuple[str, str]:
    given, argument = _GIVEN.get(seen["given"], seen["given"]), seen["argument"]
    text = (
        f"{label} is called {seen['calls']} times in a step, and no call gets a gradient from the "
        f"next: each is given {given} as `{argument}`."
    )
    if seen["given"] == "detached":
        return text, (
            "Pass the state on as it is returned, with no `.detach()` or `.data` inside the loop. "
            "Detach it only after a backward pass."
        )
    return text, f"Keep the state that each call returns, and give it to the next as `{argument}`."


def _not_detached(label: str, seen: dict[str, str]) -> tuple[str, str]:
    text = (
        f"The sequence of {label} grows at every step, from {seen['first']} timesteps to "
        f"{seen['timesteps']} in {seen['steps']} steps: its state is never detached, so each "
        "backward pass goes through all earlier ones again, and takes longer."
    )
    return text, (
        "Remove `retain_graph=True`, and detach the state after each backward pass, an LSTM's `c` "
        "too: `h = h.detach()`."
    )


_STATE_MISTAKES = {"state_not_passed": _not_passed, "state_not_detached": _not_detached}


def check_reading(analysis: Analysis) -> Iterator[Finding]:
    """A loss that reads the wrong axis, the wrong end, or padding. Health checks measure these."""
    for sites in analysis.sites_by_model.values():
        layers = [_Layer(analysis, site, sites) for site in sites]
        swapped = {at.path: (at, finding) for at in layers if (finding := _axes_swapped(at))}
        yield from _one_per_batch(swapped.values())
        # All else that a swapped module shows follows from the swap.
        layers = [at for at in layers if at.path not in swapped]
        yield from filter(None, map(_direction_unused, layers))
        yield from filter(None, map(_read_past_end, layers))
        padded = [(at, finding) for at in layers if (finding := _dies_in_padding(at))]
        yield from _one_per_batch(sorted(padded, key=lambda pair: -pair[1].evidence["lag"]))


class _Layer:
    """One site, among the other layers of its module."""

    def __init__(self, analysis: Analysis, site: SiteAnalysis, sites: list[SiteAnalysis]) -> None:
        self.analysis, self.site, self.path = analysis, site, site.structure.path
        self.label, self.values = analysis.label(site), site.health.values
        self.layers = [each for each in sites if each.structure.path == self.path]
        reverse = site.structure.reverse
        self.same_direction = [each for each in self.layers if each.structure.reverse == reverse]

    def always(self, measure: str, least: float) -> bool:
        """Whether a measure was taken, and was at least this at each of the last checks."""
        return min(self.values(measure), default=0) >= least

    def finding(
        self, code: str, text: str, fix: str, explains: list[SiteAnalysis], **evidence: Any
    ) -> Finding:
        site = self.site.result
        evidence |= {"timesteps": site.timesteps, "samples": site.samples}
        evidence["sites"] = [each.name for each in explains]
        return Finding("warning", text, code, fix, site.model, site.site, site.step, evidence)


def _one_per_batch(found: Iterable[tuple[_Layer, Finding]]) -> Iterator[Finding]:
    """Modules that run over one batch share a mistake, so they get one finding."""
    alike: dict[tuple[int, int], list[tuple[_Layer, Finding]]] = {}
    for at, finding in found:
        alike.setdefault(at.site.shape[:2], []).append((at, finding))
    for group in alike.values():
        at, first = group[0]
        text, sites = first.text, [site for _, each in group for site in each.evidence["sites"]]
        if more := {other.path for other, _ in group} - {at.path}:
            text += f" The same holds for {shortlist(map(plain, sorted(more)), MAX_LISTED)}."
        yield replace(first, text=text, evidence={**first.evidence, "sites": sites})


def _axes_swapped(at: _Layer) -> Finding | None:
    sign = next((sign for sign in _SWAPPED if at.always(sign, 1)), None)
    if sign is None:
        return None
    seen, shape = _SWAPPED[sign], at.site.shape
    if sign == "samples_indexed" and (count := round(at.values(sign)[-1])) > 1:
        seen = f"only the last {count:,} samples get a gradient, at every timestep"
    text = (
        f"{at.analysis.naming.site(at.site.model, at.path)} seems to have time and batch swapped: "
        f"it runs {counted(shape.samples, 'sample')} for {counted(shape.timesteps, 'timestep')}, "
        f"and {seen}."
    )
    fix = "Loop over the time axis, as in `x[:, t]` for [batch, time, features]."
    if at.site.is_fused:
        fix = (
            "Set `batch_first=True` if the input is [batch, time, features], and leave it out if "
            "it is [time, batch, features]. If these counts are right, read the output along its "
            "other axis."
        )
    return at.finding("axes_swapped", text, fix, at.layers, sign=sign)


def _direction_unused(at: _Layer) -> Finding | None:
    if not at.always("read_at_start", _NEARLY_ALL):
        return None
    text = f"{at.label} is read at its first timestep of {at.site.shape.timesteps:,}: the loss "
    if len(at.layers) > len(at.same_direction):
        direction = "reverse" if at.site.structure.reverse else "forward"
        text += (
            f"enters where the {direction} direction has seen one input at most, so its weight_hh "
            "learns nothing from the sequence."
        )
        fix = (
            "Read each direction at its own end, in place of one row of the output: "
            "`torch.cat([h_n[-2], h_n[-1]], dim=1)`."
        )
    else:
        text += "enters where it has seen one input, so its recurrent weights learn nothing."
        fix = "Read the state of its last call. In a reverse loop, that is at the first input."
    share = median(at.values("read_at_start"))
    return at.finding("reverse_unused", text, fix, at.same_direction, share=share)


def _read_past_end(at: _Layer) -> Finding | None:
    share = median(at.values("read_past_end") or [0])
    if share < _SOME or at.site.structure.reverse:
        return None
    text = (
        f"{at.label} gives no gradient to {share:.0%} of its samples: the loss reads the last row "
        "of the unpacked output, which is padding for all but the longest."
    )
    fix = "Read `h_n[-1]`, which holds each sample's state at its own end."
    return at.finding("padding", text, fix, at.same_direction, share=share)


def _dies_in_padding(at: _Layer) -> Finding | None:
    lag, site = int(median(at.values("padding") or [0])), at.site
    if lag < _SHORTEST_PADDING or not _lengths_differ(at):
        return None
    loss = loss_trend(site)
    curves = [each.latest.back for each in at.same_direction if len(each.latest.back.values)]
    if not curves or (loss is not None and loss.left < _SOLVED):
        return None
    left = max(float(each.values[: lag // each.stride + 1][-1]) for each in curves)
    if left > LEFT:
        return None
    text = (
        f"The gradient of {at.label} dies in the padding. It must cross a median of {lag:,} "
        f"padded timesteps, of {site.shape.timesteps:,}, and "
        f"{f'{rounded(left)} of it' if left else 'nothing'} is left at the data."
    )
    fix = "Read each sample's state at its own end: `states[lengths - 1, range(B)]`."
    if site.is_fused:
        fix = (
            "Pad after the data, read `h_n`, and pack the input: "
            "`pack_padded_sequence(x, lengths, rnn.batch_first, enforce_sorted=False)`."
        )
    least, most = int(min(at.values("padding_least"))), int(max(at.values("padding_most")))
    evidence = {"lag": lag, "least": least, "most": most, "left": left}
    return at.finding("padding", text, fix, at.same_direction, **evidence)


def _lengths_differ(at: _Layer) -> bool:
    """A blank stretch that a whole batch shares is a delay that the task asks for."""
    least, most = at.values("padding_least"), at.values("padding_most")
    if at.site.shape.samples == 1:
        return max(most) - min(least) > 1
    return median(b - a for a, b in zip(least, most, strict=True)) > 1
