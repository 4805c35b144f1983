"""Which signals a group, name or pattern chooses."""

import numpy as np
import pytest

from sidecar.store.entries import Item, Sealed
from sidecar.store.replay import Replay
from sidecar.terms.errors import UsageError
from sidecar.terms.signals import GROUPS, group_of, groups_of, matches, parse_signals
from tests.client.fakes import make_record
from tests.store.building import stored


@pytest.mark.parametrize(
    ("group", "signals"),
    [
        ("state", "h c output output.12"),
        ("inputs", "input input.1"),
        ("gates", "gate.i gate.n"),
        ("params", "param param.cell.weight_hh"),
        ("reach", "reach.h reach.output.1"),
    ],
)
def test_a_signal_is_in_one_group_and_in_all(group, signals):
    for signal in signals.split():
        assert group_of(signal) == group and groups_of(signal) == {group}
        assert [name for name in ("all", *GROUPS) if matches(name, signal)] == ["all", group]


def test_patterns_name_the_groups_that_they_may_choose_from():
    assert groups_of("*.h") == {"gates", "reach"}
    assert groups_of("output.[1-3]") == {"state"}
    assert groups_of("*weight_hh") == {"params"}


@pytest.mark.parametrize("pattern", ["", "cell", "gate.x", "output.N", "output.", "param."])
def test_a_pattern_that_no_model_could_match_is_the_users_mistake(pattern):
    with pytest.raises(UsageError, match=r"Choose from the groups all, state.*param\.NAME"):
        parse_signals(pattern)


def test_an_unknown_signal_has_no_group_but_is_stored_and_can_be_chosen():
    assert group_of("later.x") is None
    chosen = [name for name in ("all", *GROUPS, "later.*") if matches(name, "later.x")]
    assert chosen == ["all", "later.*"]
    record = make_record(0, {"later.x": np.ones((1, 2, 2))}, tensors=True)
    tables = Replay([stored(0, 1, *record), Item(Sealed(0, "Net", 0))]).tables()
    for name in ("stats", "aggregate", "tensors"):
        assert tables[name]["signal"].to_pylist() == ["later.x"]
