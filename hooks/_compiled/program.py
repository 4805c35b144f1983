"""The copy of one graph: its operations in order, with the notes between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from .._base import private_compiler as dynamo
from .._base.private import version
from .notes import Enter, Leave, Move, Note, Notes, nodes_in

# Functions from these modules compute a result, and run no code of the user's.
_PURE_MODULES = frozenset(
    (
        *("torch", "torch.functional", "torch.nn.functional", "torch.nn.init", "torch._tensor"),
        *("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special"),
        *("torch._ops.aten", "torch._ops.prims", "torch.amp.autocast_mode", "torch._dynamo.utils"),
        *("torch.fx.experimental.symbolic_shapes", "_operator", "math", "builtins"),
    )
)
_PURE_NAMES = frozenset(
    ("_set_grad_enabled", "_get_data_attr", "_log_api_usage_once", "autograd_function_apply")
)
_WITH_EFFECTS = ("set_", "_set_", "register_", "backward", "manual_seed", "print", "_print")
_SHORTEST = 3  # calls of one module that look like a loop
_SMALL_OPERATIONS, _SMALL_BYTES = 400, 64 << 20


class Program:
    """A copy of a graph. It is made before the backend sees the graph, as that may change it."""

    def __init__(self, notes: Notes, output: Any, module: GraphModule, inputs: list[Any]) -> None:
        copies: dict[Node, Node] = {}
        graph = Graph()
        self.outputs: Any = graph.graph_copy(module.graph, copies)
        self.inputs = [node for node in graph.nodes if node.op == "placeholder"]
        attributes = graph.find_nodes(op="get_attr")
        self.constants = {node: attrgetter(node.target)(module) for node in attributes}
        self.sources, self.called = list(notes.modules), notes.called
        self.with_state = notes.with_state
        self.steps = list(_merged(notes, output, copies))
        self.frees = _last_uses(self.steps, self.outputs)
        """For each step, the nodes whose values are not needed after it."""
        self.foreign = _foreign_operation(module)
        """The name of an operation that must not run a second time."""

        examples = [each for node in graph.nodes if (each := dynamo.example_of(node)) is not None]
        self.is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in examples)
        self.devices = {each.device for each in examples}
        given = zip(self.inputs, inputs, strict=True)
        weights = {node for node, value in given if isinstance(value, nn.Parameter)}
        self.loops = _recurrent_loops(self.steps, weights)
        """The functions with a loop that may be a recurrence."""
        calls = Counter(each.module for each in self.steps if type(each) is Enter and each.is_call)
        repeats = any(calls[number] >= _SHORTEST for number in notes.with_state)
        self.has_cell = notes.has_builtin or repeats
        self.has_tap = any(type(each) is Enter and each.is_tap for each in self.steps)
        size = sum(map(dynamo.example_bytes, examples))
        self.is_small = len(examples) <= _SMALL_OPERATIONS and size <= _SMALL_BYTES
        for node in graph.nodes:
            node.meta = {}  # fake tensors


def _merged(notes: Notes, output: Any, copies: dict[Node, Node]) -> Iterator[Node | Note]:
    """The operations of the copy, and the notes, which now refer to its nodes."""

    def copied(value: Any) -> Any:
        if type(value) is Node:
            return copies.get(value)
        if type(value) in (int, str, type(None)):
            return value
        read = dynamo.contents(output, value)
        return None if read is value else map_aggregate(read, copied)

    following: dict[Node | None, list[Note]] = defaultdict(list)
    for node, note in notes.notes:
        node = dynamo.surviving(node)
        if node is not None and node.op == "output":
            node = node.prev
        is_first = node not in copies or node.op == "placeholder"
        values = map_aggregate(note.values, copied)
        following[None if is_first else node].append(note._replace(values=values))
    yield from following[None]
    for node, copy in copies.items():
        if node.op.startswith("call"):
            yield copy
        yield from following.get(node, ())


def _last_uses(steps: list[Node | Note], outputs: Any) -> list[list[Node]]:
    last: dict[Node, int] = {}
    for number, step in enumerate(steps):
        used = (step, step.args, step.kwargs) if isinstance(step, Node) else step.values
        at = number + (type(step) is Leave)  # its result is handed on after it
        last |= dict.fromkeys(nodes_in(used), at)
    for node in nodes_in(outputs):
        last.pop(node, None)
    frees: list[list[Node]] = [[] for _ in range(len(steps) + 1)]
    for node, number in last.items():
        frees[number].append(node)
    return frees[:-1]


def _foreign_operation(module: GraphModule) -> str | None:
    """The name of an operation that must not run twice, such as a custom one or a collective."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.op.startswith("call")):
        name = getattr(node.target, "__name__", str(node.target))
        home = getattr(node.target, "__module__", None) or "torch"  # None for some C functions
        is_pure = node.op == "call_method" or (node.op == "call_function" and home in _PURE_MODULES)
        if name not in _PURE_NAMES and (not is_pure or name.startswith(_WITH_EFFECTS)):
            return name
    return None


def _recurrent_loops(steps: list[Node | Note], weights: set[Node]) -> list[Enter]:
    """The loops whose last iteration takes a tensor from an earlier one, and uses no new weight.

    That leaves out a loop over layers, so that a large model with no recurrence is never copied.
    """
    made: dict[Node, int] = {}
    functions: dict[int, Enter] = {}
    starts: dict[tuple[int, int], list[int]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Node):
            made[step] = len(made)
        elif isinstance(step, Move) and step.is_head:
            starts[step.number, step.offsets[1]].append(len(made))
        elif isinstance(step, Enter):
            functions[step.number] = step
            if step.fold is not None:
                starts[step.fold].append(len(made))
    found = {key[0] for key, each in starts.items() if _recurs(sorted(set(each)), made, weights)}
    return [functions[number] for number in sorted(found)]


def _recurs(starts: list[int], made: dict[Node, int], weights: set[Node]) -> bool:
    """`starts` are the numbers of the operations with which the iterations begin."""
    if len(starts) < _SHORTEST:
        return False
    earlier = range(starts[0], starts[-2])
    used = {each for node in list(made)[starts[-2] : starts[-1]] for each in node.all_input_nodes}
    for weight in used & weights:
        if all(made.get(user, starts[-1]) >= starts[-2] for user in weight.users):
            return False
    for node in used:
        example, at = dynamo.example_of(node), made.get(node, -1)
        if example is not None and example.requires_grad:
            is_buffer = 0 <= at < starts[0] and version(example) > 0  # iterations write to it
            if at in earlier or is_buffer:
                return True
    return False
