"""Real training in this process, on a clock that moves only where a delay is planted."""

import contextlib
import io
import itertools
import pickle
import random
import threading

import cloudpickle
import msgspec
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ddpjobs.observe.steps import events
from ddpjobs.observe.steps.checksums import EpochChecksum, next_due
from ddpjobs.observe.steps.like_steps import Marks
from ddpjobs.observe.steps.step_rows import StepRows
from ddpjobs.store.schema import CHECKSUMS, EVENTS, METRICS, NETWORK, PHASES, SPANS, STEPS

DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = 1, 10, 100, 1000, 10_000
NAMES = [phase.name for phase in PHASES]
ONE_STEP = [DATA, FORWARD, BACKWARD, 0, OPTIMIZER, OTHER]


@pytest.fixture
def parts(watched, clock):
    class Parts:
        @staticmethod
        def model():
            model = nn.Linear(2, 2)
            model.register_forward_pre_hook(lambda *_: clock.spend(FORWARD))
            model.bias.register_hook(lambda _: clock.spend(BACKWARD))
            return model

        @staticmethod
        def optimizer(model):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            optimizer.register_step_pre_hook(lambda *_: clock.spend(OPTIMIZER))
            return optimizer

        @staticmethod
        def loader(samples, batch_size=4):
            def collate(rows):
                clock.spend(DATA)
                return torch.stack(rows)

            return DataLoader(torch.ones(samples, 2), batch_size, collate_fn=collate)

    return Parts


def phases(steps):
    return steps[NAMES].values.tolist()


def one_ahead(loader):
    """As Accelerate and Lightning fetch."""
    batches = iter(loader)
    batch = next(batches)
    for following in batches:
        yield batch
        batch = following
    yield batch


def test_each_phase_of_a_plain_loop_gets_its_own_time(watched, parts, clock):
    model, loader = parts.model(), parts.loader(10)
    next(iter(loader))  # A look at the data is no part of the first step.
    optimizer = parts.optimizer(model)
    for _ in range(2):
        for batch in loader:
            nn.MSELoss()(model(batch), batch).backward()
            optimizer.step()
            clock.spend(OTHER)
    clock.spend(5)  # Nor is what follows the loops part of the last.
    torch.save({}, "final.pt")
    steps = watched.at_the_end(STEPS)
    assert phases(steps) == [ONE_STEP] * 6
    assert steps[["step", "epoch", "samples"]].values.T.tolist() == [[*range(6)], [0, 0, 0, 1, 1, 1], [4, 4, 2] * 2]
    assert steps["start"].tolist() == [1001 + step * sum(ONE_STEP) for step in range(6)]
    assert watched.so_far(SPANS).empty


@pytest.mark.parametrize("fetch", [iter, one_ahead])
@pytest.mark.parametrize("no_sync", [True, False])
def test_an_accumulation_window_is_one_step(watched, parts, group, fetch, no_sync):
    model = DistributedDataParallel(parts.model())
    optimizer = parts.optimizer(model)
    for number, batch in enumerate(fetch(parts.loader(26))):
        is_due = number % 3 == 2 or number == 6
        with model.no_sync() if no_sync and not is_due else contextlib.nullcontext():
            model(batch).sum().backward()
        if is_due:
            optimizer.step()
    steps = watched.at_the_end(STEPS)
    assert steps[["samples", "forward", "backward"]].values.tolist() == [[12, 30, 300], [12, 30, 300], [2, 10, 100]]
    assert watched.so_far(NETWORK)[["step", "value"]].values.tolist() == ([[0, 24]] if no_sync else [[0, 72], [2, 24]])


@pytest.mark.parametrize("has_loader", [True, False])
def test_both_halves_of_a_gan_are_one_step(watched, parts, clock, has_loader):
    maker, judge = parts.model(), parts.model()
    optimizers = parts.optimizer(judge), parts.optimizer(maker)
    for batch in parts.loader(12) if has_loader else torch.ones(3, 4, 2):
        with torch.no_grad():
            fake = maker(batch)
        judge(batch + fake).sum().backward()
        optimizers[0].step()
        judge(maker(batch)).sum().backward()
        optimizers[1].step()
    steps = watched.at_the_end(STEPS)
    assert phases(steps) == [[DATA * has_loader, 4 * FORWARD, 3 * BACKWARD, 0, 2 * OPTIMIZER, 0]] * 3
    assert steps["samples"].tolist() == [4] * 3


def test_a_step_that_amp_skips_is_still_a_step(watched, parts):
    model, scaler = parts.model(), torch.GradScaler("cpu")
    optimizer = parts.optimizer(model)
    for number, batch in enumerate(parts.loader(16)):
        optimizer.zero_grad()
        scaler.scale(model(batch).sum() * (torch.inf if number in (0, 2) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert watched.at_the_end(STEPS)[["forward", "optimizer"]].values.tolist() == [[10, 0], [10, OPTIMIZER]] * 2


def test_passes_inside_an_optimizers_step_keep_their_phases(watched, parts):
    model = parts.model()
    optimizer = parts.optimizer(model)
    for batch in parts.loader(8):
        optimizer.step(lambda batch=batch: model(batch).sum().backward())
    assert phases(watched.at_the_end(STEPS)) == [[DATA, FORWARD, BACKWARD, 0, OPTIMIZER, 0]] * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_is_part_of_the_backward_pass(watched, parts, group, reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, batch):
            return checkpoint(lambda batch: self[0](batch).square(), batch.requires_grad_(), use_reentrant=reentrant)

    model = DistributedDataParallel(Checkpointed(parts.model()))
    optimizer = parts.optimizer(model)
    for batch in parts.loader(8):
        model(batch).sum().backward()
        optimizer.step()
    assert phases(watched.at_the_end(STEPS)) == [[DATA, FORWARD, FORWARD + BACKWARD, 0, OPTIMIZER, 0]] * 2


def test_a_script_without_an_optimizer_has_a_step_for_each_backward_pass(watched, parts):
    model = parts.model()
    for batch in parts.loader(8):
        model(batch).sum().backward()
    assert phases(watched.at_the_end(STEPS)) == [[DATA, FORWARD, BACKWARD, 0, 0, 0]] * 2


def test_a_batch_that_is_fetched_before_the_backward_pass_ends_no_step(watched, parts):
    model, batches = parts.model(), iter(parts.loader(16))
    optimizer, batch = parts.optimizer(model), next(batches)
    for _ in range(3):
        loss, batch = model(batch).sum(), next(batches)
        loss.backward()
        optimizer.step()
    assert watched.at_the_end(STEPS)[["samples", "forward", "backward"]].values.tolist() == [[4, 10, 100]] * 3


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_teacher_is_part_of_training(watched, parts, has_loader):
    student, teacher = parts.model(), parts.model().eval()
    optimizer = parts.optimizer(student)
    for batch in parts.loader(8) if has_loader else torch.ones(2, 4, 2):
        with torch.no_grad():
            target = teacher(batch)
        (student(batch) - target).sum().backward()
        optimizer.step()
    assert watched.at_the_end(STEPS)["forward"].tolist() == [2 * FORWARD] * 2
    assert watched.so_far(SPANS).empty


@pytest.mark.parametrize("fetch", [iter, one_ahead, None])
def test_evaluations_and_saves_are_no_part_of_a_step(watched, parts, clock, fetch):
    class Slow:
        def __reduce__(self):
            clock.spend(7)
            return int, ()

    model = parts.model()
    optimizer = parts.optimizer(model)
    for number, batch in enumerate(parts.loader(16) if fetch else torch.ones(4, 4, 2)):
        model.train()(batch).sum().backward()
        optimizer.step()
        pickle.dumps(batch)
        if number == 0:
            torch.save(Slow(), "early.pt")
        if number % 2:
            with torch.no_grad():
                for held_out in fetch(parts.loader(9, 3)) if fetch else torch.ones(3, 3, 2):
                    model.eval()(held_out)
            torch.save(Slow(), io.BytesIO())
    steps, data = watched.at_the_end(STEPS), DATA * bool(fetch)
    assert phases(steps) == [[data, FORWARD, BACKWARD, 0, OPTIMIZER, 0]] * 4
    assert steps["samples"].tolist() == [4] * 4
    spans = watched.so_far(SPANS)[["name", "step", "seconds"]].values.tolist()
    assert spans == [["evaluate", step, 3 * (data + FORWARD)] for step in (2, 4)]
    saves = watched.so_far(EVENTS)[["step", "seconds", "detail"]].values.tolist()
    assert saves == [[1, 7, "early.pt"], [2, 7, ""], [4, 7, ""]]


@pytest.mark.parametrize("has_loader", [True, False])
@pytest.mark.parametrize("goes_round", [True, False])
def test_an_evaluation_between_a_batch_and_its_step_feeds_no_training(watched, parts, has_loader, goes_round):
    model = parts.model()
    optimizer, endless = parts.optimizer(model), iter(parts.loader(99, 3))
    for number, batch in enumerate(parts.loader(24) if has_loader else torch.ones(6, 4, 2)):
        if number % 2 == goes_round:
            with torch.no_grad():
                for held_out in itertools.islice(endless, 3) if goes_round else parts.loader(9, 3):
                    model.eval()(held_out)
        model.train()(batch).sum().backward()
        optimizer.step()
    steps = watched.at_the_end(STEPS)
    assert steps[["epoch", "samples", "forward"]].values.tolist() == [[has_loader - 1, 4, FORWARD]] * 6
    assert len(watched.so_far(SPANS)) == 3
    assert watched.so_far(CHECKSUMS).query("name == 'indices'")["count"].tolist() == [24] * has_loader


@pytest.mark.parametrize("fetch", [iter, one_ahead])
def test_epochs_are_counted_when_an_evaluation_without_a_loader_ends_each(watched, parts, fetch):
    model, loader = parts.model(), parts.loader(8)
    optimizer = parts.optimizer(model)
    for _ in range(3):
        for batch in fetch(loader):
            model.train()(batch).sum().backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(torch.ones(3, 2))
    assert watched.at_the_end(STEPS)["epoch"].tolist() == [0, 0, 1, 1, 2, 2]


def test_batches_that_are_only_looked_at_skipped_or_passed_on_are_no_samples(watched, parts):
    class Wrapping(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from parts.loader(40)

    model, loader = parts.model(), DataLoader(Wrapping(), batch_size=None)
    optimizer = parts.optimizer(model)
    next(iter(loader))
    for batch in itertools.islice(loader, 7, None):
        model(batch).sum().backward()
        optimizer.step()
    assert watched.at_the_end(STEPS)[["samples", "data"]].values.tolist() == [[4, 8], [4, 1], [4, 1]]


def test_steps_go_on_after_an_optimizer_has_raised(watched, parts):
    model = parts.model()
    with pytest.raises(ZeroDivisionError):
        parts.optimizer(model).step(lambda: 1 / 0)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in parts.loader(12):
        model(batch).sum().backward()
        optimizer.step()
    assert watched.at_the_end(STEPS)["samples"].tolist() == [4] * 3


def test_what_could_be_pickled_and_saved_still_can(watched):
    assert cloudpickle.loads(cloudpickle.dumps(nn.Tanh().__call__))(torch.zeros(1)) == 0
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    with open("open.pt", "wb") as file:
        torch.save(obj={}, f=file)
    assert watched.at_the_end(EVENTS)["detail"].tolist() == ["open.pt"]


def test_other_threads_and_caught_errors_leave_the_phases_right(watched, parts):
    model = parts.model()
    optimizer = parts.optimizer(model)
    for batch in parts.loader(8):
        with pytest.raises(RuntimeError):
            nn.Linear(3, 3)(batch)
        (thread := threading.Thread(target=lambda: [model(batch) for batch in parts.loader(4)])).start()
        thread.join()
        model(batch).sum().backward()
        optimizer.step()
    assert phases(watched.at_the_end(STEPS)) == [[DATA, FORWARD, BACKWARD, 0, OPTIMIZER, DATA + FORWARD]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("whole_step", [False, True])
def test_compiled_training_has_its_steps(watched, parts, group, whole_step):
    model = torch.compile(DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(batch):
        model(batch).sum().backward()
        optimizer.step()

    for batch in parts.loader(12):
        (torch.compile(train, backend="aot_eager") if whole_step else train)(batch)
    torch.compiler.reset()
    assert watched.at_the_end(STEPS)[["samples", "data"]].values.tolist() == [[4, DATA]] * 3
    assert watched.so_far(NETWORK)["value"].tolist() == [24]


def test_checksums_tell_the_same_samples_in_another_order_from_other_samples(watched):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    points = torch.arange(20.0).reshape(20, 1)
    ways = [(points, range(20)), (points, range(19, -1, -1)), (points + 1, range(20)), (points, range(0, 20, 2))]
    for dataset, order in ways:
        for batch in DataLoader(dataset, 5, sampler=order):
            model(batch).sum().backward()
            optimizer.step()
    sums = watched.at_the_end(CHECKSUMS).set_index(["name", "source"])

    def like_the_first(name):
        return (sums["value"][name] == sums["value"][name][0]).tolist()

    assert like_the_first("indices") == [True, True, True, False]
    assert like_the_first("first samples") == [True, True, False, False]
    assert like_the_first("first batch") == [True, False, False, False]
    assert sums.loc["indices", ["count", "total"]].values.tolist() == [[20, 20]] * 3 + [[10, 20]]
    assert sums["value"]["weights"].is_unique


@given(st.integers(0, 10**7), st.integers(0, 10**7))
def test_ranks_that_have_missed_some_checksums_still_agree_on_the_next(mine, yours):
    assert mine < next_due(mine) <= mine + 256
    assert mine < next_due(mine, 1e-3) == next_due(next_due(mine, 1e-3) - 1) <= mine + 1024
    assert next_due(yours) == next_due(mine) or not mine <= yours < next_due(mine)


NOTES = [
    *[("ask", source) for source in (None, EpochChecksum(0, EpochChecksum, 1), EpochChecksum(1, EpochChecksum, 1))],
    *[("call", kind, 2) for kind in range(4)],
    *[("ran_out",), ("optimize",), ("update", 1), ("update", 2), ("join",), ("shadow",), None],
    *[("backward", 1, 8, None), ("logged", False, [("loss", 1.0)])],
]


@given(st.lists(st.tuples(st.integers(0, events.SYNC), st.integers(0, 9), st.sampled_from(NOTES)), max_size=80))
def test_whatever_a_script_does_no_second_is_counted_twice(history):
    rows, now = [], 0
    steps = StepRows(lambda table, row: rows.append((table, row)))
    for phase, seconds, note in history:
        steps.feed(phase, now := now + seconds, note)
    steps.finish()
    assert sum(table is METRICS for table, _ in rows) == sum(note is NOTES[-1] for *_, note in history)
    taken = [row for table, row in rows if table is STEPS]
    assert [row[0] for row in taken] == list(range(len(taken)))
    assert all(row[3] == sum(row[5:]) and min(row[5:]) >= 0 for row in taken)
    assert sum(row[3] for row in taken) + sum(row[4] for table, row in rows if table is SPANS) <= now


def marks_of_a_loop(draw):
    """Loops of every kind, with something odd now and then. A note's values follow it in a list."""
    sources = [EpochChecksum(number, EpochChecksum, 99) for number in range(2)]
    fetch = [[("ask", one), ("got", one, 2, [lambda: [draw.randrange(99), 1]])] for one in sources]
    train = [("call", events.TRAINING, 2), None], [("backward", 1, 8, [lambda: (draw.random(), 2, None)]), None, None]
    update, end = [("optimize",), ("update", 1)], [("end", 0, 0, 2, [itertools.count().__next__])]
    others = [*fetch, *train, [("call", events.NO_WEIGHTS, None)], [("sharded", events.ShardedPass(scattered=4))]]
    is_job = draw.random() < 0.3
    notes = [("begin", 0)] * is_job
    for _ in range(3):
        step = [*draw.choices(others, k=draw.randrange(6)), update, *[end] * is_job]
        pattern = [(draw.randrange(events.SAVE), note) for part in step for note in part]
        odd = draw.choices([*fetch[0], *NOTES[3:-2], ("ask", None)], k=draw.randrange(4))
        notes += [*odd, *pattern * draw.randrange(12)]
    for one in notes:
        phase, note = one if one and isinstance(one[0], int) else (events.OTHER, one)
        yield (phase, note[:-1], note[-1][0]()) if note and isinstance(note[-1], list) else (phase, note, None)


def test_steps_that_are_taken_at_once_get_the_rows_that_they_would_get_one_by_one(monkeypatch):
    def outcome(seed, size):
        draw, rows = random.Random(seed), []
        steps = StepRows(lambda table, row: rows.append((table.name, repr(row))))
        columns = [*zip(*marks_of_a_loop(draw), strict=True)] or [()] * 3
        times, *on_gpu = ([float(draw.randrange(1, 9)) for _ in columns[0]] for _ in range(3))
        columns += [list(itertools.accumulate(times)), *on_gpu * (seed % 2)]
        for at in range(0, len(times), size):
            steps.feed_all(Marks(*(column[at : at + size] for column in columns)))
        steps.finish()
        starts = [(note[1].start.order, note[1].start.fetched) for note in columns[1] if note and note[0] == "got"]
        return sorted(rows), msgspec.structs.replace(steps.position(), last_skip=0), steps.latest, starts

    at_once, write = [], StepRows._write_like_steps
    monkeypatch.setattr(StepRows, "_write_like_steps", lambda *args: at_once.append(write(*args)))
    for seed in range(150):
        assert outcome(seed, 1) == outcome(seed, 50 + seed), seed
    assert len(at_once) > 50


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_frozen_script_module_is_no_forward_pass_and_no_fault(watched, parts):
    model, prepare = parts.model(), torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval()))
    optimizer = parts.optimizer(model)
    for batch in parts.loader(8):
        model(prepare(batch)).sum().backward()
        optimizer.step()
    assert watched.at_the_end(STEPS)["forward"].tolist() == [FORWARD] * 2
