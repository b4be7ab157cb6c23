"""The light models that `best` blends. Each is fitted in about a second, and gives some scores for each class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.prototypes import regress
from pipeline.methods.whitening import Moments, Whitening

COVARIANCE_RIDGE, TEXT_RIDGE, TEXT_PHOTOS = 3.0, 2.0, 2.0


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

    def __init__(self) -> None:
        super().__init__()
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
    return F.pad(table, (0, 0) * (table.ndim - 1) + (0, 1))[torch.where(inside, places, len(table))]


def _whiten(vectors: Tensor, truth: Tensor, classes: int) -> tuple[Moments, Whitening]:
    moments = Moments.of(vectors.split(4096), truth.cpu(), classes)
    return moments, Whitening(vectors.shape[1]).fit(moments, COVARIANCE_RIDGE).to(vectors.device)


class Means(Ingredient):
    """The cosine to a class's mean in the whitened space. With few photos or none, its text predicts that mean."""

    scores, expected = ("class means",), 1.5

    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        moments, space = _whiten(vectors, truth, len(seen.rows))
        counts, means = moments.counts.to(vectors), moments.means.to(vectors) - space.centre
        text_centre = seen.leaning[counts > 0].mean(0)
        slope, intercept = regress(
            F.normalize(seen.leaning[counts > 0] - text_centre, dim=-1), means[counts > 0], TEXT_RIDGE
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


class Kernel(Ingredient):
    """Kernel ridge regression onto the attribute, the object and the class, in the whitened space.

    It follows classes that have several looks, as a mean cannot. Beyond `LANDMARKS` photos, the kernel is taken to
    a sample of them (Nyström's method).
    """

    scores = ("attribute kernel", "object kernel", "class kernel")
    SHARPNESS, RIDGE, LANDMARKS = 3.0, 0.3, 2048

    def fit(self, vectors: Tensor, truth: Tensor, seen: Classes) -> None:
        _, space = _whiten(vectors, truth, len(seen.rows))
        whitened, generator = space(vectors), torch.Generator().manual_seed(0)
        landmarks = whitened[torch.randperm(len(truth), generator=generator)[: self.LANDMARKS]]
        sizes = [len(seen.attributes), len(seen.objects), len(seen.rows)]
        marks = torch.cat(
            [F.one_hot(places, size) for places, size in zip((*seen.words.T, seen.rows), sizes)], dim=1
        ).float()
        marks -= truth.bincount(minlength=sizes[2]).float() @ marks / len(truth)
        inner = self._kernel(landmarks, landmarks)
        inner.diagonal().add_(1e-3)
        # In the coordinates of this factor, the problem is an ordinary and well-conditioned ridge regression.
        factor = torch.linalg.cholesky(inner)
        products, sums = self.RIDGE * torch.eye(len(inner), device=inner.device), inner.new_zeros(sizes[2], len(inner))
        for part, right in zip(whitened.split(4096), truth.split(4096)):
            mapped = torch.linalg.solve_triangular(factor.T, self._kernel(part, landmarks), upper=True, left=False)
            products.addmm_(mapped.T, mapped)
            sums.index_add_(0, right, mapped)
        solved = torch.cholesky_solve(sums.T @ marks, torch.linalg.cholesky(products))
        attributes, objects, classes = torch.linalg.solve_triangular(factor.T, solved, upper=True).T.split(sizes)
        self.keep(centre=space.centre, whitening=space.whitening, landmarks=landmarks)
        self.keep(attributes=attributes, objects=objects, classes=classes)

    def _kernel(self, whitened: Tensor, landmarks: Tensor) -> Tensor:
        return (self.SHARPNESS * (whitened @ landmarks.T - 1)).exp()

    def encode_labels(self, classes: Classes) -> list[Tensor]:
        """Each class's column in the three outputs. The last column of each is zero, for what training never saw."""
        tables = (self.attributes, self.objects, self.classes)
        places = (*classes.words.T, classes.rows)
        return [torch.where(each < 0, len(table), each.clamp(max=len(table))) for each, table in zip(places, tables)]

    def encode_images(self, vectors: Tensor) -> list[Tensor]:
        kernel = self._kernel(F.normalize((vectors - self.centre) @ self.whitening, dim=-1), self.landmarks)
        return [F.pad(kernel @ table.T, (0, 1)) for table in (self.attributes, self.objects, self.classes)]

    def score(self, images: list[Tensor], classes: list[Tensor], columns: Tensor) -> list[Tensor]:
        return [output[:, places[columns]] for output, places in zip(images, classes)]


class Words(Ingredient):
    """Logistic heads for the attribute and the object, trained alone and together with the match to the class's text.

    Unlike the other ingredients it is discriminative, so it learns what sets similar words apart.
    """

    scores = ("attribute head", "object head")
    STEPS, BATCH, RATE, SCALE, DROPOUT = 150, 128, 3e-3, 20.0, 0.2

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
        optimizer, steps = (
            torch.optim.Adam([*heads, text_weight], fused=True),
            max(self.STEPS, 2 * len(truth) // self.BATCH),
        )
        for step in range(steps):
            rows = torch.randint(len(truth), (self.BATCH,), generator=generator)
            kept = torch.rand(self.BATCH, inputs.shape[1], generator=generator) > self.DROPOUT
            batch, right = inputs[rows] * kept.to(inputs.device) * (self.SCALE / (1 - self.DROPOUT)), truth[rows]
            logits, joint, loss = (
                [batch @ head.T for head in heads],
                text_weight * (batch[:, :-1] @ texts.T),
                torch.zeros(()),
            )
            for own, places in zip(logits, seen.words.T):
                joint, loss = joint + own.index_select(1, places), loss + F.cross_entropy(own, places[right])
            optimizer.zero_grad()
            (loss + F.cross_entropy(joint.masked_fill(~pictured, -1e4), right)).backward()
            optimizer.param_groups[0]["lr"] = self.RATE * (1 - step / steps)
            optimizer.step()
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
    "kernel": Kernel,
    "words": Words,
    "prior": Prior,
}
