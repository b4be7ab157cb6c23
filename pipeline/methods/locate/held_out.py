"""Trays that a finder has not seen. They weigh its evidence, and say how far a bill can be trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Portion
from pipeline.data.splitting import deal_folds, units
from pipeline.methods.base import Examples
from pipeline.methods.locate.finder import Finder, Finding, Known, likeliest
from pipeline.methods.locate.odds import Candidates, HeldTrays, Odds, fit_odds
from pipeline.scoring.bills import make_bill
from pipeline.scoring.calibration import (
    ALWAYS_UNSURE,
    Calibration,
    calibrate_bills,
    cuts_without_each,
    more_bills_could_do,
    surest,
)

COMBINATIONS_A_FOLD = 4


@dataclass
class Fold:
    """Some photos, and a finder that has not seen them."""

    photos: Examples
    finder: Finding
    known: Known = ()
    calibration: Calibration = field(default_factory=Calibration)
    cuts: np.ndarray | float = 0.0
    """[N] a threshold for each photo that was chosen without it. It applies beside that of the `calibration`."""

    @cached_property
    @torch.no_grad()
    def held(self) -> HeldTrays:
        finder, seen = self.finder, self.finder.context.vocabulary.seen
        assert isinstance(finder, Finder)
        menu, place = finder.encode_menu(seen, {}, []), {label: column for column, label in enumerate(seen)}
        batches = (
            finder.candidates(features, menu) for features in finder.stream(self.photos.source, menu, self.known)
        )
        candidates, known = (
            Candidates(*(each.cpu() for each in Candidates.join(list(batches)))),
            self.known or self.photos.portions,
        )
        dishes = [torch.tensor([place.get(each.label, -1) for each in own]).long() for own in known]
        boxes = [torch.tensor([each.box or (0.0,) * 4 for each in own]).view(-1, 4) for own in known]
        return HeldTrays(candidates, dishes, boxes)

    def as_tensors(self) -> dict[str, Tensor]:
        boxes = [[row, *each.box] for row, own in enumerate(self.known) for each in own if each.box]
        return self.finder.state_dict() | {
            "rows": torch.from_numpy(self.photos.source.rows),
            "known": torch.tensor(boxes).view(-1, 5),
            "calibration": torch.tensor(astuple(self.calibration), dtype=torch.double),
            "cuts": torch.tensor(self.cuts, dtype=torch.double),
        }

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], training: Examples, finder: Finding) -> "Fold":
        """From `as_tensors`, into a new `finder`. Of the known portions, only the boxes are kept."""
        state = dict(tensors)
        photos, calibration = training.at(state.pop("rows").tolist()), Calibration(*state.pop("calibration").tolist())
        known: list[list[Portion]] = [[] for _ in photos.portions]
        for row, *box in state.pop("known").tolist():
            known[int(row)].append(Portion(NO_DISH, tuple(box)))
        cuts = state.pop("cuts").cpu().numpy() if "cuts" in state else 0.0
        finder.load_state_dict(state)
        return cls(photos, finder, known, calibration, cuts)


@dataclass(frozen=True)
class HeldOutBills:
    odds: Odds
    calibration: Calibration
    needed: int
    """How many more trays it takes at least, before any can go without a cashier. It is 0 if that is no help."""
    surest: np.ndarray
    """Whether each of the surest bills is right."""


class Tried(NamedTuple):
    """A bill for each photo of some folds."""

    confidence: np.ndarray
    right: np.ndarray
    counted: np.ndarray
    """Whether it is a telling tray, the first of its burst, and not stopped by unknown food."""


def calibrated(folds: Sequence[Fold], promise: float) -> HeldOutBills:
    odds = fit_odds(HeldTrays.join([fold.held for fold in folds])) if folds else Odds()
    confidence, right, counted = tried([(fold, odds, Calibration()) for fold in folds])
    confidence, right = confidence[counted], right[counted]
    (calibration, needed), first = calibrate_bills(confidence, right, promise), right[surest(confidence, promise)]
    return HeldOutBills(odds, calibration, needed if more_bills_could_do(first, promise) else 0, first)


def tried(folds: Sequence[tuple[Fold, Odds, Calibration]]) -> Tried:
    confidence, right, counted = [], [], []
    for fold, odds, calibration in folds:
        portions, boxes = (each.numpy() for each in likeliest(*odds.portions(fold.held.candidates)))
        bills = [make_bill(*each, calibration.bias, calibration.temperature) for each in zip(portions, boxes)]
        confidence += [bill.confidence for bill in bills]
        right += [bill.counts == Counter(own.tolist()) for bill, own in zip(bills, fold.held.dishes)]
        counted += list(fold.held.telling.numpy() & fold.photos.first_frames & [not bill.unknown for bill in bills])
    return Tried(np.array(confidence), np.array(right, bool), np.array(counted, bool))


def unattended(folds: Sequence[tuple[Fold, Odds, Calibration]], whole: HeldOutBills, promise: float) -> np.ndarray:
    """Give the folds their `cuts`. Returns whether each bill is right that those let go without a cashier.

    As in use, a cut comes from bills that the `whole` was fitted on, and meets a bill that its odds have not seen.
    Where the other bills alone fall just short of a promise, the whole's cut stands.
    """
    confidence, right, counted = tried([(fold, whole.odds, whole.calibration) for fold, *_ in folds])
    cuts = np.full(len(right), ALWAYS_UNSURE)
    cuts[counted] = cuts_without_each(confidence[counted], right[counted], promise)
    cuts[cuts == ALWAYS_UNSURE] = whole.calibration.threshold
    confidence, right, counted = tried(folds)
    for (fold, *_), own in zip(folds, np.split(cuts, np.cumsum([len(fold.held.dishes) for fold, *_ in folds]))):
        fold.cuts = own
    return right[counted & (confidence >= cuts)]


def divisions(training: Examples, folds: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each fold, the places of the photos to learn from, and of those to ask about."""
    lists = [sorted({str(each.label) for each in own}) for own in training.portions]
    corrections = np.isin(training.source.rows, training.source.dataset.manifest.corrections)
    dealt = deal_trays(lists, training.groups, corrections, folds)
    found = (divided(lists, dealt == fold) for fold in range(folds))
    return [(rest, asked) for rest, asked in found if len(asked) and any(lists[row] for row in rest)]


def divided(lists: Sequence[list[str]], held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A held-out tray is not asked about if it has a dish that the others lack, since no fit could know that."""
    rest = np.flatnonzero(~held)
    known = {dish for row in rest.tolist() for dish in lists[row]}
    return rest, np.flatnonzero(held & [known.issuperset(own) for own in lists])


def deal_trays(lists: Sequence[list[str]], groups: Sequence[str], corrections: np.ndarray, folds: int) -> np.ndarray:
    """A fold for each tray. Corrections are dealt last, and in their order, so that a new one moves no other tray.

    With few trays, a new deal alone moves F1 by ten points, which would hide what the night's corrections did.
    """
    combinations = ["|".join(own) if len(own) > 1 else "" for own in lists]
    links = combinations if len(set(combinations)) > COMBINATIONS_A_FOLD * folds else [""] * len(lists)
    filed = np.flatnonzero(~corrections).tolist()
    first = deal_folds(
        _rarest([lists[row] for row in filed]).tolist(),
        units([groups[row] for row in filed], [links[row] for row in filed]),
        folds,
    )
    together = units(groups, links)
    fold_of = {together[row]: fold for row, fold in zip(filed, first)}
    return np.array([fold_of.setdefault(unit, len(fold_of) % folds) for unit in together])


def _rarest(lists: Sequence[list[str]]) -> np.ndarray:
    """A number for each tray's rarest dish, which stands in for its class."""
    counts = Counter(dish for own in lists for dish in own)
    return np.unique([min(own, key=counts.__getitem__, default="") for own in lists], return_inverse=True)[1]
