"""Intervals and exact tests for tables and comparisons. It stays clear of scipy.stats, which is slow to load."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, ndtri

SIGNIFICANCE = 0.05


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Two order statistics that hold the true median at least 95% of the time; None for under six values.

    >>> median_interval(range(1, 101)), median_interval([3, 1, 2])
    ((40, 61), None)
    """
    ordered, count = sorted(values), len(values)
    rank = int((bdtr(np.arange(count), count, 0.5) <= SIGNIFICANCE / 2).sum())
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def mcnemar(lost: int, gained: int) -> float:
    """The two-sided p-value of McNemar's exact test, from the pairs that differ in each direction."""
    return min(2 * float(bdtr(min(lost, gained), lost + gained, 0.5)), 1.0) if lost + gained else 1.0


def paired_interval(lost: int, gained: int, pairs: int) -> tuple[float, float]:
    """Bonett and Price's 95% interval for the change in a share that is measured twice on the same images."""
    down, up = (lost + 1) / (pairs + 2), (gained + 1) / (pairs + 2)
    reach = float(ndtri(1 - SIGNIFICANCE / 2)) * math.sqrt((up + down - (up - down) ** 2) / (pairs + 2))
    return max(up - down - reach, -1.0), min(up - down + reach, 1.0)
