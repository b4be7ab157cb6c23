"""From a map of where each dish would be to the portions on a tray."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LIKELY = 0.5
"""A calibrated probability from which a portion is answered, and the share of a map's peak at which a region ends."""
CORE = 8
"""A region's strength is the evidence in this many of its patches."""


class Found(NamedTuple):
    dish: int
    probability: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, as shares of the photo's sides."""


def find_portions(probabilities: np.ndarray, maps: np.ndarray) -> list[Found]:
    """The likeliest first, from one photo's probabilities [P] and maps [P, 2, G, G]: outline and evidence.

    A dish's strongest region has the dish's probability, and each other one has less in proportion. That drops
    the faint echoes of a dish that a transformer leaves on a bare tray.
    """
    found = []
    for dish in np.flatnonzero(probabilities >= LIKELY).tolist():
        heights, evidence = maps[dish].astype(float) + 1e-30
        heights /= heights.max()
        regions = list(_connected(heights >= LIKELY))
        strengths = np.array([np.sort(evidence[region])[-CORE:].sum() for region in regions])
        for region, probability in zip(regions, (probabilities[dish] * strengths / strengths.max()).tolist()):
            if probability >= LIKELY:
                (left, right), (top, bottom) = (_extent((heights * _grown(region)).max(axis)) for axis in (0, 1))
                found.append(Found(dish, probability, (left, top, right, bottom)))
    return sorted(found, key=lambda each: -each.probability)


def _grown(region: np.ndarray) -> np.ndarray:
    padded = np.pad(region, 1)
    return region | padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]


def _connected(cells: np.ndarray) -> Iterator[np.ndarray]:
    while cells.any():
        region = np.arange(cells.size).reshape(cells.shape) == cells.argmax()
        while ((larger := _grown(region) & cells) != region).any():
            region = larger
        yield region
        cells = cells & ~region


def _extent(profile: np.ndarray) -> tuple[float, float]:
    """Where the line through the patches' centres crosses `LIKELY`. That is finer than a patch."""

    def start(values: np.ndarray) -> float:
        if not (first := int((values >= LIKELY).argmax())):
            return float(1 - values[0] / values.max()) / len(values)
        return float(first + 0.5 - (values[first] - LIKELY) / (values[first] - values[first - 1])) / len(values)

    return start(profile), 1 - start(profile[::-1])
