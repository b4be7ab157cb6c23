"""SalientFusion's stages, and the baselines that are made of its parts."""

from pipeline.config import Config
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.methods.salientfusion.settings import DebiasSettings, FusionSettings, JointSettings, PromptSettings


class ZeroShot(SalientFusion):
    @classmethod
    def seed(cls, config: Config) -> None:
        return None


class LearnedPrompts(SalientFusion):
    version, schedule = 2, PromptSettings

    @classmethod
    def seed(cls, config: Config) -> int:
        shared = config.section(PromptSettings).seed
        return config.seed if shared is None else shared


class PromptStage(LearnedPrompts):
    parts, trains = ("decomposers",), ("prompts", "decomposers")


class CoOp(LearnedPrompts):
    trains, exact = ("prompts.prefixes",), True


class Csp(LearnedPrompts):
    trains, exact = ("prompts.words",), True


class FusionStage(SalientFusion):
    parent, sections = "prompts", (*SalientFusion.sections, FusionSettings)
    parts, trains, schedule = ("decomposers", "fusion"), ("fusion", "decomposers"), FusionSettings


class DebiasStage(SalientFusion):
    parent, sections = "fusion", (*FusionStage.sections, DebiasSettings)
    parts, trains, schedule = ("decomposers", "fusion", "debias"), ("debias",), DebiasSettings


class Troika(SalientFusion):
    parent, sections = "prompts", (*SalientFusion.sections, DebiasSettings)
    parts, trains, schedule = ("decomposers", "debias"), ("decomposers", "debias"), DebiasSettings


class Joint(SalientFusion):
    sections, exact = (*DebiasStage.sections, JointSettings), True
    parts, trains, schedule = DebiasStage.parts, ("prompts", *DebiasStage.parts), JointSettings
