"""What the foreground and depth views know that the original does not, and where the trained fusion attends.

It reads a cache of all three views, and no test photo. The backbone must not crop.
"""

import math
from pathlib import Path

import support
import torch
import torch.nn.functional as F
from redraws import Redraws

from pipeline.config import read_settings
from pipeline.encoders.views import unpack_mask
from pipeline.features.cache import Cache
from pipeline.features.source import FeatureSpec
from pipeline.methods.best.stacking import Component
from pipeline.model.model import Model
from pipeline.workflows.train import Trainer


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--runs", type=Path, default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    trainer = Trainer.of(Cache(options.cache), options.runs, read_settings(assignments=options.set))
    splits, result = Redraws(trainer), {}
    source, original = splits.pool.source, FeatureSpec(0, "original", "tokens")
    patches = torch.cat([batch[original][:, 1:].float() for batch in source.stream([original])])
    masks = unpack_mask(torch.from_numpy(trainer.dataset.main.rows(trainer.cache, "masks")[source.rows].read("mask")))
    covered = F.adaptive_avg_pool2d(masks.float(), math.isqrt(patches.shape[1])).flatten(1)
    for name, weights in {"all patches": torch.ones_like(covered), "patches under the mask": covered + 1e-3}.items():
        splits.vectors[FeatureSpec(0, name)] = F.normalize((weights[..., None] * patches).sum(1), dim=-1)

    means = [Component("means", spec) for spec in splits.vectors]
    usual = [component for component in splits.best.components if component.spec.view == "original"]
    splits.draw(10, list(dict.fromkeys(usual + means)))
    for component in means:
        result[component.spec.view] = (
            f"alone {splits.auc([component])}; beside the original's blend {splits.auc([*usual, component])}"
        )

    method = Model.load(trainer.run("fusion")).method.eval()
    with torch.no_grad():
        looks = torch.cat([method.fusion.summary(method.by_view(batch))[1] for batch in source.stream(method.reads)])
    result["the mask's share of the photo"] = covered.mean().item()
    result["its share of the patches' attention"] = (F.normalize(looks[:, 1:], 1) * covered).sum(1).mean().item()
    result["the most attended token's share"] = looks.amax(1).mean().item()
    result["an even share"] = 1 / looks.shape[1]
    support.show(result, options.json)


if __name__ == "__main__":
    main()
