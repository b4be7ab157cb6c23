"""`pipeline review`: near-duplicate photos and doubtful labels, from cached vectors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from pipeline.data.manifest import Manifest, Vocabulary
from pipeline.data.splitting import deal_folds
from pipeline.evaluation.calibration import calibrate
from pipeline.features.catalog import find_dataset
from pipeline.features.shards import ShardSource
from pipeline.methods.base import Context
from pipeline.methods.prototypes import Prototypes
from pipeline.recognition.model import make_contexts
from pipeline.results import Doubt, Review
from pipeline.store.cache import Cache

SCORES_AT_ONCE = 2**24
NEAR = 0.25
"""Two photos are near-duplicates if their squared distance is under this share of a photo's usual nearest one."""
LONGEST = 0.03
"""No squared distance between unit vectors above this is near, however far apart the other photos are."""
ODDS = 10.0
"""A label is doubtful if another is this many times as likely."""
FOLDS = 5


def review(root: Path, settings: Mapping[str, Any]) -> Review:
    with (cache := Cache(root)).reading():
        entries, config = find_dataset(cache, settings)
        manifest = entries[0].manifest
        context = make_contexts(config, entries, Vocabulary.of(manifest.labels), None)[0]
        vectors = ShardSource(cache, entries, range(len(manifest)), context.hardware).read(context.spec())
    vectors = F.normalize(vectors, dim=-1, out=vectors)
    cluster, members = near_duplicates(vectors), dict[int, list[int]]()
    for row in np.flatnonzero(np.bincount(cluster)[cluster] > 1).tolist():
        members.setdefault(cluster[row], []).append(row)
    groups = sorted(members.values(), key=lambda rows: len({manifest.splits[row] for row in rows}) == 1)
    return Review(
        duplicates=[[manifest.images[row] for row in rows] for rows in groups],
        doubtful=doubtful_labels(context, manifest, vectors, cluster),
        splits={manifest.images[row]: manifest.splits[row] for rows in groups for row in rows},
    )


def near_duplicates(vectors: Tensor) -> np.ndarray:
    """A cluster number for each unit vector. Each is linked to its nearest earlier one, if that is near enough."""
    count, size = len(vectors), max(1, SCORES_AT_ONCE // len(vectors))
    distances, nearest = np.full(count, np.inf), np.zeros(count, int)
    for start in tqdm(range(0, count, size), "comparing", unit=" blocks", delay=5, leave=False):
        rows = slice(start, start + size)
        cosines = vectors[rows] @ vectors[: start + size].T
        cosines[:, start:] += torch.full_like(cosines[:, start:], -torch.inf).triu()
        best = cosines.max(1)
        distances[rows], nearest[rows] = (2 - 2 * best.values).cpu().numpy(), best.indices.cpu().numpy()
    # The upper quartile stays a usual distance even if most photos have a copy.
    usual = np.quantile(distances[1:], 0.75) if count > 1 else 0
    linked = np.flatnonzero(distances <= max(min(NEAR * usual, LONGEST), 2e-6))
    links = scipy.sparse.coo_array((np.ones(len(linked)), (linked, nearest[linked])), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def doubtful_labels(context: Context, manifest: Manifest, vectors: Tensor, cluster: np.ndarray) -> list[Doubt]:
    """Each photo is scored by prototypes that saw neither it nor its near-duplicates."""
    labels = context.vocabulary.labels
    place = {label: column for column, label in enumerate(labels)}
    truth, folds = (
        np.array([place[x] for x in manifest.labels]),
        np.array(deal_folds(manifest.labels, list(map(str, cluster)), FOLDS)),
    )
    if len(labels) < 2 or not folds.any():
        return []
    margins, rivals, sample = np.zeros(len(truth)), truth.copy(), []
    for fold in range(folds.max() + 1):
        prototypes = Prototypes(context).fit(vectors[folds != fold], truth[folds != fold])
        directions = prototypes.directions(prototypes.describe(labels), *prototypes.trained(labels))
        held = np.random.default_rng(0).permutation(np.flatnonzero(folds == fold))
        for index, rows in enumerate(np.array_split(held, 1 + len(held) * max(len(labels), 4096) // SCORES_AT_ONCE)):
            scores = (prototypes.evidence(vectors[rows]) @ directions.T).cpu().numpy()
            margins[rows], rivals[rows] = scores.max(1) - scores[np.arange(len(rows)), truth[rows]], scores.argmax(1)
            sample += [] if index else [(scores[:500], truth[rows[:500]])]
    some_scores, some_truth = map(np.concatenate, zip(*sample))
    temperature = calibrate(some_scores, some_truth, np.ones(len(labels), bool)).temperature
    doubted = [row for row in np.argsort(-margins, kind="stable") if margins[row] / temperature > np.log(ODDS)]
    return [
        Doubt(manifest.images[r], manifest.spelling(labels[truth[r]]), manifest.spelling(labels[rivals[r]]))
        for r in doubted
    ]
