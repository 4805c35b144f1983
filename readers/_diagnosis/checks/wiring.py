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
        swapped = {each.path: (each, found) for each in layers if (found := _axes_swapped(each))}
        yield from _one_per_batch(swapped.values())
        # All else that a swapped module shows follows from the swap.
        layers = [layer for layer in layers if layer.path not in swapped]
        yield from filter(None, map(_direction_unused, layers))
        yield from filter(None, map(_read_past_end, layers))
        padded = [(layer, finding) for layer in layers if (finding := _dies_in_padding(layer))]
        yield from _one_per_batch(sorted(padded, key=lambda pair: -pair[1].evidence["lag"]))


class _Layer:
    """One site, among the other layers of its module."""

    def __init__(self, analysis: Analysis, site: SiteAnalysis, sites: list[SiteAnalysis]) -> None:
        self.site, self.path, self.values = site, site.structure.path, site.health.values
        self.label = analysis.label(site)
        self.module_label = analysis.naming.site(site.model, self.path)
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
    """Joins the findings of modules that run over one batch, since they share the mistake."""
    alike: dict[tuple[int, int], list[tuple[_Layer, Finding]]] = {}
    for layer, finding in found:
        alike.setdefault(layer.site.shape[:2], []).append((layer, finding))
    for group in alike.values():
        layer, first = group[0]
        text, sites = first.text, [site for _, each in group for site in each.evidence["sites"]]
        if more := {other.path for other, _ in group} - {layer.path}:
            text += f" The same holds for {shortlist(map(plain, sorted(more)), MAX_LISTED)}."
        yield replace(first, text=text, evidence={**first.evidence, "sites": sites})


def _axes_swapped(layer: _Layer) -> Finding | None:
    sign = next((sign for sign in _SWAPPED if layer.always(sign, 1)), None)
    if sign is None:
        return None
    seen, shape = _SWAPPED[sign], layer.site.shape
    if sign == "samples_indexed" and (count := round(layer.values(sign)[-1])) > 1:
        seen = f"only the last {count:,} samples get a gradient, at every timestep"
    text = (
        f"{layer.module_label} seems to have time and batch swapped: it runs "
        f"{counted(shape.samples, 'sample')} for {counted(shape.timesteps, 'timestep')}, "
        f"and {seen}."
    )
    fix = "Loop over the time axis, as in `x[:, t]` for [batch, time, features]."
    if layer.site.is_fused:
        fix = (
            "Set `batch_first=True` if the input is [batch, time, features], and leave it out if "
            "it is [time, batch, features]. If these counts are right, read the output along its "
            "other axis."
        )
    return layer.finding("axes_swapped", text, fix, layer.layers, sign=sign)


def _direction_unused(layer: _Layer) -> Finding | None:
    if not layer.always("read_at_start", _NEARLY_ALL):
        return None
    text = (
        f"{layer.label} is read at its first timestep of {layer.site.shape.timesteps:,}: the loss "
    )
    if len(layer.layers) > len(layer.same_direction):
        direction = "reverse" if layer.site.structure.reverse else "forward"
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
    share = median(layer.values("read_at_start"))
    return layer.finding("reverse_unused", text, fix, layer.same_direction, share=share)


def _read_past_end(layer: _Layer) -> Finding | None:
    share = median(layer.values("read_past_end") or [0])
    if share < _SOME or layer.site.structure.reverse:
        return None
    text = (
        f"{layer.label} gives no gradient to {share:.0%} of its samples: the loss reads the last "
        "row of the unpacked output, which is padding for all but the longest."
    )
    fix = "Read `h_n[-1]`, which holds each sample's state at its own end."
    return layer.finding("padding", text, fix, layer.same_direction, share=share)


def _dies_in_padding(layer: _Layer) -> Finding | None:
    lag, site = int(median(layer.values("padding") or [0])), layer.site
    if lag < _SHORTEST_PADDING or not _lengths_differ(layer):
        return None
    loss = loss_trend(site)
    curves = [each.latest.back for each in layer.same_direction if len(each.latest.back.values)]
    if not curves or (loss is not None and loss.left < _SOLVED):
        return None
    left = max(float(each.values[: lag // each.stride + 1][-1]) for each in curves)
    if left > LEFT:
        return None
    text = (
        f"The gradient of {layer.label} dies in the padding. It must cross a median of {lag:,} "
        f"padded timesteps, of {site.shape.timesteps:,}, and "
        f"{f'{rounded(left)} of it' if left else 'nothing'} is left at the data."
    )
    fix = "Read each sample's state at its own end: `states[lengths - 1, range(B)]`."
    if site.is_fused:
        fix = (
            "Pad after the data, read `h_n`, and pack the input: "
            "`pack_padded_sequence(x, lengths, rnn.batch_first, enforce_sorted=False)`."
        )
    least, most = int(min(layer.values("padding_least"))), int(max(layer.values("padding_most")))
    evidence = {"lag": lag, "least": least, "most": most, "left": left}
    return layer.finding("padding", text, fix, layer.same_direction, **evidence)


def _lengths_differ(layer: _Layer) -> bool:
    """False if a whole batch has the same blank stretch: that is a delay in the task."""
    least, most = layer.values("padding_least"), layer.values("padding_most")
    if layer.site.shape.samples == 1:
        return max(most) - min(least) > 1
    return median(b - a for a, b in zip(least, most, strict=True)) > 1
