"""Food that is heaped on one plate. Each connected region of a dish's patches is a candidate portion."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Box, Label, Portion
from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Context, Examples
from pipeline.methods.locate.finder import (
    CERTAIN,
    STEEPNESS,
    Candidates,
    Emptiness,
    Finder,
    HeldTrays,
    Odds,
    shared_out,
    text_reader,
)
from pipeline.methods.locate.looks import drawn, fit_looks, food_novelty, food_shares, heaviest_regions, strangest
from pipeline.methods.locate.mixture import AT_ONCE, PatchLabels, affine
from pipeline.methods.locate.patch_dishes import LEAST_AREA, PatchDishes, log_odds
from pipeline.scoring.calibration import ENOUGH_TRAYS, logistic

MOST_DISHES, REGIONS = 15, 4
"""A tray's candidates are so many regions of each of its likeliest dishes."""
AREAS = (1 / 144, LEAST_AREA, 1 / 16)
"""A dish's best patches over these shares of the photo are cues for whether it is there."""
OTHER_DISH = 2.0
"""What another dish's score for a region stays behind at least. It matters when the region's own is not served."""
FAMILIAR = 0.97
"""The share of our own trays on which nothing is taken for unknown food."""


class PatchMenu(NamedTuple):
    weights: Tensor
    """Of the dishes, then of the photos that are not ours, and then of the background."""
    dishes: int
    looks: Tensor
    food: Tensor


class LookSample(NamedTuple):
    """Some training patches, as `Heaped` compares them."""

    photos: Tensor
    tokens: Tensor
    food: Tensor


class Heaped(PatchDishes, Finder):
    """The last candidate is the region that looks least like any training patch. It can only be unknown food."""

    prior = (0, 1, 0, 0, 0, 0, 3, 2)
    looks: Tensor
    """In the tokens of the backbone that names things. The short patch vectors have lost what no training photo had."""
    food: Tensor
    """[L] how often each look is food."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.frame = max((each.backbone.frame for each in context.each), key=lambda frame: frame.size)
        self.emptiness, self._reader = Emptiness(), text_reader(context)
        start = sum(each.backbone.width for each in context.each[: self._reader.place])
        self._own = slice(start, start + self._reader.backbone.width)

    def fit(self, photos: Examples) -> tuple[Tensor, PatchLabels]:
        """Returns what `refitted` needs of the photos."""
        patches, labels = self.read(photos)
        shares = self.learn(patches, labels, torch.arange(len(patches), device=patches.device))
        self._sample = self._look_sample(photos, labels, shares)
        self._learn_looks(self._sample)
        self.learn_outlines(patches, labels)
        with_food = self.context.numbers([bool(own) for own in photos.portions])
        self.emptiness.fit(self._reader, photos.source.read(self._reader.spec())[with_food])
        return patches, labels

    def refitted(self, patches: Tensor, labels: PatchLabels, rows: Tensor) -> "Heaped":
        """For some `rows` alone. The parts that know no dish by name are shared."""
        other = Heaped(self.context)
        other.patches, other.shaper, other.emptiness = self.patches, self.shaper, self.emptiness
        other.keep(draws_boxes=self.draws_boxes)
        other.learn(patches, labels, rows)
        other._learn_looks(LookSample(*(each[torch.isin(self._sample.photos, rows)] for each in self._sample)))
        return other

    def _look_sample(self, photos: Examples, labels: PatchLabels, shares: Tensor) -> LookSample:
        """Half of it is background, and each dish has as much as any other."""
        sizes = shares.new_full((len(self.offsets),), 1e-6).index_add_(
            0, labels.parts.flatten(), shares.sum(1).flatten()
        )
        sizes[-1] /= len(sizes)
        rows, places = drawn((shares / sizes[labels.parts][:, None]).sum(-1))
        tokens, start = shares.new_empty(len(rows), self._reader.backbone.width), 0
        for batch in map(self.patches.tokens, photos.source.stream(self.reads, AT_ONCE)):
            here = (rows >= start) & (rows < start + len(batch))
            tokens[here], start = self._centred(batch[rows[here] - start, places[here]]), start + len(batch)
        return LookSample(rows, tokens, 1 - shares[rows, places, 0])

    def _learn_looks(self, sample: LookSample) -> None:
        looks = fit_looks(sample.tokens)
        self.keep(looks=looks, food=food_shares(sample.tokens, sample.food, looks))

    def _centred(self, tokens: Tensor) -> Tensor:
        return tokens[..., self._own] - self.patches.centre[self._own]

    def encode_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> PatchMenu:
        looks = torch.cat([self.looks, *(F.normalize(self._centred(each)) for each in (*added.values(), *strangers))])
        food = F.pad(F.pad(self.food, (0, sum(map(len, added.values()))), value=1), (0, len(strangers)))
        return PatchMenu(self.menu_weights(labels, added, strangers), len(labels), looks, food)

    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        return map(self.example, source.stream(self.reads))

    def candidates(self, features: Features, menu: PatchMenu) -> Candidates:
        tokens = self.patches.tokens(features)
        every = affine(self.patches(tokens), menu.weights).log_softmax(-1)
        logs, novelties = every[..., : menu.dishes], food_novelty(self._centred(tokens), menu.looks, menu.food)
        dishes = self.presence(logs).topk(min(MOST_DISHES, menu.dishes)).indices
        own = logs.gather(2, dishes[:, None].expand(-1, self.grid**2, -1))
        mass, boxes = self._regions(own, every[..., -1:])
        within = F.normalize(mass, 1, -1).flatten(1, 2)
        is_own = (dishes[..., None] == torch.arange(menu.dishes, device=logs.device)).float()
        is_own = is_own[:, :, None].expand(-1, -1, REGIONS, -1).flatten(1, 2)
        means = within @ logs
        scores = (means - (means * is_own).sum(-1, keepdim=True)).clamp(max=0) - OTHER_DISH * (1 - is_own)
        peak, box = strangest(novelties, self.grid)
        strangeness = torch.cat([(within @ novelties[..., None])[..., 0], peak], dim=1)
        return Candidates(
            boxes=torch.cat([boxes.flatten(1, 2), box], dim=1),
            cues=F.pad(self._cues(own, mass.sum(-1)).flatten(1, 2), (0, 0, 0, 1)),
            scores=F.pad(scores, (0, 0, 0, 1)),
            strangeness=strangeness,
            food=self.emptiness(features[self._reader.spec("tokens")][:, 0].float())[:, None].expand_as(strangeness),
        )

    def _regions(self, logs: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
        """For the dishes of `logs` [B, T, M]: their probabilities within each region [B, M, R, T], and the boxes."""
        count, outlines = int(logs.shape[2]), self.outlines(logs, background).flatten(0, 1) + 1e-30
        probabilities = logs.exp().transpose(1, 2).reshape(-1, self.grid, self.grid) + 1e-30
        regions, boxes = heaviest_regions(outlines / outlines.amax((1, 2), keepdim=True), probabilities, REGIONS)
        mass = regions * probabilities[:, None]
        return mass.reshape(-1, count, REGIONS, self.grid**2), boxes.reshape(-1, count, REGIONS, 4)

    def _cues(self, logs: Tensor, masses: Tensor) -> Tensor:
        """[B, M, R, C]. A dish's first region stands for whether the dish is there. The others go by their size."""
        counts = [max(1, round(area * self.grid**2)) for area in AREAS]
        best = log_odds(logs.topk(max(counts), dim=1).values)
        whole = torch.log1p(logs.exp().mean(1) / LEAST_AREA)
        first = torch.stack([*(best[:, :count].mean(1) for count in counts), whole, torch.ones_like(whole)], dim=-1)
        sizes = (masses / self.grid**2 / LEAST_AREA + 1e-6).log()
        further = torch.stack([sizes, sizes - sizes[..., :1], torch.ones_like(sizes)], dim=-1)[:, :, 1:]
        further = further * (masses[:, :, 1:, None] > 0)
        return torch.cat([F.pad(first[:, :, None], (0, 3)), F.pad(further, (5, 0))], dim=2)

    def portions(self, candidates: Candidates, odds: Odds) -> Tensor:
        cues = candidates.cues[:, :-1]
        there = ((cues @ odds.weights).sigmoid() * _exists(cues)).reshape(-1, int(cues.shape[1]) // REGIONS, REGIONS)
        there = torch.minimum(there, there[..., :1]).flatten(1)
        portions = shared_out(F.pad(there, (0, 1), value=1), candidates, odds)
        return torch.cat([portions[:, :-1], F.pad(portions[:, -1:, -1:], (int(portions.shape[2]) - 1, 0))], dim=1)

    def fit_odds(self, held: HeldTrays) -> Odds:
        """A dish's nth region is a portion if the tray has n of that dish."""
        cues, scores = held.candidates.cues[:, :-1], held.candidates.scores[:, :-1]
        right = held.counts.gather(1, scores.argmax(-1)) > torch.arange(cues.shape[1]) % REGIONS
        used = _exists(cues) & held.telling[:, None]
        weights = torch.tensor(logistic(cues[used].numpy(), right[used].numpy(), self.prior))
        peaks, several = held.candidates.strangeness[:, -1], held.counts.sum(1) > 1
        peaks = peaks[several] if several.sum() >= ENOUGH_TRAYS else peaks
        usual, cut = torch.tensor([0, CERTAIN])
        if held.telling.any():
            usual, cut = peaks.quantile(torch.tensor([0.5, FAMILIAR]), interpolation="higher")
        return Odds(weights.float(), torch.ones(()), STEEPNESS / (cut - usual).clamp(min=1e-3), cut)

    @torch.no_grad()
    def placed(self, photos: Examples, patches: Tensor) -> list[list[Portion]]:
        """The photos' portions, each with a box. One that was given none gets a region of its dish."""
        return [
            own if all(each.box for each in own) else list(self._placed(own, patches[row : row + 1].float()))
            for row, own in enumerate(photos.portions)
        ]

    def _placed(self, portions: Sequence[Portion], patches: Tensor) -> Iterator[Portion]:
        counts = Counter(each.label for each in portions)
        logs = self.among_listed(patches, list(counts))
        mass, boxes = self._regions(logs[..., :-1], logs[..., -1:])
        for (label, count), masses, own in zip(counts.items(), mass[0].sum(-1), boxes[0]):
            found: list[Box] = [tuple(box) for box in own[masses >= masses[0] / (2 * count)][:count].tolist()]
            while len(found) < count:
                found = [*found[1:], *_halves(found[0])]
            yield from (Portion(label, box) for box in found)


def _exists(cues: Tensor) -> Tensor:
    """A dish may have fewer regions than it has room for. Those that it lacks have no cue."""
    return cues.abs().sum(-1) > 0


def _halves(box: Box) -> tuple[Box, Box]:
    left, top, right, bottom = box
    if right - left > bottom - top:
        return (left, top, middle := (left + right) / 2, bottom), (middle, top, right, bottom)
    return (left, top, right, middle := (top + bottom) / 2), (left, middle, right, bottom)
