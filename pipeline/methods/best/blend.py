"""Fit every ingredient on every backbone and view, and keep the blend that best predicts held-out photos."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.manifest import Label
from pipeline.data.splitting import deal_folds
from pipeline.errors import PipelineError
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.best.ingredients import INGREDIENTS
from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient
from pipeline.methods.best.ingredients.counts import Prior
from pipeline.methods.best.rounds import Component, HoldOut
from pipeline.methods.best.settings import BestSettings
from pipeline.methods.best.stacking import ScoredPhotos, helps, spreads, stack
from pipeline.methods.best.wording import Wording
from pipeline.methods.closed_form import ClosedFormSettings

log = logging.getLogger(__name__)

MOST_SCORES = 2_000_000
"""Photos × classes in one round. Beyond it, the round takes a sample of its photos."""
LARGEST_WORLD = 256
"""An open world up to this size supplies wrong answers to every round, so that the blend suits it too."""


class Best(Method[list[tuple[Any, Tensor]], list[Any]]):
    version = 3
    sections = (BestSettings, ClosedFormSettings)
    compares_backbones = True

    weights: Tensor
    """[2, S] of the kept ingredients' scores, for seen classes and for unseen ones."""

    def __init__(self, *contexts: Context) -> None:
        super().__init__(contexts[0])
        self.contexts, self.settings = contexts, contexts[0].config.section(BestSettings)
        self.ridges = self.context.config.section(ClosedFormSettings)
        self._wordings = list(map(Wording, contexts))
        self.wordings = nn.ModuleList(self._wordings)
        self._use(
            {component: INGREDIENTS[component.ingredient](self.ridges) for component in self._possible()},
            torch.zeros(2, 0),
        )
        self.register_load_state_dict_pre_hook(Best._keep_saved)

    @classmethod
    def build(cls, contexts: Sequence[Context]) -> "Best":
        return cls(*contexts)

    @classmethod
    def seed(cls, config: Config) -> None:
        return None

    @cached_property
    def _meets_open_world(self) -> bool:
        words = self.context.vocabulary
        return len(words.seen) < len(words.labels) and len(words.attributes) * len(words.objects) <= LARGEST_WORLD

    def _possible(self) -> Iterator[Component]:
        quick = self.settings.quick
        for context, name in product(self.contexts, self.settings.ingredients):
            kind = INGREDIENTS[name]
            if (kind.needs_text and not context.backbone.has_text) or (context.place and not kind.reads_photo):
                continue
            # Only rounds that hold pairs which do not exist can say what plausibility is worth.
            if (name == "plausibility" and not self._meets_open_world) or (quick and name in ("neighbours", "words")):
                continue
            views = context.config.views if name == "means" and not quick else ["original"]
            yield from (Component(name, context.spec(view=view)) for view in views)

    def _use(self, ingredients: Mapping[Component, Ingredient], weights: Tensor) -> None:
        if not ingredients:
            raise PipelineError("None of best.ingredients can be fitted with these backbones and settings. Add means.")
        self.components, self.reads = (
            dict(ingredients),
            tuple(dict.fromkeys(component.spec for component in ingredients)),
        )
        self.ingredients = nn.ModuleDict({component.key: ingredient for component, ingredient in ingredients.items()})
        self.register_buffer("weights", weights)

    def _keep_saved(self, state: dict[str, Tensor], *_: object) -> None:
        state.update({key: value.to(self.context.hardware.device) for key, value in state.items()})
        saved = {key.split(".")[1] for key in state if key.startswith("ingredients.")}
        self._use(
            {component: each for component, each in self.components.items() if component.key in saved}, state["weights"]
        )

    def classes(self, labels: Sequence[Label]) -> dict[int, ClassTexts]:
        """For each backbone in use."""
        return {
            place: self._wordings[place].classes(labels)
            for place in {component.spec.backbone for component in self.components}
        }

    def candidates(self) -> list[Label]:
        """The classes that held-out photos are ranked among."""
        words = self.context.vocabulary
        return words.open_world() if self._meets_open_world else words.labels

    def choose_wording(self, vectors: Features) -> None:
        for context, wording in zip(self.contexts, self._wordings):
            if context.spec() in vectors and (subject := wording.choose(vectors[context.spec()])):
                log.info("%s takes these for photos of %s", context.backbone.name, subject)

    def fit(self, data: TrainingData) -> Fit:
        words = self.context.vocabulary
        vectors = {spec: F.normalize(data.train.source.read(spec), dim=-1) for spec in self.reads}
        self.choose_wording(vectors)
        compositional, labels = len(words.seen) < len(words.labels), self.candidates()
        truths = (self.context.numbers(data.train.truth(classes)) for classes in (words.seen, labels))
        hold_out = HoldOut(
            list(self.components), self.ridges, vectors, self.classes(words.seen), self.classes(labels), *truths
        )

        most, whole = max(256, MOST_SCORES // len(labels)), hold_out.fit(slice(None))
        folds = [(rest, held[:: 1 + len(held) // most]) for rest, held in self._folds(data, compositional)]
        rounds = [hold_out.fold(rest, held, 1 / len(folds) / (2 if data.val else 1)) for rest, held in folds]
        if val := data.val and data.val.sample(most):
            features = {spec: F.normalize(val.source.read(spec), dim=-1) for spec in self.reads}
            truth = self.context.numbers(val.truth(labels))
            rounds.append(hold_out.round(whole, slice(None), features, truth, 0.5 if folds else 1))
        if not rounds:
            raise PipelineError(
                "`best` chooses its blend on held-out photos. It needs validation photos, or two to train on."
            )

        owners = [(component, score) for component, each in whole.items() for score in each.scores]
        weights, kept = self._choose([each.sample() for each in rounds], whole)
        used = [index for index, (component, _) in enumerate(owners) if component in kept]
        self._use({component: each for component, each in whole.items() if component in kept}, weights[:, used])
        shown = (weights.mean(0) * spreads(rounds)).nan_to_num(0).tolist()
        fit = Fit(chosen={self._name(*owner): weight for owner, weight in zip(owners, shown) if weight})
        asked = np.concatenate([held for _, held in folds]) if folds else np.zeros(0)
        if not (data.val or compositional) and len(asked) == len(data.train.labels):
            fit.held_out = torch.cat([each.blended(weights) for each in rounds]).cpu().numpy()[np.argsort(asked)]
        return fit

    def _folds(self, data: TrainingData, compositional: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The rows that each fold fits on, and those that it holds out.

        If the dataset has unseen classes, each fold also holds out some classes whole, to imitate them.
        """
        count = min(2, self.settings.folds) if self.settings.quick and data.val else self.settings.folds
        count = count if data.val else self.context.config.menu.folds
        if count < 2:
            return
        folds, truth = (
            np.array(deal_folds(data.train.labels, data.train.groups, count)),
            data.train.truth(self.context.vocabulary.seen),
        )
        class_folds = np.random.default_rng(0).permutation(truth.max() + 1)[truth] % max(count, 4)
        for fold in range(count):
            held = (folds == fold) | (compositional & (class_folds == fold))
            if held.any() and not held.all():
                yield np.flatnonzero(~held), np.flatnonzero(held)

    def _choose(
        self, rounds: Sequence[ScoredPhotos], fitted: Mapping[Component, Ingredient]
    ) -> tuple[Tensor, list[Component]]:
        """Start from the first backbone's original view. Another feature, or a bulky ingredient, must clearly help."""
        numbers, owners = self.context.numbers, [(each, i) for each in fitted.values() for i in range(len(each.scores))]
        expected = numbers([0.0 if index else each.expected for each, index in owners])
        is_prior = numbers([isinstance(each, Prior) for each, _ in owners])

        def weigh(components: Sequence[Component]) -> tuple[Tensor, Tensor]:
            allowed = numbers([component in components for component, each in fitted.items() for _ in each.scores])
            shared = expected / len({component.spec for component in components})
            weights, losses = stack(rounds, allowed, shared)
            # A split takes photos from the very classes that it tests. That must not count against common classes.
            if (perverse := is_prior & (weights.sum(0) < 0)).any():
                return stack(rounds, allowed & ~perverse, shared)
            return weights, losses

        groups = (
            [component for component, each in fitted.items() if (component.spec, each.bulky) == key]
            for key in product(self.reads, (False, True))
        )
        kept, *extras = filter(None, groups)
        weights, losses = weigh(kept)
        for extra in extras:
            if helps((tried := weigh(kept + extra))[1], losses):
                kept, (weights, losses) = kept + extra, tried
        return weights, kept

    def _name(self, component: Component, score: str) -> str:
        view = [] if component.spec.view == "original" else [f"{component.spec.view} view"]
        backbone = [self.contexts[component.spec.backbone].backbone.name] if len(self.contexts) > 1 else []
        return ", ".join([score, *view, *backbone])

    def encode_labels(self, labels: Sequence[Label]) -> list[tuple[Any, Tensor]]:
        """For each ingredient, its side of the classes and the weights [P, S] of its scores."""
        with torch.autocast(self.weights.device.type, enabled=False):
            classes = self.classes(labels)
            unseen = (next(iter(classes.values())).rows < 0).long()
            weights = self.weights[unseen].split([len(each.scores) for each in self.components.values()], dim=1)
            sides = (
                each.encode_labels(classes[component.spec.backbone]) for component, each in self.components.items()
            )
            return list(zip(sides, weights))

    def encode_images(self, features: Features, classes: list[tuple[Any, Tensor]]) -> list[Any]:
        with torch.autocast(self.weights.device.type, enabled=False):
            return [
                each.encode_images(F.normalize(features[component.spec], dim=-1))
                for component, each in self.components.items()
            ]

    def score(self, images: list[Any], classes: list[tuple[Any, Tensor]], columns: Tensor) -> Tensor:
        total = torch.zeros((), device=columns.device)
        with torch.autocast(self.weights.device.type, enabled=False):
            for ingredient, own, (side, weights) in zip(self.components.values(), images, classes):
                for score, weight in zip(ingredient.score(own, side, columns), weights[columns].unbind(1)):
                    total = total + weight * score
        return total
