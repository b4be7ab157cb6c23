"""Let a batch of unlabelled photos inform one another. No step assumes that the pairs are equally common."""

import numpy as np
import scipy  # Its parts load when first used, so a plain prediction does not wait for them.

from pipeline.utils.errors import PipelineError

MOST_SCORES = 200_000_000
NEIGHBOURS = 10
SMOOTHING = 0.5
ISOLATION = 0.3
"""A photo whose neighbours' cosines sum to less than this mostly keeps its own scores."""
BALANCE = 0.6
SHARPNESS = 2.0
PULL = 10.0


def check_size(photos: int, pairs: int) -> None:
    if photos * pairs > MOST_SCORES:
        raise PipelineError(
            f"--transductive holds all scores; {photos:,} photos × {pairs:,} pairs is past {MOST_SCORES:,}."
        )


def adapt(logs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Log-probabilities [N, P] anew, given the photos' unit vectors [N, D]."""
    if len(logs) < 2:
        return logs
    return scipy.special.log_softmax(_cluster(_balance(_smooth(logs, vectors)), vectors), axis=1)


def _smooth(logs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Draw each photo's scores towards those of its nearest neighbours."""
    count, size = min(NEIGHBOURS, len(logs) - 1), 1024
    places, weights = [], []
    for start in range(0, len(logs), size):
        cosines = vectors[start : start + size] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -1)
        places.append(np.argpartition(-cosines, count - 1, axis=1)[:, :count].copy())
        weights.append(np.take_along_axis(cosines, places[-1], axis=1).clip(min=0))
    rows = np.arange(len(logs) + 1) * count
    graph = scipy.sparse.csr_array(
        (np.concatenate(weights).ravel(), np.concatenate(places).ravel(), rows), (len(logs),) * 2
    )
    graph = (graph + graph.T) / 2
    degree, smooth = graph.sum(1)[:, None], logs
    for _ in range(5):
        smooth = logs + SMOOTHING * (graph @ smooth - degree * logs) / (degree + ISOLATION)
    return smooth


def _balance(logs: np.ndarray) -> np.ndarray:
    """Take some of the advantage from pairs that attract many photos.

    With `BALANCE` at 1 every pair would get an equal share, which ruins a batch of a few dishes.
    """
    offsets = np.zeros(logs.shape[1])
    for _ in range(10):
        shares = scipy.special.softmax(logs + offsets, axis=1).sum(0) + 1
        offsets -= ((1 - BALANCE) * offsets + BALANCE * np.log(shares / shares.mean())) / 2
    return logs + offsets


def _cluster(logs: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Add each photo's likeness to the other photos that each pair has attracted."""
    refined = logs
    for _ in range(3):
        members = scipy.special.softmax(SHARPNESS * refined, axis=1)
        others = vectors @ (members.T @ vectors).T - members
        refined = logs + PULL * others / (members.sum(0) - members + 1)
    return refined
