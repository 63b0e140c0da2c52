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

_user_packages = {"__main__"}


def mark_as_user_code(frame: FrameType) -> None:
    """The package of the code that calls `job.track`, though it may be an installed one."""
    spec = frame.f_globals.get("__spec__")
    _user_packages.add((spec.name if spec else frame.f_globals.get("__name__", "")).partition(".")[0])
    _user_packages.discard("ddpjobs")


def is_user_code(module: object) -> bool:
    """For a module's name."""
    if not isinstance(module, str):
        return False
    if module.partition(".")[0] in _user_packages:
        return True
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return isinstance(file, str) and not _is_library(file)


def user_frames() -> list[FrameType]:
    """Those on this thread's stack, from the outermost."""
    found, frame = [], sys._getframe().f_back
    while frame:
        if is_user_code(frame.f_globals.get("__name__")):
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _OPTIMIZED)


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables = {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    _drop_locals_copy(frame)
    return variables


def set_local(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    _drop_locals_copy(frame)


def _drop_locals_copy(frame: FrameType) -> None:
    """Before Python 3.13, `f_locals` is a copy that the frame keeps, and that would keep a step's tensors alive."""
    if sys.version_info < (3, 13) and not frame.f_trace:
        code, copies = frame.f_code, frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copies.pop(name, None)


def is_closed_by_break() -> bool:
    """For a generator that is being closed: whether by `break` or `return`, and not by an exception."""
    frames = user_frames()
    return bool(frames) and dis.opname[frames[-1].f_code.co_code[frames[-1].f_lasti]] in ("POP_TOP", "POP_ITER")


class VariableUse(NamedTuple):
    """What a frame may still do with its variables."""

    read: frozenset[str] | None
    """Before it assigns them. None is any."""
    assigned: frozenset[str]
    """In any of its loops."""


def variable_use(frame: FrameType) -> VariableUse:
    return _variable_use(frame.f_code, frame.f_lasti)


@functools.lru_cache(1024)
def _variable_use(code: CodeType, offset: int) -> VariableUse:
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
    definitely_assigned, pending = {start: frozenset[str]()}, [start]
    while pending:
        place = pending.pop()
        after = definitely_assigned[place] | (set() if "LOAD" in steps[place].opname else _names(steps[place], "STORE"))
        for successor in following[place]:
            if successor not in definitely_assigned or not definitely_assigned[successor] <= after:
                definitely_assigned[successor] = definitely_assigned.get(successor, after) & after
                pending.append(successor)
    read = {
        name for place, done in definitely_assigned.items() for name in _names(steps[place], "LOAD", "DELETE") - done
    }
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
    assigned_elsewhere = {  # By `global` or `nonlocal`.
        step.argval
        for one in (code, *inner_codes(code))
        for step in dis.get_instructions(one)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in one.co_freevars)
    }
    reads_anything = any(_READ_ANYTHING & _names(step, "LOAD") for step in steps)
    return VariableUse(None if reads_anything else frozenset(read | shared), frozenset(assigned | assigned_elsewhere))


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
    return any(not _names_in(frame.f_code).isdisjoint(names) for frame in user_frames())


@functools.lru_cache(256)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for one in (code, *inner_codes(code)) for name in one.co_names)
