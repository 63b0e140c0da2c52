"""The loss of a step, from the losses of its backward passes."""

from collections.abc import Sequence

import torch

UNWEIGHTED, WEIGHTED = 0, -1

PassLoss = tuple[float | torch.Tensor, int, float | None]
"""The loss, of which a tensor is a copy from the GPU that has arrived once the GPU has reached the pass's mark. Then
the whole number that the script last divided it by, or WEIGHTED for any other factor. Then the items that it is the
mean of, if the script has told `job.backward`."""


def on_host(value: torch.Tensor) -> float | torch.Tensor:
    """For the training thread. From a GPU, the copy to pinned memory is only queued."""
    return value.detach().to("cpu", non_blocking=True) if value.is_cuda else value.item()


class StepLosses:
    def __init__(self) -> None:
        self._accumulation = 0
        """The passes of a full step, once the script was seen to divide by that number."""

    def combine(self, passes: Sequence[PassLoss], samples: int) -> tuple[float, int] | None:
        """The mean over the micro-batches, and its weight among the ranks. None if all of them were filler."""
        if len(passes) == 1 and not self._accumulation:  # As in most steps. It gives the same, sooner.
            value, _, items = passes[0]
            if items is None:
                return (float(value), samples if samples > 0 else 1) if samples else None
        if passes[0][2] is not None:
            counted = [(float(value), items) for value, _, items in passes if items]
            items = sum(count for _, count in counted)
            return (sum(value * count for value, count in counted) / items, round(items) or 1) if counted else None
        total, divisors = sum(float(one[0]) for one in passes), {one[1] for one in passes}
        if divisors == {len(passes)} != {1}:
            self._accumulation = len(passes)
        if UNWEIGHTED in divisors:
            total /= len(passes)
        elif divisors == {self._accumulation}:  # An epoch's last step may have fewer passes.
            total *= self._accumulation / len(passes)
        return (total, max(samples, 1)) if samples else None
