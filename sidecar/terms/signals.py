"""The names of signals, their groups, and the patterns that choose them."""

import re
from collections.abc import Iterable
from enum import StrEnum
from fnmatch import fnmatchcase

from sidecar.terms.errors import UsageError

ALL = "all"
VALUE = "value."
"""The prefix of forward values: `value.h` is the state itself, and `h` is its gradient."""


class Group(StrEnum):
    """The signal groups. A signal belongs to one by the part of its name before the first dot."""

    STATE = "state"
    INPUTS = "inputs"
    GATES = "gates"
    PARAMS = "params"
    REACH = "reach"
    INFLUENCE = "influence"
    VALUES = "values"


GROUPS: tuple[str, ...] = tuple(group.value for group in Group)
STEERABLE = (Group.STATE, Group.INPUTS, Group.GATES)
"""The gradients that a rule may change."""
_NOT_IN_ALL = (Group.INFLUENCE, Group.VALUES)
_NOT_GRADIENTS = (Group.VALUES,)

# A last part of `N` stands for any index, and one of `NAME` for any name.
_STATES = ("h", "c", "output", "output.N", "state.NAME")
_GATES = tuple(f"gate.{gate}" for gate in "ifgorznh")
_SIGNALS = {
    Group.STATE: _STATES,
    Group.INPUTS: ("input", "input.N"),
    Group.GATES: _GATES,
    Group.PARAMS: ("param", "param.NAME"),
    Group.REACH: tuple(f"reach.{state}" for state in _STATES),
    Group.INFLUENCE: ("influence", "influence.N"),
    Group.VALUES: tuple(VALUE + name for name in _STATES + _GATES),
}
_DECLARED = {signal: group for group in Group for signal in _SIGNALS[group]}
_GROUP_OF_PREFIX = {signal.partition(".")[0]: group for signal, group in _DECLARED.items()}
_INDEX_PATTERN = re.compile(r"[\d*?\[\]!-]+")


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


def group_of(signal: str) -> Group | None:
    """The group that a signal belongs to, or None for a name that this release does not know."""
    return _GROUP_OF_PREFIX.get(signal.partition(".")[0])


def is_gradient(signal: str) -> bool:
    """Whether a signal is a gradient, which the loss scale and the world size divide."""
    return group_of(signal) not in _NOT_GRADIENTS


def is_share(signal: str) -> bool:
    """Whether a signal is a parameter share, which is summed over samples and over ranks."""
    return group_of(signal) is Group.PARAMS


def is_hypothetical(signal: str) -> bool:
    """Whether a signal is one timestep's gradient carried back alone, which no weight receives."""
    return group_of(signal) in (Group.REACH, Group.INFLUENCE)


def reaches_weights(signal: str) -> bool:
    """Whether a signal is a gradient that training used. Only those can show a spike or a NaN."""
    return is_gradient(signal) and not is_hypothetical(signal)


def is_loop_state(pattern: str) -> bool:
    """Whether a name or pattern can choose only signals of a loop without a module."""
    return pattern.removeprefix("reach.").removeprefix(VALUE).startswith("state.")


def may_choose_loop_state(pattern: str) -> bool:
    """Whether a group, name or pattern may choose the state of a loop without a module."""
    return _may_choose(pattern, "state.NAME")


def matches(pattern: str, signal: str) -> bool:
    """Whether a group, name or pattern chooses a signal."""
    group = group_of(signal)
    if pattern == ALL:
        return group not in _NOT_IN_ALL
    if group is Group.VALUES and not pattern.startswith("value"):
        return False  # "*" and "*.h" choose among gradients
    return pattern == group or fnmatchcase(signal, pattern)


def groups_of(pattern: str) -> frozenset[str]:
    """The groups in which a group, name or pattern may choose something."""
    found = {group for signal, group in _DECLARED.items() if _may_choose(pattern, signal)}
    if not found and pattern.startswith("*"):
        found.add(Group.PARAMS)  # "*weight_hh": parameters can have any name
    return frozenset(found)


def parse_signals(signals: str | Iterable[str]) -> tuple[str, ...]:
    """Checked signal patterns. Raises UsageError for one that no model could match."""
    known = f"the groups {in_words([ALL, *GROUPS])}; {in_words(_DECLARED)}"
    patterns = split(signals)
    if not patterns:
        raise UsageError(f"no signal was given. Choose from {known}")
    for pattern in patterns:
        if not groups_of(pattern):
            raise UsageError(f"unknown signal {pattern!r}. Choose from {known}")
    return patterns


def in_words(names: Iterable[str]) -> str:
    """Two or more names as in a sentence: "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}"


def _may_choose(pattern: str, declared: str) -> bool:
    """Whether a pattern may choose a declared signal, for some value of its `N` or `NAME`."""
    stem, _, last = declared.rpartition(".")
    if last not in ("N", "NAME"):
        return matches(pattern, declared)
    # The model decides which indices and names exist, so only the pattern's form is checked.
    rest = pattern.removeprefix(f"{stem}.")
    if rest and rest != pattern and (last == "NAME" or _INDEX_PATTERN.fullmatch(rest)):
        return True
    example = "0" if last == "N" else "weight"
    return matches(pattern, f"{stem}.{example}")
