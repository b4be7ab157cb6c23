"""The two finders of `locate` before its version 3, as far as stored runs need them to answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label
from pipeline.features.crops import rounded
from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Context
from pipeline.methods.locate.finder import LIKELY_FULL, WHOLE_PHOTO, CropMenu, Finding, crop_scores, likeliest
from pipeline.methods.locate.looks import Emptiness, Looks, heaviest_regions, strangest
from pipeline.methods.locate.mixture import LEAST_AREA, PatchDishes, Patches, affine, log_odds
from pipeline.methods.locate.model import Locate
from pipeline.methods.locate.odds import CERTAIN, MOST_PORTIONS
from pipeline.methods.locate.votes import Votes
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.settings import LocateSettings


def _shared_out(there: Tensor, scores: Tensor, strangeness: Tensor, odds: Tensor) -> Tensor:
    """[B, K, P + 1]. `odds` ends with the scores' temperature, and the slope and the cut of strangeness."""
    temperature, slope, cut = odds[-3:]
    strange = (slope * (strangeness - cut)).sigmoid()[..., None]
    return there[..., None] * torch.cat([(1 - strange) * (scores / temperature).softmax(-1), strange], dim=-1)


class PatchMenu(NamedTuple):
    weights: Tensor
    dishes: int
    looks: tuple[Tensor, Tensor]


class Heaped(PatchDishes, Looks, Finding):
    """Each connected region of a dish's patches is a candidate portion."""

    DISHES, REGIONS, OTHER_DISH = 15, 4, 2.0
    AREAS = (1 / 144, LEAST_AREA, 1 / 16)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.frame = max((each.backbone.frame for each in context.each), key=lambda frame: frame.size)
        self.reads, self.emptiness = self.patches.specs, Emptiness()
        widths = [(3, 16, 1), (16, 16, 2), (16, 16, 3), (16, 1, 1)]
        layers = [each for a, b, d in widths for each in (nn.Conv2d(a, b, 3, padding=d, dilation=d), nn.ReLU())]
        self.shaper = nn.Sequential(*layers[:-1])

    def encode_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> PatchMenu:
        own, others = (
            [self.patches.centred(each, self.reader.place) for each in side] for side in (added.values(), strangers)
        )
        return PatchMenu(self.menu_weights(labels, added, strangers), len(labels), self.extended(own, others))

    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        return map(self.example, source.stream(self.reads))

    def logs(self, features: Features, weights: Tensor) -> Tensor:
        return affine(self.patches.of(features), weights).log_softmax(-1)

    def outlines(self, logs: Tensor, background: Tensor) -> Tensor:
        """[B, P, G, G] where each dish lies, from 0 to 1."""
        odds, shape = log_odds(logs), (-1, logs.shape[2], self.grid, self.grid)
        maps = torch.stack([logs, (odds - odds.amax(1, keepdim=True)) / 2, background.expand_as(logs)], dim=1).exp()
        maps = maps.permute(0, 3, 1, 2).reshape(-1, logs.shape[2], 3, self.grid, self.grid)
        return self.shaper(maps.flatten(0, 1)).sigmoid().view(shape) if self.draws_boxes else maps[:, :, 0]

    def find(self, features: Features, menu: PatchMenu) -> tuple[Tensor, Tensor]:
        tokens, count = self.patches.tokens(features), min(self.DISHES, menu.dishes)
        every = affine(self.patches(tokens), menu.weights).log_softmax(-1)
        logs, novelties = (
            every[..., : menu.dishes],
            self.novelty(self.patches.centred(tokens, self.reader.place), menu.looks),
        )
        dishes = self.presence(logs).topk(count).indices
        own = logs.gather(2, dishes[:, None].expand(-1, self.grid**2, -1))
        outlines = self.outlines(own, every[..., -1:]).flatten(0, 1) + 1e-30
        probabilities = own.exp().transpose(1, 2).reshape(-1, self.grid, self.grid) + 1e-30
        regions, boxes = heaviest_regions(outlines / outlines.amax((1, 2), keepdim=True), probabilities, self.REGIONS)
        mass = (regions * probabilities[:, None]).reshape(-1, count, self.REGIONS, self.grid**2)
        within = F.normalize(mass, 1, -1).flatten(1, 2)
        is_own = (dishes[..., None] == torch.arange(menu.dishes, device=logs.device)).float()
        is_own, means = is_own[:, :, None].expand(-1, -1, self.REGIONS, -1).flatten(1, 2), within @ logs
        scores = (means - (means * is_own).sum(-1, keepdim=True)).clamp(max=0) - self.OTHER_DISH * (1 - is_own)
        peak, box = strangest(novelties, self.grid)
        food = self.emptiness(features[self.reader.spec("tokens")][:, 0].float())[:, None]
        there = F.pad(self._there(own, mass.sum(-1)), (0, 1), value=1) * food
        strangeness = torch.cat([(within @ novelties[..., None])[..., 0], peak], dim=1)
        portions = _shared_out(there, F.pad(scores, (0, 0, 0, 1)), strangeness, self.odds)
        portions = torch.cat([portions[:, :-1], F.pad(portions[:, -1:, -1:], (menu.dishes, 0))], dim=1)
        return likeliest(portions, torch.cat([boxes.reshape(-1, count * self.REGIONS, 4), box], dim=1))

    def _there(self, logs: Tensor, masses: Tensor) -> Tensor:
        """A dish's first region stands for whether the dish is there. The others go by their size."""
        counts = [max(1, round(area * self.grid**2)) for area in self.AREAS]
        best, whole = log_odds(logs.topk(max(counts), dim=1).values), torch.log1p(logs.exp().mean(1) / LEAST_AREA)
        cues = torch.stack([*(best[:, :count].mean(1) for count in counts), whole, torch.ones_like(whole)], dim=-1)
        first = (cues @ self.odds[:5]).sigmoid()[..., None]
        sizes = (masses / self.grid**2 / LEAST_AREA + 1e-6).log()
        cues = torch.stack([sizes, sizes - sizes[..., :1], torch.ones_like(sizes)], dim=-1)
        further = ((cues @ self.odds[5:8]).sigmoid() * (masses > 0))[..., 1:]
        return torch.cat([first, torch.minimum(further, first)], dim=2).flatten(1)


class Apart(Finding):
    """Votes find the portions, and each is named from its crop alone."""

    WIDTH, REACH, WORTH_A_CROP, NOVEL_FILL = 96, 0.35, 0.2, 0.6

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        finest = max(context.each, key=lambda each: each.backbone.grid)
        settings = context.config.section(LocateSettings).model_copy(update={"width": self.WIDTH, "smoothing": 0})
        self.patches = Patches(finest, settings)
        self.votes = Votes(self.patches.width, finest.backbone.grid, 48, (1, 2, 4))
        self.namer, self.emptiness = Prototypes(self.reader), Emptiness()
        self.reads, self.frame = self.patches.specs, self.reader.crops.frame
        self.crops = replace(self.reader.spec(), kind="crops")

    def _gathered(self, votes: Tensor) -> tuple[Tensor, Tensor]:
        left, both = votes[..., 0].sigmoid(), self.votes.boxes(votes)
        means, totals = [], []
        for _ in range(MOST_PORTIONS):
            centre, size = both.gather(1, left.argmax(1)[:, None, None].expand(-1, 1, 4)).split(2, dim=-1)
            taken = left * (((both[..., :2] - centre) / size).square().sum(-1) < self.REACH**2)
            means.append(F.normalize(taken.square(), 1, 1)[:, None] @ both)
            totals.append(taken.sum(1))
            left = left - taken
        centre, size = torch.cat(means, dim=1).split(2, dim=-1)
        return torch.cat([centre - size / 2, centre + size / 2], dim=-1), self.votes.fill(torch.stack(totals, 1), size)

    def _boxes(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes [B, K, 4], how full of votes each is, and whether it is cropped. Anything novel beside them counts."""
        patches, centres = self.patches.of(features), self.votes.centres
        boxes, fill = self._gathered(self.votes(patches))
        full = (boxes * (fill >= self.WORTH_A_CROP)[..., None])[:, :, None]
        inside = (centres > full[..., :2]) & (centres < full[..., 2:])
        novelties = 1 - (F.normalize(patches, dim=-1) @ self.looks.T).amax(-1)
        peak, box = strangest(novelties * ((inside[..., 0] & inside[..., 1]).sum(1) == 0), self.votes.grid)
        fill, order = torch.cat([fill, self.NOVEL_FILL * (peak > self.novel_from)], dim=1).topk(MOST_PORTIONS)
        cropped = (fill >= self.WORTH_A_CROP) | (torch.arange(MOST_PORTIONS, device=fill.device) == 0)
        return rounded(torch.cat([boxes, box], dim=1).gather(1, order[..., None].expand(-1, -1, 4))), fill, cropped

    def wanted(self, features: Features, menu: CropMenu) -> tuple[Tensor, Tensor]:
        boxes, _, cropped = self._boxes(features)
        return cropped.nonzero()[:, 0], boxes[cropped]

    @torch.no_grad()
    def examples(self, source: FeatureSource) -> Iterator[Tensor]:
        start = 0
        for boxes, fill, _ in map(self._boxes, source.stream(self.reads)):
            chosen = torch.where(fill[:, :1] >= LIKELY_FULL, boxes[:, 0], boxes.new_tensor(WHOLE_PHOTO))
            yield self.reader.crops(source, range(start, start := start + len(chosen)), chosen)

    def encode_menu(
        self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]
    ) -> CropMenu:
        return CropMenu.of(self.namer, labels, added, strangers)

    def find(self, features: Features, menu: CropMenu) -> tuple[Tensor, Tensor]:
        assert self.crops
        (boxes, fill, cropped), vectors = self._boxes(features), features[self.crops]
        (scores, strangeness), rows = crop_scores(self.namer, vectors, menu), cropped.flatten().long().cumsum(0) - 1
        rows, there = rows.view_as(fill), (self.odds[0] * (fill + 1e-3).log() + self.odds[1]).sigmoid()
        there = there * torch.where(cropped, self.emptiness(vectors)[rows], 1)
        strangeness = torch.where(cropped, strangeness[rows], CERTAIN)
        return likeliest(_shared_out(there, scores[rows], strangeness, self.odds), boxes)


class Locate2(Locate):
    """It fitted both finders, and kept one."""

    version = 2

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        name, kind = ("apart.", Apart) if state_dict["stand_apart"] else ("heaped.", Heaped)
        self.finder = kind(self.context).to(self.context.hardware.device)
        kept = {key: value for key, value in state_dict.items() if key.startswith((name, "corrected."))}
        return super().load_state_dict({key.replace(name, "finder."): value for key, value in kept.items()}, strict)


class Locate1(Locate2):
    """It had the patch scores of the finder for heaped food, and nothing else."""

    version = 1

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        state = {f"heaped.{key}": value for key, value in state_dict.items()}
        return super().load_state_dict(state | {"stand_apart": False}, strict)
