"""Fit `Apart`, on all the training trays and on each fold of them."""

from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

from pipeline.data.manifest import Portion
from pipeline.features.crops import rounded
from pipeline.methods.base import Examples
from pipeline.methods.locate.apart import LIKELY_FULL, Apart, as_if_found
from pipeline.methods.locate.finder import Known
from pipeline.methods.locate.heaped import Heaped
from pipeline.methods.locate.looks import drawn, fit_looks
from pipeline.methods.locate.mixture import covered
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.settings import LocateSettings
from pipeline.scoring.calibration import ENOUGH_TRAYS

LEAST_LIKENESS, DEVIATIONS = 0.4, 5
"""Two crops show the very same food if their residuals' cosine is above both, the latter among their dish's pairs."""
COMPARED = 2000
NO_BOX = (0.0, 0.0, 0.0, 0.0)


class ApartTraining:
    def __init__(self, finder: Apart, photos: Examples, placed: Known) -> None:
        """`placed` has a box for every portion. One that was worked out teaches only if few were given."""
        self.finder, self.photos, self.placed, self.context = finder, photos, placed, finder.context
        self.patches = finder.patches.fitted(photos.source)
        self.targets = torch.stack([finder.votes.targets([each.box for each in own if each.box]) for own in placed])
        self.given = np.array([all(each.box for each in own) for own in photos.portions])
        boxed = [own for own, given in zip(photos.portions, self.given) if own and given]
        dishes = {each.label for own in boxed for each in own} if len(boxed) >= ENOUGH_TRAYS else set()
        self.teaches = self.given | [any(each.label not in dishes for each in own) for own in placed]
        self._fit_looks()

    def _fit_looks(self) -> None:
        """Half of the photos give the looks, and the others say how novel our own trays can be.

        The patches beside the portions weigh most, since only those are ever asked about.
        """
        finder, rows = self.finder, torch.arange(0, len(self.patches), 2, device=self.patches.device)
        photos, places = drawn(1.1 - (self.targets[rows, :, 0] > 0).float())
        finder.keep(looks=fit_looks(self.patches[rows[photos], places]))
        peaks = []
        for row in range(1, len(self.patches), 2) or [0]:
            boxes = self.targets.new_tensor([[NO_BOX, *(each.box for each in self.placed[row])]])
            peaks.append(finder.strangest_beside(self.patches[row : row + 1].float(), boxes)[0])
        usual, high = torch.cat(peaks).quantile(self.context.numbers([0.5, 0.99]))
        finder.keep(novel_from=high + (high - usual) / 2)

    def with_votes(self, rows: np.ndarray, finder: Apart | None = None) -> Apart:
        """A finder that has learned where the portions of some photos are, and cannot name them yet."""
        finder = finder or Apart(self.context).to(self.context.hardware.device)
        finder.patches, finder.emptiness = self.finder.patches, self.finder.emptiness
        finder.keep(looks=self.finder.looks, novel_from=self.finder.novel_from)
        steps, teaching = self.context.config.section(LocateSettings).vote_steps, rows[self.teaches[rows]]
        finder.votes.fit(self.patches, self.targets, self.context.numbers(teaching if len(teaching) else rows), steps)
        return finder

    @torch.no_grad()
    def known(self, heaped: Heaped, patches: Tensor) -> list[list[Portion]]:
        """The photos' portions. Where only a list was given, its dishes are shared out among the fullest boxes."""
        known, votes = list(self.photos.portions), self.finder.votes
        for row in np.flatnonzero(~self.given).tolist():
            (boxes,), (fill,) = votes.gather(votes(self.patches[row : row + 1].float()))
            labels, boxes = [each.label for each in known[row]], rounded(boxes[fill >= LIKELY_FULL]).tolist()
            if len(boxes) < len(labels):
                known[row] = list(self.placed[row])
                continue
            logs = heaped.among_listed(patches[row : row + 1].float(), labels)[0, :, :-1].log_softmax(-1).cpu().numpy()
            inside = np.stack([covered(box, heaped.grid).ravel() for box in boxes[: len(labels)]])
            _, dishes = scipy.optimize.linear_sum_assignment(
                inside @ logs / inside.sum(1, keepdims=True), maximize=True
            )
            known[row] = [Portion(labels[dish], tuple(box)) for dish, box in zip(dishes, boxes)]
        return known

    def name(self, known: Known, folds: Sequence[tuple[Apart, np.ndarray]]) -> None:
        """Fit the namers. A fold's one learns from its rows, less any food that another fold's photos show too."""
        rows = np.array([row for row, own in enumerate(known) for _ in own])
        portions, finder = [each for own in known for each in own], self.finder
        boxes = torch.stack(list(map(as_if_found, portions)))
        vectors = finder.reader.crops(self.photos.source, rows.tolist(), boxes)
        truth = self.context.seen_rows([each.label for each in portions]).cpu().numpy()
        finder.namer.learn(vectors, truth)
        finder.emptiness.fit(finder.reader, vectors)
        for fold, rest in folds:
            learned = np.isin(rows, rest)
            learned &= ~repeated(finder.namer, vectors, truth, ~learned)
            kept = np.flatnonzero(learned if learned.any() else ~learned)
            fold.namer.learn(vectors[kept], truth[kept])


def repeated(namer: Prototypes, vectors: Tensor, truth: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """[N] whether a crop shows the same food as one that is `asked` about. A dish never loses all its crops.

    One bowl is often photographed on several trays. Naming it again would flatter the held-out figures.
    """
    residuals, found = namer.residual(namer.whiten(vectors)), np.zeros(len(truth), bool)
    for dish in np.unique(truth[asked]):
        others, own = (np.flatnonzero((truth == dish) & side) for side in (~asked, asked))
        if len(others):
            cosines = (residuals[others] @ residuals[own[:COMPARED]].T).cpu().numpy()
            deviation = 1.48 * np.median(abs(cosines - np.median(cosines)))
            same = cosines.max(1) > max(LEAST_LIKENESS, np.median(cosines) + DEVIATIONS * deviation)
            found[others] = same & ~same.all()
    return found
