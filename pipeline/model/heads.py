"""Choose the kind of head for a stage or a model."""

import math

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.registry import method_class
from pipeline.model.dish_head import DishHead
from pipeline.model.first_tray_head import FirstTrayHead
from pipeline.model.head import Head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.tray_head import TrayHead
from pipeline.scoring.prediction import Evidence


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
    def __call__(self, features: Features, scores: Tensor | None = None) -> Evidence[Tensor]:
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
