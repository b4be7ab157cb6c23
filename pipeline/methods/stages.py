"""The training stages. A new method is one module and one line here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pipeline.methods.base import Context, Method
from pipeline.methods.closed_form import Best, ClosedForm
from pipeline.methods.hdaoe.model import HdaOe
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.methods.tail import Tail


@dataclass(frozen=True)
class Stage:
    build: Callable[[Context], Method]
    schedule: str | None = None
    """The section of the config with its schedule. Without one, the method is not trained by gradient descent."""
    settings: tuple[str, ...] = ()
    """The other settings that shape its result. Those of its parent count too."""
    parent: str | None = None
    needs_text: bool = True


def _salient(parts: str, trains: str) -> Callable[[Context], Method]:
    return partial(SalientFusion, parts=parts.split(), trains=trains.split())


SALIENT = ("loss", "score", "prompts.prefix")
FUSION = ("views", "fusion.alpha", "fusion.residual", "fusion.heads")
DEBIAS = ("debias.heads", "debias.expansion", "debias.gate")

STAGES = {
    "zero-shot": Stage(_salient("", trains=""), settings=("prompts.prefix",)),
    "prompts": Stage(_salient("decomposers", trains="prompts decomposers"), "prompts", SALIENT),
    "fusion": Stage(_salient("decomposers fusion", trains="fusion decomposers"), "fusion", FUSION, parent="prompts"),
    "debias": Stage(_salient("decomposers fusion debias", trains="debias"), "debias", parent="fusion"),
    "joint": Stage(
        _salient("decomposers fusion debias", trains="prompts decomposers fusion debias"),
        "joint",
        SALIENT + FUSION + DEBIAS,
    ),
    "hdaoe": Stage(HdaOe, "hdaoe", needs_text=False),
    "coop": Stage(_salient("", trains="prompts.prefixes"), "prompts", ("loss.pair",)),
    "csp": Stage(_salient("", trains="prompts.words"), "prompts", ("loss.pair",)),
    "troika": Stage(_salient("decomposers debias", trains="decomposers debias"), "debias", parent="prompts"),
    "closed-form": Stage(ClosedForm, settings=("closed_form", "prompts.prefix")),
    "tail": Stage(Tail, "tail", parent="prompts"),
    "best": Stage(Best, settings=("closed_form", "best")),
}
