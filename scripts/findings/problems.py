"""The data of the tasks. Each function that takes a task gives its `Problem`."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from task import Task
from torch import Tensor, nn

_IGNORED = -100  # by cross_entropy


class Batch(NamedTuple):
    x: Tensor
    """`[timesteps, samples, features]`, or `[timesteps, samples]` of symbols."""
    y: Tensor
    """The targets of the last `len(y)` timesteps."""
    carry: int = 0
    """The state after this many timesteps goes on, detached, to the next batch."""
    lengths: Tensor | None = None


class Problem(NamedTuple):
    inputs: int
    outputs: int
    chance: float
    """The loss of the best model that ignores its input."""
    batches: Iterator[Batch]
    has_symbols: bool = False


def _endless(draw: Callable[[], Batch]) -> Iterator[Batch]:
    while True:
        yield draw()


def _entropy(codes: Tensor) -> float:
    return float(torch.special.entr(codes.bincount() / len(codes)).sum())


def _manual() -> str:
    """Python's own reference manual, which every Python has."""
    return " ".join(" ".join(topics.values()).split())


def character_codes() -> tuple[Tensor, int]:
    text = torch.frombuffer(bytearray(_manual(), "ascii", "ignore"), dtype=torch.uint8)
    alphabet, codes = text.unique(return_inverse=True)
    return codes, len(alphabet)


def _next_symbol(task: Task, codes: Tensor, count: int, is_stream: bool) -> Problem:
    def batches() -> Iterator[Batch]:
        starts = torch.randint(len(codes), (task.batch,))
        while True:
            window = codes[(starts + torch.arange(task.length + 1)[:, None]) % len(codes)]
            yield Batch(window[:-1], window[1:], task.length * is_stream)
            starts = starts + task.length if is_stream else torch.randint_like(starts, len(codes))

    return Problem(count, count, _entropy(codes), batches(), has_symbols=True)


def characters(task: Task) -> Problem:
    """The next character, in windows drawn at random."""
    return _next_symbol(task, *character_codes(), is_stream=False)


def character_stream(task: Task) -> Problem:
    """The next character, with the state carried from window to window."""
    return _next_symbol(task, *character_codes(), is_stream=True)


def sine(task: Task) -> Problem:
    """A noisy sine of any frequency, five timesteps ahead."""

    def draw() -> Batch:
        frequency, phase = 0.15 + 0.3 * torch.rand(task.batch), math.tau * torch.rand(task.batch)
        wave = torch.sin(frequency * torch.arange(task.length + 5)[:, None] + phase)[..., None]
        return Batch(wave[:-5] + 0.05 * torch.randn_like(wave[:-5]), wave[-1:])

    return Problem(1, 1, 0.5, _endless(draw))


def recent_input(task: Task) -> Problem:
    """The input of three timesteps ago."""

    def draw() -> Batch:
        x = torch.randn(task.length, task.batch, 1)
        return Batch(x, x[-4:-3].clone())

    return Problem(1, 1, 1.0, _endless(draw))


def latch(task: Task) -> Problem:
    """The class is in the first input, and noise follows (Bengio, Simard and Frasconi 1994)."""

    def draw() -> Batch:
        label, x = torch.randint(2, (1, task.batch)), 0.2 * torch.randn(task.length, task.batch, 1)
        x[0, :, 0] = 2.0 * label[0] - 1
        return Batch(x, label)

    return Problem(1, 2, math.log(2), _endless(draw))


def adding(task: Task) -> Problem:
    """The sum of two marked values (Hochreiter and Schmidhuber 1997)."""

    def draw() -> Batch:
        values, samples = torch.rand(task.length, task.batch), torch.arange(task.batch)
        marks, tenth = torch.zeros_like(values), task.length // 10
        marks[torch.randint(tenth, (task.batch,)), samples] = 1
        marks[torch.randint(tenth, 5 * tenth, (task.batch,)), samples] = 1
        return Batch(torch.stack((values, marks), 2), (values * marks).sum(0).view(1, -1, 1) - 1)

    return Problem(2, 1, 1 / 6, _endless(draw))


def copy(task: Task) -> Problem:
    """A mark and `lag - 1` symbols, which are then due again (Aicher, Foti and Fox 2019).

    As in that paper, windows overlap, and the loss is on the later half of each.
    """
    stride = (task.length + 1) // 2
    total = stride * task.steps + task.length
    words = torch.randint(2, 6, (task.batch, total // (2 * task.lag) + 2, task.lag))
    words[..., 0] = 1
    blanks = torch.zeros_like(words)
    times = torch.randint(2 * task.lag, (task.batch, 1)) + torch.arange(total)
    x = torch.cat((words, blanks), 2).flatten(1).gather(1, times).T
    y = torch.cat((blanks, words), 2).flatten(1).gather(1, times).T
    ends = itertools.count(task.length, stride)
    batches = (Batch(x[end - task.length : end], y[end - stride : end], stride) for end in ends)
    return Problem(6, 6, (task.lag - 1) / (2 * task.lag) * math.log(4), batches, has_symbols=True)


def words(task: Task) -> Problem:
    """The next word of real text, of the 199 commonest, with the state carried on."""
    text = _manual().lower().split()
    known = {word: code for code, (word, _) in enumerate(Counter(text).most_common(199), 1)}
    codes = torch.tensor([known.get(word, 0) for word in text])
    return _next_symbol(task, codes, len(known) + 1, is_stream=True)


def _lengths(task: Task, shortest: int) -> Tensor:
    return torch.randint(shortest, task.length + 1, (task.batch,))


def word_ends(task: Task) -> Problem:
    """Whether a character of real text is within two of a space, in lines of any length."""
    codes, count = character_codes()
    is_space = codes == codes.mode().values
    labels = sum(is_space.roll(shift) for shift in range(-2, 3)).bool().long()

    def draw() -> Batch:
        times, lengths = torch.arange(task.length)[:, None], _lengths(task, 8)
        at = torch.randint(len(codes) - task.length, (task.batch,)) + times
        return Batch(codes[at], labels[at].masked_fill(times >= lengths, _IGNORED), 0, lengths)

    return Problem(count, 2, _entropy(labels), _endless(draw), has_symbols=True)


def first_word(task: Task) -> Problem:
    """The first symbol gives one of four classes, and the filler after it has any length."""

    def draw() -> Batch:
        x = torch.randint(4, 12, (task.length, task.batch))
        x[0] = torch.randint(4, (task.batch,))
        return Batch(x, x[:1], 0, _lengths(task, task.length * 2 // 3))

    return Problem(12, 4, math.log(4), _endless(draw), has_symbols=True)


def load_curve(steps: int) -> Tensor:
    """Hourly demand: a daily and a weekly cycle, and weather that drifts."""
    hours = torch.arange(steps) * math.tau
    weather = nn.functional.avg_pool1d(torch.randn(1, steps + 47), 48, 1)[0] * 3
    load = torch.sin(hours / 24) + 0.5 * torch.sin(hours / 168) + weather + 0.1 * torch.randn(steps)
    return (load - load.mean()) / load.std()


def demand(task: Task) -> Problem:
    """Demand three hours ahead, from windows of one series."""
    series = load_curve(20_000)

    def draw() -> Batch:
        starts = torch.randint(len(series) - task.length - 3, (task.batch,))
        window = series[starts + torch.arange(task.length + 3)[:, None], None]
        return Batch(window[:-3], window[-1:])

    return Problem(1, 1, 1.0, _endless(draw))


def _windows(task: Task, x: Tensor, y: Tensor) -> Iterator[Batch]:
    pairs = zip(x.split(task.length), y.split(task.length), strict=True)
    return (Batch(inputs, targets, task.length) for inputs, targets in pairs)


def demand_stream(task: Task) -> Problem:
    """The same at every hour, with the state carried. Inputs before a window are like its own."""
    total = task.length * task.steps + 3
    series = load_curve(total + 5000)
    streams = series[torch.randint(5000, (task.batch,)) + torch.arange(total)[:, None], None]
    return Problem(1, 1, 1.0, _windows(task, streams[:-3], streams[3:]))


def level(task: Task) -> Problem:
    """A sample's own level, which every timestep shows through noise."""

    def draw() -> Batch:
        levels = torch.randn(1, task.batch, 1)
        return Batch(levels + 0.5 * torch.randn(task.length, task.batch, 1), levels)

    return Problem(1, 1, 1.0, _endless(draw))


def echo(task: Task) -> Problem:
    """At every timestep of a stream, the input of `lag` timesteps ago."""
    x = torch.randn(task.length * task.steps + task.lag, task.batch, 1)
    return Problem(1, 1, 1.0, _windows(task, x[task.lag :], x[: -task.lag]))


def coin(task: Task) -> Problem:
    """Labels that have nothing to do with the inputs."""

    def draw() -> Batch:
        return Batch(torch.randn(task.length, task.batch, 1), torch.randint(2, (1, task.batch)))

    return Problem(1, 2, math.log(2), _endless(draw))


def one_batch(task: Task) -> Problem:
    """Such labels, and the same batch at every step."""
    problem = coin(task)
    return problem._replace(batches=itertools.repeat(next(problem.batches)))
