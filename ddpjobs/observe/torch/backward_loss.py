"""Reads the loss that a script calls `backward` on, without a GradScaler's scale and without waiting for the GPU."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ddpjobs.observe.dynamo import methods_never_compiled
from ddpjobs.observe.steps.losses import UNWEIGHTED, WEIGHTED, PassLoss, on_host
from ddpjobs.observe.torch.features import BACKWARD_LOSS

_WEIGHTING = {getattr(torch._C._functions, name, None) for name in ("DivBackward0", "MulBackward0")}
_UNSCALED = "_ddpjobs_unscaled"
"""The attribute that a result of `GradScaler.scale` gets."""


@methods_never_compiled
class BackwardLoss:
    def __init__(self) -> None:
        self.given: tuple[torch.Tensor, float] | None = None
        """During `job.backward`: the loss before it is weighted, and the number of its items."""
        self._scaler: weakref.ref[Any] | None = None
        self._has_scaled: bool | None = None
        """Since the last backward pass. None if no call of `scale` is seen, as in compiled code or a subclass."""

    def made_scaler(self, _: None, scaler: Any, *args: object) -> None:
        if scaler.is_enabled():
            self._scaler = weakref.ref(scaler)

    def scaled(self, result: object, scaler: Any, loss: object = None) -> None:
        if result is not loss and scaler.is_enabled():
            self._scaler, self._has_scaled = weakref.ref(scaler), True
            if type(result) is torch.Tensor and loss is not None:
                vars(result)[_UNSCALED] = loss

    def read(self, root: Any, node: object, is_cuda: bool) -> PassLoss | None:
        """None if the pass does not start from one real number, as in a pipeline's stage. `node` is the root's."""
        try:
            loss, items = self.given or (root, None)
            if not BACKWARD_LOSS.is_on or type(loss) is not Tensor or loss.numel() != 1:
                return None
            if torch.cuda.is_current_stream_capturing() if is_cuda else not loss.is_cpu:
                return None
            if not (is_cuda or self._scaler):
                value: float | Tensor = loss.item()
                if type(value) is not float:
                    return None
            elif not loss.is_floating_point():
                return None
            elif items is None and self._scaler:
                return self._unscaled(loss, self._scaler())
            else:
                value = on_host(loss)
            return value, _divisor(node) if type(node) in _WEIGHTING and items is None else UNWEIGHTED, items
        except Exception as error:
            BACKWARD_LOSS.fail(error)
            return None

    def _unscaled(self, loss: Tensor, scaler: Any) -> PassLoss:
        may_be_scaled, self._has_scaled = self._has_scaled is not False, self._has_scaled and False
        if (unscaled := vars(loss).get(_UNSCALED)) is not None:
            loss = unscaled
        elif may_be_scaled and scaler and scaler._scale is not None:
            scale = scaler._scale.to(loss.device, non_blocking=True)
            return on_host(loss.detach() / scale), _divisor(_before_scaling(loss.grad_fn)), None
        return on_host(loss), _divisor(loss.grad_fn), None


def _before_scaling(node: Any) -> Any:
    """Skips the multiplication by the scale, if that came last."""
    return node.next_functions[0][0] if type(node).__name__ == "MulBackward0" else node


def _divisor(node: Any) -> int:
    """How the loss's last operation weighted it. Unpacking a saved tensor could run a checkpointed block again."""
    kind = type(node).__name__
    if kind != "DivBackward0":
        return WEIGHTED if kind == "MulBackward0" else UNWEIGHTED
    other = getattr(node._raw_saved_other, "data", None)  # An older torch can only unpack.
    if type(other) is torch.Tensor and not other.is_cuda and other.is_cpu and other.numel() == 1:
        other = other.item()
    return int(other) if isinstance(other, int | float) and other >= 1 and other % 1 == 0 else WEIGHTED
