"""Short trainings with one everyday mistake each, and healthy ones that look like them.

Each is plain PyTorch, and knows nothing of the sidecar. The data is scikit-learn's digits and
diabetes sets, the text of Python's manual, and a made-up curve of demand.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import problems
import torch
import torch.distributed as dist
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LambdaLR, StepLR


class Training(NamedTuple):
    truth: str
    """The code that it should get. `healthy` and `unknown` are statuses, with no warning."""
    run: Callable[[], object]
    ranks: int = 1


TRAININGS: dict[str, Training] = {}


def add(truth, ranks=1, **trainings):
    TRAININGS.update({name: Training(truth, run, ranks) for name, run in trainings.items()})


# Data. Each function draws a batch, with the samples first.

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = IMAGES.float().view(-1, 8, 8) / 8 - 0.6
PATIENTS, PROGRESS = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
TEXT, LETTERS = problems.character_codes()


def digits(batch=32):
    """Eight timesteps, each a row of pixels."""
    rows = torch.randint(len(IMAGES), (batch,))
    return IMAGES[rows], LABELS[rows]


def parity(batch=32):
    x, y = digits(batch)
    return x, (y % 2).float()[:, None]


def shuffled(batch=32):
    return digits(batch)[0], digits(batch)[1]


def diabetes(raw=False):
    rows = torch.randint(len(PATIENTS), (32,))
    y = PROGRESS if raw else (PROGRESS - PROGRESS.mean()) / PROGRESS.std()
    return 20 * PATIENTS[rows], y[rows, None]


def text(shift=1, length=12):
    window = TEXT[torch.randint(len(TEXT) - length - 1, (16, 1)) + torch.arange(length + 1)]
    return window[:, :length], window[:, shift : length + shift]


@functools.cache
def _demand():
    return problems.load_curve(5000)


def demand(ahead=2, batch=32, every_timestep=False, scale=1.0, offset=0.0):
    window = _demand()[torch.randint(4900, (batch, 1)) + torch.arange(12 + ahead), None]
    targets = window[:, ahead:] if every_timestep else window[:, -1]
    return window[:, :12], scale * targets + offset


# Models.


def last(states):
    return states[:, -1]


class Net(nn.Module):
    """`before` and `read` stand before and after the LSTM, and `end` after the head."""

    def __init__(self, inputs=8, outputs=10, read=last, before=None, end=None, **options):
        super().__init__()
        self.before = before or nn.Identity()
        self.rnn = nn.LSTM(inputs, 24, **{"batch_first": True, **options})
        self.read, self.head, self.end = read, nn.Linear(24, outputs), end or nn.Identity()

    def forward(self, x):
        return self.end(self.head(self.read(self.rnn(self.before(x))[0])))


def writer(read=lambda states: states):
    return Net(12, LETTERS, read, nn.Embedding(LETTERS, 12))


def mlp(inputs=64, outputs=10, middle=None):
    layers = nn.Linear(inputs, 32), middle or nn.ReLU(), nn.Linear(32, outputs)
    return nn.Sequential(nn.Flatten(), *layers)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Attention(nn.Module):
    def __init__(self, axis):
        super().__init__()
        self.score, self.axis = nn.Linear(24, 1), axis

    def forward(self, states):
        return (self.score(states).softmax(self.axis) * states).sum(1)


def transformer(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=batch_first)
    return nn.Sequential(nn.Linear(8, 16), layer, nn.Flatten(), nn.Linear(128, 10))


class Autoencoder(nn.Module):
    def __init__(self, embed, outputs):
        super().__init__()
        self.embed, self.head = embed, nn.Linear(32, outputs)
        self.encoder, self.decoder = (nn.LSTM(n, 32, batch_first=True) for n in (12, 32))

    def forward(self, x):
        code = self.encoder(self.embed(x))[0][:, -1:]
        return self.head(self.decoder(code.repeat(1, x.shape[1], 1))[0])


class ByHand(nn.Module):
    """A loop over linear layers, which passes its state through `carry`."""

    def __init__(self, carry, joined=True):
        super().__init__()
        self.carry, self.head = carry, nn.Linear(24, 10)
        self.input, self.recurrent = (None, nn.Linear(32, 24))
        if not joined:
            self.input, self.recurrent = nn.Linear(8, 24), nn.Linear(24, 24)

    def forward(self, images):
        h = images.new_zeros(len(images), 24)
        for x in images.unbind(1):
            if self.input is None:
                h = self.recurrent(torch.cat([x, self.carry(h)], 1)).tanh()
            else:
                h = (self.input(x) + self.recurrent(self.carry(h))).tanh()
        return self.head(h)


class RowByRow(nn.Module):
    """No recurrence: one layer is called on each timestep."""

    def __init__(self):
        super().__init__()
        self.row, self.head = nn.Linear(8, 8), nn.Linear(64, 10)

    def forward(self, images):
        return self.head(torch.cat([self.row(x).tanh() for x in images.unbind(1)], 1))


# Training.


def entropy(scores, y, **options):
    return F.cross_entropy(scores.flatten(0, -2), y.flatten(), **options)


def usual(loss, optimizer, step):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, data=digits, loss=entropy, update=usual, optimizer=None, steps=80, schedule=None):
    optimizer = optimizer or Adam(model.parameters(), 1e-2)
    scheduler = schedule and schedule(optimizer)
    for step in range(steps):
        x, y = data()
        update(loss(model(x), y), optimizer, step)
        if scheduler:
            scheduler.step()


def fit_with(make_optimizer, model=None, **options):
    model = model or Net()
    fit(model, optimizer=make_optimizer(model), **options)


def forecast(data=demand, loss=F.mse_loss, model=None, **options):
    fit(model or Net(1, 1), data, loss, **options)


add(
    "healthy",
    digits=lambda: fit(Net()),
    digits_mlp=lambda: fit(mlp()),
    digits_transformer=lambda: fit(transformer(batch_first=True)),
    digits_smoothed=lambda: fit(Net(), loss=functools.partial(entropy, label_smoothing=0.1)),
    digits_weighted=lambda: fit(Net(), loss=functools.partial(entropy, weight=torch.rand(10) + 1)),
    digits_one_by_one=lambda: fit(Net(), lambda: digits(1), steps=400),
    diabetes=lambda: fit(mlp(10, 1), diabetes, F.huber_loss, steps=150),
    letters=lambda: fit(writer(), text, steps=150),
    parity=lambda: fit(Net(outputs=1), parity, F.binary_cross_entropy_with_logits),
    forecast_by_hand=lambda: forecast(loss=lambda guess, y: (y - guess).pow(2).mean()),
    forecast_l1=lambda: forecast(loss=F.l1_loss),
)
add(
    "not_learning",
    shuffled_labels=lambda: fit(Net(), shuffled, steps=240),
    shuffled_mlp=lambda: fit(mlp(), shuffled, steps=240),
    noise_with_offset=lambda: forecast(lambda: (demand()[0], demand(offset=3)[1]), steps=240),
)


def no_step(loss, optimizer, step):
    optimizer.zero_grad()
    loss.backward()


def clear_before_step(loss, optimizer, step):
    loss.backward()
    optimizer.zero_grad()
    optimizer.step()


def by_hand(loss, optimizer, step):
    loss.backward()
    for weight in optimizer.param_groups[0]["params"]:
        weight.data -= 0.5 * weight.grad
        weight.grad.data.zero_()


def with_master_copies():
    model = Net()
    master = copy.deepcopy(model)

    def update(loss, optimizer, step):
        grads = torch.autograd.grad(loss, list(model.parameters()))
        for weight, grad in zip(master.parameters(), grads, strict=True):
            weight.grad = grad
        optimizer.step()
        model.load_state_dict(master.state_dict())

    fit(model, update=update, optimizer=Adam(master.parameters(), 1e-2))


def with_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)

    def update(loss, optimizer, step):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    fit(Net(), update=update)


def separate_head(is_optimised):
    rnn, head = nn.LSTM(8, 24, batch_first=True), nn.Linear(24, 10)
    optimizer = Adam([*rnn.parameters(), *(head.parameters() if is_optimised else ())], 1e-2)
    fit(lambda x: head(last(rnn(x)[0])), optimizer=optimizer)


def frozen_layer():
    model = Net(before=nn.Linear(8, 8).requires_grad_(False))
    fit(model)


add(
    "not_updated",
    no_step=lambda: fit(Net(), update=no_step),
    head_only=lambda: fit_with(lambda m: Adam(m.head.parameters(), 1e-2), writer(), data=text),
    head_left_out=lambda: separate_head(is_optimised=False),
    other_model=lambda: fit(mlp(), optimizer=Adam(mlp().parameters())),
    zero_rate=lambda: fit_with(lambda m: SGD(m.parameters(), 0)),
    cleared_too_soon=lambda: fit(Net(), update=clear_before_step),
)
add(
    "healthy",
    by_hand=lambda: fit(Net(), update=by_hand, steps=150),
    master_copies=with_master_copies,
    scaler=with_scaler,
    separate_head=lambda: separate_head(is_optimised=True),
    frozen_layer=frozen_layer,
)


def new_leaf(scores, y):
    return entropy(scores, y).detach().requires_grad_()


def zero_head():
    model = Net()
    nn.init.zeros_(model.head.weight)
    fit(model)


def two_tasks():
    model = nn.ModuleDict({"body": Net(outputs=16), "a": nn.Linear(16, 10), "b": nn.Linear(16, 10)})
    optimizer = Adam(model.parameters(), 1e-2)
    for step in range(80):
        x, y = digits()
        scores = [head(model.body(x)) for head in (model.a, model.b)]
        usual(entropy(scores[step % 2], y), optimizer, step)


add(
    "no_gradient",
    detached=lambda: fit(Net(read=lambda states: last(states).detach())),
    rounded=lambda: fit(Net(read=lambda states: (4 * last(states)).round())),
    step_function=lambda: fit(mlp(middle=Apply(lambda x: (x > 0).float()))),
    new_leaf=lambda: fit(Net(), loss=new_leaf),
)
add("healthy", zero_head=zero_head, two_tasks=two_tasks)


def never_clear(loss, optimizer, step):
    loss.backward()
    optimizer.step()


def clear_rarely(loss, optimizer, step):
    if step % 50 == 0:
        optimizer.zero_grad()
    never_clear(loss, optimizer, step)


def accumulate(loss, optimizer, step, parts=4, clears=True):
    (loss / parts).backward()
    if step % parts == parts - 1:
        optimizer.step()
        if clears:
            optimizer.zero_grad(set_to_none=False)


def two_optimizers(clears_both):
    model = Net()
    second = Adam(model.head.parameters(), 1e-2)

    def update(loss, optimizer, step):
        if clears_both:
            second.zero_grad()
        usual(loss, optimizer, step)
        second.step()

    fit(model, update=update, optimizer=Adam(model.rnn.parameters(), 1e-2))


def gan():
    generator, critic = Net(4, 8, read=lambda states: states), Net(outputs=1)
    optimizers = [Adam(each.parameters(), 1e-3, (0.5, 0.9)) for each in (critic, generator)]

    def loss(x, label):
        return F.binary_cross_entropy_with_logits(critic(x), torch.full((len(x), 1), label))

    for step in range(220):
        fake = generator(torch.randn(16, 8, 4))
        usual(loss(digits(16)[0], 1.0) + loss(fake.detach(), 0.0), optimizers[0], step)
        usual(loss(fake, 1.0), optimizers[1], step)


def policy():
    def loss(scores, y):
        choice = scores.softmax(1).multinomial(1)[:, 0]
        reward = (choice == y).float() - 0.1
        return (F.cross_entropy(scores, choice, reduction="none") * reward).mean()

    fit(Net(), loss=loss, steps=240)


add(
    "gradients_not_cleared",
    never_cleared=lambda: fit(Net(), update=never_clear),
    cleared_rarely=lambda: fit(mlp(), update=clear_rarely),
    accumulated_forever=lambda: fit(Net(), update=functools.partial(accumulate, clears=False)),
    one_of_two_cleared=lambda: two_optimizers(clears_both=False),
)
add(
    "healthy",
    accumulated=lambda: fit(Net(), update=accumulate, steps=200),
    two_optimizers=lambda: two_optimizers(clears_both=True),
)
add("unknown", gan=gan, policy=policy)


def warm_up(optimizer):
    return LambdaLR(optimizer, lambda step: (step + 1) / 100_000)


def fine_tune():
    model = Net()
    fit(model)
    fit(model, optimizer=Adam(model.parameters(), 1e-7), steps=150)


add(
    "learning_rate_low",
    tiny_adam=lambda: fit_with(
        lambda m: Adam(m.parameters(), 1e-6), writer(), data=text, steps=120
    ),
    tiny_sgd=lambda: fit_with(lambda m: SGD(m.parameters(), 1e-4), mlp(), steps=120),
    decayed_at_once=lambda: fit(Net(), schedule=lambda o: StepLR(o, 1, 0.1), steps=120),
)
add("unknown", warm_up=lambda: fit(Net(), schedule=warm_up, steps=120))
add("healthy", fine_tune=fine_tune)


def flat(data):
    x, y = data()
    return x, y.flatten()


def ranking(guess, y):
    return F.softplus(-(guess - guess.T) * (y - y.T).sign()).mean()


add(
    "loss_broadcast",
    mse_broadcast=lambda: forecast(lambda: flat(demand)),
    l1_broadcast=lambda: forecast(loss=lambda guess, y: F.l1_loss(guess.squeeze(), y)),
    broadcast_by_hand=lambda: fit(
        mlp(10, 1), lambda: flat(diabetes), lambda guess, y: ((guess - y) ** 2).mean()
    ),
)
add(
    "healthy",
    pairwise=lambda: forecast(loss=ranking),
    pairwise_squares=lambda: forecast(loss=lambda p, y: ((p - p.T) - (y - y.T)).pow(2).mean()),
)

add(
    "double_softmax",
    double_softmax=lambda: fit(Net(end=nn.Softmax(1))),
    softmax_per_letter=lambda: fit(nn.Sequential(writer(), nn.Softmax(-1)), text),
    double_sigmoid=lambda: fit(
        Net(outputs=1, end=nn.Sigmoid()), parity, F.binary_cross_entropy_with_logits
    ),
)
add(
    "healthy",
    log_probabilities=lambda: fit(Net(end=nn.LogSoftmax(1))),
    sigmoid_bce=lambda: fit(Net(outputs=1, end=nn.Sigmoid()), parity, F.binary_cross_entropy),
)


def masked():
    x, y = text(shift=0)
    is_hidden = torch.rand(x.shape) < 0.2
    return x.masked_fill(is_hidden, 0), y.masked_fill(~is_hidden, -100)


def one_hot_text():
    x, y = text(shift=0)
    return F.one_hot(x, LETTERS).float(), y


def each(states):
    return states


add(
    "targets_leak",
    unshifted=lambda: fit(writer(), lambda: text(shift=0)),
    unshifted_one_hot=lambda: fit(Net(LETTERS, LETTERS, each), one_hot_text),
    unshifted_series=lambda: forecast(
        lambda: demand(0, every_timestep=True), model=Net(1, 1, each)
    ),
    target_in_window=lambda: forecast(lambda: demand(ahead=0)),
)
add(
    "healthy",
    masked_letters=lambda: fit(writer(), masked, steps=300),
    letter_autoencoder=lambda: fit(
        Autoencoder(nn.Embedding(LETTERS, 12), LETTERS), lambda: text(0, 5), steps=150
    ),
    series_autoencoder=lambda: forecast(
        lambda: demand(0, every_timestep=True), model=Autoencoder(nn.Linear(1, 12), 1)
    ),
)

add(
    "targets_unscaled",
    targets_in_hundreds=lambda: forecast(lambda: demand(scale=80, offset=300)),
    wide_targets=lambda: forecast(lambda: demand(scale=5000), F.l1_loss),
    raw_diabetes=lambda: fit_with(
        lambda m: Adam(m.parameters(), 1e-3),
        mlp(10, 1, nn.Tanh()),
        data=lambda: diabetes(raw=True),
        loss=F.mse_loss,
    ),
)
add(
    "healthy",
    targets_near_ten=lambda: forecast(lambda: demand(scale=3, offset=8), steps=250),
    raw_diabetes_relu=lambda: fit(mlp(10, 1), lambda: diabetes(raw=True), F.mse_loss, steps=500),
)


def time_first(before, read=lambda states: states[-1]):
    return Net(before=Apply(before), read=read, batch_first=False)


def transposed(x):
    return x.transpose(0, 1)


add(
    "samples_mixed",
    input_viewed=lambda: fit(time_first(lambda x: x.view(8, -1, 8))),
    output_viewed=lambda: fit(time_first(transposed, lambda s: s.reshape(32, 8, -1)[:, -1])),
    attention_over_samples=lambda: fit(Net(read=Attention(axis=0))),
    log_softmax_over_samples=lambda: fit(Net(end=nn.LogSoftmax(0)), loss=F.nll_loss),
    transformer_time_first=lambda: fit(transformer(batch_first=False)),
)
add(
    "healthy",
    transposed=lambda: fit(time_first(transposed)),
    attention=lambda: fit(Net(read=Attention(axis=1))),
    batch_norm=lambda: fit(Net(read=nn.Sequential(Attention(axis=1), nn.BatchNorm1d(24)))),
)

add(
    "state_not_passed",
    cut_by_data=lambda: fit(ByHand(lambda h: h.data.clone())),
    cut_by_detach=lambda: fit(ByHand(torch.Tensor.detach, joined=False)),
)
add("healthy", loop_by_hand=lambda: fit(ByHand(torch.clone)), row_by_row=lambda: fit(RowByRow()))


def on_ranks(choose, update=usual):
    """`choose` is given the DDP wrapper, and returns what to call."""
    wrapper = DistributedDataParallel(Net())
    torch.manual_seed(torch.initial_seed() + 1 + dist.get_rank())
    fit(choose(wrapper), update=update)


def local_sgd(loss, optimizer, step, period=7):
    usual(loss, optimizer, step)
    for weight in optimizer.param_groups[0]["params"] if step % period == 0 else ():
        dist.all_reduce(weight.data.div_(dist.get_world_size()))


def never_synced():
    def choose(wrapper):
        wrapper.require_backward_grad_sync = False  # as inside no_sync()
        return wrapper

    on_ranks(choose)


add("ranks_diverge", 2, ddp_bypassed=lambda: on_ranks(lambda ddp: ddp.module), no_sync=never_synced)
add(
    "healthy",
    2,
    ddp=lambda: on_ranks(lambda ddp: ddp),
    local_sgd=lambda: on_ranks(lambda ddp: ddp.module, local_sgd),
    local_sgd_10=lambda: on_ranks(lambda ddp: ddp.module, functools.partial(local_sgd, period=10)),
)
