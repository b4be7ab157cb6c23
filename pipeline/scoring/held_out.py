"""The one way to score photos with a fit that saw neither them nor their groups."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from pipeline.data.splitting import deal_folds

T = TypeVar("T")


def score_held_out(
    fit_and_score: Callable[[np.ndarray, np.ndarray], T],
    truth: np.ndarray,
    groups: Sequence[str],
    folds: int,
    most: int = 2**62,
    whole_classes: bool = False,
    dealt: np.ndarray | None = None,
) -> list[T]:
    """What `fit_and_score(rows to fit on, rows to ask about)` gives for each fold that has something to ask.

    Whatever is to be judged must be chosen inside `fit_and_score`. Each fold asks about at most `most` photos. A
    photo whose class has no other group is not asked about, since no fit could know it. With `whole_classes` it is,
    and each fold also holds out a share of the classes whole, to imitate unseen ones. `dealt` gives each
    row its fold, if the caller has a way of its own.
    """
    dealt, results = np.array(deal_folds(truth.tolist(), groups, folds)) if dealt is None else dealt, []
    by_class = np.random.default_rng(0).permutation(truth.max() + 1)[truth] % max(folds, 4)
    for fold in range(folds):
        held = (dealt == fold) | (whole_classes & (by_class == fold))
        asked = np.flatnonzero(held & (whole_classes | np.isin(truth, truth[~held])))
        if len(asked) and not held.all():
            results.append(fit_and_score(np.flatnonzero(~held), asked[:: -(-len(asked) // most)]))
    return results
