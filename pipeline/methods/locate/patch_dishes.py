"""A linear score for each patch and dish. A dish is on the tray if its few best patches are sure of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.locate.mixture import Mixture, Patches, PatchLabels, affine
from pipeline.methods.loop import descend_in_memory
from pipeline.methods.parts import Estimated
from pipeline.methods.settings import LocateSettings
from pipeline.utils.errors import PipelineError

MOST_DISHES, BATCH = 2000, 32
TEMPERATURE = 4.0
"""Gaussians in hundreds of dimensions are far too sure."""
LEAST_AREA = 1 / 49
"""The share of a photo that decides whether a dish is there."""
NEVER = -50.0


class Locate(Method[Tensor, Tensor], Estimated):
    """The `Mixture` gives the scores. Photos of several dishes then correct them, and boxes teach it to draw boxes."""

    sections = (LocateSettings,)
    locates = True

    offsets: Tensor
    photos: Tensor
    """[S] how many show each dish."""
    draws_boxes: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if any((each.config.tokens.grid or each.backbone.grid) < each.backbone.grid for each in context.each):
            raise PipelineError("`locate` needs every patch. Run `pipeline precompute` with --set tokens.grid=null.")
        if len(self.context.vocabulary.labels) > MOST_DISHES:
            raise PipelineError(f"`locate` takes at most {MOST_DISHES:,} dishes.")
        self.settings = self.context.config.section(LocateSettings)
        self.patches, self.mixture = Patches(context, self.settings), Mixture()
        self.reads, self.grid = self.patches.specs, self.patches.grid
        widths = [(3, 16, 1), (16, 16, 2), (16, 16, 3), (16, 1, 1)]
        layers = [each for a, b, d in widths for each in (nn.Conv2d(a, b, 3, padding=d, dilation=d), nn.ReLU())]
        self.shaper = nn.Sequential(*layers[:-1])
        """Turns the patches of any one dish into its filled boxes."""

    @classmethod
    def build(cls, context: Context) -> Self:
        torch.manual_seed(context.config.seed)
        return cls(context)

    def fit(self, data: TrainingData) -> Fit:
        source, seen, settings = data.train.source, self.context.vocabulary.seen, self.settings
        self.patches.fit(source, len(source))
        patches = torch.cat([self.patches(self.patches.tokens(batch)).half() for batch in source.stream(self.reads)])
        labels = PatchLabels.of(data.train.portions, {label: place for place, label in enumerate(seen)}, self.grid)
        labels = PatchLabels(*(each.to(patches.device) for each in labels))
        shares = self.mixture.fit(
            patches, labels, len(seen) + 1, settings.rounds, settings.ridge, settings.mixture_width
        )
        shown = patches.new_zeros(len(patches), len(seen) + 1).float().scatter(1, labels.parts, 1)[:, :-1]
        self.keep(offsets=patches.new_zeros(len(seen) + 1, patches.shape[-1] + 1).float(), photos=shown.sum(0))
        self.keep(draws_boxes=labels.boxed.any() & bool(settings.box_steps))
        if several := shown.sum(1).max() > 1:
            self._correct(patches, labels, shares, shown)
        if self.draws_boxes:
            self._learn_boxes(patches, labels)
        note = "No training photo shows several dishes, so only a few labelled trays can tell how well it finds them"
        return Fit(notes=[] if several else [note])

    def _correct(self, patches: Tensor, labels: PatchLabels, shares: Tensor, shown: Tensor) -> None:
        """Gradient descent on each photo's list, while each patch stays near what the mixture made of it."""
        start, settings = self.weights(), self.settings

        def loss(rows: Tensor) -> Tensor:
            kept = F.dropout(start.new_ones(len(rows), 1, patches.shape[-1]), settings.dropout)
            logs = affine(patches[rows] * kept, start + self.offsets).log_softmax(-1)
            lists = F.binary_cross_entropy_with_logits(self.presence(logs[..., :-1]), shown[rows], reduction="sum")
            own = logs.gather(2, labels.parts[rows, None].expand(-1, logs.shape[1], -1))
            return lists - settings.agreement * (shares[rows] * own).sum() / logs.shape[1]

        _minimize([self.offsets], loss, len(patches), settings.steps, settings.lr)

    def _learn_boxes(self, patches: Tensor, labels: PatchLabels) -> None:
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

        _minimize(self.shaper.parameters(), loss, len(both), self.settings.box_steps, 0.01)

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

    def logs(self, features: Features, weights: Tensor) -> Tensor:
        """[B, T, P] each patch's log-probabilities."""
        with torch.autocast(weights.device.type, enabled=False):
            return affine(self.patches(self.patches.tokens(features)), weights).log_softmax(-1)

    def presence(self, logs: Tensor) -> Tensor:
        """[B, P] the mean log-odds of each dish's best patches."""
        return _odds(logs.topk(max(1, int(LEAST_AREA * self.grid**2 + 0.5)), dim=1).values).mean(1)

    def regions(self, logs: Tensor, background: Tensor) -> Tensor:
        """[B, P, 2, G, G]: each dish's outline from 0 to 1, and the evidence for it. `background` is [B, T, 1]."""
        maps, shape = self._maps(logs, background), (-1, logs.shape[2], self.grid, self.grid)
        outline = self.shaper(maps.flatten(0, 1)).sigmoid().view(shape) if self.draws_boxes else maps[:, :, 0]
        evidence = logs.exp() * F.softplus(logs - background)
        return torch.stack([outline, evidence.transpose(1, 2).reshape(shape)], dim=2)

    def _maps(self, logs: Tensor, background: Tensor) -> Tensor:
        odds = _odds(logs)
        maps = torch.stack([logs, (odds - odds.amax(1, keepdim=True)) / 2, background.expand_as(logs)], dim=1).exp()
        return maps.permute(0, 3, 1, 2).reshape(-1, logs.shape[2], 3, self.grid, self.grid)

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        return self.context.seen_rows(labels)

    def encode_images(self, features: Features, classes: Tensor) -> Tensor:
        return F.pad(self.presence(self.logs(features, self.weights())[..., :-1]), (1, 0), value=NEVER)

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
        return images[:, classes[columns] + 1]


def _odds(logs: Tensor) -> Tensor:
    return logs - (1.0001 - logs.exp()).log()


def _minimize(
    parameters: Iterable[Tensor], loss: Callable[[Tensor], Tensor], count: int, steps: int, lr: float
) -> None:
    """On batches of `count` rows, for `steps` or for four passes, whichever is more."""
    tensors = [each.requires_grad_() for each in parameters]

    def gradients() -> Sequence[Tensor]:
        return torch.autograd.grad(loss(torch.randint(count, (BATCH,)).to(tensors[0].device)), tensors)

    descend_in_memory(tensors, gradients, max(steps, 4 * count // BATCH) if steps else 0, lr)
    for each in tensors:
        each.requires_grad_(False)
