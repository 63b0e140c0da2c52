"""The variables of the script's frames: which there are, which it will still read, and how to set one."""

import ctypes
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ddpjobs.util.resources import is_library

_OPTIMIZED = 1
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_READ_ANYTHING = {"locals", "vars", "globals", "eval", "exec"}
_is_library = functools.lru_cache(None)(is_library)

_own_packages = {"__main__"}


def take_for_the_scripts(frame: FrameType) -> None:
    """The package of the code that calls `job.track`, though it may be an installed one."""
    spec = frame.f_globals.get("__spec__")
    _own_packages.add((spec.name if spec else frame.f_globals.get("__name__", "")).partition(".")[0])
    _own_packages.discard("ddpjobs")


def is_scripts(module: object) -> bool:
    """For a module's name."""
    if not isinstance(module, str):
        return False
    if module.partition(".")[0] in _own_packages:
        return True
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return isinstance(file, str) and not _is_library(file)


def scripts_frames() -> list[FrameType]:
    """Those on this thread's stack, from the outermost."""
    found, frame = [], sys._getframe().f_back
    while frame:
        if is_scripts(frame.f_globals.get("__name__")):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _OPTIMIZED)


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    _forget_copies(frame)
    return variables


def set_local(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    _forget_copies(frame)


def _forget_copies(frame: FrameType) -> None:
    """Before Python 3.13, `f_locals` is a copy that the frame keeps, and that would keep a step's tensors alive."""
    if sys.version_info < (3, 13) and not frame.f_trace:
        code, copies = frame.f_code, frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copies.pop(name, None)


def is_leaving_a_loop() -> bool:
    """For a generator that is being closed: whether by `break` or `return`, and not by an exception."""
    frames = scripts_frames()
    return bool(frames) and dis.opname[frames[-1].f_code.co_code[frames[-1].f_lasti]] in ("POP_TOP", "POP_ITER")


class Future(NamedTuple):
    """What a frame may still do with its variables."""

    read: frozenset[str] | None
    """Before it assigns them. None is any."""
    assigned: frozenset[str]
    """In any of its loops."""


def future_of(frame: FrameType) -> Future:
    return _future(frame.f_code, frame.f_lasti)


@functools.lru_cache(1024)
def _future(code: CodeType, offset: int) -> Future:
    steps = list(dis.get_instructions(code))
    places = {step.offset: place for place, step in enumerate(steps)}
    following = [
        [place + 1] * (not step.opname.startswith(_ENDS) and place + 1 < len(steps))
        + ([places[step.argval]] if step.opcode in dis.hasjrel else [])
        for place, step in enumerate(steps)
    ]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        for covered in range(entry.start, entry.end, 2):
            if covered in places:
                following[places[covered]].append(places[entry.target])
    # At each instruction, the names that have surely been assigned on the way there.
    start = max(place for at, place in places.items() if at <= max(offset, 0))
    surely, ahead = {start: frozenset[str]()}, [start]
    while ahead:
        place = ahead.pop()
        after = surely[place] | (set() if "LOAD" in steps[place].opname else _names(steps[place], "STORE"))
        for successor in following[place]:
            if successor not in surely or not surely[successor] <= after:
                surely[successor] = surely.get(successor, after) & after
                ahead.append(successor)
    read = {name for place, done in surely.items() for name in _names(steps[place], "LOAD", "DELETE") - done}
    loops = [
        steps[target:place]
        for place, targets in enumerate(following)
        for target in targets
        if target < place and "JUMP" in steps[place].opname
    ]
    assigned = {name for loop in loops for step in loop for name in _names(step, "STORE")}
    shared = {*code.co_cellvars, *code.co_freevars}
    if not code.co_flags & _OPTIMIZED:
        shared |= {name for inner in inner_codes(code) for name in _global_names(inner)}
    from_afar = {  # By `global` or `nonlocal`.
        step.argval
        for one in (code, *inner_codes(code))
        for step in dis.get_instructions(one)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in one.co_freevars)
    }
    reads_anything = any(_READ_ANYTHING & _names(step, "LOAD") for step in steps)
    return Future(None if reads_anything else frozenset(read | shared), frozenset(assigned | from_afar))


def _names(step: dis.Instruction, *verbs: str) -> set[str]:
    is_variable = any(kind in step.opname for kind in ("_FAST", "_NAME", "_GLOBAL", "_DEREF"))
    if not (is_variable and any(verb in step.opname for verb in verbs)):
        return set()
    return set(step.argval) if isinstance(step.argval, tuple) else {step.argval}


def _global_names(code: CodeType) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}


def inner_codes(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield inner
            yield from inner_codes(inner)


def script_mentions(*names: str) -> bool:
    """Whether the code on the stack, or any function or class beside it, has one of these names."""
    return any(not _names_in(frame.f_code).isdisjoint(names) for frame in scripts_frames())


@functools.lru_cache(256)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for one in (code, *inner_codes(code)) for name in one.co_names)
