"""Which photos are evaluated, and which classes they are chosen among."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.manifest import Label, Manifest
from pipeline.utils.errors import PipelineError, choose

WORLDS = ("closed", "real", "open")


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
