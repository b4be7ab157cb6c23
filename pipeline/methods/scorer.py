"""Run a method over photos and candidate classes. Validation, evaluation and prediction all go through this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Method
from pipeline.scoring.curve import TopCandidates
from pipeline.utils.errors import PipelineError

CLASSES_AT_ONCE = 32_768


class Scorer:
    def __init__(self, method: Method, labels: Sequence[Label]) -> None:
        self.method = method
        self._chunk = method.context.config.compute.chunk or CLASSES_AT_ONCE
        self._columns = torch.arange(len(labels), device=method.context.hardware.device)
        with self._scoring():
            self.classes = method.encode_labels(labels)

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        self.method.eval()
        with torch.no_grad(), self.method.context.hardware.heads():
            yield

    def __call__(self, features: Features) -> Tensor:
        """Scores [B, P] of one batch."""
        with self._scoring():
            images = self.method.encode_images(features, self.classes)
            return self._scores(self.method.score, images, self._columns)

    def check_shape(self, source: FeatureSource) -> None:
        """Name a mistake in a new method's `score` before any time is spent on it."""
        features, columns = next(source.stream(self.method.reads, 3)), self._columns[:2]
        with self._scoring():
            scores = self.method.score(self.method.encode_images(features, self.classes), self.classes, columns)
        wanted = [len(next(iter(features.values()))), len(columns)]
        if (found := list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__) != wanted:
            raise PipelineError(
                f"{type(self.method).__name__}.score gave {found} for {wanted[0]} photos and {wanted[1]} columns. "
                f"It must give a tensor of shape {wanted}: a row for each photo, and a logit for each of `columns`."
            )

    def matrix(self, source: FeatureSource) -> np.ndarray:
        """Scores [N, P]."""
        return finite(torch.cat([self(features).cpu() for features in source.stream(self.method.reads)]).numpy())

    def best(
        self, source: FeatureSource, groups: Sequence[np.ndarray], shortlist: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each photo's best score in each group of candidates, and that candidate: [N, groups] each.

        With a `shortlist`, a refining method scores in full only that many of a group, chosen by its rough score.
        """
        method, found = self.method, []
        members = [method.context.numbers(group) for group in groups]
        for features in source.stream(method.reads):
            with self._scoring():
                images, winners = method.encode_images(features, self.classes), []
                for columns in members:
                    if shortlist and method.refines and shortlist < len(columns):
                        columns = columns[self._scores(method.rough_score, images, columns).topk(shortlist).indices]
                    scores = self._scores(method.score, images, columns)
                    top, place = scores.max(1, keepdim=True)
                    winners.append((top, columns.expand_as(scores).gather(1, place)))
                found.append([torch.cat(part, dim=1) for part in zip(*winners)])
        tops, choices = (torch.cat(part).cpu().numpy() for part in zip(*found))
        return finite(tops).astype(float), choices

    def top_candidates(
        self,
        source: FeatureSource,
        truth: np.ndarray,
        seen: np.ndarray,
        tiers: Sequence[np.ndarray] = (),
        shortlist: int | None = None,
    ) -> list[TopCandidates]:
        """The photos' top candidates. With `tiers` of unseen candidates: those with one tier let in, two, and so on."""
        tiers = [tier for tier in tiers or [np.flatnonzero(~seen)] if len(tier)]
        scores, choices = self.best(source, [np.flatnonzero(seen), *tiers], shortlist)
        if not tiers:
            scores, choices = np.c_[scores, np.full(len(truth), -np.inf)], np.c_[choices, np.full(len(truth), -1)]
        rows = np.arange(len(scores))
        leaders = [1 + scores[:, 1:end].argmax(1) for end in range(2, scores.shape[1] + 1)]
        return [
            TopCandidates(scores[:, 0], choices[:, 0], scores[rows, leader], choices[rows, leader], truth, seen[truth])
            for leader in leaders
        ]

    def _scores(self, score: Callable[[Any, Any, Tensor], Tensor], images: Any, columns: Tensor) -> Tensor:
        return torch.cat([score(images, self.classes, part) for part in columns.split(self._chunk, dim=-1)], dim=1)


def finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise PipelineError("The model's scores are not finite. Train again with a lower learning rate.")
    return scores
