"""A built-in's rules, as the hooks that the replay's scan calls at each timestep."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from .._graph.backward import BackwardPass
from .._graph.calls import Call, CallGradients
from .._graph.module_call import differs
from .._graph.targets import Builtin
from .._replay.arithmetic import Bounds
from .._replay.layout import Layout
from .actions import Action
from .rules import Clamp
from .ruleset import Match
from .steered_call import SteeredCall

Hook: TypeAlias = Callable[[int, Tensor], None]


def scan_hooks(
    rules: SteeredCall, backward: BackwardPass, call: Call, site: int, layout: Layout
) -> dict[str, Hook]:
    """The hook for each signal that has rules, for one layer and direction."""
    assert isinstance(call.target, Builtin)
    family, gradients = call.target.family, backward.gradients_of(call)
    hooks = {}
    for signal in (*family.states, *family.gates, "input"):
        actions = rules.actions(backward, call, partial(_if_chosen, site, signal))
        if not actions:
            continue
        if gradients.is_recorded:
            hooks[signal] = _noting_changes(actions, layout, gradients, (site, signal))
        else:
            hooks[signal] = _as_bounds(actions) or partial(_apply, actions, layout)
    return hooks


def _if_chosen(site: int, signal: str, match: Match) -> str | None:
    if match.site.layer == site and match.rule.chooses(signal):
        return signal
    return None


def _as_bounds(actions: list[Action]) -> Hook | None:
    """If the actions are a single clamp, returns the scan's own faster clamp in their place."""
    rule = actions[0].rule
    if len(actions) > 1 or actions[0].scale is not None or not isinstance(rule, Clamp):
        return None
    bounds = rule.bounds(torch.float32)
    return Bounds(*bounds) if bounds == rule.bounds(torch.float64) else None


def _apply(actions: list[Action], layout: Layout, t: int, grad: Tensor) -> None:
    for action in actions:
        if layout.dense or action.is_order_free:
            action.apply(t, grad)
            continue
        # The user's function sees the whole batch in their order, with zeros for ended samples.
        whole = grad.new_zeros((layout.batch, grad.shape[-1]))
        present = slice(len(grad)) if layout.order is None else layout.order[: len(grad)]
        whole[present] = grad
        action.apply(t, whole)
        grad.copy_(whole[present])


def _noting_changes(
    actions: list[Action], layout: Layout, gradients: CallGradients, key: tuple[int, str]
) -> Hook:
    """A hook that applies the actions, and marks which elements changed for `clipped`."""

    def apply_and_note(t: int, grad: Tensor) -> None:
        before, changed = grad.clone(), gradients.changed
        _apply(actions, layout, t, grad)
        if key not in changed:
            changed[key] = grad.new_zeros((layout.rows, grad.shape[-1]), dtype=torch.bool)
        changed[key][layout.offsets[t] : layout.offsets[t + 1]] = differs(before, grad)

    return apply_and_note
