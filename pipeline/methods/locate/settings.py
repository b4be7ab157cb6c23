"""The settings of `locate`. `benchmarks/trays.py --tune` compares them with others, on no test photo."""

from typing import ClassVar

from pydantic import Field

from pipeline.config import Count, Section, Share, Weight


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
    shrink: Weight = 0.5
    folds: int = Field(3, ge=2, le=20)
    box_steps: int = Field(400, ge=0, le=10**6)
