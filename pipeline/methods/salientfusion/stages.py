"""SalientFusion's stages, and the baselines that are made of its parts."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from pipeline.config import Config
from pipeline.encoders.backbones import load_image_encoder
from pipeline.features.source import ComputedSource, Features
from pipeline.methods.base import Context, Examples, Fit, TrainingData
from pipeline.methods.parts import zeroed
from pipeline.methods.salientfusion.model import SalientFusion
from pipeline.methods.settings import DebiasSettings, FusionSettings, JointSettings, PromptSettings, TailSettings
from pipeline.utils.errors import PipelineError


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
    version = 3
    trains, exact = ("prompts.words",), True
    tower_lr = 2e-3  # At CoOp's rate, the accuracy on unseen pairs differs widely between seeds.


class FusionStage(SalientFusion):
    parent, sections = "prompts", (*SalientFusion.sections, FusionSettings)
    parts, trains, schedule = ("decomposers", "fusion"), ("fusion", "decomposers"), FusionSettings


class DebiasStage(SalientFusion):
    parent, sections = "fusion", (*FusionStage.sections, DebiasSettings)
    parts, trains, schedule = ("decomposers", "fusion", "debias"), ("debias",), DebiasSettings

    def fit(self, data: TrainingData) -> Fit:
        """The frozen fusion would be most of each step's work, so DebiasAT is trained apart from it, on its output."""
        alone = DebiasAlone(self.context).to(self.context.hardware.device)
        alone.load_state_dict(self.state_dict(), strict=False)
        fit = alone.fit(replace(data, train=self._fused(data.train), val=data.val and self._fused(data.val)))
        self.load_state_dict(alone.state_dict(), strict=False)
        return fit

    def _fused(self, photos: Examples) -> Examples:
        """The same photos, with x_s^CLS as their pooled vector and x_s as their original view."""

        def fuse(features: Features) -> Features:
            assert self.fusion
            with self.context.hardware.heads():
                pooled, tokens = self.fusion(self.by_view(features))
            return {self.context.spec(): pooled, self.context.spec("tokens"): tokens}

        return Examples(ComputedSource(photos.source, self.reads, fuse))


class DebiasAlone(SalientFusion):
    """No stage, but the part of `DebiasStage` that follows the fusion."""

    parent, parts, trains, schedule = "fusion", ("decomposers", "debias"), ("debias",), DebiasSettings


class Troika(SalientFusion):
    parent, sections = "prompts", (*SalientFusion.sections, DebiasSettings)
    parts, trains, schedule = ("decomposers", "debias"), ("decomposers", "debias"), DebiasSettings


class Joint(SalientFusion):
    sections, exact = (*DebiasStage.sections, JointSettings), True
    parts, trains, schedule = DebiasStage.parts, ("prompts", *DebiasStage.parts), JointSettings


class Tail(SalientFusion):
    """Every linear layer of those blocks gains a term B·A·x, with B starting at zero."""

    parent, sections = "prompts", (*SalientFusion.sections, TailSettings)
    parts, trains, schedule = ("decomposers",), ("decomposers",), TailSettings

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        config, settings = context.config, context.config.section(TailSettings)
        blocks = settings.blocks or max(config.tokens.tail, default=0)
        if blocks not in config.tokens.tail:
            raise PipelineError(
                f"`--stage tail` trains from cached hidden states. "
                f"Run `pipeline precompute --set tokens.tail=[{blocks or 2}]`."
            )
        self.reads = (context.spec("hidden", blocks=blocks),)
        encoder = load_image_encoder(context.text.backbone)
        encoder.blocks = encoder.blocks[-blocks:]
        # Held in a tuple, the frozen blocks are no part of the saved run.
        self._frozen = (context.hardware.shrink(encoder.to(context.hardware.device)),)
        self.adapters = nn.ModuleList()
        for layer in encoder.blocks.modules():
            if isinstance(layer, nn.Linear):
                down = nn.Linear(layer.in_features, settings.rank, bias=False)
                self.adapters.append(
                    nn.Sequential(down, zeroed(nn.Linear(settings.rank, layer.out_features, bias=False)))
                )
                layer.register_forward_hook(partial(_adapt, self.adapters[-1]))

    def visual(self, features: Features, texts: int | None = None) -> tuple[Tensor, None]:
        (encoder,), hidden = self._frozen, features[self.reads[0]].float()
        with self.context.hardware.mixed():
            for block in encoder.blocks:
                hidden = block(hidden)
            return encoder.pool(hidden).float(), None


def _adapt(adapter: nn.Module, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output + adapter(inputs[0])
