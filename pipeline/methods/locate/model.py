"""`locate` fits a finder, and holds trays out to weigh its evidence and to test its promise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn, Self

import numpy as np
import torch

from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.locate.finder import Finder, Finding
from pipeline.methods.locate.held_out import Fold, calibrated, divisions, unattended
from pipeline.methods.locate.listed import CorrectedTrays
from pipeline.methods.locate.odds import NAMING
from pipeline.methods.locate.training import Training
from pipeline.methods.settings import LocateSettings
from pipeline.scoring.calibration import ALWAYS_UNSURE, Calibration
from pipeline.utils.errors import PipelineError

MOST_DISHES = 2000


class Locate(Method[None, None]):
    """It is trained and stored as a method is, and ranks no classes. Bills come from its `finder`."""

    version = 3
    sections = (LocateSettings,)
    locates = True

    folds: list[Fold]
    """Only `fit` sets these. Each fold is calibrated on the others, so its figures are not inflated."""
    calibration: Calibration

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if any((each.config.tokens.grid or each.backbone.grid) < each.backbone.grid for each in context.each):
            raise PipelineError("`locate` needs every patch. Run `pipeline precompute` with --set tokens.grid=null.")
        if len(context.vocabulary.labels) > MOST_DISHES:
            raise PipelineError(f"`locate` takes at most {MOST_DISHES:,} dishes.")
        self.settings, self.corrected = context.config.section(LocateSettings), CorrectedTrays()
        self.finder: Finding = Finder(context)
        self.reads = self.finder.reads

    @classmethod
    def build(cls, context: Context) -> Self:
        torch.manual_seed(context.config.seed)
        return cls(context)

    def fit(self, data: TrainingData) -> Fit:
        training, divided = Training(self.context, data.train), divisions(data.train, self.settings.folds)
        finders = [training.finder(rest) for rest, _ in divided]
        self.folds = [training.fold(asked, finder) for finder, (_, asked) in zip(finders, divided)]
        self.finder = finder = training.finder(np.arange(len(training.known)))
        chosen = self._calibrate(finder, finders, [*self.folds, *([Fold(data.val, finder)] if data.val else [])])
        placed = list(map(training.placed, range(len(training.known))))
        self.corrected.fit(data.train, placed, self.context.vocabulary.seen, finder.frame)
        self.to(self.context.hardware.device)
        return Fit(chosen=dict(zip(NAMING, finder.odds.naming.tolist())) | chosen)

    def _calibrate(self, finder: Finder, of_folds: Sequence[Finder], held: Sequence[Fold]) -> dict[str, float]:
        """Returns what a user should know if no tray may go without a cashier."""
        whole = calibrated(held, promise := self.settings.promise)
        finder.keep_odds(whole.odds)
        others = [calibrated([other for other in held if other is not fold], promise) for fold in held]
        self.calibration, surest, holds = whole.calibration, whole.surest, False
        if self.calibration.threshold < ALWAYS_UNSURE:
            judged = [(fold, each.odds, each.calibration) for fold, each in zip(held, others)]
            surest = unattended(judged, whole, promise)
            holds = len(surest) > 0 and surest.mean() >= promise
        for fold, own, each in zip(self.folds, of_folds, others):
            own.keep_odds(each.odds)
            fold.calibration = replace(each.calibration, threshold=0 if holds else ALWAYS_UNSURE)
        if holds:
            return {"trays_needed": 0}
        self.calibration = replace(self.calibration, threshold=ALWAYS_UNSURE)
        return {"trays_needed": whole.needed, "surest_bills": len(surest), "surest_right": int(surest.sum())}

    def score(self, *_: object) -> NoReturn:
        raise PipelineError("A run of `locate` bills trays, and ranks no classes.")

    encode_labels = encode_images = score  # type: ignore[assignment]
