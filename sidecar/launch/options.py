"""The text of `sidecar run`'s options as values. Each raises UsageError with the form it wants."""

import math
from collections.abc import Iterable

from sidecar.protocol.launch import Clamp
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import STEERABLE, groups_of, in_words, parse_signals, split


def parse_sites(texts: Iterable[str]) -> tuple[str, ...]:
    """The patterns of every `--sites`."""
    sites = split(",".join(texts))
    if not sites:
        raise UsageError("no site was given. Name a module's path or a pattern, such as 'rnn.*'")
    return sites


def parse_dims(texts: Iterable[str]) -> dict[str, int]:
    """The axis of each site, from every `--time-dim` or `--batch-dim`."""
    dims: dict[str, int] = {}
    for text in texts:
        site, _, number = (part.strip() for part in text.rpartition("="))
        if not site or not number.removeprefix("-").isdecimal() or len(number) > 3:
            raise UsageError(f"{text!r} is not SITE=N, such as fc=0")
        if dims.setdefault(site, int(number)) != int(number):
            raise UsageError(f"{site!r} is given two different dimensions")
    return dims


def parse_clamp(text: str) -> Clamp:
    """`SITES:SIGNALS=BOUND`, where the bound is `X` for -X to X, or `LOW,HIGH`."""
    target, _, bound = text.rpartition("=")
    sites, _, signals = target.rpartition(":")
    if not split(sites) or not split(signals):
        raise UsageError(f"{text!r} is not SITES:SIGNALS=BOUND, such as rnn:c=1.0")
    patterns = parse_signals(signals)
    for pattern in patterns:
        if groups_of(pattern).isdisjoint(STEERABLE):
            raise UsageError(f"{pattern!r} cannot be clamped: choose from {in_words(STEERABLE)}")
    try:
        numbers = [float(part) for part in bound.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) == 1 and 0 < numbers[0] < math.inf:
        return Clamp(split(sites), patterns, -numbers[0], numbers[0])
    if len(numbers) == 2 and -math.inf < numbers[0] < numbers[1] < math.inf:
        return Clamp(split(sites), patterns, numbers[0], numbers[1])
    raise UsageError(
        f"the bound in {text!r} must be a finite number above 0, or LOW,HIGH with LOW below HIGH"
    )
