"""`locate` fits two finders, and keeps the one that gets more held-out bills right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label, Portion
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.locate.apart import LIKELY_FULL, Apart
from pipeline.methods.locate.apart_training import ApartTraining
from pipeline.methods.locate.finder import CorrectedTrays, Finder, Known
from pipeline.methods.locate.heaped import Heaped
from pipeline.methods.locate.held_out import Fold, calibrated, divisions, unattended
from pipeline.methods.locate.patch_dishes import NEVER
from pipeline.methods.settings import LocateSettings
from pipeline.scoring.calibration import ALWAYS_UNSURE, Calibration
from pipeline.utils.errors import PipelineError

MOST_DISHES = 2000


class Locate(Method[Tensor, Tensor]):
    """As a `Method`, it scores how likely each dish is anywhere in a photo. Bills come from its `finder`."""

    version = 2
    sections = (LocateSettings,)
    locates = True

    stand_apart: Tensor
    folds: list[Fold]
    """Only `fit` sets these. Each fold is calibrated on the others, so its figures are not inflated."""
    calibration: Calibration

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if any((each.config.tokens.grid or each.backbone.grid) < each.backbone.grid for each in context.each):
            raise PipelineError("`locate` needs every patch. Run `pipeline precompute` with --set tokens.grid=null.")
        if len(context.vocabulary.labels) > MOST_DISHES:
            raise PipelineError(f"`locate` takes at most {MOST_DISHES:,} dishes.")
        self.settings = context.config.section(LocateSettings)
        self.heaped, self.apart, self.corrected = Heaped(context), Apart(context), CorrectedTrays()
        self.reads = self.heaped.reads
        self.register_buffer("stand_apart", torch.tensor(False))

    @classmethod
    def build(cls, context: Context) -> Self:
        torch.manual_seed(context.config.seed)
        return cls(context)

    @property
    def finder(self) -> Finder:
        return self.apart if self.stand_apart else self.heaped

    def fit(self, data: TrainingData) -> Fit:
        photos, promise, heaped = data.train, self.settings.promise, self.heaped
        divided, (patches, labels) = divisions(photos, self.settings.folds), heaped.fit(photos)
        self.folds = [
            Fold(photos.subset(asked), heaped.refitted(patches, labels, self.context.numbers(rest)))
            for rest, asked in divided
        ]
        held = [*self.folds, *([Fold(data.val, heaped)] if data.val else [])]
        best, placed = calibrated(heaped, held, promise), heaped.placed(photos, patches)
        chosen, trays = {"heaped": 100 * best.right}, any(len(own) > 1 for f in held for own in f.photos.portions)
        if self.settings.finder == "apart" or (self.settings.finder == "auto" and trays):
            to_beat = best.right if self.settings.finder == "auto" else 0
            if found := self._fit_apart(data, divided, placed, patches, to_beat):
                known, folds = found
                other = calibrated(self.apart, folds, promise)
                chosen["apart"] = 100 * other.right
                if other.right >= to_beat:
                    self.stand_apart.fill_(True)
                    held, self.folds = folds, folds[: len(divided)]
                    placed = known
        if not self.stand_apart:
            self.apart = Apart(self.context)
        chosen |= self._calibrate(held)
        self.corrected.fit(photos, placed, self.context.vocabulary.seen, self.finder.frame)
        self.to(self.context.hardware.device)
        kind = "stand apart, and are named from their crops" if self.stand_apart else "are heaped, and go by patches"
        return Fit(chosen=chosen, notes=[f"The portions {kind}"])

    def _fit_apart(
        self,
        data: TrainingData,
        divided: Sequence[tuple[np.ndarray, np.ndarray]],
        placed: Known,
        patches: Tensor,
        to_beat: float,
    ) -> tuple[list[list[Portion]], list[Fold]] | None:
        """The training portions and the folds. None if the votes miscount too often, which saves encoding crops."""
        photos, training = data.train, ApartTraining(self.apart, data.train, placed)
        finders = [training.with_votes(rest) for rest, _ in divided]
        training.with_votes(np.arange(len(placed)), self.apart)
        folds = [Fold(photos.subset(asked), finder) for finder, (_, asked) in zip(finders, divided)]
        folds += [Fold(data.val, self.apart)] if data.val else []
        if _rightly_counted(folds) < to_beat:
            return None
        known = training.known(self.heaped, patches)
        training.name(known, [(finder, rest) for finder, (rest, _) in zip(finders, divided)])
        for fold, (_, asked) in zip(folds, divided):
            fold.known = [known[row] for row in asked]
        return known, folds

    def _calibrate(self, held: Sequence[Fold]) -> dict[str, float]:
        """Returns what a user should know if no tray may go without a cashier."""
        finder, promise = self.finder, self.settings.promise
        whole = calibrated(finder, held, promise)
        finder.keep_odds(whole.odds)
        self.calibration = whole.calibration
        for fold in self.folds:
            others = calibrated(finder, [other for other in held if other is not fold], promise)
            fold.finder.keep_odds(others.odds)
            fold.calibration = others.calibration
        needed, surest = whole.needed, whole.surest
        if self.calibration.threshold < ALWAYS_UNSURE:
            # The folds' thresholds were chosen on other trays, so this is how the promise would fare in use.
            surest = np.concatenate([np.zeros(0, bool), *map(unattended, self.folds)])
            if not len(surest) or surest.mean() >= promise:
                return {"trays_needed": 0}
        self.calibration = replace(self.calibration, threshold=ALWAYS_UNSURE)
        for fold in self.folds:
            fold.calibration = replace(fold.calibration, threshold=ALWAYS_UNSURE)
        return {"trays_needed": needed, "surest_bills": len(surest), "surest_right": int(surest.sum())}

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        return self.context.seen_rows(labels)

    def encode_images(self, features: Features, classes: Tensor) -> Tensor:
        logs = self.heaped.logs(features, self.heaped.weights())
        return F.pad(self.heaped.presence(logs[..., :-1]), (1, 0), value=NEVER)

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
        return images[:, classes[columns] + 1]


@torch.no_grad()
def _rightly_counted(folds: Sequence[Fold]) -> float:
    """The share of the telling trays on which the votes find as many portions as there are."""
    right = []
    for fold in folds:
        finder = fold.finder
        assert isinstance(finder, Apart)
        fills = torch.cat([finder.boxes(features)[1] for features in fold.photos.source.stream(finder.reads)])
        found = (fills >= LIKELY_FULL).sum(1).tolist()
        right += [count == len(own) for count, own in zip(found, fold.photos.portions) if len(own) != 1]
    return float(np.mean(right)) if right else 0.0
