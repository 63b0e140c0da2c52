"""The reader of faulthandler's text, on real dumps."""

import faulthandler
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from ddpjobs.util.faulthandler_dumps import Frame, main_stack

# faulthandler does not escape a backslash, so a name with one cannot be told from an escape.
LETTERS = st.characters(exclude_characters="\\", exclude_categories=["Cc", "Cs"])
FILES = st.lists(st.text(LETTERS, min_size=1, max_size=4) | st.just('", line 7 in '), min_size=1, max_size=3)
FRAMES = st.builds(
    Frame, FILES.map("".join), st.integers(1, 300), st.sampled_from(["f", "gr\xf6\xdfe", "\u8a13\u7df4"])
)


def dump_inside(frames):
    """What faulthandler prints when the main thread has called these functions, one from the other."""
    with tempfile.TemporaryFile("w+") as file:
        call, arguments = faulthandler.dump_traceback, (file,)
        for name, line, function in reversed(frames):
            exec(compile("\n" * (line - 1) + f"def {function}(call, given): call(*given)", name, "exec"), made := {})
            call, arguments = made[function], (call, arguments)
        call(*arguments)
        file.seek(0)
        return file.read()


@given(st.lists(FRAMES, min_size=1, max_size=3))
def test_a_stack_reads_back_whatever_its_files_are_called(frames):
    assert list(main_stack(dump_inside(frames))[-len(frames) :]) == frames
