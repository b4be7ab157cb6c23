"""The settings of SalientFusion's stages. docs/configuration.md says what each one does."""

from typing import ClassVar, Literal

from pydantic import Field

from pipeline.config import Count, Schedule, Section, Seed, Share, Weight


class LossWeights(Section):
    """β of Eq. 4."""

    key: ClassVar[str] = "loss"
    attribute: Weight = 1.0
    object: Weight = 1.0
    pair: Weight = 1.0


class ScoreWeights(Section):
    key: ClassVar[str] = "score"
    pair: Weight = 1.0
    product: Weight = 1.0


class PromptSettings(Schedule):
    key: ClassVar[str] = "prompts"
    form: Literal["outputs", "tokens"] = "outputs"
    epochs: int = Field(12, ge=0, le=10**6)
    batch_size: Count | None = None  # type: ignore[assignment]
    lr: Weight = 1e-3
    validate_every: Count = 3
    prefix: str = Field("a photo of", max_length=1000)
    seed: Seed | None = None

    def schedule(self, through_tower: bool) -> Schedule:
        """A step through the text tower is dear whatever its batch, so that form takes few, large ones."""
        return self.model_copy(update={"batch_size": self.batch_size or (2048 if through_tower else 128)})


class FusionSettings(Schedule):
    key: ClassVar[str] = "fusion"
    patience: Count | None = 3
    alpha: Share = 0.7
    residual: bool = True
    heads: Count = 8


class DebiasSettings(Schedule):
    key: ClassVar[str] = "debias"
    epochs: int = Field(2, ge=0, le=10**6)
    patience: Count | None = 1
    heads: Count = 8
    expansion: int = Field(1, ge=1, le=16)
    gate: float = Field(0.1, ge=0.001, le=0.999)
    shortlist: Count | None = 6
    normalize: bool = True


class JointSettings(Schedule):
    key: ClassVar[str] = "joint"


class TailSettings(Schedule):
    key: ClassVar[str] = "tail"
    epochs: int = Field(1, ge=0, le=10**6)
    batch_size: Count = 32
    lr: Weight = 3e-4
    blocks: Count | None = None
    rank: int = Field(8, ge=1, le=1024)
