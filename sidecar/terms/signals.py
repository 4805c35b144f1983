"""The names of signals, and the patterns that choose them. Shared by the command and the hooks."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

GROUPS = ("state", "inputs", "gates", "params", "reach")
_GATES = tuple(f"gate.{gate}" for gate in "ifgorznh")
_EXAMPLES = (
    *("h", "c", "output", "output.0", "input", "input.0", *_GATES, "param", "param.weight"),
    *("reach.h", "reach.c", "reach.output", "reach.output.0"),
)
# Families whose members depend on the model, so that only their shape can be checked early.
_OPEN = re.compile(r"(input|output|reach\.output)\.[\d*?\[\]!-]+|param\..+")
_KNOWN = (
    "the groups all, state, inputs, gates, params and reach; h, c, output, output.N, input, "
    f"input.N, {', '.join(_GATES)}, param.NAME, reach.h, reach.c and reach.output"
)


def split(names: str | Iterable[str]) -> tuple[str, ...]:
    """Names from a list or a comma-separated string."""
    parts = names.split(",") if isinstance(names, str) else names
    if not isinstance(parts, Iterable):
        raise TypeError(f"expected a list of names or a comma-separated string, got {names!r}")
    found = []
    for part in parts:
        if not isinstance(part, str):
            raise TypeError(f"expected a name such as 'rnn', got a {type(part).__name__}")
        if part.strip():
            found.append(part.strip())
    return tuple(found)


def group_of(signal: str) -> str:
    """The group that a signal belongs to."""
    family = signal.partition(".")[0]
    groups = {"input": "inputs", "gate": "gates", "param": "params", "reach": "reach"}
    return groups.get(family, "state")


def is_share(signal: str) -> bool:
    """Whether a signal is a parameter share, which is summed over samples and over ranks."""
    return group_of(signal) == "params"


def matches(pattern: str, signal: str) -> bool:
    """Whether a group, name or pattern chooses a signal."""
    return pattern in ("all", group_of(signal)) or fnmatchcase(signal, pattern)


def groups_of(pattern: str) -> frozenset[str]:
    """The groups in which a group, name or pattern may choose something."""
    if _OPEN.fullmatch(pattern):
        return frozenset({group_of(pattern)})
    found = {group_of(signal) for signal in _EXAMPLES if matches(pattern, signal)}
    if not found and pattern.startswith("*"):
        found.add("params")  # "*weight_hh": parameters can have any name
    return frozenset(found)


def parse_signals(signals: str | Iterable[str]) -> tuple[str, ...]:
    """Checked signal patterns. Raises ValueError for one that no model could match."""
    patterns = split(signals)
    if not patterns:
        raise ValueError(f"no signal was given. Choose from {_KNOWN}")
    for pattern in patterns:
        if not groups_of(pattern):
            raise ValueError(f"unknown signal {pattern!r}. Choose from {_KNOWN}")
    return patterns
