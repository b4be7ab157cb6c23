"""What every run needs besides its weights: a feature space, and what is fitted on validation for `predict`."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from pipeline.catalog import Entry
from pipeline.evaluation.calibration import Calibration, calibrate
from pipeline.evaluation.candidates import make_trial
from pipeline.evaluation.curve import Finalists
from pipeline.evaluation.examples import ExampleWeights
from pipeline.evaluation.metrics import measure
from pipeline.methods import names
from pipeline.methods.base import Method, cosine
from pipeline.methods.space import Moments, Space
from pipeline.store.cache import Cache
from pipeline.training.features import Features
from pipeline.training.loop import merit
from pipeline.training.scoring import PHOTOS_AT_ONCE, Scorer

MOST_SCORES = 4_000_000


def pooled_vectors(cache: Cache, entry: Entry, rows: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(entry.rows(cache, "tokens-original")[rows].read("pooled")).float()


def training_moments(cache: Cache, entry: Entry, labels: np.ndarray) -> Moments:
    rows = entry.rows(cache, "tokens-original")[entry.manifest.rows("train")]
    batches = (torch.from_numpy(rows[start : start + 4096].read("pooled")) for start in range(0, len(rows), 4096))
    return Moments.of(batches, torch.from_numpy(labels), len(entry.manifest.vocabulary.seen))


def finish(method: Method, cache: Cache, entry: Entry, space: Space) -> dict[str, Any]:
    """Tune the method, then fit `plain` over every known pair, as `predict` chooses; `names` too if there are any."""
    manifest = entry.manifest
    if not manifest.rows("val"):
        nothing = np.zeros((0, 1))
        examples = ExampleWeights.fit(nothing, nothing, np.zeros(0, int), np.ones(1, bool))
        return {"plain": {"calibration": asdict(Calibration()), "examples": asdict(examples)}}
    trial = make_trial(manifest, "real", "val")
    kept = np.sort(np.random.default_rng(0).permutation(len(trial.rows))[: max(256, MOST_SCORES // len(trial.pairs))])
    trial = replace(trial, rows=trial.rows[kept], truth=trial.truth[kept])
    features = Features(cache, entry, method.reads, trial.rows, method.context.hardware)
    closed = set(manifest.pairs_in("train", "val"))
    outside = np.array([0 if pair in closed else -np.inf for pair in trial.pairs])

    def score() -> np.ndarray:
        return Scorer(method, trial.pairs).matrix(features.in_order(PHOTOS_AT_ONCE)).astype(float)

    def worth(scores: np.ndarray) -> float:
        """The closed and the real world together, over every bias: steadier than one AUC on few photos."""
        worlds = (Finalists.of(matrix, trial.truth, trial.seen) for matrix in (scores, scores + outside))
        return sum(merit(measure(finalists, trial.words, exact=True)) for finalists in worlds)

    method.tune(score, worth)
    scores, pooled = score(), pooled_vectors(cache, entry, trial.rows)

    def fitted(scores: np.ndarray) -> dict[str, Any]:
        calibration = calibrate(scores, trial.truth, trial.seen)
        logs = calibration.log_probabilities(scores, trial.seen)
        examples = ExampleWeights.fit(logs, space(pooled).numpy(), trial.truth, trial.seen)
        return {"calibration": asdict(calibration), "examples": asdict(examples)}

    result = {"plain": fitted(scores)}
    if manifest.names and entry.backbone.has_text:
        named = names.SCALE * cosine(pooled, names.name_features(method, manifest.names, trial.pairs).cpu()).numpy()
        weight = max(names.WEIGHTS, key=lambda weight: worth(scores + weight * named))
        result["names"] = {"weight": weight, **fitted(scores + weight * named)}
    return result
