"""The exit code of a process that has no monitor. Python neither tells it to exit handlers nor lets them set it."""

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
    """For an exit handler. Python finishes its shut-down, and then the C library calls `_exit(code)`."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)
