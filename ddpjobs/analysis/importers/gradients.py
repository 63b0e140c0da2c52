"""Finds how many bytes of gradients each step of a trace all-reduced."""

import math

import msgspec
import numpy as np
import numpy.typing as npt

from ddpjobs.analysis.importers.kineto import ANNOTATION, OPERATOR, Arguments, Trace
from ddpjobs.analysis.importers.phases import TraceSteps
from ddpjobs.analysis.model.intervals import Intervals

_WIDTHS = {"double": 8, "float": 4, "half": 2, "bfloat16": 2}


def gradient_bytes(trace: Trace, steps: TraceSteps, backward: Intervals) -> npt.NDArray[np.float64]:
    """For each step, the sizes of the all-reduces that its backward passes launched. 0 where the trace does not say."""
    # Newer releases of torch describe each call of NCCL. Otherwise only `record_shapes` tells.
    calls = np.flatnonzero(trace.named("record_param_comms$", OPERATOR))
    calls = calls[[trace.events[call].args.collective == "allreduce" for call in calls]]
    launched = trace.start[calls]
    if not len(calls):
        calls = np.flatnonzero(trace.named(r"\w+:all_reduce$", OPERATOR, ANNOTATION))
        calls = calls[np.argsort(trace.start[calls])]
        # gloo's threads take them in order, the last perhaps only when the backward pass is over.
        queued = np.sort(trace.start[trace.named("c10d::allreduce_$", OPERATOR)])
        launched = queued if len(queued) == len(calls) else trace.start[calls]
    places = steps.places(launched)
    counted = backward.holds(launched) & (places >= 0)
    sizes = [_size(trace.events[call].args) for call in calls[counted]]
    return np.bincount(places[counted], sizes, len(steps)).astype("float64")


def _size(arguments: Arguments) -> float:
    try:
        if arguments.collective:
            elements, dtype = arguments.elements, arguments.dtype
        else:
            elements = math.prod(msgspec.json.decode(arguments.shapes, type=list[list[int]])[0])
            dtype = msgspec.json.decode(arguments.types, type=list[str])[0]
        size = float(elements) * _WIDTHS.get(str(dtype).lower().removeprefix("c10::"), 0)
        return size if 0 < size < 2**63 else 0.0
    except (msgspec.DecodeError, ArithmeticError, IndexError, TypeError, ValueError):
        return 0.0
