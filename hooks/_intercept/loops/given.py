"""Decides whether a loop's state is already recorded by a site inside it, such as an LSTMCell."""

from itertools import pairwise

from ..._base.modules import is_scripted
from ..._base.private import CHECKPOINT_NODE, node_id
from ..._graph.loop import Loop
from ..._graph.nodes import Edge
from ..._graph.targets import Builtin, CustomModule, Target
from .detector import InnerCall, Iteration, StateDetector
from .operations import only_masks, only_moves
from .variables import Variable


def is_covered_by_sites(detector: StateDetector, variable: Variable) -> bool:
    """Whether each value of a variable is a site's output, or goes into a built-in as its state."""
    # The calls of the first iteration may not have been seen.
    for iteration, following in pairwise(detector.iterations[1:]):
        sites = [call for call in iteration.calls if _is_site(call.target)]
        cells = [call for call in following.calls if isinstance(call.target, Builtin)]
        if any(iteration.edge_ids.get(variable) in call.states for call in cells):
            return True
        if not all(
            _is_output(edge, iteration, sites) for edge in detector.edges(iteration, variable)
        ):
            return False
    return True


def _is_site(target: Target) -> bool:
    """Whether a target will be a site, given that each iteration calls it."""
    if isinstance(target, CustomModule):
        module = target.module
        return module is not None and not is_scripted(module) and target.look_for_state()
    return True


def _is_output(edge: Edge, iteration: Iteration, sites: list[InnerCall]) -> bool:
    """Whether a tensor is what the sites returned, perhaps reshaped, concatenated or masked."""
    edges, seen, has_output = [edge], {edge}, False
    for node, output in edges:
        if node_id(node) not in iteration.nodes:
            continue
        if any(_returned(call, (node, output)) for call in sites):
            has_output = True
        elif only_moves(node) or only_masks(node):
            earlier = {each for each in node.next_functions if each[0] is not None} - seen
            edges += earlier
            seen |= earlier
        else:
            return False
    return has_output


def _returned(call: InnerCall, edge: Edge) -> bool:
    at = node_id(edge[0])
    if isinstance(call.target, Loop):
        return call.first_node <= at < call.end_node
    if type(edge[0]) is CHECKPOINT_NODE:  # its node is made first, and the calls in it make none
        return call.first_node > at
    return (at, edge[1]) in call.outputs
