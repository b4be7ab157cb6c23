"""Recognise new photos with a trained run, and change its menu without training."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.features.pixels import MapFolders, Picture, expand, picture_name
from pipeline.model.dish_head import DishHead
from pipeline.model.editor import Editor
from pipeline.model.head import Head
from pipeline.model.heads import make_head
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.scoring.prediction import Answers, Dish, Prediction
from pipeline.scoring.transduction import check_size
from pipeline.utils.errors import PipelineError

PHOTOS_AT_ONCE = 64


class Recognizer:
    """A trained run, ready for new photos. Any number of threads may share one; they take turns."""

    def __init__(self, run: Run, names: bool, settings: Mapping[str, Any]) -> None:
        self._editor, self._lock = Editor(run, Model.load(run, settings, names)), threading.RLock()
        self._model, self._menu = self._editor.model, self._editor.menu
        self._ready: Head | None = None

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
    def locates(self) -> bool:
        """Whether it finds several dishes in a photo, and so gives `items`."""
        return self._model.method.locates

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The (attribute, object) of each dish on the menu."""
        return [(dish.attribute, dish.object) for dish in self.menu]

    def add(self, dish: tuple[str, str] | str, photos: Picture | Iterable[Picture] = ()) -> None:
        """Add a dish by its name or as (attribute, object), with example photos if you have some.

        The words need not be in the vocabulary. A dish that is already known can be given more photos.
        """
        with self._lock:
            self._editor.add(dish, photos)
            self._ready = None

    def add_off_menu(self, photos: Picture | Iterable[Picture]) -> None:
        """Give examples of what is not ours. Photos like them are then called off the menu."""
        with self._lock:
            self._editor.add_off_menu(photos)
            self._ready = None

    def withdraw(self, photos: Picture | Iterable[Picture] = (), *, dish: str | None = None) -> None:
        """Take back photos that `add` or `add_off_menu` was given: these, and all those of a `dish` or "off-menu"."""
        with self._lock:
            self._editor.withdraw(photos, dish)
            self._ready = None

    def remove(self, name: str) -> None:
        """Take a dish off the menu. Adding it again brings back its training and its added photos."""
        with self._lock:
            self._menu.remove(name)
            self._ready = None

    def rename(self, old: str, new: str) -> None:
        """Change what a dish is called. How it is recognised stays the same."""
        with self._lock:
            self._menu.rename(old, new)
            self._ready = None

    def save(self) -> None:
        """Keep the changes to the menu in the run folder, after any that were saved there before.

        A change that no longer fits, because of those, is left out and reported.
        """
        with self._lock:
            self._ready = None
            self._menu.save()

    def embed(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """The photos' pooled vectors [N, D] in fp32, as the backbone gives them, or several side by side."""
        with self._lock:
            return self._editor.embed(images, DishHead.example_vectors)[1]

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
            images: paths, bytes, binary files, PIL images or RGB arrays. One that cannot be read gets an `error`.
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
        (head, served), pictures, start = self._classifier(only), expand(images), 0
        while part := list(islice(pictures, None if transductive else PHOTOS_AT_ONCE)):
            maps = {"masks": masks, "depth": depth_maps}
            yield from self._predict(head, served, part, start, top, transductive, maps)
            start += len(part)

    def _classifier(self, only: Iterable[str] | None) -> tuple[Head, list[int]]:
        """The head, and the places on its menu of the dishes that are asked for."""
        with self._lock:
            head = self._ready = self._ready or make_head(self._model, self._menu)
            if only is None:
                return head, []
            if not (asked := self._menu.find([only] if isinstance(only, str) else only)):
                raise PipelineError("There is no dish to choose among. Name at least one.")
            place = head.places(None)
            return head, [place[item.label] for item in asked]

    def _predict(
        self,
        head: Head,
        served: Sequence[int],
        pictures: Sequence[Picture],
        start: int,
        top: int,
        transductive: bool,
        maps: MapFolders,
    ) -> Iterator[Prediction]:
        if transductive:
            check_size(len(pictures), len(head.items))
        with self._lock:
            source = self._editor.encoder.source(pictures, maps)
            parts = [head.answers(batch, top, served) for batch in head.stream(source, transductive)]
        answers, rows = Answers.join(parts) if parts else None, count()
        for place, picture in enumerate(pictures):
            name = picture_name(picture, start + place)
            if answers and place not in source.faults:
                size = source.photos[place].size() if self.locates else (0, 0)
                yield answers.prediction(next(rows), name, head.dishes, size)
            else:
                yield Prediction(name, [], True, str(source.faults[place]))
