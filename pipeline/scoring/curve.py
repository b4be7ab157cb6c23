"""Seen against unseen accuracy, as a bias is added to the scores of unseen pairs."""

from dataclasses import dataclass

import numpy as np

from pipeline.scoring.prediction import Columns

STEPS = 20
SLACK = 1e-4


@dataclass(frozen=True)
class TopCandidates(Columns):
    """Each image's best seen and best unseen candidate. No bias can make any other candidate win.

    Every field is [N]. Candidates are numbered; with none of a kind, its number is -1 and its score -inf.
    """

    seen_score: np.ndarray
    seen_choice: np.ndarray
    unseen_score: np.ndarray
    unseen_choice: np.ndarray
    truth: np.ndarray
    truth_seen: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray, seen: np.ndarray) -> "TopCandidates":
        """From scores [N, P], each image's true candidate [N], and which candidates are seen [P]."""
        parts: list[np.ndarray] = []
        for columns in (np.flatnonzero(seen), np.flatnonzero(~seen)):
            choice = columns[scores.take(columns, axis=1).argmax(1)] if len(columns) else np.full(len(truth), -1)
            parts += [np.where(choice >= 0, scores[np.arange(len(truth)), choice].astype(float), -np.inf), choice]
        return cls(*parts, truth, seen[truth])  # type: ignore[call-arg]

    @property
    def margins(self) -> np.ndarray:
        """The bias above which the unseen candidate wins."""
        return self.seen_score - self.unseen_score

    def choices(self, bias: float = 0.0) -> np.ndarray:
        tie = (self.margins == bias) & (self.unseen_choice < self.seen_choice)
        return np.where((self.margins < bias) | tie, self.unseen_choice, self.seen_choice)

    def accuracies(self, biases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Seen and unseen accuracy at each bias; NaN where there is no such image."""
        seen = np.sort(self.margins[self.seen_choice == self.truth])
        unseen = np.sort(self.margins[self.unseen_choice == self.truth])
        with np.errstate(invalid="ignore"):
            return (
                (len(seen) - np.searchsorted(seen, biases)) / self.truth_seen.sum(),
                np.searchsorted(unseen, biases) / (~self.truth_seen).sum(),
            )

    def standard_biases(self) -> np.ndarray:
        """The field's protocol: just short of every (n // 20)-th margin of the winnable unseen images, then +∞."""
        margins = np.sort(self.margins[self.unseen_choice == self.truth]) - SLACK
        return np.append(margins[:: max(len(margins) // STEPS, 1)] if len(margins) else -np.inf, np.inf)

    def every_bias(self) -> np.ndarray:
        """One bias inside each interval over which neither accuracy changes."""
        winnable = (self.seen_choice == self.truth) | (self.unseen_choice == self.truth)
        margins = np.unique(self.margins[winnable & np.isfinite(self.margins)])
        return np.concatenate([[-np.inf], (margins[1:] + margins[:-1]) / 2, [np.inf]])

    def best_bias(self) -> float:
        """The finite bias with the highest harmonic mean, or 0 if the images cannot tell."""
        biases = self.every_bias()
        means = np.nan_to_num(harmonic_mean(*self.accuracies(biases)))
        return float(biases[means.argmax()]) if means.max() > 0 else 0.0


def harmonic_mean(seen: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)
