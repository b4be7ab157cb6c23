"""The stages that `--stage` names. A new method is one module and one line here. Importing this needs no torch."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipeline.utils.errors import PipelineError, choose

if TYPE_CHECKING:
    from pipeline.config import Section
    from pipeline.methods.base import Method

STAGES = {
    "zero-shot": "salientfusion.stages:ZeroShot",
    "prompts": "salientfusion.stages:PromptStage",
    "fusion": "salientfusion.stages:FusionStage",
    "debias": "salientfusion.stages:DebiasStage",
    "joint": "salientfusion.stages:Joint",
    "hdaoe": "hdaoe.model:HdaOe",
    "coop": "salientfusion.stages:CoOp",
    "csp": "salientfusion.stages:Csp",
    "troika": "salientfusion.stages:Troika",
    "tail": "salientfusion.stages:Tail",
    "best": "best.blend:Best",
    "locate": "locate.model:Locate",
    "closed-form": "closed_form:ClosedForm",
}


def method_class(stage: str) -> "type[Method]":
    module, name = choose("stage", stage, STAGES).split(":")
    return getattr(import_module(f"{__package__}.{module}"), name)


def sections() -> "Iterator[type[Section]]":
    """Those of `settings.py` come first, so a method is imported only if it declares its own."""
    from pipeline.config import Section

    for module in ("settings", *(path.partition(":")[0] for path in STAGES.values())):
        for value in vars(import_module(f"{__package__}.{module}")).values():
            if isinstance(value, type) and issubclass(value, Section) and "key" in vars(value):
                yield value


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse an unknown key or a bad value, whichever method it is meant for."""
    from pipeline.config import Config, build

    config = build(settings)
    unchecked, valid = set(config.model_extra or ()), list(Config.model_fields)
    for section in sections() if unchecked else ():
        config.section(section)
        valid.append(section.key)
        if unchecked <= set(valid):
            return
    if unchecked:
        key = min(unchecked - set(valid))
        raise PipelineError(
            f"Bad setting {key[:80]}: there is no such key. Valid keys: {', '.join(dict.fromkeys(valid))}."
        )
