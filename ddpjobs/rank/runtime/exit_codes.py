"""Reads and sets the exit code of a rank that has no monitor. Python lets exit handlers do neither."""

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import NoReturn


def on_system_exit(observe: Callable[[SystemExit, object], None]) -> None:
    """Calls `observe` with the SystemExit that ends the process and its code, before the exit handlers run.

    No hook sees that exception. But the interpreter reads its `code`, and so that attribute is watched.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))  # The dictionary behind the read-only view.
    member = attributes["code"]

    def read(request: SystemExit) -> object:
        code = member.__get__(request)
        if sys._getframe().f_back is None:  # The reader is the interpreter itself.
            observe(request, code)
        return code

    def exit(code: object = None, /) -> NoReturn:
        raise SystemExit(code)  # Python 3.11's own may hand the interpreter the bare code, and make no exception.

    sys.exit = exit
    attributes["code"] = property(read, member.__set__, member.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def exit_with(code: int) -> None:
    """Sets the code from an exit handler. Python finishes shutting down, and then libc calls `_exit(code)`."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)
