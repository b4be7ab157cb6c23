"""Score photos with a fit that never saw them, and turn such scores into probabilities."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import scipy
from numpy.typing import ArrayLike

from pipeline.data.splitting import deal_folds
from pipeline.scoring.bills import log_odds
from pipeline.scoring.curve import TopCandidates

T = TypeVar("T")

BINS, ENOUGH_TRAYS, RIGHT_ENOUGH, LEAST_SLOPE = 15, 20, 0.97, 0.1
RISK = 0.2
"""The chance that bills which are right too seldom pass for good enough, as in Clopper and Pearson's bound."""
FIRST_SHARE = 0.2
"""The share of the bills, surest first, on which a promise is first tested."""
MOST_PARTS = 200
ALWAYS_UNSURE = 2.0
"""A threshold that no probability reaches."""
LOWEST_CUT = 0.6
"""Where mistakes are too few to ask for more. It is above a half, so that one of two dishes can be unsure."""


def score_held_out(
    fit_and_score: Callable[[np.ndarray, np.ndarray], T],
    truth: np.ndarray,
    groups: Sequence[str],
    folds: int,
    most: int = sys.maxsize,
    whole_classes: bool = False,
) -> list[T]:
    """What `fit_and_score(rows to fit on, rows to ask about)` gives for each fold that has something to ask.

    Whatever is to be judged must be chosen inside `fit_and_score`. Each fold asks about at most `most` photos. A
    photo whose class has no other group is not asked about, since no fit could know it. With `whole_classes` it is,
    and each fold also holds out a share of the classes whole, to imitate unseen ones.
    """
    dealt, results = np.array(deal_folds(truth.tolist(), groups, folds)), []
    by_class = np.random.default_rng(0).permutation(truth.max() + 1)[truth] % max(folds, 4)
    for fold in range(folds):
        held = (dealt == fold) | (whole_classes & (by_class == fold))
        asked = np.flatnonzero(held & (whole_classes | np.isin(truth, truth[~held])))
        if len(asked) and not held.all():
            results.append(fit_and_score(np.flatnonzero(~held), asked[:: math.ceil(len(asked) / most)]))
    return results


@dataclass(frozen=True)
class Calibration:
    bias: float = 0.0
    """Added to the scores of unseen pairs."""
    temperature: float = 1.0
    threshold: float = 0.5
    """A top probability below this is unsure."""

    def log_probabilities(self, scores: np.ndarray, seen: np.ndarray) -> np.ndarray:
        return scipy.special.log_softmax((scores + self.bias * ~seen) / self.temperature, axis=1)


def calibrate(scores: np.ndarray, truth: np.ndarray, seen: np.ndarray) -> Calibration:
    """The bias with the best HM, then the likeliest temperature, then the cut below which answers are unsure."""
    bias, rows = TopCandidates.of(scores, truth, seen).best_bias(), np.arange(len(truth))
    # A pinch of uniform target keeps a small validation set that is all right from implying certainty.
    doubt = 1 / (len(truth) + 2)

    def loss(log_temperature: float) -> float:
        logs = Calibration(bias, np.exp(log_temperature)).log_probabilities(scores, seen)
        return -((1 - doubt) * logs[rows, truth].mean() + doubt * logs.mean())

    temperature = float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-7, 7), options={"xatol": 1e-3}).x))
    logs = Calibration(bias, temperature).log_probabilities(scores, seen)
    confidence, right = np.exp(logs.max(1)), logs.argmax(1) == truth
    threshold = LOWEST_CUT if right.all() else min(best_parting(confidence, right), _enough(confidence, right))
    return Calibration(bias, temperature, threshold)


def logistic(cues: np.ndarray, right: np.ndarray, prior: Sequence[float]) -> np.ndarray:
    """The weights [C] of a logistic regression on cues [N, C]. With few rows they stay near the `prior`."""
    cues = cues.astype(float)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, away = cues @ weights, weights - prior
        value = (np.logaddexp(0, logits) - right * logits).sum() + away @ away / 2
        return value, cues.T @ (scipy.special.expit(logits) - right) + away

    return scipy.optimize.minimize(loss, np.array(prior, float), jac=True).x


def surest(confidence: np.ndarray, promise: float) -> np.ndarray:
    """[N] the bills that a promise is first tested on: `FIRST_SHARE` of them, or the fewest that could keep it.

    One wrong bill should not decide alone, so where half of the bills are enough to bear one, that many are taken.
    """
    faultless, with_one = _bills_needed([0, 1], promise)
    count = int(max(with_one if len(confidence) >= 2 * with_one else faultless, FIRST_SHARE * len(confidence)))
    return confidence >= np.sort(confidence)[-count:].min(initial=np.inf)


def _bills_needed(wrong: ArrayLike, promise: float) -> np.ndarray:
    """The fewest bills among which so many wrong ones still show that a `promise` holds."""
    return np.ceil(scipy.special.bdtrin(wrong, RISK, 1 - promise))


def calibrate_bills(products: np.ndarray, right: np.ndarray, promise: float) -> tuple[Calibration, int]:
    """Platt's scaling of held-out bills' uncalibrated confidence, with their `lowest_cut`."""
    odds = np.array([log_odds(each) for each in products])
    slope, intercept = logistic(np.c_[odds, np.ones_like(odds)], right, (1, 0))
    slope = max(slope, LEAST_SLOPE)
    threshold, needed = lowest_cut(scipy.special.expit(slope * odds + intercept), right, promise)
    return Calibration(float(intercept / slope), float(1 / slope), threshold), needed


def lowest_cut(confidence: np.ndarray, right: np.ndarray, promise: float) -> tuple[float, int]:
    """The lowest threshold that keeps a `promise`.

    The bills above it must be right so often that a lower share than `promise` is unlikely to have given them. The
    cuts are tested from the `surest` bills down, until one fails, so trying many of them does not raise the risk.
    If the first fails, all are unsure, and the number says how many more right bills it takes at least.
    """
    first = surest(confidence, promise)
    if (needed := int(_bills_needed((~right[first]).sum(), promise) - first.sum())) > 0:
        return ALWAYS_UNSURE, needed
    cuts = np.unique(confidence[confidence <= confidence[first].min()])[::-1]
    sure, wrong = (len(each) - np.searchsorted(np.sort(each), cuts) for each in (confidence, confidence[~right]))
    failing = np.flatnonzero(sure < _bills_needed(np.arange(wrong[-1] + 1), promise)[wrong])
    # It lies between the last bill that passes and the next. If all pass, so does any that is as sure as promised.
    threshold = cuts[max(0, failing[0] - 1) : failing[0] + 1].mean() if len(failing) else min(cuts[-1] - 1e-6, promise)
    return max(LOWEST_CUT, float(threshold)), 0


def cuts_without_each(confidence: np.ndarray, right: np.ndarray, promise: float) -> np.ndarray:
    """[N] for each bill, the `lowest_cut` that the others give. A third fewer would often promise nothing."""
    parts = np.arange(len(right)) % MOST_PARTS
    cuts = [lowest_cut(confidence[parts != part], right[parts != part], promise)[0] for part in np.unique(parts)]
    return np.array(cuts)[parts]


def more_bills_could_do(right: np.ndarray, promise: float) -> bool:
    """False if the `surest` bills are so often wrong that a share of `promise` is unlikely to have given them."""
    return bool(right.all() or scipy.special.bdtrc((~right).sum() - 1, len(right), 1 - promise) > RISK)


def best_parting(confidence: np.ndarray, right: np.ndarray) -> float:
    """Youden's index: the share of wrong answers flagged, less the share of right ones."""
    if right.all() or not right.any():
        return Calibration.threshold if right.any() else 1.0
    cuts = np.unique(confidence)
    flagged = [np.searchsorted(np.sort(confidence[kind]), cuts) / kind.sum() for kind in (~right, right)]
    return float(cuts[(flagged[0] - flagged[1]).argmax()])


def _enough(confidence: np.ndarray, right: np.ndarray) -> float:
    """The lowest cut that leaves the share `RIGHT_ENOUGH` of the sure answers right. A higher one doubts needlessly."""
    order = np.argsort(-confidence, kind="stable")
    shares = np.cumsum(right[order]) / np.arange(1, len(right) + 1)
    return max(LOWEST_CUT, float(confidence[order][shares >= RIGHT_ENOUGH].min(initial=1.0)))


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Expected calibration error over equal-width bins, in percent."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    return 100 * float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
