"""Changes to a menu that need a model: photos and names must be encoded before they can be added."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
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
from pipeline.model.item import pack, unpack
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.record import Example
from pipeline.model.run import Run
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError, Unwritable, some

log = logging.getLogger(__name__)

KINDS = {
    "add": "additions",
    "remove": "removals",
    "rename": "new names",
    "off-menu": "sets of photos that are not ours",
    "withdraw": "withdrawals of photos",
}


class Editor:
    """Opening one makes a menu ready for a model, whichever run its changes were made to."""

    def __init__(self, run: Run, model: Model, menu: Menu | None = None) -> None:
        self.run, self.model, self.menu = run, model, menu or Menu(run)
        self._head = head_class(model)
        self.encoder = PhotoEncoder(run.dataset, model.context.configs, model.context.hardware)
        for backbone in model.context.backbones:
            texts = self.menu.record.texts.all(f"{backbone.description.weights.digest} ")
            new = texts.keys() - backbone.text.memory.keys()
            backbone.text.memory |= {key: torch.from_numpy(unpack(texts[key])) for key in new}
        if lacking := sorted(self.menu.given.keys() - self.menu.examples.keys()):
            self._encode_again(lacking)

    def _encode_again(self, digests: Sequence[str]) -> None:
        """The first releases kept only a photo's vector. It serves any run with the same backbones."""
        menu, backbones = self.menu, self.run.encoding.split()[0]
        earlier = {key.split()[-1]: each for key, each in menu.record.examples.all(f"{backbones} ").items()}
        for digest in digests:
            if photo := menu.record.photos.get(digest):
                self._keep_photos(photo)
            elif digest in earlier:
                menu.keep({}, {digest: earlier[digest]}, {})
        menu.replay()
        if lost := {menu.given[digest].name or "off-menu" for digest in digests if digest not in menu.examples}:
            menu.conflicts.append(f"the photos that were added to {some(sorted(lost))} were not kept. Add them again")

    def follow_run(self) -> None:
        """For a new run: keep what its menu needs encoded, and say where the changes conflict with its dataset."""
        menu = self.menu
        self._keep_texts([item.label for item in menu if item.trained is None])
        if menu.record.is_stored:
            with suppress(Unwritable):
                menu.save()
        if counts := Counter(KINDS[change.action] for change in menu.changes.values()):
            log.info("The menu has %s", some(f"{count} {kind}" for kind, count in counts.items()))
        for conflict in (*menu.conflicts, *self._conflicts_of_photos()):
            log.warning("The menu conflicts with the dataset: %s", conflict)

    def _conflicts_of_photos(self) -> Iterable[str]:
        menu, dishes = self.menu, self.menu.dishes
        for label, item in menu.removed.items():
            known = dishes.known.get(dishes.ids[label])
            if new := set(item.trained or ()) - {*(known.photos if known else ()), *menu.corrections}:
                yield f"{item.name!r} stays removed, though it has {len(new)} new photos. `menu add` brings it back"
        for item in menu if menu.given else ():
            changes = (menu.given[digest] for digest in item.trained or () if digest in menu.given)
            for name, count in Counter(each.name for each in changes if each.dish != dishes.ids[item.label]).items():
                yield f"{count} photos of {item.name!r} were given to {name or 'off-menu'!r}, and stay with it"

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
        """A bad name is refused before anything changes."""
        (label, name), digests, model = self.menu.identify(dish), self._keep_photos(photos), self.model
        if not self.menu.knows(label):
            readers = [each.context.text for each in model.namers if each.context.backbone.has_text]
            if not (readers or digests or self._head.method_scores(model, label)):
                raise PipelineError(f"This run cannot go by a name alone, so {name!r} needs an example photo.")
            for reader in readers:
                reader.refuse_long(f"a photo of {name}")
            self._keep_texts([label])
        self.menu.add(label, name, digests)

    def add_off_menu(self, photos: Picture | Iterable[Picture]) -> None:
        if not self._head.learns_off_menu:
            raise PipelineError("A run of format 1 never calls a photo off the menu. Train it again first.")
        self.menu.add(NO_DISH, "", self._keep_photos(photos))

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

    def _keep_photos(self, images: Picture | Iterable[Picture]) -> list[str]:
        """Returns their digests."""
        photos, vectors = self.embed(images, self._head.example_vectors)
        contents, examples = {}, {}
        for photo, vector, thumbnail in zip(photos, vectors, self.model.thumbnails(photos)):
            digest = digest_bytes(content := photo.content())
            contents[digest], examples[digest] = content, Example(pack(vector), pack(thumbnail, np.uint8))
        self.menu.keep(contents, examples, {})
        return list(examples)

    def _keep_texts(self, labels: Sequence[Label]) -> None:
        """The record holds the texts of added dishes, so that predicting needs no text tower."""
        model = self.model
        sizes = [len(backbone.text.memory) for backbone in model.context.backbones]
        for prototypes in model.namers:
            prototypes.describe(labels)
        if scored := [label for label in labels if self._head.method_scores(model, label)]:
            Scorer(model.method, scored)
        for backbone, size in zip(model.context.backbones, sizes):
            memory, weights = backbone.text.memory, backbone.description.weights.digest
            new = islice(reversed(memory), len(memory) - size)
            self.menu.keep({}, {}, {f"{weights} {key}": pack(memory[key].numpy()) for key in new})
