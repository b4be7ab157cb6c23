"""What is recorded of a pretrained model. Reading it needs no torch."""

from dataclasses import dataclass
from typing import Any

from pipeline.encoders.frame import Frame


@dataclass(frozen=True)
class Weights:
    name: str
    path: str
    digest: str


@dataclass(frozen=True)
class Backbone:
    """All that is known of a backbone without loading it."""

    name: str
    family: str
    weights: Weights
    frame: Frame
    mean: list[float]
    std: list[float]
    grid: int
    width: int
    hidden_width: int
    blocks: int
    text_width: int
    """The width of the text tower's token embeddings; 0 without a text tower."""
    architecture: dict[str, Any]

    @property
    def has_text(self) -> bool:
        return self.text_width > 0

    @property
    def identity(self) -> list[Any]:
        """What shapes its output. Not its name or place: the same weights elsewhere are the same backbone."""
        frame = list(self.frame.describe().values())
        return [self.family, self.weights.digest, frame, self.mean, self.std, self.architecture]
