"""The journals of a large job, written as its ranks would: a frame for each table that has news, twice a second."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ddpjobs.config.states import State
from ddpjobs.observe.recorder import FLUSH_SECONDS
from ddpjobs.observe.steps.checksums import next_due
from ddpjobs.store import journal, schema
from ddpjobs.store.framing import frame
from ddpjobs.store.manifest import Attempt, Manifest, Script, write_manifest
from ddpjobs.store.run_dir import new_folder
from ddpjobs.store.schema import RECORDED, Table

BEGINNING, START_UP = 1_800_000_000.0, 20.0
RANKS_ON_A_NODE = 8
PHASES = {"data": 0.002, "forward": 0.06, "backward": 0.12, "optimizer": 0.01, "other": 0.002}
NETWORK, LATENESS = 0.006, 0.05
"""With the phases, a step of a quarter of a second."""
EPOCH_STEPS, BATCH_SIZE = 1000, 32
TRAINING = {"job": 1, "passes": 1, "exchanges": 1, "last_bucket": 1 << 20, "strategy": -1, "threads": 8}
TRAINING |= {"workers": 0, "persistent": 0, "stream": 0}
PLACES = 60
"""The places in the source at which the stack sampler finds a rank."""

Known = dict[str, Any]
"""Some columns of a table, and under `at` when each row is due."""


def straggler_among(ranks: int) -> int:
    return 2 * ranks // 3


def write_run(path: Path, ranks: int, steps: int) -> None:
    """Each rank logs a loss at each step. Its process and its GPU are sampled each second. One rank is late."""
    slowest = np.max([sum(_phases(rank, ranks, steps).values()) for rank in range(ranks)], axis=0)
    seconds = slowest + NETWORK
    ends = BEGINNING + START_UP + seconds.cumsum()
    attempt = Attempt(job_id="1", world_size=ranks, start=BEGINNING, end=float(ends[-1]) + 2, state=State.COMPLETED)
    with new_folder(path, "large") as folder:
        manifest = Manifest(
            name="large",
            launcher="sbatch",
            script=Script(given="train.py"),
            args=[],
            cwd="/",
            nodes=-(-ranks // RANKS_ON_A_NODE),
            ranks=ranks,
            state=State.COMPLETED,
            attempts=[attempt],
        )
        write_manifest(folder, manifest)
        folder.journals.mkdir()
    for rank in range(ranks):
        folder.journal(0, rank, 1000 + rank).write_bytes(b"".join(_frames(dict(_tables(rank, ranks, seconds, ends)))))


def _phases(rank: int, ranks: int, steps: int) -> Known:
    """Every bit of each is noise, which is the worst case for compression."""
    draw = np.random.default_rng(rank)
    phases = {name: usual * draw.normal(1, 0.02, steps) for name, usual in PHASES.items()}
    phases["forward"] += LATENESS * (rank == straggler_among(ranks))
    return phases


def _tables(rank: int, ranks: int, seconds: Any, ends: Any) -> Iterator[tuple[Table, Known]]:
    draw, step, pid = np.random.default_rng([1, rank]), np.arange(len(ends)), 1000 + rank
    host, local, uuid = f"node{rank // RANKS_ON_A_NODE:03d}", rank % RANKS_ON_A_NODE, f"GPU-{rank:08x}-0000"
    place = {"host": host, "pid": pid, "local_rank": local, "gpu": str(local), "gpu_uuid": uuid, "cores": 64}
    yield schema.RANKS, place | {"at": BEGINNING, "device": f"cuda:{local}", "threads": 8}
    yield schema.CLOCKS, {"at": (both := np.array([BEGINNING + 5, ends[-1] + 1])), "time": both, "offset": rank * 1e-6}
    link = {"name": ["transport", "latency", "bandwidth", "gradient_bytes"], "value": [np.nan, 1e-4, 2e10, 1e8]}
    yield schema.NETWORK, link | {"at": BEGINNING, "step": 0, "detail": ["NCCL/IB", "nccl", "nccl", ""]}
    facts = {"name": list(TRAINING), "value": list(TRAINING.values())}
    yield (
        schema.TRAINING,
        facts | {"at": BEGINNING, "step": 0, "detail": np.where(np.less(list(TRAINING.values()), 0), "DDP", "")},
    )
    syncs = {"name": "train.py:61", "inside": "main (train.py)", "step": 10, "steps": 8, "count": 8}
    yield schema.HOST_SYNCS, syncs | {"at": BEGINNING + START_UP}

    phases, own = _phases(rank, ranks, len(ends)), seconds + draw.normal(0, 1e-5, len(ends))
    timing = {"start": ends - own, "seconds": own, "sync": own - sum(phases.values())}
    yield (
        schema.STEPS,
        {"at": ends, "step": step, "epoch": step // EPOCH_STEPS, "samples": BATCH_SIZE, **timing, **phases},
    )
    loss = (draw.normal(1, 0.1, len(ends)) * (1 + 500 / (100 + step))).astype("float32")
    yield schema.METRICS, {"at": ends, "name": "loss", "step": step, "value": loss, "count": BATCH_SIZE}
    yield schema.LOSSES, {"at": ends, "step": step, "value": loss, "count": BATCH_SIZE}
    idle = {"gpu_idle": phases["data"] + phases["other"], "hidden_data": draw.uniform(0, 1e-4, len(ends))}
    parts = {"forward_sync": 0.01 * timing["sync"], "gradient_sync": 0.99 * timing["sync"], "optimizer_sync": 0}
    yield schema.OVERLAP, {"at": ends, "step": step, **idle, **parts}
    yield schema.CHECKSUMS, _checksums(draw, ranks, ends)
    yield schema.LINES, _lines(draw, ends) | {"pid": pid, "role": "rank"}
    pauses = np.append(BEGINNING + 1, np.sort(draw.uniform(BEGINNING + 1, ends[-1], 10 + len(ends) // 500)))
    lengths = np.append(np.nan, draw.uniform(0.002, 0.02, len(pauses) - 1))
    yield (
        schema.SYMPTOMS,
        {"at": pauses, "name": np.where(lengths > 0, "gc", "watched"), "start": pauses, "seconds": lengths},
    )
    last = step[EPOCH_STEPS - 1 :: EPOCH_STEPS]
    waits = {"start": ends[last], "seconds": draw.uniform(0, 1e-4, len(last))}
    yield schema.SPANS, {"at": ends[last], "name": "epoch", "barrier": 1, "step": last + 1, "pid": pid, **waits}

    time = np.arange(BEGINNING + 5, ends[-1] + 1)
    time += draw.uniform(0, 0.01, len(time))
    sample = {"at": time, "time": time, "rank": rank}

    def counter(rate: float, digits: int = 0) -> Any:
        return (rate * draw.uniform(0.9, 1.1, len(time))).cumsum().round(digits)

    process = {"pid": pid, "parent": 900 + rank, "role": "rank", "name": "python", "state": "R", "threads": 20}
    process |= {
        "memory": (memory := counter(4096) + 4e9),
        "cpu_seconds": counter(1, 2),
        "queued_seconds": counter(0.01, 9),
    }
    process |= {"voluntary_switches": counter(50), "involuntary_switches": counter(5), "read_bytes": counter(1e6)}
    process |= {"sent_bytes": counter(1e3), "received_bytes": counter(1e3), "running_seconds": counter(0.9, 9)}
    process |= {"written_bytes": counter(1e4), "anonymous_memory": memory - 1e9}
    yield schema.PROCESSES, sample | process
    gpu = {"uuid": uuid, "host": host, "name": "A GPU", "mig": 0, "energy": counter(500, 3), "power_limit": 700}
    gpu |= {"power": draw.normal(500, 20, len(time)).round(3), "utilization": draw.integers(90, 101, len(time))}
    gpu |= {"sm_clock": 1980, "max_sm_clock": 1980, "temperature": draw.integers(60, 64, len(time)), "throttle": 0}
    gpu |= {"memory": 6.1e10, "memory_total": 8.5e10, "memory_clock": 2619, "compute_mode": 0}
    yield schema.GPUS, sample | gpu
    yield schema.GPU_PROCESSES, sample | {"uuid": uuid, "pid": pid, "memory": 6e10}
    if not local:
        node = {"at": time, "time": time, "host": host}
        counters = {"cpu_energy": counter(400, 6), "sent_bytes": counter(1e9), "received_bytes": counter(1e9)}
        yield schema.NODES, node | counters
        yield (
            schema.NODE_MEMORY,
            node | {"limit": 1e12, "free": 9e11 - counter(4e4), "shm_used": 1e8, "shm_total": 5e11},
        )


def _checksums(draw: np.random.Generator, ranks: int, ends: Any) -> Known:
    """The ranks have equal weights, and draw different samples."""
    rows, step, length = [], 0, ranks * EPOCH_STEPS * BATCH_SIZE
    while step < len(ends):
        rows.append((step, "weights", 0, 7919 * step, 4096, 25_000_000))
        step = next_due(step + 1) - 1
    for epoch, step in enumerate(range(0, len(ends), EPOCH_STEPS)):
        last = min(step + EPOCH_STEPS, len(ends)) - 1
        rows.append((step, "first batch", epoch, int(draw.integers(2**32)), BATCH_SIZE, length))
        rows.append((last, "indices", epoch, int(draw.integers(2**62)), length // ranks, length))
    known = dict(
        zip(("step", "name", "source", "value", "count", "total"), zip(*sorted(rows), strict=True), strict=True)
    )
    return known | {"at": ends[list(known["step"])]}


def _lines(draw: np.random.Generator, ends: Any) -> Known:
    """The stack sampler sums its samples over periods that grow from 2 s to 5 minutes."""
    edges = [0.0]
    while edges[-1] < ends[-1] - BEGINNING:
        edges.append(edges[-1] + min(max(edges[-1] / 3, 2), 300))
    chances = 1 / np.arange(1, PLACES + 1) ** 2
    samples = draw.multinomial((np.diff(edges) / FLUSH_SECONDS).astype(int), chances / chances.sum())
    period, place = np.nonzero(samples)
    start, at = (BEGINNING + np.array(edges)[period + later] for later in (0, 1))
    phase = np.where(start < BEGINNING + START_UP, "startup", np.roll(list(PHASES), -1)[place % len(PHASES)])
    where = {"name": [f"train.py:{50 + n // 2}" for n in place], "inside": [f"layer{n} (model.py)" for n in place]}
    counts = samples[period, place]
    return where | {"at": at, "start": start, "seconds": counts * FLUSH_SECONDS, "samples": counts, "phase": phase}


def _frames(tables: dict[Table, Known]) -> Iterator[bytes]:
    """JournalWriter packs a row at a time, which would take many minutes."""
    texts: dict[str, int] = {}
    due = []
    for table, known in tables.items():
        (length,) = np.broadcast_shapes((1,), *map(np.shape, known.values()))
        rows = np.empty(length, journal.row_type([(column.name, column.kind) for column in table.columns]))
        for column in table.columns:
            values = known.get(column.name, journal.missing(column.kind, 1))
            is_text = column.kind in journal.STRINGS
            rows[column.name] = (
                [texts.setdefault(v, len(texts)) for v in np.ravel(values).tolist()] if is_text else values
            )
        flushes, firsts = np.unique(np.broadcast_to(known["at"], length) // FLUSH_SECONDS, return_index=True)
        data, kind = rows.tobytes(), journal.FIRST_TABLE + RECORDED.index(table)
        cuts = (np.append(firsts, length) * rows.itemsize).tolist()
        due += [(at, kind, data[start:end]) for at, start, end in zip(flushes.tolist(), cuts, cuts[1:], strict=False)]
    yield frame(journal.LAYOUT, json.dumps(journal.TABLES).encode())
    yield frame(journal.TEXTS, json.dumps([0, list(texts)]).encode())
    yield from (frame(kind, payload) for _, kind, payload in sorted(due))
