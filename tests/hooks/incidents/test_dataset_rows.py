"""A NaN names its dataset index where that is certain, and never a wrong one."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from sidecar.hooks import watch
from sidecar.readers import open_run
from tests.hooks.oracle import no_waiting

ROWS, BAD, BATCH = 96, 57, 6


class Net(nn.Module):
    def __init__(self, batch_first=True, before=None):
        super().__init__()
        self.before = before or nn.Identity()
        self.rnn, self.head = nn.GRU(2, 4, batch_first=batch_first), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.rnn(self.before(x))[1][0])[:, 0]


class Scales(nn.Module):
    def forward(self, x):
        return x / x.std((1, 2), keepdim=True)


class ScalesTogether(nn.Module):
    def forward(self, x):
        return x / x.std((1, 2)).prod()


class Sorts(Scales):
    def forward(self, x):
        return super().forward(x[x[:, 0, 0].argsort()])


def dataset(fault):
    """Each sample's third tensor is its index."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(ROWS, 5, 2, generator=generator), torch.randn(ROWS, generator=generator)
    if fault == "input":
        x[BAD, 3, 1] = torch.nan
    elif fault == "flat":
        x[BAD] = 0
    else:
        y[BAD] = {"target": torch.nan, "spike": 1e5}[fault]
    return TensorDataset(x, y, torch.arange(ROWS))


def padding(samples):
    x, y, rows = zip(*samples, strict=True)
    return pad_sequence(x, batch_first=True), torch.stack(y), torch.stack(rows)


def sorting(samples):
    samples.sort(key=lambda sample: -sample[2])
    return padding(samples)


def prefetched(loader):
    waiting = None
    for batch in loader:
        if waiting is not None:
            yield waiting
        waiting = batch
    yield waiting


def flipped(x, y, rows):
    return x.flip(0), y.flip(0), rows.flip(0)


def flipped_in_place(x, y, rows):
    return [each.copy_(each.flip(0)) for each in (x, y, rows)]


def train(model, fault, edit=lambda *batch: batch, wrap=iter, device="cpu", skips=False, **options):
    """Returns the dataset indices of each step's samples, as the model got them."""
    torch.manual_seed(1)
    data, seen = dataset(fault), []
    if options.pop("is_sharded", False):
        options["sampler"] = DistributedSampler(data, 1, 0)
    options = {"shuffle": "sampler" not in options} | options
    for batch in wrap(DataLoader(data, BATCH, **options)):
        x, y, rows = edit(*batch)
        x, y = (each.to(device, non_blocking=True) for each in (x, y))
        loss = (model(x) - y).square().mean()
        if not (skips and loss.isnan()):
            seen.append(rows.tolist())
            model.zero_grad()
            loss.backward()
    return seen


CERTAIN = {
    "input": (Net, "input", {}),
    "target": (Net, "target", {}),
    "inside": (lambda: Net(before=Scales()), "flat", {}),
    "skipped": (lambda: Net(before=Scales()), "flat", {"skips": True}),
    "workers": (Net, "target", {"num_workers": 2}),
    "sharded": (Net, "target", {"is_sharded": True}),
    "spike": (Net, "spike", {"sampler": [*range(58, ROWS), *range(58)]}),
    "padded": (Net, "target", {"collate_fn": padding}),
    "prefetched": (Net, "target", {"wrap": prefetched}),
    "sliced": (Net, "target", {"edit": lambda x, y, rows: (x[:, 1:], y, rows)}),
    "cast": (
        lambda: Net().double(),
        "target",
        {"edit": lambda x, y, rows: (x.double()[:, 1:], y, rows)},
    ),
    "time first": (
        lambda: Net(batch_first=False),
        "input",
        {"edit": lambda x, y, rows: (x.transpose(0, 1).contiguous(), y, rows)},
    ),
}
UNCERTAIN = {
    "sorting collate": (Net, "target", {"collate_fn": sorting}),
    "flipped": (Net, "input", {"edit": flipped}),
    "flipped in place": (Net, "target", {"edit": flipped_in_place}),
    "filtered": (
        Net,
        "input",
        {
            "edit": lambda x, y, rows: [
                t[rows % 2 == 1] if (rows % 2).any() else t for t in (x, y, rows)
            ]
        },
    ),
    "mixed": (Net, "input", {"edit": lambda x, y, rows: (x + x.roll(1, 0), y, rows)}),
    "sorting model": (lambda: Net(before=Sorts()), "flat", {}),
    "all samples": (lambda: Net(before=ScalesTogether()), "flat", {}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One run of all cases, and what each model saw."""
    out, seen = tmp_path_factory.mktemp("rows"), {}
    with ExitStack() as handles:
        for name, (make, fault, options) in (CERTAIN | UNCERTAIN).items():
            model = make()
            handles.enter_context(watch(model, out=out, name=name, every=4, health=False))
            seen[name] = train(model, fault, **options)
    return open_run(out), seen


def incident_of(run, name):
    diagnosis = run.diagnose(model=name)
    found = diagnosis.first_nonfinite or diagnosis.spikes[0]
    return found, next(x.text for x in diagnosis.findings if x.code in ("nonfinite", "spike"))


@pytest.mark.parametrize("name", CERTAIN)
def test_the_row_is_named(trained, name):
    run, seen = trained
    found, text = incident_of(run, name)
    assert found.dataset_index == BAD and f"dataset index {BAD}" in text
    batches = run.batches(model=name).sort_values(["step", "sample"])
    assert set(batches.step) == set(run.steps(model=name).step)
    for step, rows in batches.groupby("step"):
        if name != "skipped" or step != found.step:
            assert rows.dataset_index.tolist() == seen[name][step]


@pytest.mark.parametrize("name", UNCERTAIN)
def test_where_the_order_is_not_certain_only_the_batch_is_named(trained, name):
    run, seen = trained
    found, _ = incident_of(run, name)
    assert found.dataset_index is None and BAD in found.dataset_indices
    assert len(found.dataset_indices) == BATCH
    for step, rows in run.batches(model=name).groupby("step"):
        assert name != "sorting model" and rows.dataset_index.tolist() == seen[name][step]


def test_the_loader_yields_what_it_did(trained):
    for name in ("input", "workers", "sorting collate"):
        make, fault, options = (CERTAIN | UNCERTAIN)[name]
        assert train(make(), fault, **options) == trained[1][name]


@pytest.mark.cuda
def test_a_batch_that_is_copied_to_the_device_is_recognised_with_no_wait(tmp_path):
    model, device = Net().cuda(), torch.device("cuda")
    with watch(model, out=tmp_path, every=4), no_waiting(device):
        seen = train(model, "target", wrap=prefetched, device=device)
    run = open_run(tmp_path)
    assert run.diagnose().first_nonfinite.dataset_index == BAD
    assert run.batches(steps=4).dataset_index.tolist() == seen[4]


def by_first_value(x):
    return x[:, 0, 0].nan_to_num().argsort()


def test_a_script_that_sorts_between_two_modules_gets_no_row(tmp_path):
    model = Net(before=nn.Linear(2, 2))
    with watch(model, out=tmp_path):
        for x, y, _ in DataLoader(dataset("target"), BATCH):
            order = by_first_value(x)
            output = model.head(model.rnn(model.before(x)[order])[1][0])[:, 0]
            model.zero_grad()
            (output - y[order]).square().mean().backward()
    run = open_run(tmp_path)
    found = run.diagnose().first_nonfinite
    assert found.dataset_index is None and BAD in found.dataset_indices
    assert run.batches().empty
