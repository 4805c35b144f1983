"""Names the wiring mistakes that the health checks show: in axes, directions and padding."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from sidecar.readers._data.select import is_reverse
from sidecar.readers._diagnosis.analysis import Analysis
from sidecar.readers._diagnosis.finding import Finding
from sidecar.readers._diagnosis.measures.decay import LEFT
from sidecar.readers._diagnosis.measures.loss_trend import loss_trend
from sidecar.readers._diagnosis.measures.shapes import module_of
from sidecar.readers._diagnosis.measures.sites import SiteTrace
from sidecar.readers._diagnosis.wording import MAX_LISTED, plain, rounded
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


def check(analysis: Analysis) -> Iterator[Finding]:
    sites = [_Site(analysis, trace) for trace in analysis.traces]
    swapped = {at.module: finding for at in sites if (finding := _axes_swapped(at))}
    yield from _merged(swapped.values())
    # All else that a swapped module shows follows from the swap.
    sites = [at for at in sites if at.module not in swapped]
    yield from filter(None, map(_direction_unused, sites))
    yield from filter(None, map(_read_past_end, sites))
    padded = filter(None, map(_dies_in_padding, sites))
    yield from _merged(sorted(padded, key=lambda finding: -finding.evidence["lag"]))


def _merged(findings: Iterable[Finding]) -> Iterator[Finding]:
    """Modules that run over one batch share a mistake. The first finding speaks for them all."""
    alike: dict[tuple[object, ...], list[Finding]] = {}
    for finding in findings:
        batch = finding.model, finding.evidence["timesteps"], finding.evidence["samples"]
        alike.setdefault(batch, []).append(finding)
    for first, *others in alike.values():
        sites = [site for each in (first, *others) for site in each.evidence["sites"]]
        text = first.text
        if more := {module_of(site) for site in sites} - {module_of(first.site or "")}:
            text += f" The same holds for {shortlist(map(plain, sorted(more)), MAX_LISTED)}."
        yield replace(first, text=text, evidence={**first.evidence, "sites": sites})


class _Site:
    """One site's measures, and the making of its findings."""

    def __init__(self, analysis: Analysis, trace: SiteTrace) -> None:
        self._source, self._health, self.site = analysis.source, analysis.health, trace.site
        model, name = trace.site.model, trace.site.site
        self.label = analysis.naming.site(model, name)
        self.module = model, module_of(name)
        self.module_label = analysis.naming.site(*self.module)
        self.is_fused = module_of(name) != name
        self.layers = [
            each
            for each in analysis.traces
            if (each.site.model, module_of(each.site.site)) == self.module
        ]
        self.same_direction = [
            each for each in self.layers if is_reverse(each.site.site) == is_reverse(name)
        ]

    def values(self, measure: str) -> list[float]:
        return self._health.values(self.site.model, self.site.site, measure)

    def always(self, measure: str, least: float) -> bool:
        """Whether a measure was taken, and was at least this at each of the last checks."""
        return min(self.values(measure), default=0) >= least

    def is_solved(self) -> bool:
        """Whether the model's loss is nearly gone."""
        moments = self._health.moments(self.site.model, self.site.site)
        trend = loss_trend(self._source, self.site.model, moments[0], moments[-1])
        return trend is not None and trend.left < _SOLVED

    def finding(
        self, code: str, text: str, fix: str, explains: list[SiteTrace], **evidence: Any
    ) -> Finding:
        site = self.site
        evidence |= {"timesteps": site.timesteps, "samples": site.samples}
        evidence["sites"] = [each.site.site for each in explains]
        return Finding("warning", text, code, fix, site.model, site.site, site.step, evidence)


def _axes_swapped(at: _Site) -> Finding | None:
    sign = next((sign for sign in _SWAPPED if at.always(sign, 1)), None)
    if sign is None:
        return None
    seen = _SWAPPED[sign]
    if sign == "samples_indexed" and (count := round(at.values(sign)[-1])) > 1:
        seen = f"only the last {count:,} samples get a gradient, at every timestep"
    steps, samples = counted(at.site.timesteps, "timestep"), counted(at.site.samples, "sample")
    text = (
        f"{at.module_label} seems to have time and batch swapped: it runs {samples} for {steps}, "
        f"and {seen}."
    )
    if at.is_fused:
        fix = (
            "Set `batch_first=True` if the input is [batch, time, features], and leave it out if "
            "it is [time, batch, features]. If these counts are right, read the output along its "
            "other axis."
        )
    else:
        fix = "Loop over the time axis, as in `x[:, t]` for [batch, time, features]."
    return at.finding("axes_swapped", text, fix, at.layers, sign=sign)


def _direction_unused(at: _Site) -> Finding | None:
    if not at.always("read_at_start", _NEARLY_ALL):
        return None
    text = f"{at.label} is read at its first timestep of {at.site.timesteps:,}: the loss enters "
    if at.is_fused and len(at.layers) > len(at.same_direction):
        direction = "reverse" if is_reverse(at.site.site) else "forward"
        text += (
            f"where the {direction} direction has seen one input at most, so its weight_hh learns "
            "nothing from the sequence."
        )
        fix = (
            "Read each direction at its own end, in place of one row of the output: "
            "`torch.cat([h_n[-2], h_n[-1]], dim=1)`."
        )
    else:
        text += "where it has seen one input, so its recurrent weights learn nothing."
        fix = "Read the state of its last call. In a reverse loop, that is at the first input."
    share = median(at.values("read_at_start"))
    return at.finding("reverse_unused", text, fix, at.same_direction, share=share)


def _read_past_end(at: _Site) -> Finding | None:
    share = median(at.values("read_past_end") or [0])
    if share < _SOME or is_reverse(at.site.site):
        return None
    text = (
        f"{at.label} gives no gradient to {share:.0%} of its samples: the loss reads the last row "
        "of the unpacked output, which is padding for all but the longest."
    )
    fix = "Read `h_n[-1]`, which holds each sample's state at its own end."
    return at.finding("padding", text, fix, at.same_direction, share=share)


def _dies_in_padding(at: _Site) -> Finding | None:
    lag = int(median(at.values("padding") or [0]))
    if lag < _SHORTEST_PADDING:
        return None
    least, most = int(min(at.values("padding_least"))), int(max(at.values("padding_most")))
    if not _lengths_differ(at) or at.is_solved():
        return None
    shares = [share for each in at.same_direction if (share := _share_left(each, lag)) is not None]
    if not shares or max(shares) > LEFT:
        return None
    left = f"{rounded(max(shares))} of it is" if max(shares) else "nothing is"
    text = (
        f"The gradient of {at.label} dies in the padding. It must cross a median of {lag:,} "
        f"padded timesteps, of {at.site.timesteps:,}, and {left} left at the data."
    )
    fix = "Read each sample's state at its own end, as in `states[lengths - 1, range(B)]`."
    if at.is_fused:
        fix = (
            "Pad after the data, read `h_n`, and pack the input: "
            "`pack_padded_sequence(x, lengths, rnn.batch_first, enforce_sorted=False)`."
        )
    evidence = {"lag": lag, "least": least, "most": most, "left": max(shares)}
    return at.finding("padding", text, fix, at.same_direction, **evidence)


def _lengths_differ(at: _Site) -> bool:
    """A blank stretch that a whole batch shares is a delay that the task asks for."""
    least, most = at.values("padding_least"), at.values("padding_most")
    if at.site.samples == 1:
        return max(most) - min(least) > 1
    return median(b - a for a, b in zip(least, most, strict=True)) > 1


def _share_left(trace: SiteTrace, lag: int) -> float | None:
    """A site's curve at a lag, or at its end if it is shorter."""
    curve = trace.latest.back
    if not len(curve.values):
        return None
    return float(curve.values[min(lag // curve.stride, len(curve.values) - 1)])
