"""The settings of HDA-OE. docs/configuration.md says what each one does."""

import os
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field

from pipeline.config import Count, Schedule, Weight
from pipeline.utils.project import in_project

File = Annotated[str, AfterValidator(lambda path: os.path.abspath(in_project(path)))]


class HdaOeSettings(Schedule):
    key: ClassVar[str] = "hdaoe"
    epochs: int = Field(30, ge=0, le=10**6)
    decay_every: Count | None = 10
    patience: Count | None = 3
    width: int = Field(300, ge=1, le=4096)
    hidden: int = Field(300, ge=1, le=8192)
    dropout: float = Field(0.1, ge=0, le=0.99)
    tau: float = Field(0.05, ge=1e-4, le=1e9)
    alpha: Weight = 2.0
    beta: Weight = 1.0
    losses: list[Literal["attribute", "object", "pair"]] = ["attribute", "object", "pair"]
    pairing: Literal["object", "none", "attribute", "both"] = "object"
    partner: bool = True
    mixing: bool = False
    shortcut: bool = True
    vectors: list[File] = []
    aliases: dict[str, str] = {}
