"""Train DebiasAT beside pairs that the prompts and the fusion never met, as it will find unseen pairs when it predicts.

It shows each epoch's validation figures, and reads no test photo.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import support
import torch

from pipeline.config import read_settings
from pipeline.features.cache import Cache
from pipeline.methods.base import Fit, Method
from pipeline.methods.salientfusion.prompts import PAIR
from pipeline.workflows.train import Trainer


class HoldingOut(Trainer):
    def hold_out(self, share: float) -> np.ndarray:
        """Which seen pairs to hold out. Each of their words stays in training, in another pair."""
        seen = self.manifest.vocabulary.seen
        uses, held = Counter(word for label in seen for word in enumerate(label[:2])), np.zeros(len(seen), bool)
        for place in np.random.default_rng(self.config.seed).permutation(len(seen)):
            words = list(enumerate(seen[place][:2]))
            if held.mean() < share and all(uses[word] > 1 for word in words):
                uses.subtract(words)
                held[place] = True
        return held

    def build(self, stage: str) -> Method:
        """Before DebiasAT, a held-out pair is not even a wrong answer."""
        method = super().build(stage)
        logits = method.logits

        def without_held(branch: int, *inputs: object) -> torch.Tensor:
            scores = logits(branch, *inputs)
            return scores - 1e4 * torch.from_numpy(self.held) if branch == PAIR and method.training else scores

        if stage != "debias":
            method.logits = without_held
        return method

    def debias(self, share: float) -> Fit:
        self.held = self.hold_out(share)
        training, val = (self.examples(self.manifest.rows(split)) for split in ("train", "val"))
        rest = training.subset(np.flatnonzero(~self.held[training.truth(self.manifest.vocabulary.seen)]))
        return self._fit("debias", training, val, self._fit("fusion", rest, val, None, None)[0].state_dict(), None)[1]


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("--cache", type=Path, default="cache")
    parser.add_argument("--runs", type=Path, default="runs")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("--share", type=float, default=0.25, help="of the seen pairs; 0 is the usual training")
    options = parser.parse_args()
    trainer = HoldingOut.of(Cache(options.cache), options.runs, read_settings(assignments=options.set))
    epochs = {
        f"epoch {epoch['epoch']}": ", ".join(
            f"{key} {epoch[key] or 0:.2f}" for key in ("loss", "seen", "unseen", "auc")
        )
        for epoch in trainer.debias(options.share).history
    }
    support.show({"pairs held out": int(trainer.held.sum())} | epochs, options.json)


if __name__ == "__main__":
    main()
