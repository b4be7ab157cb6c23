"""Held-out trays calibrate a run of `locate`, and judge it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.data.splitting import units
from pipeline.evaluation.calibration import Calibration, calibrate_trays
from pipeline.evaluation.held_out import score_held_out
from pipeline.evaluation.trays import GradedTrays
from pipeline.menu.item import MenuItem, Pin
from pipeline.methods.base import Examples, Method
from pipeline.methods.scorer import Scorer
from pipeline.recognition.locator import Locator
from pipeline.recognition.model import Model
from pipeline.runs.record import Calibrated

COMBINATIONS_A_FOLD = 4


class Fold:
    """Some photos, and a method that has not seen them."""

    def __init__(self, photos: Examples, method: Method) -> None:
        self.photos, self.method, seen = photos, method, method.context.vocabulary.seen
        self.scores = Scorer(method, seen).matrix(photos.source)
        lists = ({each.label for each in own} for own in photos.portions)
        self.shown = np.array([[label in own for label in seen] for own in lists])


def cross_validate(fit: Callable[[Examples], Method], training: Examples, folds: int) -> dict[str, Tensor]:
    """For each fold, its photos' rows and the weights that were fitted without them. They are small enough to keep.

    If there are enough combinations of dishes, each stays in one fold: tomorrow's trays will be new ones.
    """
    lists = [sorted({str(each.label) for each in own}) for own in training.portions]
    counts, combinations = (
        Counter(dish for own in lists for dish in own),
        ["|".join(own) * (len(own) > 1) for own in lists],
    )
    rarest = np.unique([min(own, key=counts.__getitem__, default="") for own in lists], return_inverse=True)[1]
    groups = units(training.groups, combinations if len(set(combinations)) > COMBINATIONS_A_FOLD * folds else None)

    def fold(rest: np.ndarray, asked: np.ndarray) -> dict[str, Tensor]:
        return fit(training.subset(rest)).state_dict() | {"rows": torch.from_numpy(training.source.rows[asked])}

    states = score_held_out(fold, rarest, groups, folds)
    return {f"{number}.{key}": value for number, state in enumerate(states) for key, value in state.items()}


def saved_folds(
    model: Model, examples: Callable[[np.ndarray], Examples], saved: Mapping[str, Tensor]
) -> Iterator[Fold]:
    device = model.contexts[0].hardware.device
    for number in sorted({key.partition(".")[0] for key in saved}):
        state = {
            key.partition(".")[2]: value.to(device) for key, value in saved.items() if key.startswith(f"{number}.")
        }
        photos, method = examples(state.pop("rows").cpu().numpy()), model.method.build(model.contexts).to(device)
        method.load_state_dict(state)
        yield Fold(photos, method)


def calibration(folds: Sequence[Fold]) -> Calibration:
    if not folds:
        return Calibration(threshold=2)
    return calibrate_trays(
        np.concatenate([each.scores for each in folds]), np.concatenate([each.shown for each in folds])
    )


def grade_trays(model: Model, folds: Sequence[Fold], items: Sequence[MenuItem], pins: Iterable[Pin]) -> GradedTrays:
    """What `predict` would answer with a menu. Each fold is calibrated on the others, and so chose nothing."""
    parts = []
    for fold in folds:
        own = Calibrated(plain=calibration([other for other in folds if other is not fold] or folds))
        parts.append(Locator(replace(model, method=fold.method, calibrated=own), items, pins).grade(fold.photos))
    return GradedTrays.join(parts)
