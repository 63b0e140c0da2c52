from ddpjobs.launch.logs import MAX_LINE_BYTES, LogReader, labelled
from tests.support import made_run, write


def test_a_growing_log_gives_each_line_once_and_a_redrawn_bar_as_it_ended():
    folder = made_run("run")
    reader = LogReader(folder)
    with write(folder.rank_log(1, 3)).open("ab", buffering=0) as log:
        log.write(b"first\r\n 10%\r 50%\rcaf\xc3")
        assert [line.text for line in reader.read()] == ["first"]
        log.write(b"\xa9\nbad \xff")
        assert [line.text for line in reader.read()] == ["caf\N{LATIN SMALL LETTER E WITH ACUTE}"]
    assert list(map(labelled, reader.read(to_the_end=True))) == ["[rank 3, attempt 1] bad \N{REPLACEMENT CHARACTER}"]


def test_output_without_a_line_break_comes_whole_in_pieces_of_bounded_size():
    folder = made_run("run")
    write(folder.rank_log(0, 0)).write_bytes(b"." * 7 * MAX_LINE_BYTES)
    lengths = [len(line.text) for line in LogReader(folder).read(to_the_end=True)]
    assert (sum(lengths), max(lengths)) == (7 * MAX_LINE_BYTES, 2 * MAX_LINE_BYTES)
