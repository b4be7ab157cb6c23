"""The settings that all methods share, and their defaults. docs/reference.md says what each one does.

A method declares its own `Section`s, and reads them with `Config.section`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from pipeline.utils.errors import PipelineError, some
from pipeline.utils.files import read_text

VIEWS = ("original", "foreground", "depth")

Settings = dict[str, Any]
"""Some of the settings as a user gave them, nested like `Config` and not yet checked."""

Count = Annotated[int, Field(ge=1, le=10**9)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e9)]
Words = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(min_length=1, max_length=1000)]
TwoWords = Annotated[list[str], Field(min_length=2, max_length=2)]
S = TypeVar("S", bound="Section")

MOST_BYTES, MOST_VALUES, DEEPEST = 100_000, 10_000, 20


class Section(BaseModel):
    """A group of settings. An unknown key, or a value out of range, is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
    key: ClassVar[str]
    """Where a method's section stands in the settings."""

    @classmethod
    def parse(cls: type[S], values: object, where: str = "Bad setting", within: str = "") -> S:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = (
                f"{'.'.join(map(str, [within, *fault['loc']])).strip('.')[:200]}: {_explain(cls, fault)}"
                for fault in error.errors()
            )
            raise PipelineError(f"{where} {some(faults, 3)}.") from error


def _explain(section: type[Section], fault: Any) -> str:
    if fault["type"] != "extra_forbidden":
        return fault["msg"].removeprefix("Value error, ")
    for step in fault["loc"][:-1]:
        inner = section.model_fields[step].annotation if step in section.model_fields else None
        if not (isinstance(inner, type) and issubclass(inner, Section)):
            return "there is no such key"
        section = inner
    return f"there is no such key. Valid keys there: {', '.join(section.model_fields)}"


class Data(Section):
    root: str | None = None
    compositions: str | None = None
    classes: str | None = None
    class_columns: TwoWords | None = None
    columns: dict[Literal["image", "attribute", "object", "label", "name", "split", "group"], str] = {}
    layout: Literal["auto", "dishes", "compositions", "yolo", "coco", "voc", "cvat", "labelme", "table"] = "auto"
    also: list[str] = []
    download: bool = False
    split: Literal["auto", "none"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, values: Any) -> Any:
        """Stored datasets and runs may list the menu's names here. Their labels already follow that list."""
        return {key: value for key, value in values.items() if key != "renamed"} if isinstance(values, dict) else values


class Masks(Section):
    folder: str | None = None
    model: str = "facebook/sam-vit-base"
    scorer: str | None = None
    resolution: int = Field(224, ge=64, le=1024, multiple_of=16)
    points: int = Field(4, ge=1, le=16)
    threshold: Share | None = None
    foreground: Words | None = None
    background: Words | None = None


class Depth(Section):
    folder: str | None = None
    model: str = "depth-anything/Depth-Anything-V2-Small-hf"
    resolution: int | None = Field(None, ge=28, le=2048)
    near: Literal["auto", "high", "low"] = "auto"
    aspect: Literal["auto", "square"] = "auto"


class Tokens(Section):
    grid: Count | None = None
    dtype: Literal["float16", "int8"] = "float16"
    tail: list[int] = Field([], max_length=100)


class Compute(Section):
    """Settings that change speed and memory, never what is computed."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    compile: Literal["auto", "always", "never"] = "auto"
    workers: int | None = Field(None, ge=1, le=1024)
    scheduler: str | None = None
    batch_size: Count | None = None
    shard_size: Count | None = None
    resident_gb: Weight | None = None
    chunk: Count | None = None


class MenuSettings(Section):
    keep: float = Field(0.99, gt=0, le=1)
    sure: float | None = Field(0.9, gt=0, le=1)
    folds: int = Field(5, ge=2, le=20)

    @property
    def thresholds(self) -> dict[str, float | None]:
        """The settings that can be changed without training again."""
        return self.model_dump(exclude={"folds"})


class Schedule(Section):
    """What the gradient loop reads. A method's section extends it."""

    epochs: int = Field(10, ge=0, le=10**6)
    batch_size: Count = 64
    lr: Weight = 5e-5
    weight_decay: Weight = 1e-5
    decay_every: Count | None = None
    decay: Share = 0.1
    average_epochs: Weight = 0.0
    validate_every: Count = 1
    patience: Count | None = None


class Config(Section):
    """Keys that are not listed here belong to methods, and `methods.registry.check_settings` checks them."""

    model_config = ConfigDict(extra="allow")

    dataset: str | None = None
    data: Data = Data()
    backbone: str = "clip-l14"
    views: list[str] = list(VIEWS)
    precision: Literal["auto", "int8", "float16", "bfloat16", "float32"] = "auto"
    masks: Masks = Masks()
    depth: Depth = Depth()
    tokens: Tokens = Tokens()
    compute: Compute = Compute()
    seed: Seed = 0
    menu: MenuSettings = MenuSettings()

    @field_validator("views")
    @classmethod
    def _in_order(cls, views: list[str]) -> list[str]:
        given = {view.strip().lower() for view in views}
        if not given <= set(VIEWS) or "original" not in given:
            raise ValueError(f"views must be original, with or without foreground and depth, not {some(views)}")
        return [view for view in VIEWS if view in given]

    def section(self, kind: type[S]) -> S:
        return kind.parse((self.model_extra or {}).get(kind.key, {}), within=kind.key)

    def updated(self, *layers: Mapping[str, Any]) -> "Config":
        return build(self.model_dump(), *layers)


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Nested settings from nested or dotted ones, later layers winning."""
    merged: Settings = {}
    for layer in layers:
        for dotted, value in layer.items():
            if str(dotted).count(".") > 10:
                raise PipelineError(f"Bad setting {str(dotted)[:80]}: there is no such key.")
            key, _, rest = str(dotted).partition(".")
            value = {rest: value} if rest else value
            if isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = _plain(value)
    return merged


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def build(*layers: Mapping[str, Any]) -> Config:
    """The defaults with `layers` over them."""
    return Config.parse(merge(*layers))


def read_settings(files: Sequence[Path] = (), assignments: Sequence[str] = ()) -> Settings:
    """What the files and then the assignments set."""
    layers = list(map(read_yaml, files))
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise PipelineError(f"--set {assignment}: write it as key=value, for example fusion.alpha=0.4.")
        layers.append({key.strip(): _parse(value, f"--set {assignment[:80]}")})
    return merge(*layers)


def read_yaml(path: Path, as_typed: bool = False) -> dict[str, Any]:
    """An empty section is left out. With `as_typed`, every value is text, so that `no` and `007` stay as typed."""
    if path.stat().st_size > MOST_BYTES:
        raise PipelineError(f"{path} is past the limit of {MOST_BYTES:,} bytes for a settings file.")
    if not isinstance(values := _parse(read_text(path), str(path), as_typed) or {}, dict):
        raise PipelineError(f"{path} must hold 'key: value' lines.")
    sections = (key for key, field in Config.model_fields.items() if isinstance(field.default, Section))
    empty = {key for key, value in values.items() if value is None and "." not in str(key)} - Config.model_fields.keys()
    empty |= {key for key in sections if values.get(key) is None}
    return values if as_typed else {key: value for key, value in values.items() if key not in empty}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            raise ValueError(f"the key {max(keys, key=keys.count)!r} is given twice")
        return super().construct_mapping(node, deep)


# A folder named 2026-03-01 is a name, not a date.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)


def _parse(text: str, source: str, as_typed: bool = False) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, yaml.BaseLoader if as_typed else _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise PipelineError(f"{source} does not hold 'key: value' settings: {' '.join(str(error).split())}") from error


def _check_size(text: str) -> None:
    """Measure the document level by level, as it would be with its aliases written out, before it is built."""
    with suppress(RecursionError):
        level, room = [yaml.compose(text, yaml.SafeLoader)], MOST_VALUES
        for _ in range(DEEPEST + 1):
            room -= len(level)
            if room < 0:
                break
            level = list(islice(chain.from_iterable(map(_children, level)), room + 1))
            if not level:
                return
    raise ValueError(f"it is past the limit of {MOST_VALUES:,} values, nested {DEEPEST} deep")


def _children(node: yaml.Node | None) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()
