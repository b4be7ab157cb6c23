"""The settings of the methods. They stand apart from the methods, so that checking them needs no torch."""

import math
import os
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field

from pipeline.config import Count, Schedule, Section, Seed, Share, Weight
from pipeline.utils.process import in_project

File = Annotated[str, AfterValidator(lambda path: os.path.abspath(in_project(path)))]

Template = Annotated[str, Field(pattern=r"\{\}", max_length=1000)]
Name = Literal["means", "neighbours", "text", "hubs", "words", "prior", "plausibility", "adapters"]

TOWER_STEPS, TOWER_VALIDATIONS, TOWER_LR = 400, 20, 1e-2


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
    """What is left at None follows the form of the prompts."""

    key: ClassVar[str] = "prompts"
    form: Literal["outputs", "tokens"] = "outputs"
    epochs: int | None = Field(None, ge=0, le=10**6)  # type: ignore[assignment]
    batch_size: Count | None = None  # type: ignore[assignment]
    lr: Weight | None = None  # type: ignore[assignment]
    average_epochs: Weight | None = None  # type: ignore[assignment]
    validate_every: Count | None = None  # type: ignore[assignment]
    patience: Count | None = 3
    prefix: str = Field("a photo of", max_length=1000)
    seed: Seed | None = None

    def schedule(self, through_tower: bool, photos: int, tower_lr: float = TOWER_LR) -> Schedule:
        at_output = Schedule(epochs=12, batch_size=128, lr=1e-3, validate_every=3)
        usual = self._through_tower(photos, tower_lr) if through_tower else at_output
        return usual.model_copy(update=self.model_dump(include=set(Schedule.model_fields), exclude_none=True))

    def _through_tower(self, photos: int, lr: float) -> Schedule:
        """A step through the text tower is dear whatever its batch, so this form takes a number of large ones."""
        batch_size = self.batch_size or 1024
        epochs = math.ceil(TOWER_STEPS / math.ceil(photos / batch_size)) if self.epochs is None else self.epochs
        stretch = epochs / TOWER_VALIDATIONS
        return Schedule(
            epochs=epochs, batch_size=batch_size, lr=lr, average_epochs=stretch, validate_every=max(1, round(stretch))
        )


class FusionSettings(Schedule):
    key: ClassVar[str] = "fusion"
    # The attention learns where to look only once its output, which starts at zero, has grown. Until then validation
    # stands still, and a lower rate or less patience ends training there.
    lr: Weight = 3e-4
    average_epochs: Weight = 2.0
    patience: Count | None = 5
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


class HdaOeSettings(Schedule):
    key: ClassVar[str] = "hdaoe"
    epochs: int = Field(30, ge=0, le=10**6)
    decay_every: Count | None = 10
    average_epochs: Weight = 2.0
    patience: Count | None = 3
    width: int = Field(300, ge=1, le=4096)
    hidden: int = Field(300, ge=1, le=8192)
    dropout: float = Field(0.1, ge=0, le=0.99)
    tau: float = Field(0.05, ge=1e-4, le=1e9)
    alpha: Weight = 2.0
    beta: Weight = 1.0
    losses: list[Literal["attribute", "object", "pair"]] = ["attribute", "object", "pair"]
    pairing: Literal["auto", "object", "none", "attribute", "both"] = "auto"
    partner: bool = True
    mixing: bool = False
    shortcut: bool = True
    vectors: list[File] = []
    aliases: dict[str, str] = {}


class BestSettings(Section):
    key: ClassVar[str] = "best"
    quick: bool = False
    ingredients: list[Name] = Field(list(get_args(Name)), min_length=1)
    folds: int = Field(4, ge=0, le=20)
    templates: list[Template] = Field([], max_length=100)
    object_templates: list[Template] = Field([], max_length=100)
    object_weight: Weight = 0.3
    adapter_weight: Weight = 0.5


class LocateSettings(Section):
    key: ClassVar[str] = "locate"
    width: Count = 384
    mixture_width: Count = 128
    damping: float = Field(0.5, ge=1e-3, le=1e9)
    smoothing: Share = 0.2
    ridge: float = Field(0.5, ge=1e-6, le=1e9)
    rounds: int = Field(8, ge=1, le=1000)
    steps: int = Field(200, ge=0, le=10**6)
    lr: Weight = 0.01
    dropout: float = Field(0.3, ge=0, lt=1)
    agreement: Weight = 0.5
    shrink: Weight = 3.0
    folds: int = Field(3, ge=2, le=20)
    vote_steps: int = Field(800, ge=1, le=10**6)
    promise: float = Field(0.95, ge=0.5, le=0.999)
