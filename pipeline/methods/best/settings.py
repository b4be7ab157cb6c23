"""The settings of `best`. docs/configuration.md says what each one does."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from pipeline.config import Section, Weight

Template = Annotated[str, Field(pattern=r"\{\}", max_length=1000)]
Name = Literal["means", "neighbours", "text", "hubs", "words", "prior", "plausibility"]


class BestSettings(Section):
    key: ClassVar[str] = "best"
    quick: bool = False
    ingredients: list[Name] = Field(list(get_args(Name)), min_length=1)
    folds: int = Field(4, ge=0, le=20)
    templates: list[Template] = Field([], max_length=100)
    object_templates: list[Template] = Field([], max_length=100)
    object_weight: Weight = 0.3
