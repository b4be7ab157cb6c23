"""A dish's own name as evidence beside its composition. That is extra knowledge, so it is always asked for."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Context, Ensemble, Fit, Method, TrainingData
from pipeline.methods.parts import cosine

SCALE = 100.0
WEIGHTS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


class NameMatch(Method[Tensor, Tensor]):
    """The frozen backbone's match between a photo and each name. A class without one goes by its composition."""

    def __init__(self, contexts: Sequence[Context], names: Mapping[Label, str]) -> None:
        super().__init__(next(context for context in contexts if context.backbone.has_text))
        self.names = names

    def fit(self, data: TrainingData) -> Fit:
        return Fit()

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        return self.context.text.embed([f"a photo of {self.names.get(label, label)}" for label in labels])

    def encode_images(self, features: Features, classes: Tensor) -> Tensor:
        return features[self.reads[0]]

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
        return SCALE * cosine(images, classes[columns])


class Named(Ensemble):
    """A trained method's score, plus a weight times the `NameMatch` of the first backbone that it reads."""

    def __init__(self, method: Method, contexts: Sequence[Context], names: Mapping[Label, str], weight: float) -> None:
        super().__init__([method, NameMatch([contexts[spec.backbone] for spec in method.reads], names)], [1, weight])
        self.refines = False
