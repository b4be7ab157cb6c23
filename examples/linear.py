"""A linear map from the pooled vector to the texts."""

from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.api import Context, Features, Fit, Label, Method, Schedule, TrainingData, cosine, descend, zeroed


class LinearSettings(Schedule):
    key: ClassVar[str] = "linear"
    lr: float = 1e-3
    scale: float = 20.0


class Linear(Method[Tensor, Tensor]):
    sections = (LinearSettings,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        context.need_text()
        self.settings = context.config.section(LinearSettings)
        self.layer = zeroed(nn.Linear(context.backbone.width, context.backbone.width))

    def fit(self, data: TrainingData) -> Fit:
        seen = self.encode_labels(self.context.vocabulary.seen)

        def loss(features: Features, truth: Tensor) -> Tensor:
            return F.cross_entropy(self.settings.scale * cosine(self.encode_images(features, seen), seen), truth)

        return descend(self, loss, data, self.settings)

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        return self.context.text.embed([f"a photo of {label}" for label in labels])

    def encode_images(self, features: Features, classes: Tensor) -> Tensor:
        pooled = features[self.context.spec("pooled")]
        return pooled + self.layer(pooled)

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
        return self.settings.scale * cosine(images, classes[columns])
