"""Features that a frozen part of a method computes from cached ones."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from pipeline.features.source import LOAD_AT_ONCE, Features, FeatureSpec, ShardSource


class ComputedSource(ShardSource):
    """What `compute` makes of the features `inputs` of another source.

    Once they are held, no photo is computed twice. If they are too large for that, each batch is computed anew.
    """

    def __init__(
        self, cached: ShardSource, inputs: Collection[FeatureSpec], compute: Callable[[Features], Features]
    ) -> None:
        super().__init__(cached.cache, cached.dataset, cached.rows, cached.hardware)
        self._cached, self._inputs, self._compute = cached, inputs, compute
        self._held: Features = {}

    def subset(self, places: np.ndarray) -> "ComputedSource":
        return ComputedSource(self._cached.subset(places), self._inputs, self._compute)

    def hold(self, specs: Collection[FeatureSpec], budget: float) -> float:
        self._held = {}
        (first,) = self.batches(specs, [np.array([0])])
        size = len(self) * sum(values.nbytes for values in first.values())
        if size > budget:
            return self._cached.hold(self._inputs, budget)
        held = {spec: values.new_empty(len(self), *values.shape[1:]) for spec, values in first.items()}
        pieces = self._in_order(LOAD_AT_ONCE)
        for piece, features in zip(pieces, self.batches(specs, pieces)):
            for spec, values in features.items():
                held[spec][piece[0] : piece[-1] + 1] = values
        self._held = held
        return budget - size

    def batches(self, specs: Collection[FeatureSpec], batches: Sequence[np.ndarray]) -> Iterator[Features]:
        if self._held:
            for places in self._on_device(batches):
                yield {spec: self._held[spec].index_select(0, places) for spec in specs}
        else:
            for features in map(self._compute, self._cached.batches(self._inputs, batches)):
                yield {spec: features[spec] for spec in specs}
