"""Recognise new photos with a trained run, and change its menu without training."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.errors import PipelineError
from pipeline.evaluation.transduction import adapt, check_size
from pipeline.features.pixels import MapFolders, PhotoEncoder, Picture, expand, picture_name
from pipeline.menu.menu import Dish, Menu
from pipeline.methods.scorer import Scorer
from pipeline.recognition.classifier import Classifier, method_scores
from pipeline.recognition.model import Model
from pipeline.runs.run import Run

PHOTOS_AT_ONCE = 64


class Pair(NamedTuple):
    attribute: str
    object: str

    def __str__(self) -> str:
        return " ".join(self).strip()


@dataclass(frozen=True)
class Guess:
    attribute: str
    """Empty for a plain dish, whose `object` is then its name in lower case."""
    object: str
    probability: float
    name: str = ""
    """As the user spelt it."""


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The likeliest first; empty if the photo could not be read."""
    unsure: bool
    error: str | None = None
    off_menu: bool = False
    """Whether the photo seems to show none of the dishes. `top` then holds the least unlike."""


class Recognizer:
    """A trained run, ready for new photos. Any number of threads may share one; they take turns."""

    def __init__(self, run: Run, names: bool, settings: Mapping[str, Any]) -> None:
        self._model, self._menu, self._lock = Model.load(run, settings, names), Menu(run), threading.RLock()
        contexts = self._model.contexts
        self._encoder = PhotoEncoder(run.entries, [context.config for context in contexts], contexts[0].hardware)
        self._ready: tuple[tuple[str, ...] | None, Classifier] | None = None

    @classmethod
    def load(cls, run: Path | str, *, names: bool = False, settings: Mapping[str, Any] | None = None) -> "Recognizer":
        """Open a run folder. No cache is needed.

        Args:
            names: also use the names that the label table gave its compositions.
            settings: such as `{"menu.keep": 0.95}`, or `{"backbone": folder}` if local weights have moved.
        """
        return cls(Run.open(run), names, settings or {})

    @property
    def menu(self) -> list[Dish]:
        """The dishes that it chooses among."""
        with self._lock:
            return [item.dish for item in self._menu]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The (attribute, object) of each of those."""
        return [Pair(dish.attribute, dish.object) for dish in self.menu]

    def add(
        self,
        dish: tuple[str, str] | str,
        photos: Picture | Iterable[Picture] = (),
        *,
        masks: Path | str | None = None,
        depth_maps: Path | str | None = None,
    ) -> None:
        """Add a dish by its name or as (attribute, object), with example photos if you have some.

        The words need not be in the vocabulary. A dish that is already known can be given more photos. Examples
        need no masks or depth maps, so those two arguments are not read.
        """
        with self._lock:
            model, (label, name), examples = self._model, self._menu.identify(dish), self.embed(photos)
            composes = method_scores(model, label)
            known = self._menu.knows(label)
            if not (known or composes or len(examples) or any(p.context.backbone.has_text for p in model.prototypes)):
                raise PipelineError(f"This run's backbone reads no text, so {name!r} needs an example photo.")
            # Encoding the words now refuses bad ones before anything has changed.
            sizes = [len(context.text.memory) for context in model.contexts]
            if not known:
                for prototypes in model.prototypes:
                    prototypes.describe([label if label.composed else label.object])
                if composes:
                    Scorer(model.method, [label])
            texts = [
                {key: memory[key].numpy() for key in islice(reversed(memory), len(memory) - size)}
                for memory, size in zip((context.text.memory for context in model.contexts), sizes)
            ]
            self._menu.add(label, name, examples, texts)
            self._ready = None

    def remove(self, name: str) -> None:
        """Take a dish off the menu. Adding a trained dish again brings its training back."""
        with self._lock:
            self._menu.remove(name)
            self._ready = None

    def rename(self, old: str, new: str) -> None:
        """Change what a dish is called. How it is recognised stays the same."""
        with self._lock:
            self._menu.rename(old, new)
            self._ready = None

    def save(self) -> None:
        """Keep the changes to the menu in the run folder, after any that were saved there before."""
        with self._lock:
            if self._menu.save():
                self._ready = None

    def embed(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """The photos' pooled vectors [N, D] in fp32, as the backbone gives them, or several side by side."""
        pictures, specs = list(expand(images)), self._model.pooled
        if not pictures:
            return np.zeros((0, sum(self._model.contexts[spec.backbone].backbone.width for spec in specs)), np.float32)
        with self._lock:
            source = self._encoder.source(pictures)
            parts = [torch.cat([features[spec] for spec in specs], dim=1).cpu() for features in source.stream(specs)]
        for place, fault in source.faults.items():
            raise PipelineError(f"The photo {picture_name(pictures[place], place)} cannot be used: {fault}.")
        return torch.cat(parts).numpy()

    def predict(
        self,
        images: Picture | Iterable[Picture],
        *,
        top: int = 5,
        transductive: bool = False,
        masks: Path | str | None = None,
        depth_maps: Path | str | None = None,
        only: Iterable[str] | None = None,
    ) -> list[Prediction]:
        """One prediction for each photo, in order. A folder stands for the photos in it.

        Args:
            images: paths, bytes, binary files or PIL images. One that cannot be read gets an `error`.
            top: how many guesses to keep.
            transductive: let the photos inform one another; each result then depends on the whole batch.
            masks, depth_maps: folders of these photos' maps, if the run was trained on imported ones.
            only: the names of the dishes to choose among, if not all.
        """
        return list(
            self.stream(images, top=top, transductive=transductive, masks=masks, depth_maps=depth_maps, only=only)
        )

    def stream(
        self,
        images: Picture | Iterable[Picture],
        *,
        top: int = 5,
        transductive: bool = False,
        masks: Path | str | None = None,
        depth_maps: Path | str | None = None,
        only: Iterable[str] | None = None,
    ) -> Iterator[Prediction]:
        """As `predict`, but each prediction is given as soon as it is made, so memory stays flat."""
        if top < 1:
            raise PipelineError("top must be at least 1.")
        classifier, pictures, start = self._classifier(only), expand(images), 0
        while part := list(islice(pictures, None if transductive else PHOTOS_AT_ONCE)):
            yield from self._predict(classifier, part, start, top, transductive, {"masks": masks, "depth": depth_maps})
            start += len(part)

    def _classifier(self, only: Iterable[str] | None = None) -> Classifier:
        with self._lock:
            names = None if only is None else (only,) if isinstance(only, str) else tuple(only)
            if not self._ready or self._ready[0] != names:
                self._ready = names, Classifier.of(self._model, self._menu, names)
            return self._ready[1]

    def _predict(
        self,
        classifier: Classifier,
        pictures: Sequence[Picture],
        start: int,
        top: int,
        transductive: bool,
        maps: MapFolders,
    ) -> Iterator[Prediction]:
        if transductive:
            check_size(len(pictures), len(classifier.items))
        with self._lock:
            source, model = self._encoder.source(pictures, maps), self._model
            batches = [(logs, off, features[model.pooled[0]]) for logs, off, features in classifier.stream(source)]
        rows = [row for logs, _, _ in batches for row in logs]
        if transductive and rows:
            rows = list(adapt(np.stack(rows), model.whitening(torch.cat([each for *_, each in batches])).cpu().numpy()))
        results = zip(rows, (flag for _, flags, _ in batches for flag in flags))
        for place, picture in enumerate(pictures):
            name = picture_name(picture, start + place)
            if place in source.faults:
                yield Prediction(name, [], True, str(source.faults[place]))
                continue
            logs, off_menu = next(results)
            ranked = (
                (classifier.items[c].dish, float(np.exp(logs[c]))) for c in np.argsort(-logs, kind="stable")[:top]
            )
            guesses = [Guess(dish.attribute, dish.object, probability, dish.name) for dish, probability in ranked]
            yield Prediction(name, guesses, guesses[0].probability < model.calibration.threshold, None, bool(off_menu))
