"""open_clip's models whose image tower is timm's: EVA, PE-Core, MobileCLIP, ConvNeXt. `clip` describes them."""

import torch
from torch import Tensor, nn

from pipeline.encoders.base import ImageEncoder
from pipeline.encoders.clip import Text, load_tower
from pipeline.encoders.description import Backbone

__all__ = ["Images", "Text"]


class Trunk(nn.Module):
    """timm's blocks differ in what they take, so the whole trunk counts as one, and `tail` cannot open it."""

    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, images: Tensor) -> Tensor:
        return self.trunk.forward_features(images)  # type: ignore[operator]


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.tower, self.patches = load_tower(backbone, "vision"), backbone.grid**2
        self.blocks = nn.ModuleList([Trunk(self.tower.trunk)])

    def embed(self, images: Tensor) -> Tensor:
        return images

    def pool(self, hidden: Tensor) -> Tensor:
        return self.tower.head(self.tower.trunk.forward_head(hidden))

    def project(self, hidden: Tensor) -> Tensor:
        """Each patch goes through the head as a picture of its own, standing in for any class token too."""
        if hidden.ndim == 4:
            alone = hidden.permute(0, 2, 3, 1).flatten(0, 2)[:, :, None, None]
        else:
            prefix = self.tower.trunk.num_prefix_tokens
            alone = hidden[:, prefix:].flatten(0, 1)[:, None].expand(-1, prefix + 1, -1)
        patches = self.pool(alone)
        return torch.cat([self.pool(hidden)[:, None], patches.reshape(-1, self.patches, patches.shape[-1])], dim=1)
