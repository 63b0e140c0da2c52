"""Reads the stacks that faulthandler prints."""

import re
from typing import NamedTuple

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]
"""Outermost frame first."""


def main_stack(dump: str) -> Stack:
    """faulthandler lists the main thread last, and escapes all that is not ASCII."""
    block = re.split(r"(?m)^(?:Current t|T)hread 0x.*$", dump)[-1]
    block = _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), block)
    return tuple(Frame(file, int(line), function) for file, line, function in reversed(_FRAME.findall(block)))
