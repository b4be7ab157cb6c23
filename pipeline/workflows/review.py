"""`pipeline review`: near-duplicate photos and doubtful labels, from cached vectors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from pipeline.data.manifest import SPLITS, Manifest, Vocabulary
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.dataset import CachedDataset
from pipeline.features.source import ShardSource
from pipeline.methods.base import Context
from pipeline.methods.prototypes import Prototypes
from pipeline.scoring.calibration import calibrate, score_held_out
from pipeline.workflows.results import Doubt, Review

SCORES_AT_ONCE = 2**24
SIMILAR, SAME = 0.5, 0.1
"""Squared distances between pooled vectors, as shares of the usual one from a photo to its nearest. Photos within
the first are compared patch by patch. Without patches, they must be within the second."""
SAME_LAYOUT, CHANCE = 0.2, 1.2
"""The layouts of near-duplicates have a cosine of at least SAME_LAYOUT + CHANCE / √patches."""
ODDS = 10.0
"""A label is doubtful if another is this many times as likely."""
FOLDS, NEAREST = 5, 4


def review(root: Path, settings: Mapping[str, Any]) -> Review:
    with (cache := Cache(root)).reading():
        dataset, config = find_dataset(cache, settings)
        return review_cached(cache, dataset, Context.of(config, dataset))


def review_cached(cache: Cache, dataset: CachedDataset, context: Context) -> Review:
    manifest = dataset.manifest.keep(rows := dataset.manifest.rows(*SPLITS))
    context = replace(context, vocabulary=Vocabulary.of(manifest.labels))
    source = ShardSource(cache, dataset, rows, context.hardware)
    vectors, spec = source.read(context.spec()), context.spec("tokens")
    F.normalize(vectors, dim=-1, out=vectors)
    cluster, members = near_duplicates(vectors, lambda rows: source.subset(rows).read(spec)), dict[int, list[int]]()
    for row in np.flatnonzero(np.bincount(cluster)[cluster] > 1).tolist():
        members.setdefault(cluster[row], []).append(row)
    groups = sorted(members.values(), key=lambda rows: len({manifest.splits[row] for row in rows}) == 1)
    doubtful = None if manifest.portions else doubtful_labels(context, manifest, vectors, cluster)
    return Review(
        duplicates=[[manifest.images[row] for row in rows] for rows in groups],
        doubtful=doubtful or [],
        splits={manifest.images[row]: manifest.splits[row] for rows in groups for row in rows},
        labels_checked=doubtful is not None,
    )


def near_duplicates(vectors: Tensor, tokens: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """A cluster number for each photo, from the unit pooled vectors and a way to read the tokens of some rows.

    A pooled vector says what a photo shows, and two plates of one dish can be as close as two copies. So each photo
    is linked to its nearest earlier ones only if their patches also show the same things in the same places.
    """
    count, size = len(vectors), max(1, SCORES_AT_ONCE // len(vectors))
    kept = min(NEAREST, count)
    distances, nearest = np.full((count, kept), np.inf), np.zeros((count, kept), int)
    for start in tqdm(range(0, count, size), "comparing", unit=" blocks", delay=5, leave=False):
        rows = slice(start, start + size)
        cosines = vectors[rows] @ vectors[: max(kept, start + size)].T
        cosines[:, start:] += torch.full_like(cosines[:, start:], -torch.inf).triu()
        best = cosines.topk(kept)
        distances[rows], nearest[rows] = (2 - 2 * best.values).cpu().numpy(), best.indices.cpu().numpy()
    # The upper quartile stays a usual distance even if most photos have a copy.
    usual = np.quantile(distances[1:, 0], 0.75) if count > 1 else 0
    later, earlier, apart = np.repeat(np.arange(count), kept), nearest.ravel(), distances.ravel()
    sample = tokens(np.arange(count)[:: 1 + count // 128])[:, 1:]

    def layouts(rows: np.ndarray) -> Tensor:
        """How the patches differ from one another, beyond what all photos have in common."""
        patches = tokens(rows)[:, 1:] - sample.mean(0)
        return F.normalize((patches - patches.mean(1, keepdim=True)).flatten(1), dim=-1)

    same = apart <= max(SAME * usual, 2e-6)
    candidates = np.flatnonzero((apart <= SIMILAR * usual) & ~same & (sample.shape[1] > 1))
    least = SAME_LAYOUT + CHANCE / sample.shape[1] ** 0.5
    for start in range(0, len(candidates), 128):
        some = candidates[start : start + 128]
        same[some] = ((layouts(later[some]) * layouts(earlier[some])).sum(1) >= least).cpu().numpy()
    linked = np.flatnonzero(same)
    links = scipy.sparse.coo_array((np.ones(len(linked)), (later[linked], earlier[linked])), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def doubtful_labels(context: Context, manifest: Manifest, vectors: Tensor, cluster: np.ndarray) -> list[Doubt] | None:
    """Each photo is scored by prototypes that saw neither it nor its near-duplicates. None if there are too few."""
    labels = context.vocabulary.labels
    place = {label: column for column, label in enumerate(labels)}
    truth = np.array([place[label] for label in manifest.labels])
    margins, rivals = np.zeros(len(truth)), truth.copy()

    def fold(rest: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Notes each photo's margin, and returns a sample of the scores."""
        prototypes = Prototypes(context).learn(vectors[rest], truth[rest])
        directions, blocks = prototypes.directions(labels), 1 + len(asked) * max(len(labels), 4096) // SCORES_AT_ONCE
        for rows in np.array_split(np.random.default_rng(0).permutation(asked), blocks):
            scores = (prototypes.evidence(vectors[rows]) @ directions.T).cpu().numpy()
            margins[rows], rivals[rows] = scores.max(1) - scores[np.arange(len(rows)), truth[rows]], scores.argmax(1)
        return scores[:500], truth[rows[:500]]

    if len(labels) < 2 or not (sample := score_held_out(fold, truth, list(map(str, cluster)), FOLDS)):
        return None
    some_scores, some_truth = map(np.concatenate, zip(*sample))
    temperature = calibrate(some_scores, some_truth, np.ones(len(labels), bool)).temperature
    doubted = [row for row in np.argsort(-margins, kind="stable") if margins[row] / temperature > np.log(ODDS)]
    return [
        Doubt(manifest.images[r], manifest.spelling(labels[truth[r]]), manifest.spelling(labels[rivals[r]]))
        for r in doubted
    ]
