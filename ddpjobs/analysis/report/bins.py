"""Turns time intervals into the share of each bin that they fill."""

import numpy as np

from ddpjobs.analysis.report.charts import Floats, Integers

BINS = 1024


def filled(row: Integers, start: Floats, end: Floats, weight: Floats | float, rows: int, edges: Floats) -> Floats:
    """Row x bin: the weighted share of the bin that the row's intervals cover. The edges are evenly spaced."""
    bins = len(edges) - 1
    first, last = (np.clip((time - edges[0]) / (edges[-1] - edges[0]) * bins, 0, bins) for time in (start, end))
    kept = (last > first) & np.isfinite(weight)
    weights = np.broadcast_to(weight, kept.shape)[kept]
    width = bins + 2
    slopes = np.zeros(rows * width)
    for place, sign in ((first[kept], 1), (last[kept], -1)):
        whole = place.astype(np.int64)
        cell = row[kept].astype(np.int64) * width + whole
        part = place - whole
        slopes += sign * np.bincount(cell, weights * (1 - part), rows * width)
        slopes += sign * np.bincount(cell + 1, weights * part, rows * width)
    shares: Floats = slopes.reshape(rows, width).cumsum(axis=1)[:, :bins].clip(0)
    return shares


def innermost(owner: Integers, start: Floats, end: Floats) -> tuple[Integers, Floats, Floats]:
    """Cuts nested intervals into pieces that do not overlap. Of an owner's open intervals, the latest to begin wins.

    Returns each piece's interval, start and end.
    """
    if not len(owner):
        return owner, start, end
    shift = owner * (end.max() - start.min() + 1)  # One owner after another, so that one sweep does them all.
    order = np.lexsort((-end, start + shift))
    begins, ends = (start + shift)[order], (end + shift)[order]
    outer = np.arange(len(order)) - 1
    unsettled = np.arange(len(order))
    while len(unsettled := unsettled[(outer[unsettled] >= 0) & (ends[outer[unsettled]] <= ends[unsettled])]):
        outer[unsettled] = outer[outer[unsettled]]

    cuts = np.unique(np.concatenate([begins, ends]))
    winner = np.searchsorted(begins, cuts[:-1], side="right") - 1
    unsettled = np.arange(len(winner))
    while len(unsettled := unsettled[(winner[unsettled] >= 0) & (ends[winner[unsettled]] <= cuts[unsettled])]):
        winner[unsettled] = outer[winner[unsettled]]
    pieces = np.flatnonzero(winner >= 0)
    interval = order[winner[pieces]]
    return interval, cuts[pieces] - shift[interval], cuts[pieces + 1] - shift[interval]


def halved(values: Floats) -> Floats:
    """With half as many bins along the last axis."""
    means: Floats = (values[..., ::2] + values[..., 1::2]) / 2
    return means
