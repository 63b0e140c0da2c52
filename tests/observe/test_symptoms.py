"""Real DataLoaders, collections and gradients, with a mistake and without."""

import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from ddpjobs.cluster.env import RECORD_PIPE
from ddpjobs.observe.record_pipe import RecordReceiver
from ddpjobs.observe.steps.shuffles import will_shuffle
from ddpjobs.observe.torch import local_gradients, slowdowns
from ddpjobs.rank.profiling import draws
from ddpjobs.store.schema import CHECKSUMS, SYMPTOMS


class Noisy(Dataset):
    def __init__(self, draw=lambda self, index: 0.0, generator=None):
        self.draw, self.generator = draw, generator

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.tensor([index + float(self.draw(self, index))])


class Stream(IterableDataset):
    def __init__(self, splits, value=float):
        self.splits, self.value = splits, value

    def __iter__(self):
        worker = get_worker_info()
        return (torch.tensor([self.value(n)]) for n in range(48)[worker.id * self.splits :: 1 + self.splits])


class ShuffledStream(IterableDataset):
    def __init__(self, seeds):
        self.seeds = seeds

    def __iter__(self):
        samples = list(torch.arange(48.0)[:, None])
        random.Random(next(self.seeds)).shuffle(samples)
        return iter(samples)


class OptionallyShuffledStream(ShuffledStream):
    def __iter__(self):
        samples = list(torch.arange(48.0)[:, None])
        if self.seeds is not None:
            random.Random(next(self.seeds)).shuffle(samples)
        return iter(samples)


class FewFiles(IterableDataset):
    """Its shuffle happens to leave the first file in place."""

    def __init__(self, generator):
        self.generator, self.epoch = generator, 0

    def __iter__(self):
        first, *others = torch.arange(48.0).reshape(3, 16, 1)
        self.generator(self.epoch).shuffle(others)
        yield from torch.cat([first, *others])


def counting_epochs(stream, **options):
    return epochs(stream, lambda epoch: setattr(stream, "epoch", epoch), **options)


class Guarded:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def by_split(self):
        if self.config.split in ("train", "all") and not self.options["ordered"]:
            yield from self.shuffled()

    def shuffled(self):
        return np.random.permutation(4) if self.size > 1 else range(4)

    def leaves_early(self):
        if not self.size:
            return range(4)
        return torch.randperm(4)

    def in_both_branches(self):
        return torch.randperm(4) if get_worker_info() else np.random.permutation(4)

    def in_a_worker(self):
        if get_worker_info():
            yield from torch.randperm(4)

    def by_property(self):
        return torch.randperm(4) if self.computed else range(4)

    @property
    def computed(self):
        pytest.exit("The user's code must not run.")


@pytest.mark.parametrize(
    ("method", "changed", "expected"),
    [
        ("by_split", {}, True),
        ("by_split", {"config": Guarded(split="test")}, False),
        ("by_split", {"options": {"ordered": True}}, False),
        ("by_split", {"size": 1}, False),
        ("by_split", {"size": torch.tensor(4)}, False),
        ("leaves_early", {}, True),
        ("leaves_early", {"size": 0}, False),
        ("in_both_branches", {}, True),
        ("in_a_worker", {}, False),
        ("by_property", {}, False),
    ],
)
def test_a_shuffle_inside_an_if_counts_if_the_attributes_show_that_it_runs(method, changed, expected):
    source = Guarded(**{"config": Guarded(split="train"), "options": {"ordered": False}, "size": 4} | changed)
    assert will_shuffle(source, method) == expected


def epochs(dataset, before_epoch=lambda epoch: None, **options):
    loader = DataLoader(dataset, 8, **options)
    for epoch in range(3):
        before_epoch(epoch)
        yield from loader


def sharded(*, tells_epoch=False, shuffle=True, dataset=None, also=lambda: None):
    sampler = DistributedSampler(dataset := dataset or Noisy(), 1, 0, shuffle)
    return epochs(dataset, lambda epoch: (sampler.set_epoch(epoch * tells_epoch), also()), sampler=sampler)


def own(generator):
    return Noisy(lambda self, _: self.generator.random(), generator)


def reseed_own(_):
    get_worker_info().dataset.generator.seed(get_worker_info().seed)


def by_index(_, index):
    np.random.seed(index)
    return np.random.rand()


NUMPY = Noisy(lambda *_: np.random.rand())
WORKERS, EPOCHS = "same draws in workers", "same draws in epochs"
CASES = {
    "no set_epoch": (sharded, {"same order"}),
    "set_epoch": (lambda: sharded(tells_epoch=True), set()),
    "no shuffle": (lambda: sharded(shuffle=False), set()),
    "seeded each epoch": (lambda: epochs(Noisy(), lambda _: torch.manual_seed(0), shuffle=True), {"same order"}),
    "draws seeded each epoch": (
        lambda: sharded(tells_epoch=True, dataset=NUMPY, also=lambda: np.random.seed(0)),
        {EPOCHS},
    ),
    "cycle": (lambda: itertools.islice(itertools.cycle(DataLoader(Noisy(), 8, shuffle=True)), 18), {"cached epoch"}),
    "whole stream": (lambda: epochs(Stream(False), num_workers=2), {"same samples in workers"}),
    "split stream": (lambda: epochs(Stream(True), num_workers=2), set()),
    "constant stream": (lambda: epochs(Stream(True, lambda _: 1.0), num_workers=2), set()),
    "stream with one seed": (lambda: epochs(ShuffledStream(itertools.repeat(7))), {"same order"}),
    "stream with new seeds": (lambda: epochs(ShuffledStream(itertools.count())), set()),
    "stream told not to shuffle": (lambda: epochs(OptionallyShuffledStream(None)), set()),
    "stream told to shuffle": (lambda: epochs(OptionallyShuffledStream(itertools.repeat(7))), {"same order"}),
    "few files, drawn anew": (lambda: epochs(FewFiles(lambda _: np.random)), set()),
    "few files, seeded by the epoch": (lambda: counting_epochs(FewFiles(random.Random)), set()),
    "workers that never learn the epoch": (
        lambda: counting_epochs(FewFiles(random.Random), num_workers=1, persistent_workers=True),
        {"same order"},
    ),
    "copied generator": (lambda: epochs(own(np.random.default_rng(0)), num_workers=2), {WORKERS, EPOCHS}),
    "generator without workers": (lambda: epochs(own(random.Random(0))), {"own generator"}),
    "reseeded generator": (lambda: epochs(own(random.Random(0)), num_workers=2, worker_init_fn=reseed_own), set()),
    "seed by worker": (lambda: epochs(NUMPY, num_workers=2, worker_init_fn=np.random.seed), {EPOCHS}),
    "torch's seeds": (lambda: epochs(NUMPY, num_workers=2), set()),
    "seed by index": (lambda: epochs(Noisy(by_index)), set()),
}


@pytest.mark.parametrize("case", CASES)
def test_repeats_are_told_from_their_fixes(watched, monkeypatch, request, case):
    batches, expected = CASES[case]
    repeats = watched.timeline.steps.repeats
    receiver = RecordReceiver(lambda _, row: repeats.take_draws(row[3], row[5], row[4]))
    monkeypatch.setenv(RECORD_PIPE, receiver.address)
    monkeypatch.setattr(draws, "FIRST_SECONDS", 10)
    request.addfinalizer(draws.DrawWatcher().undo)
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), lr=0)
    for batch in batches():
        model(batch).sum().backward()
        optimizer.step()
        watched.so_far(SYMPTOMS)
        receiver.collect(wait=False, last=False)
        repeats.collect(wait=False, last=False)
    assert set(watched.at_the_end(SYMPTOMS)["name"]) == expected


def test_the_step_in_which_the_ranks_own_gradient_became_nan_is_recorded(watched, group, monkeypatch):
    monkeypatch.setattr(local_gradients, "MIN_STEP_SECONDS", 0)
    optimizer = torch.optim.SGD((model := DistributedDataParallel(nn.Linear(2, 2))).parameters(), lr=0.01)
    for step, part in itertools.product(range(39), range(2)):
        (model(torch.ones(1, 2)).square() * ((step, part) != (33, 0))).sqrt().sum().backward()
        if part:
            optimizer.step()
    assert watched.at_the_end(CHECKSUMS).query("name == 'nan gradients'")["step"].min() == 33


def test_no_finite_gradient_outlives_its_step_in_host_memory(watched, group, monkeypatch):
    monkeypatch.setattr(local_gradients, "MIN_STEP_SECONDS", 0)
    optimizer = torch.optim.SGD((model := DistributedDataParallel(nn.Linear(2, 2))).parameters(), lr=0.01)
    storages = []
    model.module.weight.register_hook(lambda gradient: storages.append(StorageWeakRef(gradient.untyped_storage())))
    for _ in range(39):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [storage.expired() for storage in storages] == [True] * 39


@pytest.mark.parametrize(
    ("dtype", "eps", "expected"), [(torch.half, 1e-8, ["zero eps"]), (torch.half, 1e-4, []), (torch.bfloat16, 1e-8, [])]
)
def test_an_eps_that_is_zero_in_the_weights_type_is_recorded_once(watched, dtype, eps, expected):
    optimizer = torch.optim.Adam((model := nn.Linear(2, 2, dtype=dtype)).parameters(), eps=eps)
    for _ in range(3):
        model(torch.zeros(1, 2, dtype=dtype)).sum().backward()
        optimizer.step()
    assert watched.at_the_end(SYMPTOMS)["name"].tolist() == expected
    assert model.weight.isnan().any() == bool(expected)


def test_collections_are_timed_and_those_that_the_script_asks_for_are_marked(monkeypatch, request):
    rows = []
    monkeypatch.setattr(slowdowns, "MIN_PAUSE_SECONDS", 0)
    gc.collect(0)
    gc.callbacks.append((pauses := slowdowns.GcPauses(lambda _, row: rows.append(row))).callback)
    request.addfinalizer(gc.callbacks.pop)
    gc.collect(0)
    assert [[] for _ in range(2 * gc.get_threshold()[0])]
    pauses.collect(wait=False, last=True)
    assert [row[-1] for row in rows[:2]] == ["gc.collect", ""]


@pytest.mark.parametrize(("steps_on", "share"), [(range(30), 0.1), (range(30, 300), 0.9), (range(7, 300, 8), 0.125)])
def test_a_debugging_switch_counts_for_its_share_of_the_whole_run(steps_on, share):
    rows, done = [], []
    switches = slowdowns.DebugSwitches(lambda _, row: rows.append(row), done.__len__)
    for step in range(300):
        done.append(step)
        with torch.autograd.set_detect_anomaly(step in steps_on):
            switches.collect(wait=False, last=step == 299)
    count, total = next(row[3:5] for row in reversed(rows) if row[5] == "detect_anomaly")
    assert count / total == pytest.approx(share, abs=0.03)
