"""How far a few example photos of a pair should move its score. Fitted on validation, for any method."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

SHOTS = (1, 5)
EPISODES = 80
LIKENESS_SCALE = 10.0
PRIOR = np.array([0.5, 2.0, -4.0])
"""Weights of the model's log-odds and of scaled likeness, and an intercept. A tiny validation set stays near these."""


def log_odds(logs: np.ndarray, column: int) -> np.ndarray:
    """Of one column against the rest, from logits [N, P]."""
    return logs[:, column] - logsumexp(np.delete(logs, column, axis=1), axis=1)


@dataclass(frozen=True)
class ExampleWeights:
    """Logistic regressions for "this photo shows the pair", one for each of `SHOTS`."""

    with_text: list[list[float]]
    alone: list[list[float]]
    """For a label that is no composition, and may say nothing of how the dish looks."""

    @classmethod
    def fit(cls, logs: np.ndarray, vectors: np.ndarray, truth: np.ndarray, seen: np.ndarray) -> "ExampleWeights":
        """Each episode takes a few photos of one unseen pair as examples, and all other photos as questions."""
        generator, with_text, alone = np.random.default_rng(0), [], []
        for shots in SHOTS:
            pairs = np.flatnonzero((np.bincount(truth, minlength=len(seen)) > shots) & ~seen)
            evidence, answers = [np.zeros((0, 3))], [np.zeros(0)]
            odds = {pair: log_odds(logs, pair) for pair in generator.permutation(pairs)[:EPISODES]}
            for pair in list(odds) * (EPISODES // max(1, len(odds))):
                examples = generator.choice(np.flatnonzero(truth == pair), shots, replace=False)
                likeness = LIKENESS_SCALE * vectors @ vectors[examples].mean(0)
                evidence.append(np.delete(np.stack([odds[pair], likeness, np.ones(len(truth))], 1), examples, axis=0))
                answers.append(np.delete(truth == pair, examples))
            table, right, repeats = (
                np.concatenate(evidence),
                np.concatenate(answers),
                max(1, EPISODES // max(1, len(odds))),
            )
            with_text.append(_regress(table, right, PRIOR, repeats))
            alone.append([0.0, *_regress(table[:, 1:], right, PRIOR[1:], repeats)])
        return cls(with_text, alone)

    def apply(self, logs: np.ndarray, vectors: np.ndarray, examples: dict[int, tuple[np.ndarray, bool]]) -> np.ndarray:
        """Logits [N, P] anew. `examples` has, for some columns, unit vectors [K, D] and whether to trust the text."""
        moved = logs.copy()
        for column, (photos, trusted) in examples.items():
            fitted = np.array(self.with_text if trusted else self.alone)
            weights = [np.interp(np.log(len(photos)), np.log(SHOTS), values) for values in fitted.T]
            odds = log_odds(logs, column)
            new = weights[0] * odds + weights[1] * LIKENESS_SCALE * vectors @ photos.mean(0) + weights[2]
            moved[:, column] += (new if trusted else np.maximum(new, odds)) - odds
        return moved


def _regress(evidence: np.ndarray, answers: np.ndarray, prior: np.ndarray, repeats: int) -> list[float]:
    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, away = evidence @ weights, weights - prior
        value = (np.logaddexp(0, logits) - answers * logits).sum() / repeats + away @ away / 2
        return value, evidence.T @ (expit(logits) - answers) / repeats + away

    return minimize(loss, prior, jac=True).x.tolist()
