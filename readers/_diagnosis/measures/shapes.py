"""How many timesteps, samples and sequences each site had."""

import re
from dataclasses import dataclass

import pandas as pd

from sidecar.readers._data.source import Source
from sidecar.readers._data.timeline import at_moment
from sidecar.terms.signals import Group, group_of

_COLUMNS = ["site", "signal", "sequence", "length", "samples"]


@dataclass(frozen=True)
class Shape:
    """A site at one step. Each number is the greatest on any one rank."""

    timesteps: int = 0
    samples: int = 0
    sequences: int = 0
    shrinks: bool = False
    """Some timesteps had fewer samples than others."""


def module_of(site: str) -> str:
    """A site's name without the layer of a fused module."""
    return re.sub(r"\.l\d+(_reverse)?\Z", "", site)


def read_shapes(source: Source, model: str, moments: dict[str, int]) -> dict[str, Shape]:
    """The shape of each site at its moment."""
    shapes = dict.fromkeys(moments, Shape())
    for moment in set(moments.values()):
        batches = source.scan("stats", at_moment(model, moment), ["rank", *_COLUMNS])
        parts = [batch.to_pandas().drop_duplicates() for batch in batches]
        if not parts:
            continue
        for site, rows in pd.concat(parts).groupby("site", observed=True):
            if moments.get(str(site)) == moment:
                shapes[str(site)] = _shape(rows)
    return shapes


def _shape(rows: pd.DataFrame) -> Shape:
    state = rows[[group_of(signal) == Group.STATE for signal in rows["signal"]]]
    return Shape(
        timesteps=int(rows["length"].max()),
        samples=int(rows["samples"].max()),
        sequences=int(rows.groupby("rank")["sequence"].nunique().max()),
        shrinks=bool((state.groupby(["rank", "sequence"])["samples"].nunique() > 1).any()),
    )
