"""Fit a `Finder` on all the training trays, and on each fold of them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Portion
from pipeline.methods.base import Context, Examples
from pipeline.methods.locate.finder import WHOLE_PHOTO, Finder, as_if_found
from pipeline.methods.locate.held_out import Fold, divisions
from pipeline.methods.locate.listed import in_regions, matched
from pipeline.methods.locate.mixture import PatchLabels, covered
from pipeline.methods.locate.odds import fit_odds
from pipeline.methods.prototypes import Prototypes

LEAST_LIKENESS, DEVIATIONS = 0.4, 5
"""Two crops show the very same food if their residuals' cosine is above both, the latter among their dish's pairs."""
COMPARED, LOOKED_AT = 2000, 20_000


class Training:
    """What the finders of one run share: the patches, and a box for every portion."""

    def __init__(self, context: Context, photos: Examples) -> None:
        self.context, self.photos, self.shared = context, photos, Finder(context)
        self.patches = self.shared.patches.fitted(photos.source)
        self.place = {label: column for column, label in enumerate(context.vocabulary.seen)}
        self.taught, self.known = list(photos.portions), list(photos.portions)
        """Each photo's portions as the mixture is told of them, and with the boxes that were worked out."""
        self.unknown: dict[int, list[Portion]] = {}
        with_food, reader = context.numbers([bool(own) for own in photos.portions]), self.shared.reader
        self.shared.empty_photo.fit(reader, photos.source.read(reader.spec())[with_food])
        listed = np.array([not all(each.box for each in own) for own in photos.portions])
        corrected = np.isin(photos.source.rows, photos.source.dataset.manifest.corrections) & listed
        filed = np.flatnonzero(~corrected)
        if not (divided := divisions(photos.subset(filed), self.shared.settings.folds) if len(filed) else []):
            filed, corrected = np.arange(len(listed)), np.zeros_like(listed)
        if listed[filed].any():
            self._place_listed(filed, filed[listed[filed]].tolist())
        if corrected.any():
            rest, asked = divided[0]
            self._place_corrected(filed[rest], filed[asked], np.flatnonzero(corrected))

    def _place_listed(self, filed: np.ndarray, rows: Sequence[int]) -> None:
        """The mixture's regions teach the votes, which then draw better boxes than those."""
        finder, shares = self._with_dishes(filed)
        for row in rows:
            self.known[row] = list(in_regions(self.known[row], finder, self.patches[row].float()))
        self._learn_patches(finder, filed, shares)
        menu = finder.patch_menu(seen := self.context.vocabulary.seen, {})
        for row in rows:
            (found,), (boxes,) = finder.odds.portions(finder.proposed(self.patches[row : row + 1].float(), menu))
            self.known[row] = matched(self.known[row], seen, found, boxes)

    def _place_corrected(self, rest: np.ndarray, asked: np.ndarray, rows: np.ndarray) -> None:
        """By a finder that has seen no correction. What it calls unknown and no one listed is not learned from."""
        finder = self.finder(rest)
        finder.keep_odds(fit_odds(self.fold(asked, finder).held))
        seen = self.context.vocabulary.seen
        named, menu = (
            [label if count else None for label, count in zip(seen, finder.photos)],
            finder.encode_menu(seen, {}, []),
        )
        batches = (finder.find(features, menu) for features in finder.stream(self.photos.source.subset(rows), menu))
        for row, found, boxes in zip(rows.tolist(), *map(torch.cat, zip(*batches))):
            placed = matched(self.known[row], named, found, boxes)
            self.taught[row] = self.known[row] = [each for each in placed if each.label != NO_DISH]
            self.unknown[row] = [each for each in placed if each.label == NO_DISH]
            for portion in self.unknown[row]:
                self._blank(self.patches[row], portion)

    def placed(self, row: int) -> list[Portion]:
        """A photo's portions, and its unknown food."""
        return [*self.known[row], *self.unknown.get(row, ())]

    def fold(self, asked: np.ndarray, finder: Finder) -> Fold:
        return Fold(self.photos.subset(asked), finder, list(map(self.placed, asked.tolist())))

    def finder(self, rows: np.ndarray) -> Finder:
        """From some rows. Food that the other rows show too teaches no name."""
        boxed = [(row, each, as_if_found(each.box)) for row, own in enumerate(self.known) for each in own if each.box]
        places, portions, boxes = zip(*boxed)
        reader, learned = self.shared.reader, np.isin(places, rows)
        vectors = reader.crops(self.photos.source, places, torch.stack(boxes))
        truth = self._dishes(portions).cpu().numpy()
        again = repeated(Prototypes(reader).learn(vectors, truth), vectors, truth, ~learned)
        finder, shares = self._with_dishes(rows, [(places[each], portions[each]) for each in np.flatnonzero(again)])
        self._learn_looks(finder, rows, shares)
        self._learn_patches(finder, rows, shares, ~again[learned])
        finder.namer.learn(vectors[learned & ~again], truth[learned & ~again])
        finder.empty_crop.fit(reader, vectors)
        return finder

    def _dishes(self, portions: Sequence[Portion]) -> Tensor:
        return self.context.numbers([self.place[each.label] for each in portions]).long()

    def _with_dishes(
        self, rows: np.ndarray, hidden: Sequence[tuple[int, Portion]] = ()
    ) -> tuple[Finder, list[tuple[Tensor, Tensor]]]:
        """A finder that has only its mixture. For each row, its parts [K], and each patch's odds [T, K] among them."""
        finder, taught = Finder(self.context).to(self.context.hardware.device), list(self.taught)
        finder.patches, finder.empty_photo = self.shared.patches, self.shared.empty_photo
        patches = self.patches.clone() if hidden else self.patches
        for row, portion in hidden:
            self._blank(patches[row], portion)
            taught[row] = [each for each in taught[row] if each not in (portion, portion._replace(box=None))]
        labels = PatchLabels(*map(self.context.numbers, PatchLabels.of(taught, self.place, finder.grid)))
        shares = finder.learn(patches, labels, places := self.context.numbers(rows))
        return finder, list(zip(labels.parts[places], shares * (patches[..., :1] != 0)[places]))

    def _blank(self, patches: Tensor, portion: Portion) -> None:
        """Zeros are the mean patch, which is no dish. They count for nothing among the looks."""
        patches[self.context.numbers(covered(portion.box or WHOLE_PHOTO, self.shared.grid).ravel() > 0.25)] = 0

    def _learn_patches(
        self, finder: Finder, rows: np.ndarray, shares: Sequence[tuple[Tensor, Tensor]], kept: np.ndarray | None = None
    ) -> None:
        """The votes, the means of the patches of those portions that are `kept`, and what shares a tray."""
        targets, means = finder.offsets.new_zeros(*self.patches.shape[:2], 5), []
        counts = finder.offsets.new_zeros(len(rows), len(self.place))
        for number, (row, (parts, odds)) in enumerate(zip(rows.tolist(), shares)):
            dishes, boxes = self._dishes(self.known[row]), odds.new_tensor([each.box for each in self.known[row]])
            shows, boxes = odds @ (parts[:, None] == dishes).float(), boxes.view(-1, 4)
            targets[row], centred = finder.votes.targets(boxes, shows), finder.votes.centredness(boxes)
            weights = (centred.clamp(min=0) + 1e-4 * centred.softmax(0)) * (shows + 0.05)
            means.append(F.normalize(weights, 1, 0).T @ self.patches[row].float())
            counts[number] = dishes.bincount(minlength=len(self.place))
        finder.votes.fit(self.patches, targets, self.context.numbers(rows), finder.settings.vote_steps)
        truth = self._dishes([each for row in rows for each in self.known[row]]).cpu().numpy()
        kept = np.ones(len(truth), bool) if kept is None else kept
        finder.means.learn(torch.cat(means)[kept], truth[kept])
        twice = ((counts > 1).sum(0) + 0.5) / ((counts == 1).sum(0) + 5)
        finder.keep(company=company(counts > 0), twice=twice.log())

    def _learn_looks(self, finder: Finder, rows: np.ndarray, shares: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Half of the sample is background, and each dish has as much of it as any other."""
        parts, odds = map(torch.stack, zip(*shares))
        sizes = odds.new_full((len(finder.offsets),), 1e-6).index_add_(0, parts.flatten(), odds.sum(1).flatten())
        sizes[-1] /= len(sizes)
        weights = (odds / sizes[parts][:, None]).sum(-1)
        ends = weights.flatten().double().cumsum(0)
        chosen = torch.searchsorted(ends, ends[-1] * torch.rand(LOOKED_AT, dtype=ends.dtype, device=ends.device))
        photos, places = chosen // weights.shape[1], chosen % weights.shape[1]
        spec, grid = finder.reader.spec("tokens"), finder.reader.backbone.grid
        across, down = (grid * finder.votes.centres[places]).long().T
        sample, start = odds.new_empty(LOOKED_AT, finder.reader.backbone.width), 0
        for batch in (features[spec] for features in self.photos.source.subset(rows).stream([spec])):
            here = (photos >= start) & (photos < start + len(batch))
            sample[here] = finder.centred(batch[photos[here] - start, 1 + (grid * down + across)[here]])
            start += len(batch)
        finder.learn_looks(sample, 1 - odds[photos, places, 0])


def company(shown: Tensor) -> Tensor:
    """`Finder.company`, from whether each tray shows each dish [N, S]."""
    shown = shown[shown.sum(1) > 1].float()
    expected = torch.outer(shown.sum(0), shown.sum(0)) / max(1, len(shown))
    return ((shown.T @ shown + 1) / (expected + 1)).log().fill_diagonal_(0)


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
