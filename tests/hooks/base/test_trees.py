"""Finding and replacing the tensors in nested arguments."""

import dataclasses
from collections import OrderedDict, namedtuple
from types import MappingProxyType

import pytest
import torch

from sidecar.hooks._base.trees import Substitution, map_tensors, tensors_in

A, B = torch.ones(1), torch.zeros(1)
Pair = namedtuple("Pair", "h c")


@dataclasses.dataclass(frozen=True)
class Frozen:
    h: object
    c: object


class Items(list):
    pass


class Fields(OrderedDict):
    pass


CONTAINERS = [
    lambda h, c: (h, c),
    lambda h, c: [h, c],
    lambda h, c: {"z": h, "a": c},
    lambda h, c: MappingProxyType({"z": h, "a": c}),
    lambda h, c: Items([h, c]),
    lambda h, c: Fields(z=h, a=c),
    Pair,
    Frozen,
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_tensor_keeps_its_path_when_its_neighbour_is_none(make):
    assert tensors_in((make(A, B), A)) == [((0, 0), A), ((0, 1), B), ((1,), A)]
    assert tensors_in((make(None, B), A)) == [((0, 1), B), ((1,), A)]


@pytest.mark.parametrize("make", CONTAINERS)
def test_only_the_containers_that_change_are_copied(make):
    value = (make(A, None), make(B, None))
    new = map_tensors(value, lambda tensor: tensor + 1 if tensor is A else tensor)
    assert type(new[0]) is type(value[0]) and new[1] is value[1]
    assert [tensor.item() for _, tensor in tensors_in(new)] == [2, 0]
    assert [tensor.item() for _, tensor in tensors_in(value)] == [1, 0]


def test_a_list_that_holds_itself():
    value = [A]
    value.append(value)
    assert tensors_in(value)[0] == ((0,), A)


def test_a_substitution_leaves_the_callers_own_dict_and_keeps_what_was_written_to_it():
    state, other = {"h": A, "gain": A}, torch.ones(2)
    substitution = Substitution(lambda tensor: B)
    (given,) = substitution.apply((state,))
    assert given is state and state["h"] is state["gain"] is B
    state["h"] = other
    substitution.undo()
    assert state["h"] is other and state["gain"] is A
