"""A dish's own name as evidence beside its composition. That is extra knowledge, so it is always asked for."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from pipeline.data.manifest import Pair
from pipeline.methods.base import Inputs, Method, Targets, cosine

SCALE = 100.0
WEIGHTS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


def name_features(method: Method, names: Mapping[Pair, str], pairs: Sequence[Pair]) -> Tensor:
    """[P, D]. A pair without a name goes by its composition."""
    return method.context.language.embed([f"a photo of {names.get(pair, pair)}" for pair in pairs])


class Named(Method):
    """Another method's score, plus the frozen backbone's match between the photo and each pair's name."""

    def __init__(self, method: Method, names: Mapping[Pair, str], weight: float) -> None:
        super().__init__(method.context)
        self.method, self.names, self.weight = method, names, weight
        self.reads = tuple(dict.fromkeys(("pooled", *method.reads)))

    def targets(self, pairs: Sequence[Pair]) -> Targets:
        targets = self.method.targets(pairs)
        targets.extra["names"] = name_features(self, self.names, pairs)
        return targets

    def observe(self, inputs: Inputs, targets: Targets) -> tuple[Any, Tensor]:
        return self.method.observe(inputs, targets), inputs["pooled"]

    def score(self, observed: tuple[Any, Tensor], targets: Targets, columns: Tensor) -> Tensor:
        named = cosine(observed[1], targets.extra["names"][columns])
        return self.method.score(observed[0], targets, columns) + self.weight * SCALE * named
