"""A short vector for each patch, and which dish it shows, learned from no more than each photo's list of dishes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Box, Label, Portion
from pipeline.features.source import Features, ShardSource
from pipeline.methods.base import Context
from pipeline.methods.parts import Estimated
from pipeline.methods.settings import LocateSettings
from pipeline.methods.steps import minimize

SAMPLE, SAMPLED_PHOTOS = 20_000, 200
"""The whitening is measured on so many patches, of so many photos."""

IN_A_BOX = 0.1
"""The weight of the background inside a box, against 1 for the box's dish."""
LEAST_AREA = 1 / 49
"""The share of a photo that decides whether a dish is there."""
AT_ONCE = 8
BATCH = 32
TEMPERATURE = 4.0
"""Gaussians in hundreds of dimensions are far too sure."""
BOXED_AGREEMENT = 10.0
"""How much more the mixture is trusted in a photo that has boxes."""
NEVER = -50.0


class Patches(Estimated):
    """The patches' principal components, partly whitened, and each blended with its neighbours."""

    centre: Tensor
    axes: Tensor

    def __init__(self, context: Context, settings: LocateSettings) -> None:
        super().__init__()
        self.settings, self.specs = settings, tuple(own.spec("tokens") for own in context.each)
        self.grid = max(own.backbone.grid for own in context.each)
        near = torch.eye(self.grid) + settings.smoothing * (
            torch.ones(self.grid, self.grid).tril(1).triu(-1) - torch.eye(self.grid)
        )
        self._blends, self._widths = [], [own.backbone.width for own in context.each]
        self._share = max(1, settings.width // len(self._widths))
        self.width = sum(min(each, self._share) for each in self._widths)
        for own in context.each:
            finer = F.interpolate(torch.eye(own.backbone.grid)[None], self.grid, mode="linear")[0].T
            self._blends.append((F.normalize(near, 1, 1) @ finer).to(context.hardware.device))

    def tokens(self, features: Features) -> Tensor:
        """[B, T, D] on the finest grid, with all backbones side by side."""
        units = (F.normalize(features[spec][:, 1:].float(), dim=-1) for spec in self.specs)
        return torch.cat(list(map(self._blended, self._blends, units)), dim=-1)

    def _blended(self, blend: Tensor, vectors: Tensor) -> Tensor:
        side, width = blend.shape[1], int(vectors.shape[2])
        return (blend @ (blend @ vectors.reshape(-1, side, side * width)).view(-1, side, width)).view(
            -1, self.grid**2, width
        )

    def fitted(self, source: ShardSource) -> Tensor:
        """Fit it to some photos. Returns their patches [N, T, D] in fp16."""
        sampled = source.subset(np.sort(torch.randperm(len(source))[:SAMPLED_PHOTOS].numpy()))
        parts = (self.tokens(features).flatten(0, 1) for features in sampled.stream(self.specs, AT_ONCE))
        share = SAMPLE / len(sampled) / self.grid**2
        sample = torch.cat([part[torch.rand(len(part)) < share].cpu() for part in parts])
        self.keep(centre=sample.mean(0), axes=self._principal_axes(sample))
        self.to(self._blends[0].device)
        patches = self.axes.new_empty(len(source), self.grid**2, self.axes.shape[1], dtype=torch.half)
        for part, features in zip(patches.split(AT_ONCE), source.stream(self.specs, AT_ONCE)):
            part.copy_(self.of(features))
        return patches

    def _principal_axes(self, sample: Tensor) -> Tensor:
        """[D, width], the strongest last. Each backbone gets its share, or the one that varies most would take all."""
        blocks, ranks = [], []
        for own in sample.split(self._widths, dim=1):
            variances, axes = torch.linalg.eigh(own.T.cov().double())
            scaled = axes / (variances + self.settings.damping * variances.mean().clamp(min=1e-12)).sqrt()
            blocks.append(scaled[:, -self._share :].float())
            ranks.append(torch.arange(-blocks[-1].shape[1], 0))
        return torch.block_diag(*blocks)[:, torch.cat(ranks).argsort(stable=True)].contiguous()

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens - self.centre) @ self.axes

    def of(self, features: Features) -> Tensor:
        """As `forward` of `tokens`, but quicker: each backbone's are shortened before they are blended."""
        parts = []
        for place, (blend, spec) in enumerate(zip(self._blends, self.specs)):
            short = F.normalize(features[spec][:, 1:].float(), dim=-1) @ self.axes[self.part(place)]
            parts.append(self._blended(blend, short))
        return sum(parts, -self.centre @ self.axes)

    def part(self, backbone: int) -> slice:
        """Where one backbone lies in `tokens`."""
        return slice(sum(self._widths[:backbone]), sum(self._widths[: backbone + 1]))

    def centred(self, tokens: Tensor, backbone: int) -> Tensor:
        return (tokens - self.centre)[..., self.part(backbone)]


def covered(box: Box, grid: int) -> np.ndarray:
    """[G, G] the share of each patch that a box covers."""
    left, top, right, bottom = ((grid * side - np.arange(grid)).clip(0, 1) for side in box)
    return np.outer(bottom - top, right - left)


class PatchLabels(NamedTuple):
    """What the labels say. Each photo has K slots: the background, its dishes, and padding."""

    parts: Tensor
    """[N, K] the mixture's part in each slot. The last part is the background."""
    allowed: Tensor
    """[N, T, K] how much of each patch may show it: what its boxes cover, or all if it has none."""
    boxed: Tensor
    """[N, K]"""

    @classmethod
    def of(cls, photos: Sequence[Sequence[Portion]], place: Mapping[Label, int], grid: int) -> "PatchLabels":
        slots = 1 + max(len({each.label for each in own}) for own in photos)
        parts, boxed = np.full((len(photos), slots), len(place)), np.zeros((len(photos), slots), bool)
        allowed = np.zeros((len(photos), grid, grid, slots), np.float32)
        for row, own in enumerate(photos):
            slot_of: dict[Label, int] = {}
            for label, box in own:
                slot = slot_of.setdefault(label, 1 + len(slot_of))
                allowed[row, ..., slot] = np.maximum(allowed[row, ..., slot], covered(box or (0, 0, 1, 1), grid))
                parts[row, slot], boxed[row, slot] = place[label], bool(box)
            allowed[row, ..., 0] = (1 - (allowed[row] * boxed[row]).max(-1)).clip(IN_A_BOX)
        return cls(torch.from_numpy(parts), torch.from_numpy(allowed).flatten(1, 2), torch.from_numpy(boxed))


class Mixture(Estimated):
    """A Gaussian for each dish and one for all else, with one covariance, fitted by expectation-maximisation.

    A dish's part can take patches only in photos that list the dish. So what all photos share, such as the plate,
    falls to the background, and what tells a dish's photos from the others falls to the dish.
    """

    means: Tensor
    precision: Tensor
    log_shares: Tensor

    def fit(self, patches: Tensor, labels: PatchLabels, count: int, rounds: int, ridge: float) -> Tensor:
        """From patches [N, T, D], for `count` parts. Returns each patch's odds [N, T, K] among its photo's slots."""
        total, width = patches.shape[0] * patches.shape[1], patches.shape[2]
        batches = [slice(start, start + AT_ONCE) for start in range(0, len(patches), AT_ONCE)]
        moment = (
            torch.stack([(flat := patches[rows].flatten(0, 1).float()).T @ flat for rows in batches]).sum(0) / total
        )
        shares = labels.allowed.clone()
        shares[..., 1:] /= shares[..., 1:].sum(-1, keepdim=True).clamp(min=1)
        shares = F.normalize(shares, 1, -1)
        for _ in range(rounds):
            sums, sizes = moment.new_zeros(count, width), moment.new_full((count,), 1e-6)
            for rows in batches:
                parts = labels.parts[rows].flatten()
                sums.index_add_(0, parts, (shares[rows].mT @ patches[rows].float()).flatten(0, 1))
                sizes.index_add_(0, parts, shares[rows].sum(1).flatten())
            means, identity = sums / sizes[:, None], torch.eye(width, device=sums.device)
            within = moment - means.T @ sums / total
            precision = torch.linalg.inv(within + ridge * moment.diagonal().mean().clamp(min=1e-9) * identity)
            self.keep(means=means, precision=precision.contiguous(), log_shares=(sizes / total).log())
            weights = self.weights(self.means, self.log_shares)
            for rows in batches:
                logits = affine(patches[rows].float(), weights[labels.parts[rows]])
                shares[rows] = (logits + labels.allowed[rows].log()).softmax(-1)
        return shares

    def widen(self, width: int) -> None:
        """Take wider patches, and ignore their first dimensions. In more, it would learn a dish's surroundings."""
        unread = width - self.means.shape[1]
        self.keep(means=F.pad(self.means, (unread, 0)), precision=F.pad(self.precision, (unread, 0, unread, 0)))

    def weights(self, means: Tensor, log_shares: Tensor) -> Tensor:
        """[P, D + 1] for `affine`, which then gives each part's log-density, less a term that all share."""
        slopes = means @ self.precision
        return torch.cat([slopes, (log_shares - (slopes * means).sum(-1) / 2)[..., None]], dim=-1)


def affine(patches: Tensor, weights: Tensor) -> Tensor:
    """[B, T, P] from weights [P, D + 1], or [B, P, D + 1] for each photo's own."""
    return patches @ weights[..., :-1].transpose(-1, -2) + weights[..., -1].unsqueeze(-2)


class PatchDishes(Estimated):
    """The `Mixture` gives the scores. Photos of several dishes then correct them."""

    offsets: Tensor
    photos: Tensor
    """[S] how many show each dish."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self.settings = context, context.config.section(LocateSettings)
        self.patches, self.mixture = Patches(context, self.settings), Mixture()
        self.grid = self.patches.grid

    def learn(self, patches: Tensor, labels: PatchLabels, rows: Tensor) -> Tensor:
        """From some `rows` of all the training patches [N, T, D]. Returns what `Mixture.fit` does."""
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

    def presence(self, logs: Tensor) -> Tensor:
        """[B, P] the mean log-odds of each dish's best patches."""
        return log_odds(logs.topk(max(1, int(LEAST_AREA * self.grid**2 + 0.5)), dim=1).values).mean(1)


def log_odds(logs: Tensor) -> Tensor:
    return logs - (1.0001 - logs.exp()).log()
