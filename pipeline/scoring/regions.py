"""The bills of runs and exports from the first version of `locate`, which gave a map of each dish."""

from collections.abc import Iterator

import numpy as np

from pipeline.scoring.bills import Bill, FoundPortion

LIKELY = 0.5
"""A calibrated probability from which a portion is answered, and the share of a map's peak at which a region ends."""
CORE = 8
"""A region's strength is the evidence in this many of its patches."""


def bill_of_maps(probabilities: np.ndarray, maps: np.ndarray) -> Bill:
    """From one photo's probabilities [P] and maps [P, 2, G, G]: outline and evidence.

    A dish's strongest region has the dish's probability, and each other one has less in proportion.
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
                found.append(FoundPortion(dish, probability, (left, top, right, bottom)))
    return Bill(sorted(found, key=lambda each: -each.probability), [], float(least_sure(probabilities)))


def least_sure(probabilities: np.ndarray) -> np.ndarray:
    """How sure it is of the dish that it is least sure about, whether that is there or not."""
    return np.maximum(probabilities, 1 - probabilities).min(-1)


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
