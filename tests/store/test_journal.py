import errno
import json
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddpjobs import UsageError
from ddpjobs.store.framing import MARKER, Frames, frame
from ddpjobs.store.journal import FIRST_TABLE, LAYOUT, LOST_TEXT, TABLES, TEXTS, JournalWriter, read_journal
from ddpjobs.store.schema import METRICS

ROWS = st.tuples(st.text(max_size=5), st.integers(0, 2**40), st.floats(allow_nan=False), st.integers(-1, 99))
APPENDS = st.lists(st.lists(ROWS, min_size=1, max_size=4), min_size=1, max_size=6)


def journal_of(appends):
    """Its bytes, and its length after each append."""
    with tempfile.TemporaryDirectory() as scratch:
        path, ends = Path(scratch, "journal"), []
        writer = JournalWriter(path)
        for rows in appends:
            writer.append({METRICS: rows})
            ends.append(path.stat().st_size)
        writer.close()
        return path.read_bytes(), ends


def read(data):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(data)
        return read_journal(Path(file.name))


def rows_in(data):
    return list(zip(*read(data)["metrics"].values(), strict=True))


@given(APPENDS, st.data())
def test_a_journal_cut_anywhere_keeps_every_finished_append(appends, data):
    journal, ends = journal_of(appends)
    for cut in (len(journal), data.draw(st.integers(0, len(journal)))):
        finished = [row for rows, end in zip(appends, ends, strict=True) if end <= cut for row in rows]
        assert rows_in(journal[:cut]) == finished


@given(APPENDS, st.data())
def test_a_damaged_byte_costs_one_append_at_most_and_invents_nothing(appends, data):
    journal, ends = journal_of(appends)
    damaged, at = bytearray(journal), data.draw(st.integers(0, len(journal) - 1))
    damaged[at] ^= data.draw(st.integers(1, 255))
    hit = next(number for number, end in enumerate(ends) if at < end)

    def numbers(appends):
        return [row[1:] for rows in appends for row in rows]

    assert numbers([rows_in(bytes(damaged))]) in (numbers(appends), numbers(appends[:hit] + appends[hit + 1 :]))


@given(APPENDS, st.data(), st.integers(0, 60), st.binary(max_size=30) | st.just(bytes(64)) | st.just(MARKER))
def test_a_stretch_that_is_lost_or_overwritten_costs_only_the_appends_in_it(appends, data, lost, added):
    appends = [[(name, number, *rest) for name, _, *rest in rows] for number, rows in enumerate(appends)]
    journal, ends = journal_of(appends)
    at = data.draw(st.integers(len(frame(LAYOUT, json.dumps(TABLES).encode())), len(journal)))
    found = rows_in(journal[:at] + added + journal[at + lost :])
    for number, (rows, start, end) in enumerate(zip(appends, [0, *ends], ends, strict=False)):
        own = [row for row in found if row[1] == number]
        if own or end <= at or start >= at + lost:
            assert [row[1:] for row in own] == [row[1:] for row in rows]
            assert all(row[0] in (written[0], LOST_TEXT) for row, written in zip(own, rows, strict=True))
    assert all(row[1] < len(appends) for row in found)


def test_frames_that_claim_the_whole_file_or_more_cost_a_few_passes_over_it(monkeypatch):
    claims = [MARKER + struct.pack("<IIB", 0, length, 1) for length in [100_000] * 2000 + [2**32 - 1]]
    data, checked = b"".join(claims) + frame(1, b"kept") + bytes(100_000), []
    monkeypatch.setattr("ddpjobs.store.framing.crc32", lambda data: checked.append(len(data)) or zlib.crc32(data))
    assert Frames(data).payloads(1) == [b"kept"]
    assert sum(checked) < 20 * len(data)


def test_a_journal_whose_first_write_failed_still_gets_its_layout(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    writer = JournalWriter(Path("journal"))
    with monkeypatch.context() as patch:
        patch.setattr("os.write", full)
        with pytest.raises(OSError, match="full"):
            writer.append({METRICS: [("loss", 0, 0.5, 1)]})
    writer.append({METRICS: [("loss", 1, 0.25, 1)]})
    writer.close()
    assert Path("journal").read_bytes() == journal_of([[("loss", 1, 0.25, 1)]])[0]


@pytest.mark.parametrize(
    ("kind", "payload"),
    [(LAYOUT, b'[["steps", [["step", "int128"]]]]'), (LAYOUT, b"7"), (TEXTS, b"[0"), (TEXTS, b"[" * 5000)],
    ids=["a new type", "no list", "no JSON", "nested"],
)
def test_intact_frames_that_make_no_sense_are_refused(kind, payload):
    with pytest.raises(UsageError, match="newer ddpjobs"):
        read(frame(kind, payload) + frame(FIRST_TABLE, bytes(16)))


PAYLOADS = st.lists(st.binary(max_size=12) | st.sampled_from([MARKER, frame(1, b"inner")]), max_size=3).map(b"".join)


@given(st.lists(st.tuples(PAYLOADS, st.binary(max_size=20) | st.just(b"")), max_size=6))
def test_frames_are_found_between_rubbish_whatever_they_hold(parts):
    frames = Frames(b"".join(frame(1, payload) + rubbish for payload, rubbish in parts))
    assert frames.payloads(1) == [payload for payload, _ in parts]


def test_an_intact_journal_is_checked_in_one_go(monkeypatch):
    journal, checked = journal_of([[("loss", step, 0.5, 1)] for step in range(100)])[0], []
    monkeypatch.setattr("ddpjobs.store.framing.crc32", lambda data: checked.append(data) or zlib.crc32(data))
    assert (len(rows_in(journal[:-1])), len(checked)) == (99, 1)


def test_a_journal_with_other_columns_and_tables_still_reads():
    layout = [["later", [["x", "int32"]]], ["steps", [["seconds", "float64"], ["step", "int64"]]]]
    data = frame(LAYOUT, json.dumps(layout).encode()) + frame(FIRST_TABLE, b"1234")
    steps = read(data + frame(FIRST_TABLE + 1, struct.pack("<dq", 0.5, 7)))["steps"]
    assert (steps["step"][0], steps["seconds"][0], steps["samples"][0]) == (7, 0.5, -1)
    assert np.isnan(steps["start"][0])
