"""Which photos are evaluated, and which classes they are chosen among."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.manifest import Label, Manifest
from pipeline.utils.errors import PipelineError, choose

WORLDS = ("closed", "real", "open")

LEVELS = 10


@dataclass(frozen=True)
class EvaluationSet:
    rows: np.ndarray
    """[N] rows of the manifest."""
    labels: list[Label]
    """The candidates."""
    truth: np.ndarray
    """[N] each row's place in `labels`."""
    seen: np.ndarray
    """[P] whether each candidate occurs in training."""
    words: np.ndarray
    """[P, 2] each candidate's attribute and object, by place in the vocabulary."""

    @classmethod
    def of(cls, manifest: Manifest, rows: Sequence[int] | np.ndarray, labels: list[Label]) -> "EvaluationSet":
        place, seen = {label: index for index, label in enumerate(labels)}, set(manifest.vocabulary.seen)
        return cls(
            rows=np.array(rows),
            labels=labels,
            truth=np.array([place[manifest.labels[row]] for row in rows]),
            seen=np.array([label in seen for label in labels]),
            words=np.array(manifest.vocabulary.number(labels)),
        )


def _splits(world: str, split: str) -> tuple[str, ...]:
    choose("world", world, dict.fromkeys(WORLDS))
    choose("split", split, dict.fromkeys(("val", "test")))
    return ("test", "real") if (world, split) == ("real", "test") else (split,)


def split_rows(manifest: Manifest, world: str, split: str) -> list[int]:
    if not (rows := manifest.rows(*_splits(world, split))):
        other = " Add --split val to measure on validation." if manifest.rows("val") else ""
        raise PipelineError(
            f"{manifest.name} has no {split} photos. `pipeline check` says what its splits hold.{other}"
        )
    return rows


def evaluation_set(manifest: Manifest, world: str, split: str) -> EvaluationSet:
    """The photos of a split, and the candidates of a world.

    The closed world has the training classes and the split's. The real world adds the real-world test, and the open
    world has every attribute × object. On validation, the real world adds the other classes as wrong answers, and
    none of their photos.
    """
    rows = split_rows(manifest, world, split)
    if world == "open":
        return EvaluationSet.of(manifest, rows, manifest.vocabulary.open_world())
    every = (world, split) == ("real", "val")
    return EvaluationSet.of(
        manifest, rows, manifest.vocabulary.labels if every else manifest.labels_in("train", *_splits(world, split))
    )


def feasibility(attributes: np.ndarray, objects: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """[A, O] from word vectors [A, D] and [O, D], and the seen pairs [S, 2].

    The mean of two cosines: from the object to the closest one seen with that attribute, and from the attribute
    to the closest one seen with that object. A word never seen in training leaves only the other cosine; with
    neither, nothing speaks against the pair.
    """
    halves = np.full((2, len(attributes), len(objects)), np.nan)
    like_attribute, like_object = _cosines(attributes), _cosines(objects)
    for attribute, object_ in seen:
        halves[0, attribute] = np.fmax(halves[0, attribute], like_object[object_])
        halves[1, :, object_] = np.fmax(halves[1, :, object_], like_attribute[attribute])
    return np.nan_to_num(np.where(np.isnan(halves), halves[::-1], halves).mean(0), nan=1.0)


def tiers(values: np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
    """The unseen candidates in up to `LEVELS` groups, the most feasible first."""
    unseen = np.flatnonzero(~seen)
    order = unseen[np.argsort(-values[unseen], kind="stable")]
    return [np.sort(tier) for tier in np.array_split(order, LEVELS) if len(tier)]


def _cosines(vectors: np.ndarray) -> np.ndarray:
    centred = vectors - vectors.mean(0)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    return unit @ unit.T
