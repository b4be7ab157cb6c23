"""Name a feature, and get it without knowing where it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipeline.encoders.views import dequantize
from pipeline.utils.hardware import Hardware


@dataclass(frozen=True, order=True)
class FeatureSpec:
    backbone: int
    """The backbone's place among those of the dataset or run."""
    view: str = "original"
    kind: Literal["pooled", "tokens", "hidden"] = "pooled"
    """The pooled vector [B, D], all tokens [B, T, D], or the state [B, T, width] before the last `blocks` blocks."""
    blocks: int = 0

    @property
    def extractor(self) -> str:
        """The name of the extractor that makes it. Among that one's arrays, it is the one named `kind`."""
        return f"hidden-{self.blocks}" if self.kind == "hidden" else f"tokens-{self.view}"


Features = dict[FeatureSpec, Tensor]


class FeatureSource(ABC):
    """The features of some photos, in a fixed order."""

    @abstractmethod
    def stream(self, specs: Collection[FeatureSpec], size: int = 64) -> Iterator[Features]:
        """The features in batches of at most `size` photos."""

    def read(self, spec: FeatureSpec) -> Tensor:
        """One feature of all the photos."""
        return torch.cat([features[spec] for features in self.stream([spec], 4096)])


def decode(spec: FeatureSpec, arrays: Mapping[str, Tensor], hardware: Hardware) -> Tensor:
    """A feature from its extractor's arrays, as they are stored."""
    values = arrays[spec.kind]
    if values.dtype == torch.int8:
        values = dequantize(values, arrays["scale"])
    return values.to(hardware.mixed_dtype if hardware.gpu and spec.kind == "tokens" else torch.float32)
