"""What `predict` answered for some labelled photos, and how often it was right."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.evaluation.columns import Columns

TOP = 5
SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5)


@dataclass(frozen=True)
class Answers(Columns):
    choices: np.ndarray
    """[N, TOP] the likeliest dishes, by their place on the menu."""
    probabilities: np.ndarray
    """[N, TOP]"""
    off_menu: np.ndarray
    """[N]"""
    truth: np.ndarray
    """[N], with -1 for a photo of something that is not on the menu."""

    @classmethod
    def of(cls, logs: np.ndarray, off_menu: np.ndarray, truth: np.ndarray) -> "Answers":
        choices = np.argsort(-logs, axis=1, kind="stable")[:, :TOP].copy()
        return cls(choices, np.exp(np.take_along_axis(logs, choices, 1)), off_menu, truth)

    @property
    def right(self) -> np.ndarray:
        return self.choices[:, 0] == self.truth

    def accuracy(self) -> dict[str, float | None]:
        """Top-1 and top-5 accuracy in percent, over the photos whose dish is on the menu."""
        hits = (self.choices == self.truth[:, None])[self.truth >= 0]
        return {"top1": _percent(hits[:, 0]), "top5": _percent(hits.any(1))}

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        """Each dish's accuracy, the accuracy of only the surest answers, and how often a photo is turned away."""
        known = self[self.truth >= 0]
        photos, hits = (np.bincount(known.truth, weights, len(names)) for weights in (None, known.right))
        dishes = [
            {"name": names[dish], "photos": int(photos[dish]), "top1": 100 * float(hits[dish] / photos[dish])}
            for dish in np.flatnonzero(photos).tolist()
        ]
        surest = known[np.argsort(-known.probabilities[:, 0], kind="stable")]
        counts = dict.fromkeys(int(np.ceil(share * len(surest.truth))) for share in SHARES)
        coverage = [
            {
                "answered": 100 * count / len(surest.truth),
                "top1": _percent(surest.right[:count]),
                "probability": float(surest.probabilities[count - 1, 0]),
            }
            for count in counts
            if count
        ]
        turned_away = {"on_menu": _percent(known.off_menu), "others": _percent(self.off_menu[self.truth < 0])}
        return {"dishes": dishes, "coverage": coverage, "turned_away": turned_away}


def _percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None
