"""The one scoring path, for validation, evaluation and prediction."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import Pair
from pipeline.errors import PipelineError
from pipeline.evaluation.candidates import Trial
from pipeline.evaluation.curve import Finalists
from pipeline.methods.base import Inputs, Method

PHOTOS_AT_ONCE = 64
PAIRS_AT_ONCE = 32_768


class Scorer:
    """A method and a list of candidate pairs."""

    def __init__(self, method: Method, pairs: Sequence[Pair]) -> None:
        self.method, self.count = method, len(pairs)
        self._chunk = method.context.config.compute.chunk or PAIRS_AT_ONCE
        self._device = method.context.hardware.device
        with self._scoring():
            self.targets = method.targets(pairs)

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        self.method.eval()
        with torch.no_grad(), self.method.context.hardware.heads():
            yield

    def matrix(self, batches: Iterable[Inputs]) -> np.ndarray:
        """Scores [N, P]."""
        columns, parts = torch.arange(self.count, device=self._device), []
        for inputs in batches:
            with self._scoring():
                parts.append(self._scores(self.method.score, self.method.observe(inputs, self.targets), columns).cpu())
        return _finite(torch.cat(parts).numpy())

    def best(
        self, batches: Iterable[Inputs], groups: Sequence[np.ndarray], shortlist: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each photo's best score in each group of candidates, and that candidate: [N, groups] each.

        With a `shortlist`, a refining method scores in full only that many of a group, chosen by its rough score.
        """
        method, found = self.method, []
        members = [torch.from_numpy(group).to(self._device) for group in groups]
        for inputs in batches:
            with self._scoring():
                observed, winners = method.observe(inputs, self.targets), []
                for columns in members:
                    if shortlist and method.refines and shortlist < len(columns):
                        columns = columns[self._scores(method.rough_score, observed, columns).topk(shortlist).indices]
                    scores = self._scores(method.score, observed, columns)
                    top, place = scores.max(1, keepdim=True)
                    winners.append((top, columns.expand_as(scores).gather(1, place)))
                found.append([torch.cat(part, dim=1) for part in zip(*winners)])
        tops, choices = (torch.cat(part).cpu().numpy() for part in zip(*found))
        return _finite(tops).astype(float), choices

    def _scores(self, score: Any, observed: Any, columns: Tensor) -> Tensor:
        return torch.cat([score(observed, self.targets, part) for part in columns.split(self._chunk, dim=-1)], dim=1)


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise PipelineError("The model's scores are not finite. Train again with a lower learning rate.")
    return scores


def contest(
    scorer: Scorer,
    batches: Iterable[Inputs],
    trial: Trial,
    tiers: Sequence[np.ndarray] = (),
    shortlist: int | None = None,
) -> list[Finalists]:
    """The finalists of a trial. With `tiers` of unseen candidates: those with one tier let in, two, and so on."""
    tiers = [tier for tier in tiers or [np.flatnonzero(~trial.seen)] if len(tier)]
    scores, choices = scorer.best(batches, [np.flatnonzero(trial.seen), *tiers], shortlist)
    if not tiers:
        scores, choices = (
            np.pad(scores, ((0, 0), (0, 1)), constant_values=-np.inf),
            np.pad(choices, ((0, 0), (0, 1)), constant_values=-1),
        )
    rows = np.arange(len(scores))
    leaders = [1 + scores[:, 1:end].argmax(1) for end in range(2, scores.shape[1] + 1)]
    return [
        Finalists(
            scores[:, 0],
            choices[:, 0],
            scores[rows, leader],
            choices[rows, leader],
            trial.truth,
            trial.seen[trial.truth],
        )
        for leader in leaders
    ]
