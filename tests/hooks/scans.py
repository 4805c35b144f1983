"""Modules that take a whole sequence. Unless it says otherwise, each is h[t] = a h[t-1] + x[t]."""

import torch
import torch.nn.functional as F
from torch import nn


class Diagonal(nn.Module):
    def __init__(self, a=0.8, width=16):
        super().__init__()
        self.a = nn.Parameter(torch.full((width,), a))


class Doubling(Diagonal):
    def forward(self, x):
        a, span = self.a.expand_as(x), 1
        while span < x.shape[1]:
            x = x + a * F.pad(x, (0, 0, span, 0))[:, :-span]
            a = a * F.pad(a, (0, 0, span, 0), value=1.0)[:, :-span]
            span *= 2
        return x


class Fourier(Diagonal):
    padding = 2

    def forward(self, x):
        steps = x.shape[1]
        kernel, size = self.a ** torch.arange(steps)[:, None], self.padding * steps
        product = torch.fft.rfft(x, size, 1) * torch.fft.rfft(kernel, size, 0)
        return torch.fft.irfft(product, size, 1)[:, :steps]


class Circular(Fourier):
    """The end of the sequence wraps round to its start."""

    padding = 1


class LogSpace(Diagonal):
    """Of exp(x), with a factor that depends on x a little, as in minGRU."""

    def forward(self, x):
        decay = (self.a.log() + 1e-3 * x.tanh()).cumsum(1)
        return (decay + (0.01 * x - decay).logcumsumexp(1)).exp()


class Stepped(Diagonal):
    def forward(self, x):
        h, outputs = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            h = self.a * h + x[:, t]
            outputs.append(h)
        return torch.stack(outputs, 1)


class _Kernel(torch.autograd.Function):
    """Its backward overwrites and frees what it saved, and its argument too."""

    @staticmethod
    def forward(ctx, x, a):
        h = x.clone()
        for t in range(1, x.shape[1]):
            h[:, t] += a * h[:, t - 1]
        ctx.states = h.clone()
        ctx.save_for_backward(a)
        return h

    @staticmethod
    def backward(ctx, grad):
        (a,), states, grad = ctx.saved_tensors, ctx.states, grad.clone()
        del ctx.states
        for t in reversed(range(grad.shape[1] - 1)):
            grad[:, t] += a * grad[:, t + 1]
        a_grad = states[:, :-1].mul_(grad[:, 1:]).sum((0, 1))
        if states.is_cpu:  # the test device cannot resize a storage
            states.untyped_storage().resize_(0)
        return grad, a_grad


class Kernel(Diagonal):
    def forward(self, x):
        return _Kernel.apply(x, self.a)


class Permuted(Diagonal):
    """The doubling scan on other axes. `order` puts them as [batch, time, features]."""

    def __init__(self, order):
        super().__init__()
        self.order = order

    def forward(self, x):
        back = torch.tensor(self.order).argsort().tolist()
        return Doubling.forward(self, x.permute(self.order)).permute(back)


class Block(Diagonal):
    """Like Mamba's: a short convolution and a skip connection around a weak scan."""

    def __init__(self, a=0.9, width=16):
        super().__init__(a, width)
        self.conv = nn.Conv1d(width, width, 4, padding=3, groups=width)

    def forward(self, x):
        near = self.conv(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)
        return near + 1e-2 * Fourier.forward(self, near)

    padding = 2


def between_linears(*cores, width=16):
    return nn.Sequential(nn.Linear(5, width), *cores, nn.Linear(width, 2))
