"""Real training on a torch in which a name has changed, or under a wrapper that fails."""

import contextlib
import copy
import functools
import gc
import importlib
import io
import itertools
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpjobs
from ddpjobs import UsageError
from ddpjobs.observe.steps import checksums
from ddpjobs.observe.steps.timeline import Timeline
from ddpjobs.observe.torch import features, host_syncs, workers
from ddpjobs.observe.torch.backward_loss import BackwardLoss
from ddpjobs.observe.torch.callbacks import TorchCallbacks
from ddpjobs.observe.torch.ddp_info import DdpInfo
from ddpjobs.store.schema import HOST_SYNCS, PHASES, STEPS
from tests.support import write

TRUE_SECONDS = {"data": 1, "forward": 10, "backward": 100, "sync": 0, "optimizer": 1000, "other": 10_000}
NEEDS = sorted({need for feature in features.FEATURES if not feature.is_lazy for need in feature.needs})
CALLED_FROM_C = {"_backward_hooks", "_register_hook_dict", "_showwarnmsg", "_raw_saved_other"}


def train(clock):
    """Goes through every wrapper that times a step. Returns the weights, which show any call too many or too few."""
    torch.manual_seed(0)
    net = nn.Linear(2, 2)
    net.register_forward_pre_hook(lambda *_: clock.spend(10))
    net.bias.register_hook(lambda _: clock.spend(100))
    model, scaler = DistributedDataParallel(net), torch.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: clock.spend(1000))
    loader = DataLoader(torch.rand(8, 2), 2, shuffle=True, collate_fn=lambda rows: clock.spend(1) or torch.stack(rows))
    with model.join():
        for batch in loader:
            optimizer.zero_grad()
            scaler.scale(model(batch).square().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            dist.barrier()
            clock.spend(10_000)
    torch.save(model.state_dict(), io.BytesIO())
    return net.weight.tolist()


def assert_true_or_nan(steps, lost):
    if "steps" in lost:
        assert steps.empty
        return
    assert len(steps) == 4
    for phase, seconds in TRUE_SECONDS.items():
        assert steps[phase].isna().all() if phase in lost else steps[phase].eq(seconds).all(), steps
    assert set(steps["samples"]) <= ({-1} if "samples" in lost else {2, -1} if "data" in lost else {2})


@pytest.fixture
def expected(group, clock):
    return train(clock)


@functools.cache
def python_functions():
    places = str(Path(torch.__file__).parent), str(Path(importlib.import_module("multiprocessing").__file__).parent)
    functions = (one for one in gc.get_objects() if type(one) is types.FunctionType)
    return [one for one in functions if one.__code__.co_filename.startswith(places)]


@functools.cache
def names_in(code):
    inner = (names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}.union(*inner)


def with_name_changed(value, old):
    if isinstance(value, types.CodeType):
        names, constants = ([with_name_changed(one, old) for one in part] for part in (value.co_names, value.co_consts))
        return value.replace(co_names=tuple(names), co_consts=tuple(constants))
    if isinstance(value, tuple):  # Such as the keywords of a call.
        return tuple(with_name_changed(one, old) for one in value)
    return f"{old}_renamed" if isinstance(value, str) and value == old else value


def take_away(need, monkeypatch):
    """Renames a private name throughout torch's Python code. Other names are hidden from the table only."""
    (owner, name), *others = features.locate(need)
    is_in_python = "()" in need or name in getattr(owner, "__dict__", ())
    if others or name.startswith("__") or not name.startswith("_") or name in CALLED_FROM_C or not is_in_python:
        locate = features.locate
        monkeypatch.setattr(features, "locate", lambda other: [] if other == need else locate(other))
        return
    functions = [function for function in python_functions() if name in names_in(function.__code__)]
    for function in functions:
        monkeypatch.setattr(function, "__code__", with_name_changed(function.__code__, name))
        if name in function.__globals__:
            monkeypatch.setitem(function.__globals__, f"{name}_renamed", function.__globals__[name])
    for holder in [owner, *owner.__subclasses__()] if isinstance(owner, type) else [owner]:
        if name in vars(holder):
            monkeypatch.setattr(holder, f"{name}_renamed", vars(holder)[name], raising=False)
            monkeypatch.delattr(holder, name)


@pytest.mark.slow
def test_this_torch_has_every_name():
    for need in (need for feature in features.FEATURES if feature.is_lazy for need in feature.needs):
        with contextlib.suppress(ImportError):  # Lightning has two names, of which one is installed.
            importlib.import_module(need.partition(":")[0])
    assert [name for feature in features.FEATURES for name in feature.missing()] == []


@pytest.mark.parametrize("need", NEEDS)
def test_a_missing_name_costs_one_warning_and_its_own_measurements(need, expected, clock, monkeypatch, watch, capsys):
    take_away(need, monkeypatch)
    for feature in features.FEATURES:
        feature.check()
    off, name = features.turned_off(), need.rpartition(".")[2].rpartition(":")[2]
    assert {feature for feature in features.FEATURES if need in feature.needs} <= set(off)

    watched = watch()
    assert train(clock) == expected
    assert_true_or_nan(watched.at_the_end(STEPS), {column for feature in off for column in feature.measures})
    assert features.turned_off() == off
    warnings = capsys.readouterr().err.splitlines()
    assert [name in line for line in warnings] == ([True] if any(one.kind != "required" for one in off) else [])
    for feature in off:
        with pytest.raises(UsageError, match=name):
            feature.require()


def test_a_library_is_checked_once_the_script_has_imported_it(watched, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "safetensors.torch", types.ModuleType("safetensors.torch"))
    watched.timers.watch_saves()
    assert "safetensors.torch.serialize_file" in capsys.readouterr().err


FAULTS = [
    *[(TorchCallbacks, name, features.DATA_TIMING) for name in ("begin_loader", "begin_epoch", "fetch_raised")],
    (BackwardLoss, "read", features.BACKWARD_TIMING),
    *[(TorchCallbacks, name, features.OPTIMIZER_TIMING) for name in ("begin_scaled_update", "begin_update")],
    *[(TorchCallbacks, name, features.OPTIMIZER_TIMING) for name in ("end_update", "made_optimizer")],
    *[(TorchCallbacks, name, features.DDP_TIMING) for name in ("made_ddp", "begin_join")],
    *[(TorchCallbacks, name, features.SAVE_TIMING) for name in ("begin_save", "end_save")],
    (checksums.EpochChecksum, "take_contents", features.SAMPLE_CHECKSUMS),
    (checksums, "of_weights", features.WEIGHT_CHECKSUMS),
    (DdpInfo, "changes", features.DDP_BUCKETS),
]


def fail(*_, **__):
    raise RuntimeError("planted")


@pytest.mark.parametrize("works_first", [False, True])
@pytest.mark.parametrize(("owner", "name", "feature"), FAULTS, ids=[name for _, name, _ in FAULTS])
def test_a_fault_costs_one_warning_and_its_own_measurements(
    owner, name, feature, works_first, expected, clock, monkeypatch, watch, capsys
):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, (lambda *args: fail(original(*args))) if works_first else fail)
    watched = watch()
    assert train(clock) == expected
    assert features.turned_off() == [feature]
    assert_true_or_nan(watched.at_the_end(STEPS), feature.measures)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "planted" in warning
    assert [(event, detail in warning) for event, _, detail in watched.events] == [("feature_off", True)]


@pytest.mark.slow
def test_a_fault_at_any_mark_of_the_timeline_leaves_the_training_as_it_was(expected, clock, monkeypatch, watch):
    enter, failed = Timeline.enter, set()
    for doomed in itertools.count():
        calls = itertools.count()
        monkeypatch.setattr(
            Timeline, "enter", lambda *args, calls=calls, at=doomed: fail() if next(calls) == at else enter(*args)
        )
        watched = watch()
        assert train(clock) == expected
        watched.timers.undo()
        if not (off := features.turned_off()):
            break
        assert_true_or_nan(watched.at_the_end(STEPS), off[0].measures)
        failed.update(off)
        off[0].is_on = True
        features.unmeasured.clear()
    assert {feature for _, _, feature in FAULTS if "timing" in feature.name} <= failed
    assert {features.FORWARD_TIMING, features.COLLECTIVE_TIMING} <= failed


def test_the_scripts_own_exception_arrives_as_it_was_beside_a_fault(monkeypatch, watch):
    for name in ("begin_forward", "begin_epoch", "fetch_raised", "begin_save"):
        monkeypatch.setattr(TorchCallbacks, name, fail)
    monkeypatch.setattr(BackwardLoss, "read", fail)
    watch()
    for error, call in [
        (NotImplementedError, nn.Module()),
        (ZeroDivisionError, lambda: list(DataLoader([1], collate_fn=lambda _: 1 / 0))),
        (RuntimeError, torch.ones(()).backward),
        (TypeError, torch.save),
    ]:
        with pytest.raises(error) as raised:
            call()
        assert "planted" not in f"{raised.value} {raised.value.__context__}"


HOOKS = {
    "after_ddp_is_made": 1,
    "around_join": 2,
    "before_a_group_is_made": 1,
    "choose_stores": 1,
    "start_default_group": 1,
    "before_files_are_used": 2,
    "before_backward": 1,
    "around_updates": 2,
    "when_weights_are_read": 1,
    "replace_loader_iter": 1,
}


@pytest.mark.parametrize(("hook", "failing"), [(hook, n) for hook, count in HOOKS.items() for n in range(count)])
def test_a_fault_in_a_ranks_callback_never_reaches_the_script(
    hook, failing, expected, clock, watch, patches, capsys, monkeypatch
):
    watch()
    dist.destroy_process_group()
    getattr(patches, hook)(*(fail if n == failing else lambda *_: None for n in range(HOOKS[hook])))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "0")  # torch 2.4 refuses port 0 in a tcp:// address.
    dist.init_process_group("gloo", rank=0, world_size=1)
    assert train(clock) == expected
    torch.save(copy.deepcopy(nn.Linear(1, 1)).state_dict(), "weights.pt")
    torch.load("weights.pt", weights_only=True)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "planted" in warning
    with pytest.raises(UsageError, match="planted"):
        features.turned_off()[0].require()


def test_a_fault_in_shielding_workers_or_in_seeding_them_still_gives_the_batches(patches, monkeypatch):
    monkeypatch.setattr(workers.multiprocessing, "get_start_method", fail)
    monkeypatch.setattr(torch, "get_rng_state", fail)
    patches.isolate_worker_seeds()
    patcher = workers.shield_workers()
    try:
        assert list(DataLoader([7], None, num_workers=1, persistent_workers=True)) == [7]
    finally:
        patcher.undo()
    assert features.turned_off() == [features.WORKER_SIGNALS, features.EXACT_RESUME]


def test_a_fault_in_counting_host_syncs_records_no_count(watched, gpu, monkeypatch):
    model = nn.Linear(1, 1)
    monkeypatch.setattr(host_syncs, "place_of", fail)
    for _ in range(12):
        model(torch.ones(1)).sum().backward()
        torch.cuda.synchronize()
    assert (gpu.waits, gpu.sync_debug_mode, features.turned_off()) == (12, 0, [features.HOST_SYNC_COUNTS])
    assert watched.at_the_end(HOST_SYNCS).empty


def test_a_replacement_that_fails_late_does_not_repeat_torchs_call(patches, capsys):
    opened = []
    patches.replace_loader_iter(lambda loader, iterate: fail(opened.append(iterate(loader))))
    assert iter(DataLoader([1])) is opened[0]


@pytest.mark.parametrize("owner", [torch, nn.Module()], ids=["torch", "Module"])
def test_a_name_that_torchs_getattr_does_not_know_is_a_fault_of_the_replacement(owner, patches):
    patches.replace_loader_iter(lambda *_: owner._gone)
    assert list(DataLoader([7], None)) == [7]
    assert features.turned_off() == [features.EXACT_RESUME]


def test_a_renamed_argument_of_backward_gives_nan_and_not_a_sync_time_of_zero(expected, clock, monkeypatch, watch):
    run, backward = torch.autograd._engine_run_backward, torch.autograd.backward

    def run_renamed(*args, accumulate_grad_renamed, **kwargs):
        return run(*args, accumulate_grad=accumulate_grad_renamed, **kwargs)

    monkeypatch.setattr(backward, "__code__", with_name_changed(backward.__code__, "accumulate_grad"))
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", run_renamed)
    watched = watch()
    assert train(clock) == expected
    assert watched.at_the_end(STEPS)["sync"].isna().all()


def test_refusals_and_torchs_own_errors_pass_through_a_callback(patches):
    def refuse(*_):
        raise UsageError("another run's checkpoint")

    patches.before_files_are_used(refuse, refuse)
    patches.replace_loader_iter(lambda loader, iterate: next(iterate(loader)))
    with pytest.raises(UsageError):
        torch.save({}, "other.pt")
    with pytest.raises(ZeroDivisionError):
        iter(DataLoader([1], collate_fn=lambda _: 1 / 0))
    assert not features.turned_off()


def test_only_the_first_rank_with_a_fault_warns(monkeypatch, capsys):
    events = []
    for rank in (1, 0):
        monkeypatch.setattr(features.FORWARD_TIMING, "is_on", True)
        features.start_reporting(lambda *event: events.append(event), Path(), rank=rank, watch=True)
        features.FORWARD_TIMING.fail(KeyError())
    assert (len(events), len(capsys.readouterr().err.splitlines())) == (2, 1)


RENAMES_BACKWARD = """
from importlib.machinery import SourceFileLoader

def get_code(self, name, original=SourceFileLoader.get_code):
    if name != "torch.autograd":
        return original(self, name)
    source = self.get_source(name).replace("_engine_run_backward", "_renamed")
    return compile(source.replace("import _renamed", "import _engine_run_backward as _renamed"), self.path, "exec")

SourceFileLoader.get_code = get_code
"""


def test_a_job_on_a_changed_torch_trains_warns_once_and_is_not_called_healthy(here):
    write("changed/sitecustomize.py", RENAMES_BACKWARD)
    script = here.script(
        """
        import ddpjobs, torch
        job = ddpjobs.init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in job.steps(torch.utils.data.DataLoader(torch.rand(40, 1))):
            model(batch).sum().backward()
            optimizer.step()
        try:
            job.track()
        except ddpjobs.UsageError as error:
            report(refusal=str(error))
        """
    )
    here.ddpjobs("run", script, "-n", 2, "--env", f"PYTHONPATH={here.folder / 'changed'}", "--dir", "run")
    name = "torch.autograd._engine_run_backward"
    assert "".join(log.read_text() for log in Path("run/logs").glob("*/rank-*.log")).count(name) == 1
    assert all(name in rank["refusal"] and "job.track" in rank["refusal"] for rank in here.reports(2))
    steps = ddpjobs.load("run").steps
    assert len(steps) == 80
    assert [phase.name for phase in PHASES if (steps[phase.name] > 0).all()] == ["data", "forward"]
    assert steps[["backward", "sync", "other"]].isna().all(axis=None)
    verdict = here.ddpjobs("explain", "run").stdout
    assert "Healthy" not in verdict
    assert "_engine_run_backward" in verdict
