"""S, U, HM, AUC, and attribute and object accuracy, in percent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.scoring.curve import TopCandidates, harmonic_mean
from pipeline.utils.errors import PipelineError

Metrics = dict[str, float | None]
"""A metric is None when the images cannot define it: without an unseen image there is no U, HM or AUC."""

BLOCK_CELLS = 2**20

RESAMPLES = 1000

Share = tuple[float, float]
"""What one photo adds above and below the line of a figure."""


class Figure(NamedTuple):
    title: str
    meaning: str


FIGURES = {
    "seen": Figure("S", "Right among the pairs that training had, if only those may be answered."),
    "unseen": Figure("U", "Right among the pairs that training never had, if only those may be answered."),
    "hm": Figure("HM", "The best balance of the two, when both kinds may be answered: their harmonic mean."),
    "auc": Figure("AUC", "The area under the curve that trades one for the other. It sums all three up."),
    "attr": Figure("attr", "Photos whose attribute is right."),
    "obj": Figure("obj", "Photos whose object is right."),
    "top1": Figure("top-1", "Photos whose first answer is right."),
    "top5": Figure("top-5", "Photos whose label is among the first five answers."),
    "hm_fixed": Figure("HM at the validation bias", "The harmonic mean at the bias that validation chose."),
    "ece": Figure("calibration error", "How far the probabilities are from the shares of right answers."),
    "bill": Figure("bills right", "Trays on which every dish's count is right."),
    "unattended": Figure("need no cashier", "Trays that are not marked unsure."),
    "unattended_right": Figure("of those, right", "Bills that are right, among the trays that need no cashier."),
    "f1": Figure("F1", "Dishes that are found, balanced against dishes that are wrongly named."),
    "whole": Figure("lists right", "Trays with no dish missed and none wrongly named, whatever the counts."),
    "map50": Figure("mAP50", "How well boxes are found, when a box must overlap the true one by half."),
}
TRAY_FIGURES = ("bill", "unattended", "unattended_right", "f1", "whole", "map50")


def headline(metrics: Mapping[str, object]) -> str:
    """The figure that sums up how often `predict` is right."""
    return next((key for key in ("bill", "f1") if key in metrics), "top1")


def main_figures(metrics: Mapping[str, object], plain: bool = False) -> list[str]:
    """Those worth showing. The papers' are about unseen compositions, so say nothing of `plain` dishes."""
    if "f1" in metrics:
        return [key for key in TRAY_FIGURES if key in metrics]
    if "top1" in metrics and (plain or metrics["unseen"] is None):
        return ["top1", "top5"]
    return [key for key in FIGURES if key in metrics]


def measure(
    top_candidates: TopCandidates, pairs: np.ndarray, exact: bool = False, bias: float | None = None
) -> Metrics:
    """`pairs` [P, 2] numbers each candidate's attribute and object. A `bias` adds `hm_fixed`, the HM there."""
    seen, unseen = top_candidates.accuracies(top_candidates.every_bias() if exact else top_candidates.standard_biases())
    attribute, object_ = (pairs[top_candidates.choices()] == pairs[top_candidates.truth]).mean(0)
    values = {
        "seen": seen.max(),
        "unseen": unseen.max(),
        "hm": harmonic_mean(seen, unseen).max(),
        "auc": np.trapezoid(seen, unseen),
        "attr": attribute,
        "obj": object_,
    }
    if bias is not None:
        values["hm_fixed"] = harmonic_mean(*top_candidates.accuracies(np.array([bias])))[0]
    return {name: None if np.isnan(value) else 100 * float(value) for name, value in values.items()}


def auc_or_accuracy(metrics: Mapping[str, float | None]) -> float:
    """The AUC; for photos that are all seen or all unseen, the accuracy that they have."""
    return next((value for name in ("auc", "unseen", "seen") if (value := metrics.get(name)) is not None), 0.0)


def swept_auc(scores: np.ndarray, truth: np.ndarray, seen: np.ndarray) -> float:
    """The AUC of scores [N, P] among all candidates, plus that among the seen ones and those with photos.

    It sweeps every bias, and is steadier than one AUC on few photos.
    """
    outside = np.where(seen | (np.bincount(truth, minlength=len(seen)) > 0), 0, -np.inf)
    worlds = (TopCandidates.of(matrix, truth, seen) for matrix in (scores, scores + outside))
    return sum(
        auc_or_accuracy(measure(top_candidates, np.zeros((len(seen), 2)), exact=True)) for top_candidates in worlds
    )


def _resamples(is_seen: np.ndarray) -> Iterator[np.ndarray]:
    """Seen and unseen images are resampled apart."""
    generator, strata = np.random.default_rng(0), [np.flatnonzero(is_seen), np.flatnonzero(~is_seen)]
    for _ in range(RESAMPLES):
        yield np.concatenate([generator.choice(stratum, len(stratum)) for stratum in strata])


def paired_difference(runs: list[TopCandidates], others: list[TopCandidates], pairs: np.ndarray) -> list[float]:
    """The mean AUC of `runs` less that of `others`, then its 95% interval with both on the same resampled images."""

    def difference(rows: np.ndarray) -> float:
        first, second = (
            np.mean([auc_or_accuracy(measure(run[rows], pairs)) for run in side]) for side in (runs, others)
        )
        return float(first - second)

    draws = [difference(rows) for rows in _resamples(runs[0].truth_seen)]
    return [difference(np.arange(len(runs[0].truth))), *np.percentile(draws, [2.5, 97.5]).tolist()]


def intervals(runs: list[TopCandidates], pairs: np.ndarray, biases: list[float]) -> dict[str, list[float]]:
    """95% bootstrap intervals for the mean over `runs` on the same images."""
    resamples = _resamples(runs[0].truth_seen)
    draws = [measure(run[rows], pairs, bias=bias) for rows in resamples for run, bias in zip(runs, biases)]
    return {
        name: np.percentile(np.reshape([draw[name] for draw in draws], (RESAMPLES, -1)).mean(1), [2.5, 97.5]).tolist()
        for name, value in draws[0].items()
        if value is not None
    }


def score(scores: ArrayLike, truth: ArrayLike, pairs: ArrayLike, seen: ArrayLike, *, exact: bool = False) -> Metrics:
    """The metrics of anyone's scores.

    Args:
        scores: [N, P], higher is better; -inf rules a candidate out.
        truth: [N], the column of each image's true pair.
        pairs: [P, 2], each column's attribute and object, as numbers or words.
        seen: [P], whether each column's pair occurred in training.
        exact: sweep every bias, instead of the field's customary twenty or so.
    """
    scores = np.asarray(scores)
    step = max(1, BLOCK_CELLS // max(1, scores.shape[-1])) if scores.ndim == 2 else 1
    blocks = (scores[start : start + step] for start in range(0, len(scores), step))
    return score_blocks(
        blocks, scores.shape, scores.dtype, np.asarray(truth), np.asarray(pairs), np.asarray(seen), exact
    )


def score_blocks(
    blocks: Iterable[np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    truth: np.ndarray,
    pairs: np.ndarray,
    seen: np.ndarray,
    exact: bool,
) -> Metrics:
    """As `score`, for a matrix that arrives a few rows at a time."""
    if len(shape) != 2 or 0 in shape or dtype.kind not in "fiu":
        raise PipelineError(f"scores must be numbers of shape [images, pairs], not {dtype} of shape {list(shape)}.")
    for name, array, wanted in (
        ("truth", truth, shape[:1]),
        ("pairs", pairs, (shape[1], 2)),
        ("seen", seen, shape[1:]),
    ):
        if array.shape != wanted:
            raise PipelineError(f"{name} has shape {list(array.shape)}; scores of {list(shape)} need {list(wanted)}.")
    if truth.dtype.kind not in "iu" or truth.min() < 0 or truth.max() >= shape[1]:
        raise PipelineError(f"truth must hold whole numbers from 0 to {shape[1] - 1}: the columns of scores.")
    if seen.dtype.kind not in "bfiu" or not np.isin(seen, (0, 1)).all():
        raise PipelineError("seen must hold true or false for each pair.")
    parts, start = [], 0
    for block in blocks:
        parts.append(TopCandidates.of(block, truth[start : start + len(block)].astype(int), seen.astype(bool)))
        start += len(block)
    top_candidates = TopCandidates.join(parts)
    # argmax takes NaN for the largest value, so any NaN in a row has come through.
    if len(bad := np.flatnonzero(~np.isfinite(np.maximum(top_candidates.seen_score, top_candidates.unseen_score)))):
        raise PipelineError(f"Row {bad[0]} of scores holds NaN or +inf, or nothing but -inf.")
    return measure(top_candidates, pairs, exact)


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
