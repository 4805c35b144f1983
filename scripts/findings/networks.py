"""The models of the trainings."""

from typing import Any

import torch
from problems import Problem
from task import Task
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

_EMBEDDING = 16


class GatedCell(nn.Module):
    """A cell that is not torch's: one gate chooses between the old state and a new one."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.hidden_size = hidden
        self.keep, self.new = nn.Linear(inputs + hidden, hidden), nn.Linear(inputs + hidden, hidden)

    def forward(self, x: Tensor, h: Tensor | None) -> Tensor:
        if h is None:
            h = x.new_zeros(len(x), self.hidden_size)
        both = torch.cat((x, h), 1)
        return torch.lerp(self.new(both).tanh(), h, self.keep(both).sigmoid())


def _recurrence(task: Task, inputs: int) -> nn.Module:
    if task.cell == "custom":
        return GatedCell(inputs, task.hidden)
    if task.cell.endswith("Cell"):
        return getattr(nn, task.cell)(inputs, task.hidden)
    options = {"dropout": task.dropout, "bidirectional": task.both_directions}
    if task.cell in ("tanh", "relu"):
        return nn.RNN(inputs, task.hidden, task.layers, nonlinearity=task.cell, **options)
    return getattr(nn, task.cell)(inputs, task.hidden, task.layers, **options)


class Net(nn.Module):
    def __init__(self, task: Task, problem: Problem) -> None:
        super().__init__()
        self.embed, inputs = nn.Identity(), problem.inputs
        if problem.has_symbols:
            self.embed, inputs = nn.Embedding(problem.inputs, _EMBEDDING), _EMBEDDING
        self.rnn = _recurrence(task, inputs)
        width = task.hidden * (1 + task.both_directions)
        self.attention = nn.Linear(width, 1) if task.attends else None
        self.head = nn.Linear(width, problem.outputs)
        for name, weight in self.rnn.named_parameters():
            _initialise(task, name, weight.data)

    def recur(self, x: Tensor, state: Any, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        """The output at every timestep, and the final state."""
        x = self.embed(x)
        if lengths is not None:
            packed, state = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
            return pad_packed_sequence(packed, total_length=len(x))[0], state
        if isinstance(self.rnn, nn.RNNBase):
            return self.rnn(x, state)
        outputs = []
        for x_t in x:
            state = self.rnn(x_t, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs), state

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None, targets: int) -> Tensor:
        """Predicts the last `targets` timesteps of each sample."""
        outputs, _ = self.recur(x, state, lengths)
        if self.attention is not None:
            outputs = (self.attention(outputs).softmax(0) * outputs).sum(0, keepdim=True)
        elif lengths is not None and targets == 1:
            outputs = outputs[lengths - 1, torch.arange(len(lengths))][None]
        return self.head(outputs[-targets:])


def _initialise(task: Task, name: str, weight: Tensor) -> None:
    if name.startswith("weight_hh") and task.gain is not None:
        weight.normal_(0, task.gain / task.hidden**0.5)
    if not name.startswith("bias_ih"):
        return
    if task.bias is not None:
        weight.fill_(task.bias)
    if task.memory == "forget_bias":
        weight.chunk(4)[1].fill_(5.0)
    if task.memory == "chrono":  # Tallec and Ollivier 2018
        input_gate, forget_gate, _, _ = weight.chunk(4)
        input_gate.copy_(-forget_gate.uniform_(1, task.length - 1).log_())
