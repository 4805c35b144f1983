"""Each of these fails if torch changes a private API that loops rely on."""

import sys

import torch
from torch import nn

from sidecar.hooks._base import private_loops as private


def test_an_assignment_to_a_part_leads_to_the_buffer_and_then_to_the_value():
    leaf = torch.ones(3, 2, requires_grad=True)
    buffer, value = leaf * 2, leaf[0] * 3
    before = buffer.grad_fn
    buffer[1] = value
    assert buffer.grad_fn.name() == private.COPY_SLICES
    assert [node for node, _ in buffer.grad_fn.next_functions] == [before, value.grad_fn]


def test_the_part_that_a_node_takes():
    leaf = torch.ones(4, 2, requires_grad=True)
    tensors = [leaf[2], leaf[1:], leaf.unbind()[3], leaf.split(2)[1], leaf.t()]
    parts = [private.part_taken(each.grad_fn, each.output_nr) for each in tensors]
    assert parts == [(0, 2), (0, 1), 3, 1, None]


def test_a_modules_buffers_and_children():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert private.buffers_and_children(model) == ({}, {"0": model[0]})
    assert private.buffers_and_children(model[0])[0]["running_var"] is model[0].running_var
    assert "_parameters" in private.MODULE_INTERNALS


def test_compiled_code_leads_to_its_source(fresh_compiler):
    def double(x):
        return 2 * x

    seen = []
    sys.setprofile(lambda frame, *_: seen.append(frame.f_code))
    try:
        torch.compile(double, backend="eager")(torch.ones(2))
    finally:
        sys.setprofile(None)
    assert double.__code__ in [private.compiled_from(c) for c in seen if c.co_name == "double"]
