"""Portions that stand apart, as bowls do. `Votes` find them, and each is then named from its own crop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import Label, Portion
from pipeline.features.crops import STEPS, rounded
from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Context
from pipeline.methods.locate.finder import (
    CERTAIN,
    MOST_PORTIONS,
    STEEPNESS,
    Candidates,
    Emptiness,
    Finder,
    HeldTrays,
    Known,
    Odds,
    shared_out,
    text_reader,
)
from pipeline.methods.locate.looks import novelty, strangest
from pipeline.methods.locate.mixture import Patches
from pipeline.methods.locate.votes import Votes
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.settings import LocateSettings
from pipeline.scoring.calibration import ENOUGH_TRAYS, calibrate, logistic

PATCH_WIDTH = 96
WORTH_A_CROP, LIKELY_FULL = 0.2, 0.45
"""How full of votes a box must be for its crop to be encoded, and for it to be as likely a portion as not."""
NOVEL_FILL = 0.6
"""What something novel counts as. It is probably a portion, and leaves its tray in doubt."""
SAME_BOX = 0.7
"""The overlap from which a candidate is a known portion."""
JITTER = 0.08
STRANGERS = 0.05
"""The share of portions that are taken to be off the menu, before they are looked at."""
USUAL_TEMPERATURE = 0.1
WHOLE_PHOTO = (0.0, 0.0, 1.0, 1.0)


class CropMenu(NamedTuple):
    directions: Tensor
    strangers: Tensor | None
    """Whitened crops of what is not ours."""


class Apart(Finder):
    prior = (4, -4 * math.log(LIKELY_FULL))
    looks: Tensor
    novel_from: Tensor
    """Training trays hardly ever have anything more novel than this beside their portions."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        finest, settings = (
            max(context.each, key=lambda each: each.backbone.grid),
            context.config.section(LocateSettings),
        )
        self.context, self.reader = context, text_reader(context)
        self.patches = Patches(finest, settings.model_copy(update={"width": PATCH_WIDTH, "smoothing": 0}))
        self.votes = Votes(min(PATCH_WIDTH, finest.backbone.width), finest.backbone.grid)
        self.namer, self.emptiness = Prototypes(self.reader), Emptiness()
        self.reads, self.frame = self.patches.specs, self.reader.crops.frame
        self.crops = replace(self.reader.spec(), kind="crops")
        """Among a batch's features, the vectors [N, D] of the crops that `wanted` names."""

    def boxes(self, features: Features) -> tuple[Tensor, Tensor]:
        """As `Votes.gather`. Votes know only such things as training had, so anything novel beside them counts too."""
        patches = self.patches(self.patches.tokens(features))
        boxes, fill = self.votes.gather(self.votes(patches))
        peak, box = self.strangest_beside(patches, boxes * (fill >= WORTH_A_CROP)[..., None])
        fill, order = torch.cat([fill, NOVEL_FILL * (peak > self.novel_from)], dim=1).topk(MOST_PORTIONS)
        return rounded(torch.cat([boxes, box], dim=1).gather(1, order[..., None].expand(-1, -1, 4))), fill

    def strangest_beside(self, patches: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """As `strangest`, for the patches outside some boxes [B, K, 4]."""
        centres = self.votes.centres
        inside = (centres > boxes[:, :, None, :2]) & (centres < boxes[:, :, None, 2:])
        outside = (inside[..., 0] & inside[..., 1]).sum(1) == 0
        return strangest(novelty(patches, self.looks) * outside, self.votes.grid)

    def wanted(self, features: Features) -> tuple[Tensor, Tensor]:
        """The crops to encode: the photo [N] of each, and its box [N, 4]."""
        boxes, fill = self.boxes(features)
        return _cropped(fill).nonzero()[:, 0], boxes[_cropped(fill)]

    def stream(self, source: FeatureSource, known: Known = ()) -> Iterator[Features]:
        """A candidate that covers a known box takes that one's crop, which training has encoded already."""
        start = 0
        for features in source.stream(self.reads):
            with torch.no_grad():
                photos, boxes = self.wanted(features)
            places = (start + photos).tolist()
            for row, place in enumerate(places if known else ()):
                if (covered := int(covering(boxes[row : row + 1], known[place]))) >= 0:
                    boxes[row] = as_if_found(known[place][covered])
            yield features | {self.crops: self.reader.crops(source, places, boxes)}
            start += len(features[self.reads[0]])

    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        """A photo in which no portion stands out is a close view of one."""
        start = 0
        for features in source.stream(self.reads):
            with torch.no_grad():
                boxes, fill = self.boxes(features)
            chosen = torch.where(fill[:, :1] >= LIKELY_FULL, boxes[:, 0], boxes.new_tensor(WHOLE_PHOTO))
            yield self.reader.crops(source, range(start, start := start + len(chosen)), chosen)

    def encode_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> CropMenu:
        whitened = self.namer.whiten(torch.cat(list(strangers))) if strangers else None
        return CropMenu(self.namer.directions(labels, added), whitened)

    def candidates(self, features: Features, menu: CropMenu) -> Candidates:
        (boxes, fill), vectors = self.boxes(features), features[self.crops]
        scores = self.namer.evidence(vectors) @ menu.directions.T
        strangeness = -scores.amax(1)
        if menu.strangers is not None:
            whitened = self.namer.whiten(vectors)
            dish = (whitened @ menu.directions[:, : menu.strangers.shape[1]].T).amax(1)
            nearer = ((whitened @ menu.strangers.T).amax(1) - dish).clamp(min=0)
            strangeness = strangeness + self.namer.constants.stranger * nearer
        cropped = _cropped(fill)
        rows = cropped.flatten().long().cumsum(0).view_as(fill) - 1
        return Candidates(
            boxes=boxes,
            cues=torch.stack([(fill + 1e-3).log(), torch.ones_like(fill)], dim=-1),
            scores=scores[rows],
            strangeness=torch.where(cropped, strangeness[rows], CERTAIN),
            food=torch.where(cropped, self.emptiness(vectors)[rows], 1),
        )

    def portions(self, candidates: Candidates, odds: Odds) -> Tensor:
        return shared_out((candidates.cues @ odds.weights).sigmoid(), candidates, odds)

    def fit_odds(self, held: HeldTrays) -> Odds:
        """The nth fullest box is a portion if the tray has n. A crop is a stranger to a menu that lacks its dish."""
        cues, named = held.candidates.cues, held.dishes >= 0
        right = held.counts.sum(1, keepdim=True) > torch.arange(cues.shape[1])
        weights = logistic(cues[held.telling].flatten(0, 1).numpy(), right[held.telling].flatten().numpy(), self.prior)
        scores, truth = held.candidates.scores[named].double(), held.dishes[named]
        temperature, slope, cut = USUAL_TEMPERATURE, 1.0, CERTAIN / 2
        if len(scores) and scores.shape[1] > 1:
            temperature = calibrate(scores.numpy(), truth.numpy(), np.ones(scores.shape[1], bool)).temperature
            without_own = scores.scatter(1, truth[:, None], -math.inf)
            slope, cut = unknown_from(-scores.amax(1).numpy(), -without_own.amax(1).numpy())
        return Odds(*(torch.tensor(each).float() for each in (weights, temperature, slope, cut)))


def unknown_from(ours: np.ndarray, strangers: np.ndarray) -> tuple[float, float]:
    """The slope and cut of `Odds`, from the strangeness of our own crops and of as many strangers.

    Where our crops are all very alike, a real stranger may be much nearer than those. The cut is then drawn in.
    """
    both = np.r_[ours, strangers]
    middle, spread = both.mean(), max(both.std(), 1e-6)
    cues = np.c_[(both - middle) / spread, np.ones_like(both)]
    gain, bias = logistic(cues, np.arange(len(both)) >= len(ours), (1, 0))
    slope = max(gain, 0.1) / spread
    cut, (usual, high) = middle - (bias + math.log(STRANGERS / (1 - STRANGERS))) / slope, np.quantile(ours, [0.5, 0.99])
    reach = max(3 * (high - usual), 1e-3)
    return (STEEPNESS / reach, usual + reach) if usual + reach < cut and len(ours) >= ENOUGH_TRAYS else (slope, cut)


def _cropped(fill: Tensor) -> Tensor:
    """Each photo's fullest box is among them, so that no batch is empty."""
    return (fill >= WORTH_A_CROP) | (torch.arange(int(fill.shape[1]), device=fill.device) == 0)


def as_if_found(portion: Portion) -> Tensor:
    """[4] a known box with its sides moved as far as a found one's err, or held-out crops would be too easy.

    The box itself seeds that, so its crop is the same every night.
    """
    box = rounded(torch.tensor(portion.box))
    shifts = np.random.default_rng((box * STEPS).int().tolist()).uniform(-JITTER, JITTER, 4)
    return rounded(box + torch.tensor(shifts).float() * (box[2:] - box[:2]).repeat(2))


def covering(boxes: Tensor, portions: Sequence[Portion]) -> Tensor:
    """[K] the place among `portions` of the one that each box [K, 4] covers, or -1."""
    if not portions:
        return torch.full((len(boxes),), -1)
    known = boxes.new_tensor([each.box for each in portions])
    shared = (boxes[:, None, 2:].minimum(known[:, 2:]) - boxes[:, None, :2].maximum(known[:, :2])).clamp(min=0).prod(-1)
    areas = [(each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, known)]
    overlap, place = (shared / (areas[0][:, None] + areas[1] - shared)).max(1)
    return torch.where(overlap >= SAME_BOX, place, -1).cpu()
