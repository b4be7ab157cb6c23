"""Recognise new photos with a trained run, and teach it new dishes without training."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.special import log_softmax
from tqdm import tqdm

from pipeline.data.images import Unreadable, list_images
from pipeline.data.manifest import MAX_LABEL, Pair, spelling_key, tidy
from pipeline.errors import PipelineError
from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.examples import ExampleWeights
from pipeline.evaluation.transduction import adapt, check_size
from pipeline.files import locked
from pipeline.inference.encoder import Encoder, Picture
from pipeline.training.runs import ADDITIONS, Run
from pipeline.training.scoring import Scorer
from pipeline.training.tensors import load_tensors, save_tensors


@dataclass(frozen=True)
class Guess:
    attribute: str
    """Empty for a dish that was added by name, which is then its `object`."""
    object: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The likeliest first; empty if the photo could not be read."""
    unsure: bool
    error: str | None = None


class Recognizer:
    """A trained run, ready for new photos. It chooses among every pair of its dataset, and any that are added."""

    def __init__(self, run: Run, names: bool, settings: Mapping[str, Any]) -> None:
        self._run, self._method = run, run.with_names(run.method(settings)) if names else run.method(settings)
        self._calibration = Calibration(**run.fit(names)["calibration"])
        self._weights = ExampleWeights(**run.fit(names)["examples"])
        self._added = self._saved_additions()
        self._scorer: Scorer | None = None

    @classmethod
    def load(cls, run: Path | str, *, names: bool = False, settings: Mapping[str, Any] | None = None) -> "Recognizer":
        """Open a run folder. No cache is needed.

        Args:
            names: also use the dishes' names from the label table.
            settings: such as `{"compute.device": "cpu"}`, or `{"backbone": folder}` if local weights have moved.
        """
        return cls(Run.open(run), names, settings or {})

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The (attribute, object) pairs that it chooses among."""
        return list(self._pairs)

    @property
    def _pairs(self) -> list[Pair]:
        return list(dict.fromkeys([*self._run.vocabulary.pairs, *self._added]))

    def add(
        self,
        dish: tuple[str, str] | str,
        photos: Picture | Iterable[Picture] = (),
        *,
        masks: Path | str | None = None,
        depth_maps: Path | str | None = None,
    ) -> None:
        """Add a dish as (attribute, object), or by a name or description, with example photos if you have some.

        The words need not be in the vocabulary. A pair that is already known can be given photos too.
        """
        pair, pictures = self._pair(dish), _expand(photos)
        examples = self._added.get(pair, np.zeros((0, self._run.backbone.width), np.float32))
        if pictures:
            _, vectors, faults = self._look(pictures, masks, depth_maps)
            for index, fault in faults.items():
                raise PipelineError(f"The example {_label(pictures, index)} cannot be used: {fault}.")
            examples = np.unique(np.concatenate([examples, vectors]), axis=0)
        # Encoding the words now refuses a bad one before anything has changed.
        self._scorer = Scorer(self._method, list(dict.fromkeys([*self._pairs, pair])))
        self._added[pair] = examples

    def save(self) -> None:
        """Keep the added dishes in the run folder, beside any that were saved there before."""
        with locked(self._run.path / "train.lock"):
            added = self._saved_additions()
            for pair, vectors in self._added.items():
                added[pair] = np.unique(np.concatenate([added.get(pair, vectors), vectors]), axis=0)
            tensors = {str(index): torch.from_numpy(vectors) for index, vectors in enumerate(added.values())}
            save_tensors(
                self._run.path / ADDITIONS,
                tensors,
                {"pairs": list(added), "weights": self._run.backbone.weights.digest},
            )

    def predict(
        self,
        images: Picture | Iterable[Picture],
        *,
        top: int = 5,
        transductive: bool = False,
        masks: Path | str | None = None,
        depth_maps: Path | str | None = None,
    ) -> list[Prediction]:
        """One prediction for each photo, in order. A folder stands for the photos in it.

        Args:
            images: paths or PIL images. One that cannot be read gets an `error`, and stops nothing.
            top: how many guesses to keep.
            transductive: let the photos inform one another; each result then depends on the whole batch.
            masks, depth_maps: folders of these photos' maps, if the run was trained on imported ones.
        """
        if top < 1:
            raise PipelineError("top must be at least 1.")
        pictures, pairs = _expand(images), self._pairs
        if transductive:
            check_size(len(pictures), len(pairs))
        logs, pooled, faults = self._look(pictures, masks, depth_maps)
        vectors = self._whiten(pooled)
        examples = {
            pairs.index(pair): (self._whiten(v), bool(pair.attribute)) for pair, v in self._added.items() if len(v)
        }
        logs = log_softmax(self._weights.apply(logs, vectors, examples), axis=1)
        rows = iter(np.exp(adapt(logs, vectors) if transductive else logs))
        predictions = []
        for index in range(len(pictures)):
            if index in faults:
                predictions.append(Prediction(_label(pictures, index), [], True, str(faults[index])))
                continue
            row = next(rows)
            columns = np.argsort(-row, kind="stable")[:top]
            guesses = [Guess(pairs[c].attribute, pairs[c].object, float(row[c])) for c in columns]
            predictions.append(
                Prediction(_label(pictures, index), guesses, bool(row.max() < self._calibration.threshold))
            )
        return predictions

    @cached_property
    def _encoder(self) -> Encoder:
        context = self._method.context
        return Encoder(self._run, context.config, {"pooled", *self._method.reads}, context.hardware)

    def _look(
        self, pictures: Sequence[Picture], masks: Path | str | None, depth_maps: Path | str | None
    ) -> tuple[np.ndarray, np.ndarray, dict[int, Unreadable]]:
        """Log-probabilities [N, P] and pooled vectors [N, D] of the readable pictures, and the faults of the rest."""
        pairs, seen = self._pairs, set(self._run.vocabulary.seen)
        self._scorer = self._scorer or Scorer(self._method, pairs)
        scores, vectors = [np.zeros((0, len(pairs)))], [np.zeros((0, self._run.backbone.width), np.float32)]
        faults: dict[int, Unreadable] = {}
        with tqdm(total=len(pictures), unit=" photos", delay=5, leave=False) as bar:
            for failed, inputs in self._encoder.encode(pictures, {"masks": masks, "depth": depth_maps}):
                faults |= failed
                if inputs:
                    scores.append(self._scorer.matrix([inputs]))
                    vectors.append(inputs["pooled"].cpu().numpy())
                bar.update(len(failed) + (len(scores[-1]) if inputs else 0))
        logs = self._calibration.log_probabilities(np.concatenate(scores), np.array([pair in seen for pair in pairs]))
        return logs, np.concatenate(vectors), faults

    def _whiten(self, pooled: np.ndarray) -> np.ndarray:
        return self._run.space(torch.from_numpy(pooled)).numpy()

    def _pair(self, dish: tuple[str, str] | str) -> Pair:
        """The pair, in the spelling of any word that is already known."""
        words = ("", dish) if isinstance(dish, str) else tuple(dish)
        needed = words[isinstance(dish, str) :]
        if len(words) != 2 or not all(spelling_key(word) and len(word) <= MAX_LABEL for word in needed):
            raise PipelineError(
                f"Cannot add {dish!r}: give an attribute and an object, or a name, in up to {MAX_LABEL} characters."
            )
        if isinstance(dish, str) and (same := [p for p in self._pairs if spelling_key(str(p)) == spelling_key(dish)]):
            return same[0]
        known = [{spelling_key(word): word for word in side} for side in zip(*self._pairs)]
        return Pair(*(side.get(spelling_key(word), tidy(word)) for side, word in zip(known, words)))

    def _saved_additions(self) -> dict[Pair, np.ndarray]:
        if not (self._run.path / ADDITIONS).exists():
            return {}
        tensors, notes = load_tensors(self._run.path / ADDITIONS)
        if notes["weights"] != self._run.backbone.weights.digest:
            raise PipelineError(
                f"{self._run.path / ADDITIONS} was made with another backbone. Remove it and add again."
            )
        return {Pair(*pair): tensors[str(index)].numpy() for index, pair in enumerate(notes["pairs"])}


def _expand(images: Picture | Iterable[Picture]) -> list[Picture]:
    pictures: list[Picture] = []
    for image in [images] if isinstance(images, str | os.PathLike | Image.Image) else images:
        if isinstance(image, Image.Image) or not os.path.isdir(image):
            pictures.append(image)
        elif found := list_images(os.fspath(image)):
            pictures += found
        else:
            raise PipelineError(f"There is no photo in the folder {image}.")
    return pictures


def _label(pictures: Sequence[Picture], index: int) -> str:
    picture = pictures[index]
    return (
        str(getattr(picture, "filename", "") or f"image {index}") if isinstance(picture, Image.Image) else str(picture)
    )
