"""A `Finder` proposes candidate portions, and turns what it sees of each into probabilities."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label, Portion
from pipeline.encoders.description import Frame
from pipeline.features.crops import canvases, find_copies, thumbnails
from pipeline.features.source import Features, FeatureSource, FeatureSpec
from pipeline.methods.base import Context, Examples
from pipeline.methods.parts import Estimated

MOST_PORTIONS = 32
CERTAIN = 1e4
"""A cue or a strangeness that outweighs any weight."""
STEEPNESS = 10.0
"""How far the log-odds of unknown food rise between a usual tray of ours and the cut."""
EMPTY = (*(f"a photo of an empty {thing}" for thing in ("tray", "plate", "bowl", "table")), "a blank image")
FOOD = ("a photo of food", "a photo of a meal on a tray")
LEAST_EMPTINESS, EMPTINESS_SLOPE = 0.03, 200.0

Known = Sequence[Sequence[Portion]]
"""Each photo's portions, with boxes where they are given or have been worked out."""


class Candidates(NamedTuple):
    boxes: Tensor
    """[B, K, 4]"""
    cues: Tensor
    """[B, K, C] whose weighted sum is the log-odds that it is a portion."""
    scores: Tensor
    """[B, K, P] for which dish it is."""
    strangeness: Tensor
    """[B, K] which rises as it looks less like any of them."""
    food: Tensor
    """[B, K] the probability that it is not an empty dish."""

    @classmethod
    def join(cls, parts: Sequence["Candidates"]) -> "Candidates":
        return cls(*(torch.cat(column) for column in zip(*parts)))


class Odds(NamedTuple):
    """What held-out trays say of a finder's candidates."""

    weights: Tensor
    """[C] of the cues."""
    temperature: Tensor
    """Of the scores."""
    slope: Tensor
    cut: Tensor
    """The log-odds that food is unknown are `slope` times how far its strangeness is above this."""


class HeldTrays(NamedTuple):
    """The candidates of a finder that never saw these photos, beside the truth."""

    candidates: Candidates
    counts: Tensor
    """[N, S] each dish's portions."""
    dishes: Tensor
    """[N, K] the dish of the known portion that each candidate covers, or -1."""

    @classmethod
    def join(cls, parts: Sequence["HeldTrays"]) -> "HeldTrays":
        candidates, *rest = zip(*parts)
        return cls(Candidates.join(candidates), *(torch.cat(column) for column in rest))

    @property
    def telling(self) -> Tensor:
        """[N] A photo of one portion is far easier than a tray, and says nothing of how a tray will go."""
        return self.counts.sum(1) != 1


class Emptiness(Estimated):
    """Training may hold no empty tray, so the backbone's text tower is asked what one looks like."""

    texts: Tensor
    cut: Tensor

    def fit(self, context: Context, pooled: Tensor) -> None:
        """The cut lies well above what the `pooled` vectors [N, D] of the training food reach."""
        if context.backbone.has_text and len(pooled):
            self.keep(texts=context.text.embed([*EMPTY, *FOOD]))
            usual, high = self._emptiness(pooled).quantile(context.numbers([0.5, 0.99]))
            self.keep(cut=(2 * high - usual).clamp(min=LEAST_EMPTINESS))

    def forward(self, pooled: Tensor) -> Tensor:
        """[N] the probability that there is food."""
        if not hasattr(self, "cut"):
            return torch.ones_like(pooled[:, 0])
        return (EMPTINESS_SLOPE * (self.cut - self._emptiness(pooled))).sigmoid()

    def _emptiness(self, pooled: Tensor) -> Tensor:
        cosines = F.normalize(pooled, dim=-1) @ self.texts.T
        return cosines[:, : len(EMPTY)].amax(1) - cosines[:, len(EMPTY) :].amax(1)


class Finder(Estimated, ABC):
    prior: ClassVar[tuple[float, ...]]
    """The weights of its cues before any tray has been held out."""

    context: Context
    reads: tuple[FeatureSpec, ...]
    frame: Frame
    """The square in which it needs a photo."""
    odds: Tensor
    """`Odds`, laid end to end."""

    @abstractmethod
    def encode_menu(self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]) -> Any:
        """What `candidates` needs of some dishes. `added` and `strangers` hold results of `examples`."""

    @abstractmethod
    def candidates(self, features: Features, menu: Any) -> Candidates: ...

    @abstractmethod
    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        """[B, D] for photos that each show one dish."""

    @abstractmethod
    def fit_odds(self, held: HeldTrays) -> Odds: ...

    @abstractmethod
    def portions(self, candidates: Candidates, odds: Odds) -> Tensor:
        """[B, K, P + 1] the probability that each candidate is each dish, and then that it is unknown food."""

    def stream(self, source: FeatureSource, known: Known = ()) -> Iterator[Features]:
        """All that `candidates` reads of some photos. Their `known` boxes may save work, and change no answer much."""
        return source.stream(self.reads)

    @property
    def kept_odds(self) -> Odds:
        return Odds(self.odds[:-3], *self.odds[-3:])

    def keep_odds(self, odds: Odds) -> None:
        self.keep(odds=torch.cat([each.flatten().float() for each in odds]).to(self.context.hardware.device))


def shared_out(there: Tensor, candidates: Candidates, odds: Odds) -> Tensor:
    """As `Finder.portions`, from the probability [B, K] that each candidate is a portion at all."""
    strange = (odds.slope * (candidates.strangeness - odds.cut)).sigmoid()[..., None]
    kinds = torch.cat([(1 - strange) * (candidates.scores / odds.temperature).softmax(-1), strange], dim=-1)
    return (there * candidates.food)[..., None] * kinds


def text_reader(context: Context) -> Context:
    """The backbone that is best at naming things: the first with a text tower, or else the first."""
    return next((each for each in context.each if each.backbone.has_text), context.each[0])


class CorrectedTrays(Estimated):
    thumbnails: Tensor
    dishes: Tensor
    """[N, K] places among the trained dishes, and -1 where there is no portion."""
    boxes: Tensor

    def __bool__(self) -> bool:
        return hasattr(self, "thumbnails")

    def fit(self, photos: Examples, placed: Known, seen: Sequence[object], frame: Frame) -> None:
        corrections, place = set(photos.source.dataset.manifest.corrections), {label: i for i, label in enumerate(seen)}
        rows = [row for row, each in enumerate(photos.source.rows) if each in corrections]
        if not (rows := [row for row in reversed(rows) if len(placed[row]) < MOST_PORTIONS]):
            return
        dishes, boxes = torch.full((len(rows), MOST_PORTIONS), -1), torch.zeros(len(rows), MOST_PORTIONS, 4)
        for number, row in enumerate(rows):
            for slot, (label, box) in enumerate(placed[row]):
                dishes[number, slot], boxes[number, slot] = place[label], torch.tensor(box)
        small = torch.cat([thumbnails(canvases([photos.source.photo(row)], frame)) for row in rows])
        self.keep(thumbnails=small, dishes=dishes, boxes=boxes)

    def forward(self, pixels: Tensor, portions: Tensor, boxes: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`portions` and `boxes` anew. `columns` has each trained dish's place in the former."""
        nearest, is_copy = find_copies(pixels, self.thumbnails)
        is_copy = is_copy[:, None, None]
        dishes = F.pad(columns, (1, 0), value=-1)[self.dishes[nearest] + 1]
        given = dishes[..., None] == torch.arange(int(portions.shape[2]), device=portions.device)
        return torch.where(is_copy, given.float(), portions), torch.where(is_copy, self.boxes[nearest], boxes)
