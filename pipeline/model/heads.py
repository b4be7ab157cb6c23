"""What only runs of format 1 need, so that they go on giving the answers that they gave."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.methods.closed_form import ClosedForm
from pipeline.methods.settings import BestSettings
from pipeline.model.record import ExampleWeights

SHOTS = (1, 5)


class Best1(ClosedForm):
    """`best` as it was: `closed-form` with an ensemble of prompts, and a share of the object's own text."""

    def describe(self, labels: Sequence[Label]) -> Tensor:
        settings = self.context.config.section(BestSettings)

        def ensemble(templates: Sequence[str], texts: Sequence[object]) -> Tensor:
            parts = [self.context.text.embed([t.replace("{}", str(text)) for text in texts]) for t in templates]
            return F.normalize(torch.stack(parts).sum(0), dim=-1)

        words = self.context.vocabulary.widened(labels)
        by_object = ensemble(settings.object_templates, words.objects)[[place for _, place in words.number(labels)]]
        return F.normalize(ensemble(settings.templates, labels) + settings.object_weight * by_object, dim=-1)


def apply_examples(
    logs: Tensor, vectors: Tensor, examples: dict[int, tuple[Tensor, bool]], fit: ExampleWeights
) -> Tensor:
    """Move the log-odds of some columns by the photos' likeness to those columns' examples.

    `examples` has each such column's whitened vectors [K, D], and whether its text is a composition.
    """
    moved = logs
    for column, (photos, composed) in examples.items():
        fitted = np.array(fit.with_text if composed else fit.alone).T
        own, like, intercept = (float(np.interp(math.log(len(photos)), np.log(SHOTS), values)) for values in fitted)
        here = torch.arange(int(logs.shape[1]), device=logs.device) == column
        odds = logs[:, column] - logs.masked_fill(here, -1e30).logsumexp(1)
        new = own * odds + like * 10 * vectors @ photos.mean(0) + intercept
        moved = moved + here * ((new if composed else torch.maximum(new, odds)) - odds)[:, None]
    return moved
