"""A linear score for each patch and dish. A dish is on the tray if its few best patches are sure of it."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Context, Examples
from pipeline.methods.locate.mixture import Mixture, Patches, PatchLabels, affine
from pipeline.methods.parts import Estimated
from pipeline.methods.settings import LocateSettings
from pipeline.methods.steps import minimize

BATCH = 32
TEMPERATURE = 4.0
"""Gaussians in hundreds of dimensions are far too sure."""
LEAST_AREA = 1 / 49
"""The share of a photo that decides whether a dish is there."""
BOXED_AGREEMENT = 10.0
"""How much more the mixture is trusted in a photo that has boxes."""
NEVER = -50.0


class PatchDishes(Estimated):
    """The `Mixture` gives the scores. Photos of several dishes then correct them, and boxes teach it to draw boxes."""

    offsets: Tensor
    photos: Tensor
    """[S] how many show each dish."""
    draws_boxes: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.settings = context, context.config.section(LocateSettings)
        self.patches, self.mixture = Patches(context, self.settings), Mixture()
        self.reads, self.grid = self.patches.specs, self.patches.grid
        widths = [(3, 16, 1), (16, 16, 2), (16, 16, 3), (16, 1, 1)]
        layers = [each for a, b, d in widths for each in (nn.Conv2d(a, b, 3, padding=d, dilation=d), nn.ReLU())]
        self.shaper = nn.Sequential(*layers[:-1])
        """Turns the patches of any one dish into its filled boxes."""

    def read(self, photos: Examples) -> tuple[Tensor, PatchLabels]:
        """All their patches [N, T, D], and what the labels say of those."""
        patches, seen = self.patches.fitted(photos.source), self.context.vocabulary.seen
        labels = PatchLabels.of(photos.portions, {label: place for place, label in enumerate(seen)}, self.grid)
        return patches, PatchLabels(*(each.to(patches.device) for each in labels))

    def learn(self, patches: Tensor, labels: PatchLabels, rows: Tensor) -> Tensor:
        """From some `rows` of those. Returns what `Mixture.fit` does."""
        settings, parts = self.settings, len(self.context.vocabulary.seen) + 1
        labels, narrow = PatchLabels(*(each[rows] for each in labels)), patches[..., -settings.mixture_width :][rows]
        shares = self.mixture.fit(narrow, labels, parts, settings.rounds, settings.ridge)
        self.mixture.widen(patches.shape[-1])
        shown = shares.new_zeros(len(rows), parts).scatter(1, labels.parts, 1)[:, :-1]
        self.keep(offsets=shares.new_zeros(parts, patches.shape[-1] + 1), photos=shown.sum(0))
        if shown.sum(1).max() > 1:
            self._correct(patches, rows, labels, shares, shown)
        return shares

    def _correct(self, patches: Tensor, rows: Tensor, labels: PatchLabels, shares: Tensor, shown: Tensor) -> None:
        """Gradient descent on each photo's list, while each patch stays near what the mixture made of it."""
        start, settings = self.weights(), self.settings
        agreement = settings.agreement * torch.where(labels.boxed.any(1), BOXED_AGREEMENT, 1)[:, None, None]

        def loss(batch: Tensor) -> Tensor:
            kept = F.pad(F.dropout(start.new_ones(len(batch), 1, patches.shape[-1]), settings.dropout), (0, 1), value=1)
            logs = affine(patches[rows[batch]].float(), kept * (start + self.offsets)).log_softmax(-1)
            lists = F.binary_cross_entropy_with_logits(self.presence(logs[..., :-1]), shown[batch], reduction="sum")
            own = logs.gather(2, labels.parts[batch, None].expand(-1, logs.shape[1], -1))
            return lists - (agreement[batch] * shares[batch] * own).sum() / logs.shape[1]

        minimize([self.offsets], loss, len(rows), settings.steps, settings.lr, BATCH)

    def learn_outlines(self, patches: Tensor, labels: PatchLabels) -> None:
        self.keep(draws_boxes=labels.boxed.any() & bool(self.settings.box_steps))
        if not self.draws_boxes:
            return
        maps, weights = [], self.weights()
        for part, parts, boxed in zip(patches.split(BATCH), labels.parts.split(BATCH), labels.boxed.split(BATCH)):
            logs = affine(part.float(), weights).log_softmax(-1)
            maps.append(self._maps(logs.gather(2, parts[:, None].expand(-1, logs.shape[1], -1)), logs[..., -1:])[boxed])
        filled = labels.allowed.mT[labels.boxed].view(-1, 1, self.grid, self.grid)
        both = torch.cat([torch.cat(maps), filled], dim=1)

        def loss(rows: Tensor) -> Tensor:
            turned = (both[rows].mT if torch.rand(()) < 0.5 else both[rows]).rot90(int(torch.randint(4, ())), (2, 3))
            # Few photos show a dish twice, so maps whose boxes lie apart are laid over one another.
            other = turned.roll(1, 0).flip(3)
            apart = (turned[:, 3:] * other[:, 3:]).amax((2, 3), keepdim=True) == 0
            twice = torch.maximum(turned, other)
            twice[:, 2] = torch.minimum(turned, other)[:, 2]
            turned = torch.where(apart & (rows % 2 == 0).view(-1, 1, 1, 1), twice, turned)
            return F.binary_cross_entropy_with_logits(self.shaper(turned[:, :3]), turned[:, 3:])

        minimize(self.shaper.parameters(), loss, len(both), self.settings.box_steps, 0.01, BATCH)

    def weights(self) -> Tensor:
        """[S + 1, D + 1] of the trained dishes, and then the background."""
        return self.mixture.weights(self.mixture.means, self._log_shares) / TEMPERATURE + self.offsets

    @property
    def _log_shares(self) -> Tensor:
        """A dish with few photos may be new, and is no less likely for that."""
        return self.mixture.log_shares.clamp(min=float(self.mixture.log_shares[:-1].median()))

    def example(self, features: Features) -> Tensor:
        """[B, D] for photos of one dish: the mean token where it lies, found by growing it from the centre."""
        tokens, mixture = self.patches.tokens(features), self.mixture
        patches, along = self.patches(tokens), torch.linspace(-2, 2, self.grid, device=tokens.device).square()
        background = affine(patches, mixture.weights(mixture.means[-1:], mixture.log_shares[-1:]))
        shares = centre = (-along[:, None] - along).exp().view(1, -1, 1)
        for _ in range(3):
            mean = F.normalize(shares, 1, 1).mT @ patches
            own = affine(patches, mixture.weights(mean, mixture.log_shares[-1:]))
            shares = (own - background).sigmoid() * centre.sqrt() + 1e-9 * centre
        return (F.normalize(shares, 1, 1).mT @ tokens)[:, 0]

    def weights_with(self, examples: Tensor, place: int) -> Tensor:
        """[D + 1] of the trained dish at `place`, or with -1 of a new one, after some results of `example`."""
        mixture, count = self.mixture, self.photos[place] if place >= 0 else 0
        mean = (count * mixture.means[place] + self.patches(examples).sum(0)) / (count + len(examples))
        if count:
            return mixture.weights(mean, self._log_shares[place]) / TEMPERATURE + self.offsets[place]
        # A mean of few photos is as far from the next photo's patches as it is from the truth, so it is drawn in.
        mean = torch.lerp(mixture.means[-1], mean, len(examples) / (len(examples) + self.settings.shrink))
        return mixture.weights(mean, self._log_shares.min()) / TEMPERATURE + self.offsets[:-1].mean(0)

    def menu_weights(self, labels: Sequence[Label], added: Mapping[int, Tensor], strangers: Sequence[Tensor]) -> Tensor:
        """Of some dishes, then of each photo that is not ours, and then of the background."""
        trained, rows = self.weights(), []
        for row, place in enumerate(self.context.seen_rows(labels).tolist()):
            if row in added:
                rows.append(self.weights_with(added[row], place))
            else:
                rows.append(trained[place] if place >= 0 else F.pad(0 * trained[0, 1:], (0, 1), value=NEVER))
        return torch.stack([*rows, *(self.weights_with(each, -1) for each in strangers), trained[-1]])

    def among_listed(self, patches: Tensor, labels: Sequence[Label]) -> Tensor:
        """[B, T, P + 1] log-probabilities, given that a patch shows one of these dishes or the background."""
        return affine(patches, self.weights()[[*self.context.seen_rows(labels).tolist(), -1]]).log_softmax(-1)

    def logs(self, features: Features, weights: Tensor) -> Tensor:
        """[B, T, P] each patch's log-probabilities."""
        with torch.autocast(weights.device.type, enabled=False):
            return affine(self.patches(self.patches.tokens(features)), weights).log_softmax(-1)

    def presence(self, logs: Tensor) -> Tensor:
        """[B, P] the mean log-odds of each dish's best patches."""
        return log_odds(logs.topk(max(1, int(LEAST_AREA * self.grid**2 + 0.5)), dim=1).values).mean(1)

    def outlines(self, logs: Tensor, background: Tensor) -> Tensor:
        """[B, P, G, G] where each dish lies, from 0 to 1. `background` is [B, T, 1]."""
        maps, shape = self._maps(logs, background), (-1, logs.shape[2], self.grid, self.grid)
        return self.shaper(maps.flatten(0, 1)).sigmoid().view(shape) if self.draws_boxes else maps[:, :, 0]

    def _maps(self, logs: Tensor, background: Tensor) -> Tensor:
        odds = log_odds(logs)
        maps = torch.stack([logs, (odds - odds.amax(1, keepdim=True)) / 2, background.expand_as(logs)], dim=1).exp()
        return maps.permute(0, 3, 1, 2).reshape(-1, logs.shape[2], 3, self.grid, self.grid)


def log_odds(logs: Tensor) -> Tensor:
    return logs - (1.0001 - logs.exp()).log()
