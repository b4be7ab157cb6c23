"""The `Finder` proposes candidate portions, and collects what the mixture, the patches and the crop say of each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Box, Label, Portion
from pipeline.encoders.description import Frame
from pipeline.features.crops import STEPS, rounded
from pipeline.features.source import Features, FeatureSource, FeatureSpec
from pipeline.methods.base import Context
from pipeline.methods.class_means import Ridges
from pipeline.methods.locate.looks import Emptiness, Looks, strangest
from pipeline.methods.locate.mixture import LEAST_AREA, PatchDishes, affine
from pipeline.methods.locate.odds import CERTAIN, MOST_PORTIONS, NAMING, Candidates, Odds, overlaps
from pipeline.methods.locate.votes import FEW_VOTES, Votes
from pipeline.methods.parts import Estimated, lookup
from pipeline.methods.prototypes import Constants, Prototypes

WORTH_A_CROP = 0.15
"""How likely a portion a candidate must be, by its patches and the prior weights, for its crop to be encoded."""
SAME_BOX, JITTER = 0.5, 0.08
"""The overlap from which a candidate takes a known portion's crop, and how far a found box's sides err."""
LIKELY_FULL = 0.45
"""How full of votes a box is that is as likely a portion as not."""
FOOD_AFTER_ALL = 0.3
"""How likely food a portion stays whose crop reads as an empty dish. It is not billed, but the bill is doubted."""
WHOLE_PHOTO, USUAL_AREA = (0.0, 0.0, 1.0, 1.0), 0.06

Known = Sequence[Sequence[Portion]]
"""Each photo's portions, with boxes where they are given or have been worked out."""


class Finding(Estimated, ABC):
    """What a head needs of a finder, whether it is today's or a stored run's."""

    context: Context
    reads: tuple[FeatureSpec, ...]
    frame: Frame
    """The square in which it needs a photo."""
    crops: FeatureSpec | None = None
    """Among a batch's features, the vectors [N, D] of the crops that `wanted` names."""

    @property
    def reader(self) -> Context:
        """The backbone that is best at naming things: the first with a text tower, or else the first."""
        return next((each for each in self.context.each if each.backbone.has_text), self.context.each[0])

    @abstractmethod
    def encode_menu(self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]) -> Any:
        """What `find` needs of some dishes. `added` and `strangers` hold results of `examples`."""

    @abstractmethod
    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        """[B, D] for photos that each show one dish."""

    @abstractmethod
    def find(self, features: Features, menu: Any) -> tuple[Tensor, Tensor]:
        """[B, K, P + 1] the probability that each candidate is each dish, and then unknown food; and its box."""

    def wanted(self, features: Features, menu: Any) -> tuple[Tensor, Tensor]:
        """The crops to encode: the photo [N] of each, and its box [N, 4]."""
        raise NotImplementedError

    def stream(self, source: FeatureSource, menu: Any, known: Known = ()) -> Iterator[Features]:
        """All that `find` reads. A candidate that covers a `known` box takes the crop that training has encoded."""
        start = 0
        for features in source.stream(self.reads):
            if self.crops:
                with torch.no_grad():
                    photos, boxes = self.wanted(features, menu)
                places = (start + photos).tolist()
                for row, place in enumerate(places if known else ()):
                    if own := [each.box for each in known[place] if each.box]:
                        overlap, nearest = overlaps(boxes[row : row + 1], boxes.new_tensor(own))[0][0].max(0)
                        boxes[row] = as_if_found(own[nearest]) if overlap >= SAME_BOX else boxes[row]
                features[self.crops] = self.reader.crops(source, places, boxes)
            yield features
            start += len(features[self.reads[0]])


class PatchMeans(Prototypes):
    """Prototypes of the mean of a portion's patches, which no text describes."""

    ridges = Ridges(covariance_ridge=0.1)

    def __init__(self, context: Context, width: int) -> None:
        super().__init__(context, Constants(lift=0))
        self.width = width

    def describe(self, labels: Sequence[Label]) -> Tensor:
        return torch.zeros(len(labels), self.width, device=self.context.hardware.device)


class CropMenu(NamedTuple):
    directions: Tensor
    strangers: Tensor | None
    """Whitened crops of what is not ours."""

    @classmethod
    def of(
        cls, namer: Prototypes, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> "CropMenu":
        return cls(namer.directions(labels, added), namer.whiten(torch.cat(list(strangers))) if strangers else None)


def crop_scores(namer: Prototypes, vectors: Tensor, menu: CropMenu) -> tuple[Tensor, Tensor]:
    """Of crops [N, D]: each dish's score [N, P], and their strangeness [N]."""
    scores = namer.evidence(vectors) @ menu.directions.T
    if menu.strangers is None:
        return scores, -scores.amax(1)
    whitened = namer.whiten(vectors)
    dish = (whitened @ menu.directions[:, : menu.strangers.shape[1]].T).amax(1)
    nearer = ((whitened @ menu.strangers.T).amax(1) - dish).clamp(min=0)
    return scores, namer.constants.stranger * nearer - scores.amax(1)


class PatchMenu(NamedTuple):
    weights: Tensor
    """The mixture's: of the dishes, then of the photos that are not ours, and then of the background."""
    means: Tensor
    by_name: Tensor
    """[P] whether only its name says what the dish looks like."""
    company: Tensor
    twice: Tensor


class TrayMenu(NamedTuple):
    patches: PatchMenu
    crops: CropMenu
    looks: tuple[Tensor, Tensor]


class Finder(PatchDishes, Looks, Finding):
    company: Tensor
    """[S, S] the log of how much more often two dishes share a tray than they would by chance."""
    twice: Tensor
    """[S] the log-odds that a tray which has the dish has more than one portion of it."""
    crops: FeatureSpec

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reads, self.frame = self.patches.specs, self.reader.crops.frame
        self.crops = replace(self.reader.spec(), kind="crops")
        self.votes = Votes(self.patches.width, self.grid)
        self.means, self.namer = PatchMeans(self.reader, self.patches.width), Prototypes(self.reader)
        self.empty_photo, self.empty_crop = Emptiness(), Emptiness()
        self.keep_odds(Odds())
        self._prior = self.odds

    @property
    def odds(self) -> Odds:
        return Odds(*(getattr(self, name) for name in Odds._fields))

    def keep_odds(self, odds: Odds) -> None:
        self.keep(**{name: each.to(self.context.hardware.device) for name, each in odds._asdict().items()})

    def patch_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor] = ()
    ) -> PatchMenu:
        rows = self.context.seen_rows(labels)
        unshown = (rows < 0) & self.context.numbers([row not in added for row in range(len(rows))])
        by_name = unshown & self.reader.backbone.has_text
        means = self.means.directions(labels, {row: self.patches(tokens) for row, tokens in added.items()})
        company, twice = lookup(lookup(self.company, rows).T, rows), lookup(self.twice, rows)
        return PatchMenu(self.menu_weights(labels, added, strangers), means, by_name, company, twice)

    def encode_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> TrayMenu:
        width = len(self.patches.centre)
        own, others = {row: each[:, :width] for row, each in added.items()}, [each[:, :width] for each in strangers]
        crops = {row: each[:, width:] for row, each in added.items()}, [each[:, width:] for each in strangers]
        looks = ([self.patches.centred(each, self.reader.place) for each in side] for side in (own.values(), others))
        return TrayMenu(
            self.patch_menu(labels, own, others), CropMenu.of(self.namer, labels, *crops), self.extended(*looks)
        )

    @torch.no_grad()
    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        """The dish's mean token, and its crop. A photo in which no portion stands out is a close view of one."""
        start, menu = 0, self.patch_menu(self.context.vocabulary.seen, {})
        for features in source.stream(self.reads):
            found = self.proposed(self.patches.of(features), menu)
            stands_out = found.shape[:, 0, 1:2].exp() > LIKELY_FULL
            boxes = torch.where(stands_out, found.boxes[:, 0], found.boxes.new_tensor(WHOLE_PHOTO))
            crops = self.reader.crops(source, range(start, start := start + len(boxes)), boxes)
            yield torch.cat([self.example(features), crops], dim=1)

    def proposed(self, patches: Tensor, menu: PatchMenu) -> Candidates:
        """By the patches [B, T, D] alone."""
        logs = affine(patches, menu.weights).log_softmax(-1)[..., : len(menu.by_name)]
        shown, dishes, least = logs.exp(), logs.softmax(-1), LEAST_AREA * self.grid**2
        votes = self.votes.gather(self.votes(patches), dishes, shown.sum(-1))
        within, taken = F.normalize(votes.weights, 1, -1), (votes.weights > 0).float()
        food, sides = (within @ shown).sum(-1).clamp(0.01, 0.99), votes.boxes[..., 2:] - votes.boxes[..., :2]
        area, count = sides[..., 0] * sides[..., 1] / USUAL_AREA + 1e-3, taken.sum(-1) / least + 0.01
        shape = torch.stack([votes.peak.exp(), votes.fill + FEW_VOTES, area, food / (1 - food), count], dim=-1).log()
        mixture, mass = (within @ dishes + 1e-3).log(), (taken @ shown / least + 0.01).log()
        means = (self.means.evidence((within @ patches).flatten(0, 1)) @ menu.means.T).view_as(mass)
        of_tray = (self.presence(logs)[:, None], torch.log1p(shown.sum(1, keepdim=True) / least), menu.twice)
        support = torch.stack([mass, *(each.expand_as(mass) for each in of_tray)], dim=-1)
        # The patches know nothing of a dish that has only a name. It stands with their runner-up, so its crop can win
        # only where they are in doubt. Whether there is a portion at all then goes by their favourite.
        scores = torch.stack([mixture, means], dim=-1)
        runner_up = scores.topk(min(2, len(menu.by_name)), dim=2).values[:, :, -1:]
        favourite = support.gather(2, mixture.argmax(2)[..., None, None].expand(-1, -1, 1, 4))
        scores, support = (
            torch.where(menu.by_name[:, None], *pair) for pair in ((runner_up, scores), (favourite, support))
        )
        likely = (scores @ self._prior.naming[:2]).softmax(-1) * (votes.fill[..., None] > LIKELY_FULL)
        company = (likely.sum(1, keepdim=True) - likely) @ menu.company
        evidence, ones = torch.cat([F.pad(scores, (0, 1)), company[..., None]], dim=-1), torch.ones_like(food)
        boxes = rounded(votes.boxes)
        return Candidates(boxes, shape, support, evidence, -CERTAIN * ones, ones, 0 * ones[:, :1], boxes[:, :1])

    def centred(self, tokens: Tensor) -> Tensor:
        """The reader's own tokens, as its looks take them. A blend of two dishes' would be novel."""
        return F.normalize(tokens.float(), dim=-1) - self.patches.centre[self.patches.part(self.reader.place)]

    def _cropped(self, found: Candidates) -> Tensor:
        """Each photo's strongest candidate is among them, so that no batch is empty."""
        there = self._prior.there(found)
        return (there >= WORTH_A_CROP) | (torch.arange(MOST_PORTIONS, device=there.device) == 0)

    def wanted(self, features: Features, menu: TrayMenu) -> tuple[Tensor, Tensor]:
        cropped = self._cropped(found := self.proposed(self.patches.of(features), menu.patches))
        return cropped.nonzero()[:, 0], found.boxes[cropped]

    def candidates(self, features: Features, menu: TrayMenu) -> Candidates:
        tokens, vectors = features[self.reader.spec("tokens")].float(), features[self.crops]
        cropped = self._cropped(found := self.proposed(self.patches.of(features), menu.patches))
        rows = cropped.flatten().long().cumsum(0).view_as(cropped) - 1
        scores, strangeness = crop_scores(self.namer, vectors, menu.crops)
        kind = self.context.numbers([float(name == "crop") for name in NAMING])
        novelty, box = strangest(self.novelty(self.centred(tokens[:, 1:]), menu.looks), self.reader.backbone.grid)
        has_food = self.empty_photo(tokens[:, 0])[:, None]
        return found._replace(
            evidence=found.evidence + (scores[rows] * cropped[..., None])[..., None] * kind,
            strangeness=torch.where(cropped, strangeness[rows], -CERTAIN),
            food=torch.where(cropped, self.empty_crop(vectors).clamp(min=FOOD_AFTER_ALL)[rows], 1) * has_food,
            novelty=novelty * (has_food > 0.5),
            novel_box=box,
        )

    def find(self, features: Features, menu: TrayMenu) -> tuple[Tensor, Tensor]:
        return likeliest(*self.odds.portions(self.candidates(features, menu)))


def likeliest(portions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The `MOST_PORTIONS` candidates that are most likely food, with empty ones added if there are fewer."""
    lacking = max(0, MOST_PORTIONS - int(portions.shape[1]))
    portions, boxes = (F.pad(each, (0, 0, 0, lacking)) for each in (portions, boxes))
    order = portions.sum(-1).topk(MOST_PORTIONS).indices[..., None]
    return portions.gather(1, order.expand(-1, -1, int(portions.shape[2]))), boxes.gather(1, order.expand(-1, -1, 4))


def as_if_found(known: Box) -> Tensor:
    """[4] a known box with its sides moved as far as a found one's err, or held-out crops would be too easy.

    The box itself seeds that, so its crop is the same every night.
    """
    box = rounded(torch.tensor(known))
    shifts = np.random.default_rng((box * STEPS).int().tolist()).uniform(-JITTER, JITTER, 4)
    return rounded(box + torch.tensor(shifts).float() * (box[2:] - box[:2]).repeat(2))
