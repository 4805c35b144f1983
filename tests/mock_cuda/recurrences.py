"""The arithmetic of the fused cells and of cuDNN's stacks, on CPU tensors.

The backward passes are written out, because a kernel that used autograd would be seen by the hooks
under test. Half precision is computed in float32.
"""

import torch

RELU, TANH, LSTM, GRU = range(4)  # cuDNN's modes


def tf32_product(left, right):
    """Rounds both factors to the 10 bits of mantissa that TF32 has."""
    rounded = ((each.view(torch.int32) + 0x1000) & ~0x1FFF for each in (left, right))
    kept = zip(rounded, (left, right), strict=True)
    return torch.matmul(*(bits.view(torch.float32).where(x.isfinite(), x) for bits, x in kept))


def lstm_cell(gates, c):
    """The new h and c, and the activated gates."""
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(grad_h, grad_c, c_before, c, activated):
    """The gradients of the gates, and of the earlier c."""
    i, f, g, o = activated.chunk(4, 1)
    squashed = c.tanh()
    grad_c = grad_c + grad_h * o * (1 - squashed * squashed)
    gates = [
        grad_c * g * i * (1 - i),
        grad_c * c_before * f * (1 - f),
        grad_c * i * (1 - g * g),
        grad_h * squashed * o * (1 - o),
    ]
    return torch.cat(gates, 1), grad_c * f


def gru_cell(from_x, from_h, h):
    """The new h, and what its backward pass needs."""
    (x_r, x_z, x_n), (h_r, h_z, h_n) = from_x.chunk(3, 1), from_h.chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, h_n], 1)


def gru_cell_backward(grad_h, workspace):
    """The gradients of the two sets of gates, and the direct one of the earlier h."""
    r, z, n, h, h_n = workspace.chunk(5, 1)
    grad_n = grad_h * (1 - z) * (1 - n * n)
    grad_r, grad_z = grad_n * h_n * r * (1 - r), grad_h * (h - n) * z * (1 - z)
    from_x, from_h = [grad_r, grad_z, grad_n], [grad_r, grad_z, grad_n * r]
    return torch.cat(from_x, 1), torch.cat(from_h, 1), grad_h * z


class Direction:
    """One direction of one layer, on packed rows. `weights` are in the order that torch gives."""

    def __init__(self, mode, batch_sizes, reverse, product):
        self.mode, self.batch_sizes, self.product = mode, batch_sizes, product
        self.order = range(len(batch_sizes))[:: -1 if reverse else 1]

    def use(self, weights):
        self.weight_ih, self.weight_hh = weights[:2]
        self.biases = weights[2:4] if len(weights) >= 4 else []
        self.projection = weights[-1] if len(weights) % 2 else None

    def forward(self, x, h, c):
        """The output rows, and the final h and c."""
        bias_ih, bias_hh = self.biases or (0, 0)
        from_x = (self.product(x, self.weight_ih.T) + bias_ih).split(self.batch_sizes)
        self.x, self.saved, outputs = x, {}, {}
        for t in self.order:
            present = self.batch_sizes[t]
            before, from_h = h[:present], self.product(h[:present], self.weight_hh.T) + bias_hh
            if self.mode == LSTM:
                new, new_c, activated = lstm_cell(from_x[t] + from_h, c[:present])
                kept = (c[:present], new_c, activated)
                c = torch.cat([new_c, c[present:]])
            elif self.mode == GRU:
                new, kept = gru_cell(from_x[t], from_h, before)
            else:
                new = kept = (torch.tanh if self.mode == TANH else torch.relu)(from_x[t] + from_h)
            self.saved[t] = before, new, kept
            outputs[t] = new if self.projection is None else new @ self.projection.T
            h = torch.cat([outputs[t], h[present:]])
        return torch.cat([outputs[t] for t in sorted(outputs)]), h, c

    def backward(self, grad_output, grad_h, grad_c):
        """The gradients of the input rows, of the initial h and c, and of the weights."""
        entering, rows = grad_output.split(self.batch_sizes), {}
        for t in reversed(self.order):
            present, (before, new, kept) = self.batch_sizes[t], self.saved[t]
            total = grad_h[:present] + entering[t]
            grad, direct = total if self.projection is None else total @ self.projection, 0
            if self.mode == LSTM:
                to_x, earlier_c = lstm_cell_backward(grad, grad_c[:present], *kept)
                to_h, grad_c = to_x, torch.cat([earlier_c, grad_c[present:]])
            elif self.mode == GRU:
                to_x, to_h, direct = gru_cell_backward(grad, kept)
            else:
                to_x = to_h = grad * (1 - new * new if self.mode == TANH else new > 0)
            grad_h = torch.cat([self.product(to_h, self.weight_hh) + direct, grad_h[present:]])
            rows[t] = to_x, to_h, before, total, new
        columns = zip(*(rows[t] for t in sorted(rows)), strict=True)
        to_x, to_h, before, total, new = map(torch.cat, columns)
        weights = [to_x.T @ self.x, to_h.T @ before]
        if self.biases:
            weights += [to_x.sum(0), to_h.sum(0)]
        if self.projection is not None:
            weights.append(total.T @ new)
        return self.product(to_x, self.weight_ih), grad_h, grad_c, weights


class Stack:
    """Layers of one or two directions, with dropout between them that `seed` decides."""

    def __init__(self, mode, weights, layers, bidirectional, batch_sizes, dropout, seed, product):
        self.width = 1 + bidirectional
        self.directions = [
            Direction(mode, batch_sizes, k % self.width, product)
            for k in range(layers * self.width)
        ]
        self.use(weights)
        self.layers = [range(k * self.width, (k + 1) * self.width) for k in range(layers)]
        self.dropout, self.random = dropout, torch.Generator().manual_seed(seed)

    def use(self, weights):
        each = len(weights) // len(self.directions)
        for k, direction in enumerate(self.directions):
            direction.use(weights[k * each : (k + 1) * each])

    def forward(self, x, h, c):
        self.masks, finals = [], []
        for layer in self.layers:
            mask = 1
            if self.dropout and layer is not self.layers[0]:
                mask = torch.empty_like(x).bernoulli_(1 - self.dropout, generator=self.random)
                mask /= (1 - self.dropout) or 1
            self.masks.append(mask)
            made = [self.directions[k].forward(x * mask, h[k], c[k]) for k in layer]
            x = torch.cat([output for output, _, _ in made], 1)
            finals += [states for _, *states in made]
        return x, *map(torch.stack, zip(*finals, strict=True))

    def backward(self, grad, grad_h, grad_c):
        found = []
        for layer, mask in reversed(list(zip(self.layers, self.masks, strict=True))):
            halves = zip(layer, grad.chunk(self.width, 1), strict=True)
            made = [self.directions[k].backward(half, grad_h[k], grad_c[k]) for k, half in halves]
            grad = sum(to_x for to_x, *_ in made) * mask
            found = made + found
        _, to_h, to_c, weights = zip(*found, strict=True)
        return grad, torch.stack(to_h), torch.stack(to_c), [w for some in weights for w in some]
