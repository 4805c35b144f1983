"""Sends nn.LSTM, nn.GRU and nn.RNN to `_cudnn_rnn`, and the cells to their fused kernels.

Torch's own autograd nodes sit on top of these kernels. Those registered for the CPU are reached
through the device, which checks their arguments and hands them over as CPU tensors.
"""

import warnings
from functools import partial

import torch

from tests.mock_cuda import controls, recurrences
from tests.mock_cuda.stubs import generator

MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
NOT_FLAT = (
    "RNN module weights are not part of single contiguous chunk of memory. This means they need "
    "to be compacted at every call. To compact weights again call flatten_parameters()."
)
_library = torch.library.Library("aten", "IMPL")


def _views(buffer, weights):
    """Where each weight lies in a flat buffer: all the matrices come before all the biases."""
    views, offset = {}, 0
    for k, weight in sorted(enumerate(weights), key=lambda pair: -pair[1].dim()):
        views[k] = buffer[offset : offset + weight.numel()].view(weight.shape)
        offset += weight.numel()
    return [views[k] for k in range(len(weights))]


def _flat_copy(weights, dtype):
    ordered = sorted(weights, key=lambda weight: -weight.dim())
    return torch.cat([weight.detach().flatten() for weight in ordered]).to(dtype)


def _buffer_of(weights):
    """The flat buffer that the weights lie in, or None."""
    buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    if len(buffer) < sum(weight.numel() for weight in weights):
        return None
    pairs = zip(_views(buffer, weights), weights, strict=True)
    in_place = all(a.data_ptr() == b.data_ptr() and b.is_contiguous() for a, b in pairs)
    return buffer if in_place else None


def flatten_weight(weights, *sizes):
    buffer = _flat_copy(weights, weights[0].dtype)
    for weight, view in zip(weights, _views(buffer, weights), strict=True):
        weight.set_(view)
    return buffer


def _dropout_state():
    """cuDNN draws from a state of its own. Seeding it uses the device's generator, and waits."""
    if generator.was_reset:
        seed = torch.empty((), dtype=torch.int64, device="cuda").random_().item()
        controls.dropout.state = torch.full((1,), seed, device="cuda").view(torch.uint8)
        generator.was_reset = False
    return controls.dropout.state


def _draw_seed(state, buffer):
    """The seed of one call's masks. The kernel moves the state on, in place."""
    seed = state.view(torch.int64)
    drawn = seed.clone()
    seed.random_(generator=torch.Generator().manual_seed(int(seed)))
    return drawn if controls.dropout.is_repeatable else drawn ^ int(buffer.count_nonzero())


def recurrent(name, overload, x, *args):
    """What `torch.lstm` and its kin do on a card."""
    if not torch.backends.cudnn.enabled or not x.numel():
        # Not `decompose`, which prefers a Python decomposition to torch's own kernel.
        native = getattr(getattr(torch.ops.aten, name), overload)._op_dk
        return native(torch._C.DispatchKey.CompositeImplicitAutograd, x, *args)
    batch_sizes = []
    if overload == "data":
        batch_sizes, args = args[0].tolist(), (*args[1:], False)
    state, weights, _, layers, dropout, train, bidirectional, batch_first = args
    state = list(state) if name == "lstm" else [state]
    buffer = _buffer_of(weights)
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:
        x, state = x.half(), [part.half() for part in state]  # whatever autocast's dtype is
        if buffer is None or buffer.dtype != torch.float16:
            buffer = _flat_copy(weights, torch.float16)
    elif buffer is None:
        warnings.warn(NOT_FLAT, stacklevel=2)
        buffer = _flat_copy(weights, weights[0].dtype)
    if any(tensor.dtype != x.dtype for tensor in (buffer, *state)):
        raise RuntimeError("Input, hidden and parameter tensors are not the same dtype")
    if not all(part.is_contiguous() for part in state):
        raise RuntimeError("rnn: hx is not contiguous")
    dropout_state = _dropout_state() if train and dropout else None
    hidden, projected = state[-1].shape[-1], state[0].shape[-1]
    made = torch._cudnn_rnn(
        *(x, weights, len(weights) // len(state[0]), buffer, *[*state, None][:2], MODES[name]),
        *(hidden, projected if projected != hidden else 0, layers, batch_first, dropout, train),
        *(bidirectional, batch_sizes, dropout_state),
    )
    return made[: 1 + len(state)]


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Call:
    """The arguments that `_cudnn_rnn` and its backward share, and the forward pass."""

    def __init__(self, x, weights, buffer, h, c, options, seed):
        mode, _, _, layers, self.batch_first, dropout, self.train, both, sizes, state = options
        self.packed, self.dtype = bool(sizes), x.dtype
        self.leading = self.time_first(x).shape[:-1]
        sizes = list(sizes) or [self.leading[1]] * self.leading[0]
        dropout = 0 if state is None else dropout
        uses_tf32 = x.dtype == torch.float32 and torch.backends.cudnn.rnn.fp32_precision == "tf32"
        product = recurrences.tf32_product if uses_tf32 else torch.matmul
        # As in cuDNN, the values come from the buffer, and only the shapes from the weights.
        weights = _views(_wide(buffer), weights)
        self.stack = recurrences.Stack(mode, weights, layers, both, sizes, dropout, seed, product)
        self.made = self.stack.forward(self.rows(x), _wide(h), _wide(h if c is None else c))

    def time_first(self, x):
        return x.transpose(0, 1) if self.batch_first else x

    def rows(self, x):
        return _wide(self.time_first(x).flatten(0, -2))

    def sequence(self, rows):
        return self.time_first(rows.unflatten(0, self.leading)).to(self.dtype)


def cudnn_rnn(x, weights, _, buffer, h, c, *options):
    state = options[-1]
    seed = torch.zeros(1, dtype=torch.int64) if state is None else _draw_seed(state, buffer)
    call = _Call(x, weights, buffer, h, c, options, int(seed))
    output, final_h, final_c = call.made
    final_c = x.new_empty(0) if c is None else final_c.to(x.dtype)
    # cuDNN's reserve has the masks and the activations. Ours has what they can be made again from.
    reserve = torch.cat([seed.view(torch.uint8), buffer.view(torch.uint8)])
    return call.sequence(output), final_h.to(x.dtype), final_c, reserve, buffer


def cudnn_rnn_backward(x, weights, _, buffer, h, c, output, grad, grad_h, grad_c, *rest):
    *options, reserve, wanted = rest
    seed, of_forward = reserve[:8].view(torch.int64), reserve[8:].view(buffer.dtype)
    call = _Call(x, weights, of_forward, h, c, options, int(seed))
    call.stack.use(_views(_wide(buffer), weights))
    if not call.train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    if options[-1] is not None:
        controls.dropout.masks = call.stack.masks[1:]
    given = [None if grad is None else call.rows(grad), grad_h, None if c is None else grad_c]
    given = [_or_zeros(grad, like) for grad, like in zip(given, call.made, strict=True)]
    to_x, to_h, to_c, to_weights = call.stack.backward(*given)
    to_c = None if c is None else to_c.to(x.dtype)
    to_weights = [weight.to(x.dtype) for weight in to_weights] if wanted[3] else []
    return call.sequence(to_x), to_h.to(x.dtype), to_c, to_weights


def _or_zeros(grad, like):
    return _wide(torch.zeros_like(like) if grad is None else grad)


def _biased(gates, bias):
    return _wide(gates) if bias is None else _wide(gates) + bias


def lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    made = recurrences.lstm_cell(_biased(from_x, bias_x) + _biased(from_h, bias_h), _wide(c))
    return tuple(tensor.to(c.dtype) for tensor in made)


def lstm_cell_backward(grad_h, grad_c, c_before, c, activated, has_bias):
    if grad_h is None and grad_c is None:
        return None, None, None
    given = _or_zeros(grad_h, c), _or_zeros(grad_c, c), *map(_wide, (c_before, c, activated))
    gates, to_c = (tensor.to(c.dtype) for tensor in recurrences.lstm_cell_backward(*given))
    return gates, to_c, gates.sum(0) if has_bias else None


def gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    made = recurrences.gru_cell(_biased(from_x, bias_x), _biased(from_h, bias_h), _wide(h))
    return tuple(tensor.to(h.dtype) for tensor in made)


def gru_cell_backward(grad_h, workspace, has_bias):
    made = recurrences.gru_cell_backward(_wide(grad_h), _wide(workspace))
    to_x, to_h, direct = (tensor.to(grad_h.dtype) for tensor in made)
    return to_x, to_h, direct, *((to_x.sum(0), to_h.sum(0)) if has_bias else (None, None))


def _register(name, kernel, key):
    def unseen(*args):
        with torch._C.DisableTorchFunction():  # a mode cannot see inside a real kernel either
            return kernel(*args)

    _library.impl(name, unseen, key)


def install():
    for name in MODES:
        for overload in ("input", "data"):
            _register(f"{name}.{overload}", partial(recurrent, name, overload), "AutogradCUDA")
    _register("_cudnn_rnn_flatten_weight", flatten_weight, "CUDA")
    _register("_cudnn_rnn", cudnn_rnn, "CPU")
    _register("_cudnn_rnn_backward", cudnn_rnn_backward, "CPU")
    _register("_thnn_fused_lstm_cell", lstm_cell, "CPU")
    _register("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward, "CPU")
    _register("_thnn_fused_gru_cell", gru_cell, "CPU")
    _register("_thnn_fused_gru_cell_backward", gru_cell_backward, "CPU")
