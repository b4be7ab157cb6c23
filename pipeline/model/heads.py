"""Choose the kind of head for a stage or a model, and the heads of runs from earlier releases."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Examples
from pipeline.methods.locate.held_out import Fold
from pipeline.methods.registry import method_class
from pipeline.model.dish_head import DishHead
from pipeline.model.head import Head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.tray_head import TrayHead, by_fold
from pipeline.model.upgrade_trays import Heaped
from pipeline.scoring.calibration import ENOUGH_TRAYS, Calibration, best_parting
from pipeline.scoring.graded_trays import GradedTrays
from pipeline.scoring.prediction import Evidence
from pipeline.scoring.regions import LIKELY, least_sure


def head_for(stage: str) -> type[Head]:
    return TrayHead if method_class(stage).locates else DishHead


def head_class(model: Model) -> type[Head]:
    if model.method.locates:
        return FirstTrayHead if model.method.version == 1 else TrayHead
    return DishHead if model.prototypes else Format1Head


def make_head(model: Model, menu: Menu) -> Head:
    """For a run's menu as it stands, once an `Editor` has made that ready."""
    return head_class(model)(model, list(menu), menu.corrections)


class Format1Head(DishHead):
    """A run of format 1 has no prototypes. It goes on giving the answers that it gave."""

    learns_off_menu = False
    SHOTS = (1, 5)
    """The numbers of example photos for which its weights were fitted."""
    RULED_OUT = -1e30

    @classmethod
    def method_scores(cls, model: Model, label: Label) -> bool:
        return True

    @torch.no_grad()
    def __call__(
        self, features: Features, scores: Tensor | None = None, digests: Sequence[str] = ()
    ) -> Evidence[Tensor]:
        """A dish's example photos move its log-odds, by the photo's likeness to them."""
        model, logs = self.model, self._method_logs(features, scores)
        vectors, weights, moved = model.whiten(features), model.calibrated.examples[model.names], logs
        for row, examples in self._examples.items():
            label, photos = self._labels[row], model.whiten(model.by_backbone(examples))
            column, fitted = self._scored.index(label), np.array(weights.with_text if label.composed else weights.alone)
            own, like, intercept = (float(np.interp(math.log(len(photos)), np.log(self.SHOTS), w)) for w in fitted.T)
            here = torch.arange(len(self._scored), device=logs.device) == column
            odds = logs[:, column] - logs.masked_fill(here, self.RULED_OUT).logsumexp(1)
            new = own * odds + like * 10 * vectors @ photos.mean(0) + intercept
            moved = moved + here * ((new if label.composed else torch.maximum(new, odds)) - odds)[:, None]
        never = torch.zeros_like(logs[:, 0], dtype=torch.bool)
        return Evidence(moved[:, self._columns].log_softmax(1), never, never)


class FirstTrayHead(TrayHead):
    """The first version of `locate` says whether each dish is there, and gives a map of where."""

    finder: Heaped

    @cached_property
    def _menu(self) -> Tensor:
        return self.finder.menu_weights(self._labels, self._added, self._strangers)

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> Evidence[Tensor]:
        every, calibration = self.finder.logs(features, self._menu), self.model.calibration
        own, background = every[..., : len(self.items)], every[..., -1:]
        logs = -F.softplus(-(self.finder.presence(own) + calibration.bias) / calibration.temperature)
        evidence = (own.exp() * F.softplus(own - background)).transpose(1, 2)
        outlines = self.finder.outlines(own, background)
        regions = torch.stack([outlines, evidence.reshape_as(outlines)], dim=2)
        return Evidence(logs, logs.amax(1).exp() < LIKELY, regions=regions)

    def cross_validated(
        self, training: Examples, saved: Mapping[str, Tensor], transductive: bool = False
    ) -> tuple[np.ndarray, GradedTrays] | None:
        context, folds = self.model.context, []
        for state in by_fold(saved, self.model):
            folds.append(Fold(training.at(state.pop("rows").tolist()), Heaped(context).to(context.hardware.device)))
            folds[-1].finder.load_state_dict(state)
        if not folds:
            return None
        scored = list(map(_scored, folds))
        for place, fold in enumerate(folds):
            fold.calibration = _calibration(scored[:place] + scored[place + 1 :] or scored)
        return np.concatenate([fold.photos.source.rows for fold in folds]), self._grade_folds(folds)


@torch.no_grad()
def _scored(fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """Each trained dish's score [N, S], and whether it is shown."""
    finder = fold.finder
    assert isinstance(finder, Heaped)
    batches = (finder.logs(features, finder.weights()) for features in fold.photos.source.stream(finder.reads))
    lists = ({each.label for each in own} for own in fold.photos.portions)
    shown = np.array([[label in own for label in finder.context.vocabulary.seen] for own in lists])
    return torch.cat([finder.presence(logs[..., :-1]) for logs in batches]).cpu().numpy(), shown


def _calibration(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> Calibration:
    """Platt's scaling. Photos of one dish fit no bias, and beside enough others they are left out."""
    scores, shown = map(np.concatenate, zip(*parts))
    if (shown.sum(1) > 1).sum() >= ENOUGH_TRAYS:
        scores, shown = scores[shown.sum(1) != 1], shown[shown.sum(1) != 1]
    has_bias, doubt = shown.sum(1).max() > 1, 1 / (shown.size + 2)
    targets = np.where(shown, 1 - doubt, doubt)

    def loss(both: np.ndarray) -> float:
        logits = (scores + (both[0] if has_bias else 0)) / np.exp(both[1])
        return float((np.logaddexp(0, logits) - targets * logits).sum() + both @ both / 2)

    bias, log_temperature = scipy.optimize.minimize(loss, [0, 0]).x.tolist()
    bias = bias if has_bias else 0.0
    probabilities = scipy.special.expit((scores + bias) / np.exp(log_temperature))
    right = ((probabilities >= LIKELY) == shown).all(1)
    return Calibration(bias, float(np.exp(log_temperature)), best_parting(least_sure(probabilities), right))
