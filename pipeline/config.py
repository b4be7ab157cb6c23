"""Every setting and its default. docs/configuration.md says what each one does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.errors import PipelineError, first_line
from pipeline.files import read_text

VIEWS = ("original", "foreground", "depth")

Settings = dict[str, Any]
"""Some of the settings, nested like `Config`."""


def within(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def one_of(default: Any, *others: Any) -> Any:
    return field(default=default, metadata={"choices": (default, *others)})


def listed(text: str, separator: str = ", ") -> Any:
    return field(default_factory=lambda: text.split(separator))


@dataclass
class Data:
    root: str | None = None
    compositions: str | None = None
    download: bool = False
    seed: int = within(0, 0)


@dataclass
class Masks:
    folder: str | None = None
    model: str = "facebook/sam-vit-base"
    scorer: str = "siglip-b16"
    resolution: int = within(224, 64, 1024)
    points: int = within(4, 1, 16)
    threshold: float = within(0.83, 0, 1)
    foreground: list[str] = listed(
        "food, a meal, a dish, meat, dessert, vegetables, bread, cake, salad, soup, noodles, rice, seafood, "
        "fried food, sauce, fruit, pastry"
    )
    background: list[str] = listed(
        "a plate, an empty plate, a table, cutlery, a fork, a bowl, a napkin, a tablecloth, a glass, a wall, a hand, "
        "a person, a tray, a wooden table, paper, background, a white plate, a cup, a pan"
    )


@dataclass
class Depth:
    folder: str | None = None
    model: str = "depth-anything/Depth-Anything-V2-Small-hf"
    resolution: int | None = within(None, 28, 2048)
    near: str = one_of("auto", "high", "low")


@dataclass
class Tokens:
    grid: int | None = within(None, 1)
    dtype: str = one_of("float16", "int8")
    tail: list[int] = field(default_factory=list)


@dataclass
class Compute:
    """Settings that change speed and memory, never what is computed."""

    device: str = one_of("auto", "cpu", "cuda")
    compile: str = one_of("auto", "always", "never")
    workers: int | None = within(None, 1, 1024)
    scheduler: str | None = None
    batch_size: int | None = within(None, 1)
    shard_size: int | None = within(None, 1)
    resident_gb: float | None = within(None, 0)
    chunk: int | None = within(None, 1)


@dataclass
class Schedule:
    epochs: int = within(10, 0)
    batch_size: int = within(64, 1)
    lr: float = within(5e-5, 0)
    weight_decay: float = within(1e-5, 0)
    decay_every: int | None = within(None, 1)
    decay: float = within(0.1, 0, 1)
    validate_every: int = within(1, 1)


@dataclass
class Branches:
    """One weight for each of SalientFusion's branches."""

    attribute: float = within(1.0, 0)
    object: float = within(1.0, 0)
    pair: float = within(1.0, 0)


@dataclass
class Score:
    pair: float = within(1.0, 0)
    product: float = within(1.0, 0)


@dataclass
class Prompts(Schedule):
    epochs: int = within(12, 0)
    batch_size: int = within(2048, 1)
    lr: float = within(1e-3, 0)
    validate_every: int = within(3, 1)
    prefix: str = "a photo of"
    seed: int | None = within(None, 0)


@dataclass
class Fusion(Schedule):
    alpha: float = within(0.7, 0, 1)
    residual: bool = True
    heads: int = within(8, 1)


@dataclass
class Debias(Schedule):
    epochs: int = within(2, 0)
    heads: int = within(8, 1)
    expansion: int = within(1, 1)
    gate: float = within(0.1, 0.001, 0.999)


@dataclass
class Hdaoe(Schedule):
    epochs: int = within(30, 0)
    decay_every: int | None = within(10, 1)
    width: int = within(300, 1)
    hidden: int = within(300, 1)
    dropout: float = within(0.1, 0, 0.99)
    tau: float = within(0.05, 1e-4)
    alpha: float = within(2.0, 0)
    beta: float = within(1.0, 0)
    losses: list[str] = listed("attribute, object, pair")
    pairing: str = one_of("object", "none", "attribute", "both")
    partner: bool = True
    mixing: bool = True
    shortcut: bool = True
    vectors: list[str] = field(default_factory=list)


@dataclass
class Tail(Schedule):
    epochs: int = within(1, 0)
    batch_size: int = within(32, 1)
    lr: float = within(3e-4, 0)
    blocks: int | None = within(None, 1)
    rank: int = within(8, 1)


@dataclass
class ClosedForm:
    covariance_ridge: float = within(3.0, 1e-6)
    text_ridge: float = within(2.0, 1e-6)


@dataclass
class Best:
    templates: list[str] = listed(
        "a photo of {}; a photo of {}, a type of food; a restaurant dish of {}; a blurry close-up photo of a {} dish; "
        "a recipe with {}",
        separator="; ",
    )
    object_templates: list[str] = listed("a photo of {}, a photo of a dish with {}")
    object_weight: float = within(0.3, 0)


@dataclass
class Config:
    dataset: str | None = None
    data: Data = field(default_factory=Data)
    backbone: str = "clip-l14"
    views: list[str] = field(default_factory=lambda: list(VIEWS))
    precision: str = one_of("auto", "float32")
    masks: Masks = field(default_factory=Masks)
    depth: Depth = field(default_factory=Depth)
    tokens: Tokens = field(default_factory=Tokens)
    compute: Compute = field(default_factory=Compute)

    seed: int = within(0, 0, 2**32 - 1)
    loss: Branches = field(default_factory=Branches)
    score: Score = field(default_factory=Score)
    prompts: Prompts = field(default_factory=Prompts)
    fusion: Fusion = field(default_factory=Fusion)
    debias: Debias = field(default_factory=Debias)
    joint: Schedule = field(default_factory=Schedule)
    hdaoe: Hdaoe = field(default_factory=Hdaoe)
    closed_form: ClosedForm = field(default_factory=ClosedForm)
    tail: Tail = field(default_factory=Tail)
    best: Best = field(default_factory=Best)


def merge(*layers: Mapping[str, Any]) -> Settings:
    """Nested settings, later layers winning. Values are kept as they are: `${...}` in a path is just text."""
    merged: Settings = {}
    for layer in layers:
        for dotted, value in layer.items():
            key, _, rest = str(dotted).partition(".")
            value = {rest: value} if rest else value
            if isinstance(value, Mapping):
                value = merge(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = value
    return merged


def read_settings(files: Sequence[Path] = (), assignments: Sequence[str] = ()) -> Settings:
    """What YAML files and then `key=value` assignments set."""
    layers = []
    try:
        for path in files:
            source = str(path)
            layers.append(OmegaConf.create(read_text(path)))
        for assignment in assignments:
            source = f"--set {assignment}"
            if "=" not in assignment:
                raise PipelineError(f"{source}: write it as key=value, for example fusion.alpha=0.4.")
            layers.append(OmegaConf.from_dotlist([assignment]))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise PipelineError(f"{source} does not hold 'key: value' settings: {' '.join(str(error).split())}") from error
    if not all(isinstance(layer, DictConfig) for layer in layers):
        raise PipelineError("A settings file holds a list. It must hold 'key: value' lines.")
    return merge(*(cast(Settings, OmegaConf.to_container(layer)) for layer in layers))


def build(*layers: Mapping[str, Any]) -> Config:
    """The defaults with `layers` over them. Unknown keys and values out of range are errors."""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Config), _literal(merge(*layers)))
        config = cast(Config, OmegaConf.to_object(merged))
    except (OmegaConfBaseException, TypeError) as error:
        key, owner = getattr(error, "full_key", None), getattr(error, "object_type", None)
        valid = f" Valid keys there: {', '.join(f.name for f in fields(owner))}." if is_dataclass(owner) else ""
        raise PipelineError(f"Bad setting{f' {key}' if key else ''}: {first_line(error)}.{valid}") from error
    config.views = [view.strip().lower() for view in config.views]
    if problems := list(_problems(config)):
        raise PipelineError("Bad setting: " + "; ".join(problems) + ".")
    config.views = [view for view in VIEWS if view in config.views]
    return config


def _literal(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    return str(value).replace("${", "\\${") if isinstance(value, str | Path) else value


def _problems(config: Config) -> Iterator[str]:
    yield from _field_problems(config, "")
    if not set(config.views) <= set(VIEWS) or "original" not in config.views:
        yield f"views must be original, with or without foreground and depth, not {','.join(config.views)}"
    if not set(config.hdaoe.losses) <= {"attribute", "object", "pair"}:
        yield "hdaoe.losses may hold attribute, object and pair"
    for templates in (config.best.templates, config.best.object_templates):
        if not templates or not all("{}" in template for template in templates):
            yield "best.templates and best.object_templates need at least one template each, all holding {}"
    if config.masks.resolution % 16:
        yield "masks.resolution must be a multiple of 16"
    if not (config.masks.foreground and config.masks.background):
        yield "masks.foreground and masks.background each need a word"


def _field_problems(section: Any, prefix: str) -> Iterator[str]:
    for entry in fields(section):
        key, value = prefix + entry.name, getattr(section, entry.name)
        if is_dataclass(value):
            yield from _field_problems(value, f"{key}.")
        elif "choices" in entry.metadata and value not in entry.metadata["choices"]:
            yield f"{key} must be one of {', '.join(entry.metadata['choices'])}, not {value!r}"
        elif "range" in entry.metadata and value is not None:
            low, high = entry.metadata["range"]
            if not (math.isfinite(value) and low <= value <= high):
                yield f"{key} must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}, not {value}"
