"""Changes to a menu that need a model: photos and names must be encoded before they can be added."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Label
from pipeline.features.graph import Photo
from pipeline.features.pixels import PhotoEncoder, Picture, expand, picture_name
from pipeline.features.source import FeatureSource
from pipeline.methods.scorer import Scorer
from pipeline.model.heads import head_class
from pipeline.model.item import pack
from pipeline.model.menu import Change, Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError


class Editor:
    def __init__(self, run: Run, model: Model) -> None:
        self.run, self.model, self.menu = run, model, Menu(run)
        self._head = head_class(model)
        self.encoder = PhotoEncoder(run.dataset, model.context.configs, model.context.hardware)

    def embed(
        self, images: Picture | Iterable[Picture], vectors: Callable[[Model, FeatureSource], Iterable[Tensor]]
    ) -> tuple[list[Photo], np.ndarray]:
        """The photos, and their `vectors` [N, D], which have all backbones side by side."""
        pictures, model = list(expand(images)), self.model
        if not pictures:
            return [], np.zeros(
                (0, sum(model.context.each[spec.backbone].backbone.width for spec in model.pooled)), np.float32
            )
        source = self.encoder.source(pictures)
        parts = [part.cpu() for part in vectors(model, source)]
        for place, fault in source.faults.items():
            raise PipelineError(f"The photo {picture_name(pictures[place], place)} cannot be used: {fault}.")
        return source.photos, torch.cat(parts).numpy()

    def add(self, dish: tuple[str, str] | str, photos: Picture | Iterable[Picture]) -> None:
        label, name = self.menu.identify(dish)
        self.make(self.with_photos(Change(action="add", label=label, name=name), photos))

    def add_off_menu(self, photos: Picture | Iterable[Picture]) -> None:
        if not self._head.learns_off_menu:
            raise PipelineError("A run of format 1 never calls a photo off the menu. Train it again first.")
        self.make(self.with_photos(Change(action="off-menu", label=NO_DISH), photos))

    def withdraw(self, photos: Picture | Iterable[Picture], dish: str | None) -> None:
        digests, pictures = self.menu.given_to(dish) if dish else [], list(expand(photos))
        for place, photo in enumerate(self.encoder.source(pictures).photos):
            if (digest := digest_bytes(photo.content())) not in self.menu.given:
                raise PipelineError(
                    f"The photo {picture_name(pictures[place], place)} was not given to `menu add` or `menu off-menu`."
                )
            digests.append(digest)
        if not digests:
            raise PipelineError("Name some photos that were given to the menu, or a dish that was given some.")
        self.menu.withdraw(digests)

    def with_photos(self, change: Change, images: Picture | Iterable[Picture]) -> Change:
        photos, vectors = self.embed(images, self._head.example_vectors)
        examples = {}
        for photo, vector in zip(photos, vectors):
            examples[digest := digest_bytes(content := photo.content())] = pack(vector)
            self.menu.keep_photo(digest, content)
        return change.model_copy(update={"photos": list(examples), "examples": list(examples.values())})

    def make(self, change: Change) -> None:
        """A new dish's texts go into the change, so that predicting needs no text tower."""
        if change.action == "add" and not self.menu.knows(change.label):
            model = self.model
            reads_text = any(each.context.backbone.has_text for each in model.namers)
            if not (reads_text or change.examples or self._head.method_scores(model, change.label)):
                raise PipelineError(f"This run cannot go by a name alone, so {change.name!r} needs an example photo.")
            change = change.model_copy(update={"texts": list(self._texts(change.label, change.name))})
        self.menu.make(change)

    def _texts(self, label: Label, name: str) -> Iterator[dict[str, str]]:
        """For each backbone, the texts that a new dish adds. A bad name is refused here, before anything changes."""
        model = self.model
        memories = [backbone.text.memory for backbone in model.context.backbones]
        sizes = [len(memory) for memory in memories]
        for prototypes in model.namers:
            if prototypes.context.backbone.has_text:
                prototypes.context.text.refuse_long(f"a photo of {name}")
            prototypes.describe([label])
        if self._head.method_scores(model, label):
            Scorer(model.method, [label])
        for memory, size in zip(memories, sizes):
            yield {key: pack(memory[key].numpy()) for key in islice(reversed(memory), len(memory) - size)}
