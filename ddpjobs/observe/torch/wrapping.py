"""How ddpjobs wraps a function of torch, so that the patch can be undone and its faults never reach the script."""

import functools
import os
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.compiler import is_compiling

from ddpjobs.observe.dynamo import skip_frame
from ddpjobs.observe.torch.features import Feature

Function = Callable[..., Any]

_TORCH_DIR = os.path.dirname(torch.__file__) + os.sep


class Patcher:
    """Each `name` is the end of one of the feature's `needs`, so only names in the table can be patched."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def undo(self) -> None:
        self._undo.close()

    def wrap(self, feature: Feature, name: str, make_wrapper: Callable[[Function], Function]) -> None:
        """Does nothing if the feature is off."""
        for owner, attribute in feature.find(name):
            with feature.guard():
                original = getattr(owner, attribute)
                wrapper = functools.wraps(original)(skip_frame(make_wrapper(original)))
                if isinstance(owner, type):  # Pickle must find it by this name, or it would try to take it apart.
                    wrapper.__qualname__ = f"{owner.__qualname__}.{attribute}"
                self.replace(owner, attribute, wrapper)
                if original is getattr(torch, attribute, None):  # As torch.save is torch.serialization.save.
                    self.replace(torch, attribute, wrapper)

    def replace(self, owner: object, name: str, new: object) -> None:
        own = vars(owner).get(name)
        setattr(owner, name, new)
        if own is None:  # The owner inherits the name.
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, own)

    def add_hook(self, feature: Feature, name: str, hook: Function) -> None:
        """`name` is a function of torch that registers a hook."""
        for owner, attribute in feature.find(name):
            with feature.guard():
                self._undo.callback(getattr(owner, attribute)(hook).remove)

    def before(self, feature: Feature, name: str, work: Function, *, with_arguments: bool = True) -> None:
        """`work` is called before each call, with the same arguments or with none."""

        def make_wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if not is_compiling() and feature.is_on:
                    try:
                        work(*args, **kwargs) if with_arguments else work()
                    except Exception as error:
                        feature.fail(error)
                return original(*args, **kwargs)

            return call

        self.wrap(feature, name, make_wrapper)

    def after(self, feature: Feature, name: str, work: Function) -> None:
        """`work` gets the result of each call that returns, and then its positional arguments."""

        def make_wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if not is_compiling() and feature.is_on:
                    try:
                        work(result, *args)
                    except Exception as error:
                        feature.fail(error)
                return result

            return call

        self.wrap(feature, name, make_wrapper)

    def instead(self, feature: Feature, name: str, work: Function) -> None:
        """`work` gets torch's function and the arguments of each call. Errors from inside torch are the script's."""

        def make_wrapper(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                results: list[Any] = []
                is_in_torch = False

                @skip_frame
                def tracked(*args: Any, **kwargs: Any) -> Any:
                    nonlocal is_in_torch
                    is_in_torch = True
                    results[:] = [original(*args, **kwargs)]
                    is_in_torch = False
                    return results[0]

                if feature.is_on:
                    try:
                        return work(tracked, *args, **kwargs)
                    except Exception as error:
                        if is_in_torch or _came_from_torch(error):
                            raise
                        feature.fail(error)
                return results[0] if results else original(*args, **kwargs)

            return call

        self.wrap(feature, name, make_wrapper)


def _came_from_torch(error: Exception) -> bool:
    """A `__getattr__` of torch that does not know a name only reports the fault of whoever asked for that name."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code.co_filename.startswith(_TORCH_DIR) and code.co_name != "__getattr__" for code in codes)
