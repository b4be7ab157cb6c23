"""Compare two models on the same photos, with a bootstrap interval for their difference."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

RESAMPLES = 1000

Share = tuple[float, float]
"""What one photo adds above and below the line of a figure."""


class Difference(NamedTuple):
    """In percent. `low` and `high` are the 95% interval of `after` less `before`."""

    before: float
    after: float
    low: float
    high: float

    @property
    def gain(self) -> float:
        return self.after - self.before


def f1_share(answered: Set[object], shown: Set[object]) -> Share:
    """F1 is top-1 where each photo shows one dish and gets one answer."""
    return 2 * len(answered & shown), len(answered) + len(shown)


def difference(before: Sequence[Share], after: Sequence[Share]) -> Difference:
    """Photos are drawn again with both their answers, so what makes a photo hard for both models cancels."""
    kinds, often = np.unique(np.c_[before, after], axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(before), often / len(before), RESAMPLES)
    sums = np.r_[often[None], draws] @ kinds
    old, new = (100 * sums[:, ::2] / sums[:, 1::2].clip(1)).T
    low, high = np.percentile((new - old)[1:], [2.5, 97.5])
    return Difference(float(old[0]), float(new[0]), float(low), float(high))
