"""A run's metrics by step, as means over the ranks: each as a `Curve`, and all as the columns of one table."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ddpjobs.store.hdf5.read import coded, is_uniform
from ddpjobs.store.journal import Columns, ColumnsView, missing
from ddpjobs.store.schema import LOSS

STEP_COLUMNS = "step", "epoch", "time", "seconds"

_ROWS_AT_ONCE = 1 << 18


class Curve(NamedTuple):
    steps: npt.NDArray[np.int64]
    """Ascending, each once, and never empty."""
    values: npt.NDArray[np.float64]


def curves_of(metrics: ColumnsView, losses: ColumnsView) -> dict[str, Curve]:
    """In the order of first logging. A value that was logged between two steps belongs to the earlier one."""
    rows_by_name = _rows_by_name(metrics)
    curves = {}
    if LOSS not in rows_by_name and len(losses["step"]):
        curves[LOSS] = _mean(losses["step"], losses["value"], losses["count"])
    for name, rows in rows_by_name.items():
        steps, values, counts = (metrics[column][rows] for column in ("step", "value", "count"))
        between = np.flatnonzero(counts < 0)
        inside = counts >= 0 if len(between) else slice(None)
        parts = [_mean(steps[inside], values[inside], counts[inside])] if len(between) < len(steps) else []
        if len(between):
            mean = _mean(steps[between], values[between], np.ones(len(between)))
            after, before_training = mean.steps > 0, mean.steps <= 0
            parts.append(Curve(mean.steps[after] - 1, mean.values[after]))
            parts.append(Curve(mean.steps[before_training], mean.values[before_training]))
        curves[name] = _first_of_each_step(parts)
    return curves


def _rows_by_name(metrics: ColumnsView) -> dict[str, npt.NDArray[Any] | slice]:
    values, texts = coded(metrics, "name")
    if is_uniform(values):
        return {metrics["name"][0]: slice(None)}
    import pandas as pd  # It is slow to import.

    codes, names = pd.factorize(values)
    ends = np.bincount(codes, minlength=len(names)).cumsum()
    codes = codes.astype(np.min_scalar_type(len(names)))  # Small types sort by radix.
    rows = np.split(np.argsort(codes, kind="stable"), ends[:-1])
    return dict(zip(names if texts is None else texts[names], rows, strict=False))


def _mean(steps: npt.NDArray[Any], values: npt.NDArray[Any], counts: npt.NDArray[Any]) -> Curve:
    """Weighted by the counts. results.h5 has its rows in the order of their steps."""
    starts = np.flatnonzero(np.append(True, steps[1:] != steps[:-1]))
    means = np.empty(len(starts))
    cuts = np.unique(np.append(np.searchsorted(starts, np.arange(0, len(steps), _ROWS_AT_ONCE)), len(starts)))
    edges = np.append(starts, len(steps))
    for first, end in pairwise(cuts):
        rows, own = slice(edges[first], edges[end]), starts[first:end] - edges[first]
        weights = counts[rows].astype(np.float64)
        weights[np.repeat(np.add.reduceat(weights, own) == 0, np.diff(edges[first : end + 1]))] = 1
        with np.errstate(all="ignore"):  # The mean of a rank without samples may be NaN.
            sums = np.add.reduceat(np.where(weights > 0, values[rows] * weights, 0), own)
        means[first:end] = sums / np.add.reduceat(weights, own)
    return Curve(steps[starts], means)


def _first_of_each_step(parts: list[Curve]) -> Curve:
    if len(parts) == 1:
        return parts[0]
    steps, firsts = np.unique(np.concatenate([part.steps for part in parts]), return_index=True)
    return Curve(steps, np.concatenate([part.values for part in parts])[firsts])


def history_columns(dense: ColumnsView, curves: dict[str, Curve]) -> Columns:
    """`dense` is /steps. A step that has metrics and no record of its own has a row too."""
    steps = recorded = dense["step"]
    for curve in curves.values():
        if len(unknown := curve.steps[~np.isin(curve.steps, steps)]):
            steps = np.union1d(steps, unknown)

    def spread(own_steps: npt.NDArray[Any], values: npt.NDArray[Any]) -> npt.NDArray[Any]:
        column = missing("float64" if values.dtype.kind == "f" else "int32", len(steps))
        column[np.searchsorted(steps, own_steps)] = values
        return column

    ends, longest = missing("float64", (2, len(recorded)))
    for start, seconds in zip(dense["start"], dense["seconds"], strict=True):
        np.fmax(ends, start + seconds, out=ends)
        np.fmax(longest, seconds, out=longest)
    of_steps = (spread(recorded, values) for values in (dense["epoch"], ends, longest))
    columns = dict(zip(STEP_COLUMNS, (steps.copy(), *of_steps), strict=True))
    for name, curve in curves.items():
        column = name
        while column in columns or (column != name and column in curves):
            column = f"logged_{column}"
        columns[column] = spread(*curve)
    return columns
