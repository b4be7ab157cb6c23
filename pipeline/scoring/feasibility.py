"""How plausible an unseen pair is, judging by the pairs seen in training."""

import numpy as np

LEVELS = 10


def feasibility(attributes: np.ndarray, objects: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[A, O] from word vectors [A, D] and [O, D], and the seen pairs [S, 2].

    The mean of two cosines: from the object to the closest one seen with that attribute, and from the attribute
    to the closest one seen with that object. A word never seen in training leaves only the other cosine; with
    neither, nothing speaks against the pair.
    """
    halves = np.full((2, len(attributes), len(objects)), np.nan)
    like_attribute, like_object = _cosines(attributes), _cosines(objects)
    for attribute, object_ in seen:
        halves[0, attribute] = np.fmax(halves[0, attribute], like_object[object_])
        halves[1, :, object_] = np.fmax(halves[1, :, object_], like_attribute[attribute])
    return np.nan_to_num(np.where(np.isnan(halves), halves[::-1], halves).mean(0), nan=1.0)


def tiers(values: np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
    """The unseen candidates in up to `LEVELS` groups, the most feasible first."""
    unseen = np.flatnonzero(~seen)
    order = unseen[np.argsort(-values[unseen], kind="stable")]
    return [np.sort(tier) for tier in np.array_split(order, LEVELS) if len(tier)]


def _cosines(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(0)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    return unit @ unit.T
