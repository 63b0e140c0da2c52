"""Whether a thread waits for other ranks or for the GPU. Such waits spin, so their CPU time must not pass for work."""

import ast
import dis
import functools
import itertools
import linecache
import re
import sys
from types import CodeType, FrameType

_WAITING_FILE = re.compile(
    r"/torch/(distributed/|nn/parallel/|cuda/|accelerator/)|/rank/(world|ballot_box|streams)\.py$"
)
_COLLECTIVES_WRAPPER = "Patches.watch_progress.<locals>.waiting."
_WAITING_CALL = re.compile(r"(\b(MPI|comm)\.[\w.]+|\bsynchronize|\.Wait\w*|\.is_completed|\.Test\w*)$")
_POLLING_LOOP = re.compile(r"\s*while .*\.(is_completed|query|done|Test\w*)\(\)")
# Once CUDA has started, the host waits for the GPU in these calls, and in `if tensor` and `f"{tensor}"`.
_SYNCING_CALL = re.compile(r"(\.(item|cpu|cuda|to|tolist|numpy|nonzero|copy_)|^(float|int|bool|print|(torch|F)\..+))$")
_SYNCING_INSTRUCTIONS = ("POP_JUMP_FORWARD_IF", "POP_JUMP_IF", "TO_BOOL", "FORMAT_")


def is_waiting(frame: FrameType) -> bool:
    """`frame` is the thread's innermost."""
    cuda = sys.modules.get("torch.cuda")
    has_cuda = bool(getattr(cuda, "_initialized", False))
    return _waits_at(frame.f_code, frame.f_lasti, frame.f_lineno or 0, has_cuda)


@functools.lru_cache(256)
def _waits_at(code: CodeType, offset: int, line: int, has_cuda: bool) -> bool:
    file = code.co_filename
    if _WAITING_FILE.search(file) or code.co_qualname.startswith(_COLLECTIVES_WRAPPER):
        return True
    lines = linecache.getlines(file)
    # Python 3.11 may stand in an instruction's cache, behind its offset.
    *_, instruction = itertools.takewhile(lambda one: one.offset <= max(offset, 0), dis.get_instructions(code))
    callee = _callee(lines, instruction.positions) if "CALL" in instruction.opname else ""
    if _WAITING_CALL.search(callee) or _is_in_polling_loop(lines[:line]):
        return True
    syncs = "/torch/" in file or _SYNCING_CALL.search(callee) or instruction.opname.startswith(_SYNCING_INSTRUCTIONS)
    return has_cuda and bool(syncs)


def _callee(lines: list[str], where: dis.Positions | None) -> str:
    """The source of what is being called, as `loss.item`. Empty if that is not known."""
    if where is None or where.lineno is None or where.end_lineno is None:
        return ""
    source = [line.encode() for line in lines[where.lineno - 1 : where.end_lineno]] or [b""]
    source[-1] = source[-1][: where.end_col_offset]
    source[0] = source[0][where.col_offset :]
    try:
        call = ast.parse(b"(" + b"".join(source) + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return ""
    return ast.unparse(call.func) if isinstance(call, ast.Call) else ""


def _is_in_polling_loop(lines: list[str]) -> bool:
    """Whether the last of these lines is `while not work.is_completed():` or the like, or stands directly in it."""
    depths = [(line, len(line) - len(line.lstrip())) for line in reversed(lines[-20:]) if line.strip()]
    header = next((line for line, depth in depths if depth < depths[0][1]), "")
    return bool(depths and (_POLLING_LOOP.match(depths[0][0]) or _POLLING_LOOP.match(header)))
