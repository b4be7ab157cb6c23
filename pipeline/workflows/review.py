"""`pipeline review`: near-duplicate photos, from their pixels, and doubtful labels, from cached vectors."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import SPLITS, Manifest, Vocabulary
from pipeline.data.sameness import Thumbnails
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.dataset import CachedDataset
from pipeline.features.source import ShardSource
from pipeline.methods.base import Context
from pipeline.methods.prototypes import Prototypes
from pipeline.scoring.calibration import calibrate, score_held_out
from pipeline.utils.errors import some
from pipeline.workflows.results import Doubt, Review

log = logging.getLogger(__name__)

SCORES_AT_ONCE = 2**24
ODDS = 10.0
"""A label is doubtful if another is this many times as likely."""
FOLDS = 5


def review(root: Path, settings: Mapping[str, Any]) -> Review:
    with (cache := Cache(root)).reading():
        dataset, config = find_dataset(cache, settings)
        return review_cached(cache, dataset, Context.of(config, dataset))


def review_cached(cache: Cache, dataset: CachedDataset, context: Context) -> Review:
    manifest = dataset.manifest
    groups = near_duplicates(manifest.images, dataset.digests, cache.root)
    groups.sort(key=lambda rows: len({manifest.splits[row] for row in rows}) == 1)
    doubtful = None
    if not manifest.portions:
        cluster, rows = np.arange(len(manifest)), manifest.rows(*SPLITS)
        for group in groups:
            cluster[group] = group[0]
        ours = manifest.keep(rows)
        vectors = ShardSource(cache, dataset, rows, context.hardware).read(context.spec())
        F.normalize(vectors, dim=-1, out=vectors)
        doubtful = doubtful_labels(
            replace(context, vocabulary=Vocabulary.of(ours.labels)), ours, vectors, cluster[rows]
        )
    return Review(
        duplicates=[[manifest.images[row] for row in rows] for rows in groups],
        doubtful=doubtful or [],
        splits={manifest.images[row]: manifest.splits[row] for rows in groups for row in rows},
        labels_checked=doubtful is not None,
    )


def near_duplicates(images: Sequence[str], digests: Sequence[str], cache: Path) -> list[list[int]]:
    """The rows of each burst that has several."""
    thumbnails, members = Thumbnails(dict(zip(digests, images)), cache), dict[str, list[int]]()
    if unread := [image for image, digest in zip(images, digests) if digest not in thumbnails]:
        log.warning("%d photos cannot be read, so only their exact copies are found: %s", len(unread), some(unread, 3))
    for row, burst in enumerate(thumbnails.bursts(digests)):
        members.setdefault(burst, []).append(row)
    return [rows for rows in members.values() if len(rows) > 1]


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
