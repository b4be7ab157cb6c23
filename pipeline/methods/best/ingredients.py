"""The light models that `best` blends. Each is fitted in about a second, and gives some scores for each class."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.closed_form import ClosedFormSettings
from pipeline.methods.prototypes import regress
from pipeline.methods.whitening import Moments, Whitening

BATCH = 128
TEXT_PHOTOS = 2.0
"""How many photos the mean predicted from a class's text is worth."""


@dataclass(frozen=True)
class Classes:
    """Some classes, as an ingredient is told of them."""

    texts: Tensor
    """[P, D]"""
    leaning: Tensor
    """[P, D] the same texts, leaning towards their objects', which say most about how a class looks."""
    attributes: Tensor
    """[A, D] the texts of the words."""
    objects: Tensor
    words: Tensor
    """[P, 2] each class's attribute and object. Those of the vocabulary have the same places in every call."""
    rows: Tensor
    """[P] each class's place among the seen ones, or -1."""


class Ingredient(nn.Module, ABC):
    """It reads one vector a photo. Its buffers take their shapes when it is fitted or loaded."""

    scores: ClassVar[tuple[str, ...]]
    """What its scores are called in the report of the blend."""
    expected: ClassVar[float] = 0.0
    """The weight that its first score is given until held-out photos show otherwise, in standard deviations."""

    def __init__(self, ridges: ClosedFormSettings) -> None:
        super().__init__()
        self.ridges = ridges
        self.register_load_state_dict_pre_hook(_take_shapes)

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    @abstractmethod
    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        """`truth` [N] are places in `seen`, some of which may have no photo."""

    @abstractmethod
    def encode_labels(self, classes: Classes) -> Any: ...

    @abstractmethod
    def encode_images(self, vectors: Tensor) -> Any: ...

    @abstractmethod
    def score(self, images: Any, classes: Any, columns: Tensor) -> list[Tensor]:
        """Each is [B, K], or [K] if it is the same for all photos."""


def _take_shapes(module: Ingredient, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    module.keep(**{key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)})


def _lookup(table: Tensor, places: Tensor) -> Tensor:
    """Rows of a table, with zeros for places outside it."""
    inside = (places >= 0) & (places < len(table))
    return F.pad(table, (0, 0) * (table.ndim - 1) + (0, 1)).index_select(0, torch.where(inside, places, len(table)))


def _minimize(
    loss: Callable[[Tensor], Tensor], parameters: list[Tensor], photos: int, rate: float, least_steps: int
) -> None:
    """Adam on seeded batches of row numbers, for two epochs or `least_steps`, with a rate that falls to zero."""
    optimizer, generator = torch.optim.Adam(parameters, fused=True), torch.Generator().manual_seed(0)
    steps = max(least_steps, 2 * photos // BATCH)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        optimizer.zero_grad()
        loss(torch.randint(photos, (BATCH,), generator=generator)).backward()
        optimizer.step()


class Means(Ingredient):
    """The cosine to a class's mean in the whitened space. With few photos or none, its text predicts that mean."""

    scores, expected = ("class means",), 1.5

    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        moments = Moments.of(vectors.split(4096), truth.cpu(), len(seen.rows))
        space = Whitening(vectors.shape[1]).fit(moments, self.ridges.covariance_ridge).to(vectors.device)
        counts, means = moments.counts.to(vectors), moments.means.to(vectors) - space.centre
        text_centre = seen.leaning[counts > 0].mean(0)
        slope, intercept = regress(
            F.normalize(seen.leaning[counts > 0] - text_centre, dim=-1), means[counts > 0], self.ridges.text_ridge
        )
        self.keep(centre=space.centre, whitening=space.whitening, sums=means * counts[:, None])
        self.keep(text_centre=text_centre, slope=slope, intercept=intercept)

    def encode_labels(self, classes: Classes) -> Tensor:
        predicted = F.normalize(classes.leaning - self.text_centre, dim=-1) @ self.slope + self.intercept
        return F.normalize((_lookup(self.sums, classes.rows) + TEXT_PHOTOS * predicted) @ self.whitening, dim=-1)

    def encode_images(self, vectors: Tensor) -> Tensor:
        return F.normalize((vectors - self.centre) @ self.whitening, dim=-1)

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> list[Tensor]:
        return [images @ classes[columns].T]


class Text(Ingredient):
    """The backbone's own match to the texts of a class, its attribute and its object, each less what all share."""

    scores, expected = ("class text", "attribute text", "object text"), 0.5

    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        centres = torch.stack([texts.mean(0) for texts in (seen.texts[truth.unique()], seen.attributes, seen.objects)])
        self.keep(centre=vectors.mean(0), text_centres=centres)

    def encode_labels(self, classes: Classes) -> tuple[list[Tensor], Tensor]:
        texts = (classes.texts, classes.attributes, classes.objects)
        return [F.normalize(each - centre, dim=-1) for each, centre in zip(texts, self.text_centres)], classes.words

    def encode_images(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors - self.centre, dim=-1)

    def score(self, images: Tensor, classes: tuple[list[Tensor], Tensor], columns: Tensor) -> list[Tensor]:
        (own, *sides), words = classes
        return [images @ own[columns].T, *((images @ side.T)[:, words[columns, i]] for i, side in enumerate(sides))]


class Words(Ingredient):
    """Logistic heads for the attribute and the object, trained alone and together with the match to the class's text.

    They start from zero, so they also serve a backbone without a text tower.
    """

    scores = ("attribute head", "object head")
    RATE, SCALE, DROPOUT = 3e-3, 20.0, 0.2

    @torch.enable_grad()
    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        centre, pictured = vectors.mean(0), truth.bincount(minlength=len(seen.rows)) > 0
        self.keep(centre=centre, spread=(vectors - centre).norm(dim=1).mean().clamp(min=1e-6))
        inputs, texts = self._inputs(vectors), F.normalize(seen.texts - seen.texts[pictured].mean(0), dim=-1)
        heads = [
            inputs.new_zeros(len(words), inputs.shape[1], requires_grad=True)
            for words in (seen.attributes, seen.objects)
        ]
        text_weight, generator = inputs.new_full((), 0.3, requires_grad=True), torch.Generator().manual_seed(0)

        def loss(rows: Tensor) -> Tensor:
            kept = torch.rand(len(rows), inputs.shape[1], generator=generator) > self.DROPOUT
            batch, right = inputs[rows] * kept.to(inputs.device) * (self.SCALE / (1 - self.DROPOUT)), truth[rows]
            joint, total = text_weight * (batch[:, :-1] @ texts.T), torch.zeros(())
            for head, places in zip(heads, seen.words.T):
                own = batch @ head.T
                joint, total = joint + own.index_select(1, places), total + F.cross_entropy(own, places[right])
            return total + F.cross_entropy(joint.masked_fill(~pictured, -1e4), right)

        _minimize(loss, [*heads, text_weight], len(truth), self.RATE, least_steps=150)
        for name, head, places in zip(("attributes", "objects"), heads, seen.words.T):
            # A word without photos was only ever wrong. It is put level with the average word instead.
            trained = places[pictured].bincount(minlength=len(head)) > 0
            self.keep(**{name: (head - head[trained].mean(0)).detach() * trained[:, None]})

    def _inputs(self, vectors: Tensor) -> Tensor:
        """With a constant 1 at the end, for the heads' biases."""
        return F.pad((vectors - self.centre) / self.spread, (0, 1), value=1.0)

    def encode_labels(self, classes: Classes) -> tuple[list[Tensor], Tensor]:
        sizes = (len(classes.attributes), len(classes.objects))
        heads = zip((self.attributes, self.objects), sizes)
        return [F.pad(head, (0, 0, 0, size - len(head))) for head, size in heads], classes.words

    def encode_images(self, vectors: Tensor) -> Tensor:
        return self._inputs(vectors)

    def score(self, images: Tensor, classes: tuple[list[Tensor], Tensor], columns: Tensor) -> list[Tensor]:
        heads, words = classes
        return [(images @ head.T)[:, words[columns, side]] for side, head in enumerate(heads)]


class Prompts(Ingredient):
    """The `prompts` stage in small: each word's learned offset moves the text of every class that has the word."""

    scores = ("learned prompts",)
    RATE, SCALE = 6e-4, 100.0

    @torch.enable_grad()
    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        plain, absent = (seen.attributes, seen.objects), truth.bincount(minlength=len(seen.rows)) == 0
        moves = [torch.zeros_like(texts, requires_grad=True) for texts in plain]
        prefixes = vectors.new_zeros(3, vectors.shape[1], requires_grad=True)

        def loss(rows: Tensor) -> Tensor:
            batch, right = self.SCALE * vectors[rows], truth[rows]
            total = F.cross_entropy((batch @ _moved(seen, moves, prefixes[2]).T).masked_fill(absent, -1e4), right)
            for texts, move, prefix, places in zip(plain, moves, prefixes, seen.words.T):
                unused = places[~absent].bincount(minlength=len(texts)) == 0
                logits = batch @ F.normalize(texts + move + prefix, dim=-1).T
                total = total + F.cross_entropy(logits.masked_fill(unused, -1e4), places[right])
            return total

        _minimize(loss, [*moves, prefixes], len(truth), self.RATE, least_steps=300)
        centre = _moved(seen, moves, prefixes[2])[~absent].mean(0)
        self.keep(
            attributes=moves[0].detach(), objects=moves[1].detach(), prefix=prefixes[2].detach(), centre=centre.detach()
        )

    def encode_labels(self, classes: Classes) -> Tensor:
        return _moved(classes, (self.attributes, self.objects), self.prefix) - self.centre

    def encode_images(self, vectors: Tensor) -> Tensor:
        return vectors

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> list[Tensor]:
        return [images @ classes[columns].T]


def _moved(classes: Classes, moves: Sequence[Tensor], prefix: Tensor) -> Tensor:
    attributes, objects = map(_lookup, moves, classes.words.T)
    return F.normalize(classes.texts + attributes + objects + prefix, dim=-1)


class Prior(Ingredient):
    """How likely a class is before any photo is seen: by its own photo count, or else by those of its words.

    How common a class will be in use is a matter for validation. Folds only repeat the training set's own mix.
    """

    scores = ("photo count", "word counts")

    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        sizes = (len(seen.attributes), len(seen.objects), len(seen.rows))
        counts = [
            places[truth].bincount(minlength=size).float() for places, size in zip((*seen.words.T, seen.rows), sizes)
        ]
        own = counts[2].clamp(min=1).log()
        self.keep(
            attributes=counts[0].log1p(),
            objects=counts[1].log1p(),
            counts=counts[2],
            own=(own - own[counts[2] > 0].mean()) * (counts[2] > 0),
        )

    def encode_labels(self, classes: Classes) -> list[Tensor]:
        words = _lookup(self.attributes, classes.words[:, 0]) + _lookup(self.objects, classes.words[:, 1])
        unseen = _lookup(self.counts, classes.rows) == 0
        return [_lookup(self.own, classes.rows), (words - self.attributes.mean() - self.objects.mean()) * unseen]

    def encode_images(self, vectors: Tensor) -> None:
        return None

    def score(self, images: None, classes: list[Tensor], columns: Tensor) -> list[Tensor]:
        return [each[columns] for each in classes]


INGREDIENTS: dict[str, type[Ingredient]] = {
    "means": Means,
    "text": Text,
    "words": Words,
    "prompts": Prompts,
    "prior": Prior,
}
