"""Low-rank adapters in the backbone's last blocks, trained from the cached state that enters them."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from pipeline.errors import PipelineError
from pipeline.frozen.backbones import load_image_encoder
from pipeline.methods.base import Context, Inputs, zeroed
from pipeline.methods.salientfusion.model import Memory, SalientFusion


class Tail(SalientFusion):
    """Every linear layer of those blocks gains a term B·A·x, with B starting at zero."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, parts=("decomposers",), trains=("decomposers",))
        config = context.config
        blocks = config.tail.blocks or max(config.tokens.tail, default=0)
        if blocks not in config.tokens.tail:
            raise PipelineError(
                f"`--stage tail` trains from cached hidden states. "
                f"Run `pipeline precompute --set tokens.tail=[{blocks or 2}]`."
            )
        self.reads = (f"hidden-{blocks}",)
        encoder = load_image_encoder(context.language.backbone)
        encoder.blocks = encoder.blocks[-blocks:]
        # Held in a tuple, the frozen blocks are no part of the saved run.
        self._frozen = (context.hardware.shrink(encoder.to(context.hardware.device)),)
        self.adapters = nn.ModuleList()
        for layer in encoder.blocks.modules():
            if isinstance(layer, nn.Linear):
                down = nn.Linear(layer.in_features, config.tail.rank, bias=False)
                self.adapters.append(
                    nn.Sequential(down, zeroed(nn.Linear(config.tail.rank, layer.out_features, bias=False)))
                )
                layer.register_forward_hook(partial(_adapt, self.adapters[-1]))

    def see(self, inputs: Inputs) -> tuple[Tensor, Memory]:
        (encoder,), hidden = self._frozen, inputs[self.reads[0]].float()
        with self.context.hardware.mixed():
            for block in encoder.blocks:
                hidden = encoder.step(block, hidden)
            return encoder.pool(hidden).float(), None


def _adapt(adapter: nn.Module, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output + adapter(inputs[0])
