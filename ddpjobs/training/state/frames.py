"""Reads and sets the variables in the script's stack frames, and finds from the bytecode which it will still use."""

import ctypes
import dis
import functools
import inspect
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ddpjobs.util.resources import is_library

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_AT_A_BREAK = "POP_TOP", "POP_ITER"
_ON_VARIABLES = {name for name in dis.opname if any(kind in name for kind in ("_FAST", "_NAME", "_GLOBAL", "_DEREF"))}
_READ_ANYTHING = {"locals", "vars", "globals", "eval", "exec"}

_user_packages = {"__main__"}


def mark_as_user_code(frame: FrameType) -> None:
    """Counts the package of this frame as part of the script, even if that package is installed."""
    spec = frame.f_globals.get("__spec__")
    _user_packages.add((spec.name if spec else frame.f_globals.get("__name__", "")).partition(".")[0])
    _user_packages.discard("ddpjobs")


def is_user_code(module: object) -> bool:
    """Whether the module with this name is part of the script, as opposed to a library."""
    if not isinstance(module, str):
        return False
    if module.partition(".")[0] in _user_packages:
        return True
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return isinstance(file, str) and not is_library(file)


def user_frames() -> list[FrameType]:
    """The script's frames on this thread's stack, outermost first."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return [frame for frame in reversed(stack) if is_user_code(frame.f_globals.get("__name__"))]


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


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
    """Call it in a generator that is being closed. True for `break` or `return`, and False for an exception."""
    return _instruction_at(script_place()) in _AT_A_BREAK


def is_closed_by_end_of(loop: tuple[CodeType, int] | None) -> bool:
    """The same, but also True if a wrapper around the generator, such as `islice` or `zip`, has ended the loop.

    `loop` is the `script_place` that asked for the first item. At another loop's head, a fetch has raised.
    """
    instruction = _instruction_at(place := script_place())
    return instruction in (*_AT_A_BREAK, "END_FOR") or (instruction == "FOR_ITER" and place == loop)


def script_place() -> tuple[CodeType, int] | None:
    """The script's innermost code, and the offset of the instruction that it is at."""
    frames = user_frames()
    return (frames[-1].f_code, frames[-1].f_lasti) if frames else None


def _instruction_at(place: tuple[CodeType, int] | None) -> str | None:
    return dis.opname[place[0].co_code[place[1]]] if place else None


class VariableUse(NamedTuple):
    """What the rest of a frame's code may do with its variables."""

    read: frozenset[str] | None
    """Those that it may read before it assigns them. None stands for all."""
    assigned: frozenset[str]
    """Those that any of its loops assigns."""


@functools.lru_cache(1024)
def variable_use(code: CodeType, offset: int) -> VariableUse:
    ops = _instructions(code)
    index_at = {op.offset: index for index, op in enumerate(ops)}
    successors: list[list[int]] = [[] for _ in ops]
    for index, op in enumerate(ops):
        if not op.opname.startswith(_ENDS) and index + 1 < len(ops):
            successors[index].append(index + 1)
        if op.opcode in dis.hasjrel:
            successors[index].append(index_at[op.argval])
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        for covered in range(entry.start, entry.end, 2):
            if covered in index_at:
                successors[index_at[covered]].append(index_at[entry.target])
    # At each instruction, the names that every path to it has assigned.
    start = max(index for at, index in index_at.items() if at <= max(offset, 0))
    stored, pending = {start: frozenset[str]()}, [start]
    while pending:
        index = pending.pop()
        after = stored[index] | (set() if "LOAD" in ops[index].opname else _names(ops[index], "STORE"))
        for successor in successors[index]:
            if successor not in stored or not stored[successor] <= after:
                stored[successor] = stored.get(successor, after) & after
                pending.append(successor)
    read = {name for index, done in stored.items() for name in _names(ops[index], "LOAD", "DELETE") - done}
    loops = [
        ops[target:index]
        for index, targets in enumerate(successors)
        for target in targets
        if target < index and "JUMP" in ops[index].opname
    ]
    assigned = {name for loop in loops for op in loop for name in _names(op, "STORE")}
    shared = {*code.co_cellvars, *code.co_freevars}
    if not code.co_flags & inspect.CO_OPTIMIZED:
        inner_ops = (op for inner in all_code(code)[1:] for op in _instructions(inner))
        shared |= {op.argval for op in inner_ops if op.opname.endswith("_GLOBAL")}
    assigned_elsewhere = {  # By `global` or `nonlocal`.
        op.argval
        for one in all_code(code)
        for op in _instructions(one)
        if op.opname == "STORE_GLOBAL" or (op.opname == "STORE_DEREF" and op.argval in one.co_freevars)
    }
    reads_anything = any(_READ_ANYTHING & _names(op, "LOAD") for op in ops)
    return VariableUse(None if reads_anything else frozenset(read | shared), frozenset(assigned | assigned_elsewhere))


@functools.lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _names(op: dis.Instruction, *verbs: str) -> set[str]:
    if not (op.opname in _ON_VARIABLES and any(verb in op.opname for verb in verbs)):
        return set()
    return set(op.argval) if isinstance(op.argval, tuple) else {op.argval}


def all_code(code: CodeType) -> list[CodeType]:
    """The code itself, and then that of every function and class in it."""
    return [code, *(one for inner in code.co_consts if isinstance(inner, CodeType) for one in all_code(inner))]


def script_mentions(*names: str) -> bool:
    """Whether the script's code on the stack, or any function or class defined in it, uses one of these names."""
    return any(not _names_in(frame.f_code).isdisjoint(names) for frame in user_frames())


@functools.lru_cache(256)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for one in all_code(code) for name in one.co_names)
