"""D_a and D_o: from the composition's visual feature to the attribute's and the object's."""

from torch import Tensor, nn

from pipeline.methods.parts import zeroed


class Decomposer(nn.Module):
    """Residual, so that it starts from the backbone's alignment with text."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width // 2), nn.GELU(), zeroed(nn.Linear(width // 2, width)))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)
