"""Fit every ingredient on every backbone and view, and keep the blend that best predicts held-out photos."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.manifest import Label, Vocabulary
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.best.ingredients import INGREDIENTS, ClassTexts, Ingredient, Prior
from pipeline.methods.best.stacking import Component, IngredientFolds, ScoredPhotos, helps, spreads, stack
from pipeline.methods.class_means import Ridges
from pipeline.methods.settings import BestSettings
from pipeline.scoring.calibration import score_held_out

SUBJECTS = (
    "food, drink, footwear, clothing, accessory, furniture, product, tool, vehicle, animal, plant, scene, building, "
    "material, artwork, object"
).split(", ")
PLAIN = "a photo of {}"

MOST_SCORES = 2_000_000
"""Photos × classes in one round. Beyond it, the round takes a sample of its photos."""
LEAST_ADAPTED = 5000
"""The adapters need one epoch to be some tens of steps."""
LARGEST_WORLD = 256
"""An open world up to this size supplies wrong answers to every round, so that the blend suits it too."""


class Wording(nn.Module):
    subject: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.settings = context, context.config.section(BestSettings)
        self.register_buffer("subject", torch.tensor(-1))

    def choose(self, pooled: Tensor) -> str | None:
        """Take the subject that most photos are nearest to, unless the settings leave no use for one."""
        if self.settings.quick or self.settings.templates or not self.context.backbone.has_text:
            return None
        self.subject = (pooled @ self._embed([PLAIN], SUBJECTS).T).argmax(1).bincount().argmax()
        return SUBJECTS[self.subject]

    def _embed(self, templates: Sequence[str], texts: Sequence[object]) -> Tensor:
        """Unit features [texts, D], averaged over the templates; zeros for a backbone without a text tower."""
        if not self.context.backbone.has_text:
            return torch.zeros(len(texts), self.context.backbone.width, device=self.subject.device)
        parts = (
            self.context.text.embed([template.replace("{}", str(text)) for text in texts]) for template in templates
        )
        return F.normalize(sum(parts, torch.zeros(())), dim=-1)

    @property
    def _own(self) -> list[str]:
        return [PLAIN] if self.subject < 0 else [PLAIN, f"{PLAIN}, a type of {SUBJECTS[self.subject]}"]

    def classes(self, labels: Sequence[Label]) -> ClassTexts:
        words, numbers = self.context.vocabulary.extended(labels), self.context.numbers
        places = numbers(words.number(labels))
        templates = self.settings.templates or self._own
        texts, objects = (
            self._embed(templates, labels),
            self._embed(self.settings.object_templates or self._own, words.objects),
        )
        attributes = self._embed([PLAIN if self.subject < 0 else f"{PLAIN} {SUBJECTS[self.subject]}"], words.attributes)
        towards_objects = F.normalize(texts + self.settings.object_weight * objects[places[:, 1]], dim=-1)
        return ClassTexts(texts, towards_objects, attributes, objects, places, self.context.seen_rows(labels))


def with_rivals(labels: list[Label]) -> list[Label]:
    """The classes that held-out photos are ranked among."""
    words = Vocabulary.of(labels)
    return words.open_world() if len(words.attributes) * len(words.objects) <= LARGEST_WORLD else labels


class Best(Method[list[tuple[Any, Tensor]], list[Any]]):
    version = 6
    sections = (BestSettings, Ridges)
    compares_backbones = True

    weights: Tensor
    """[2, S] of the kept ingredients' scores, for seen classes and for unseen ones."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = context.config.section(BestSettings)
        self.ridges = self.context.config.section(Ridges)
        self._wordings = list(map(Wording, context.each))
        self.wordings = nn.ModuleList(self._wordings)
        self._use(
            {component: INGREDIENTS[component.ingredient]() for component in self._possible()},
            torch.zeros(2, 0),
        )
        self.register_load_state_dict_pre_hook(Best._keep_saved)

    @classmethod
    def build(cls, context: Context) -> "Best":
        return cls(context)

    @classmethod
    def seed(cls, config: Config) -> None:
        return None

    def _possible(self) -> Iterator[Component]:
        quick = self.settings.quick
        for context, name in product(self.context.each, self.settings.ingredients):
            kind = INGREDIENTS[name]
            if (kind.needs_text and not context.backbone.has_text) or (context.place and not kind.reads_photo):
                continue
            if quick and name in ("neighbours", "words", "adapters"):
                continue
            views = context.config.views if name == "means" and not quick else ["original"]
            yield from (Component(name, context.spec(view=view)) for view in views)

    def _use(self, ingredients: Mapping[Component, Ingredient], weights: Tensor) -> None:
        self.components, self.reads = (
            dict(ingredients),
            tuple(dict.fromkeys(component.spec for component in ingredients)),
        )
        self.ingredients = nn.ModuleDict({component.key: ingredient for component, ingredient in ingredients.items()})
        self.register_buffer("weights", weights)

    def _keep_saved(self, state: dict[str, Tensor], *_: object) -> None:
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

    def choose_wording(self, vectors: Features) -> Iterator[str]:
        for context, wording in zip(self.context.each, self._wordings):
            if context.spec() in vectors and (subject := wording.choose(vectors[context.spec()])):
                yield f"{context.backbone.name} takes these for photos of {subject}"

    def fit(self, data: TrainingData) -> Fit:
        words, numbers = self.context.vocabulary, self.context.numbers
        vectors = {spec: F.normalize(data.train.source.read(spec), dim=-1) for spec in self.reads}
        notes, compositional = list(self.choose_wording(vectors)), len(words.seen) < len(words.labels)
        labels = with_rivals(data.labels) if compositional else data.labels
        # Only rounds that hold pairs which do not exist can say what plausibility adds.
        tried = [each for each in self.components if each.ingredient != "plausibility" or labels != data.labels]
        adapters = [each for each in tried if each.ingredient == "adapters"]
        tried = [each for each in tried if each not in adapters]
        truth, column = data.train.truth(words.seen), numbers(data.train.truth(labels))
        hold_out = IngredientFolds(
            tried, self.ridges, vectors, self.classes(words.seen), self.classes(labels), numbers(truth), column
        )

        most, whole = max(256, MOST_SCORES // len(labels)), hold_out.fit(slice(None))
        folds = min(2, self.settings.folds) if self.settings.quick else self.settings.folds
        folds = folds if data.val else max(2, folds)
        rounds = score_held_out(hold_out.fold, truth, data.train.groups, folds, most, compositional) if folds else []
        rounds = [replace(each, share=1 / len(rounds) / (2 if data.val else 1)) for each in rounds]
        if val := data.val and data.val.sample(most):
            features = {spec: F.normalize(val.source.read(spec), dim=-1) for spec in self.reads}
            rounds.append(
                hold_out.round(whole, slice(None), features, numbers(val.truth(labels)), 0.5 if rounds else 1)
            )
        # With nothing to hold out, the training photos give each score's spread and count for nothing else.
        rounds = rounds or [hold_out.round(whole, slice(None), vectors, column, 0)]

        owners = [(component, score) for component, each in whole.items() for score in each.scores]
        weights, kept = self._choose([each.sample() for each in rounds], whole)
        shares = dict(zip(whole, weights.split([len(each.scores) for each in whole.values()], dim=1)))
        adapters = [each for each in adapters if each.spec in {other.spec for other in kept}]
        if adapters and compositional and len(truth) >= LEAST_ADAPTED and self.settings.adapter_weight:
            whole |= replace(hold_out, components=adapters).fit(slice(None))
            shares |= dict.fromkeys(adapters, weights.new_full((2, 1), self.settings.adapter_weight / len(adapters)))
            kept += adapters
            notes.append(f"It adds the adapters' scores, with a weight of {self.settings.adapter_weight:g}")
        kept = [each for each in self.components if each in kept]
        self._use({each: whole[each] for each in kept}, torch.cat([shares[each] for each in kept], dim=1))
        if views := sorted({spec.view for spec in self.reads} - {"original"}):
            notes.append(
                f"It kept the {' and '.join(views)} view, so this run cannot be exported. "
                "For one that can, add --views original"
            )
        shown = (weights.mean(0) * spreads(rounds)).nan_to_num(0).tolist()
        return Fit(chosen={self._name(*owner): weight for owner, weight in zip(owners, shown) if weight}, notes=notes)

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
            if (negative := is_prior & (weights.sum(0) < 0)).any():
                return stack(rounds, allowed & ~negative, shared)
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
        backbone = [self.context.each[component.spec.backbone].backbone.name] if len(self.context.each) > 1 else []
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
