"""Which photos are judged, and which pairs they are chosen among."""

from dataclasses import dataclass
from itertools import product, starmap

import numpy as np

from pipeline.data.manifest import Manifest, Pair
from pipeline.errors import PipelineError, choose

WORLDS = ("closed", "real", "open")


@dataclass(frozen=True)
class Trial:
    rows: np.ndarray
    """[N] rows of the manifest."""
    pairs: list[Pair]
    truth: np.ndarray
    """[N] each row's place in `pairs`."""
    seen: np.ndarray
    """[P] whether each pair occurs in training."""
    words: np.ndarray
    """[P, 2] each pair's attribute and object, by place in the vocabulary."""


def make_trial(manifest: Manifest, world: str, split: str) -> Trial:
    """Closed: the training pairs and the split's. Real: also the real-world test. Open: every attribute × object.

    On validation the real world adds the other pairs as wrong answers, and none of their photos.
    """
    choose("world", world, dict.fromkeys(WORLDS))
    choose("split", split, dict.fromkeys(("val", "test")))
    words = manifest.vocabulary
    splits = ("test", "real") if (world, split) == ("real", "test") else (split,)
    if not (rows := manifest.rows(*splits)):
        raise PipelineError(f"{manifest.name} has no {split} photos. `pipeline check` says what its splits lack.")
    if world == "open":
        pairs = list(starmap(Pair, product(words.attributes, words.objects)))
    else:
        pairs = words.pairs if (world, split) == ("real", "val") else manifest.pairs_in("train", *splits)
    place, seen = {pair: index for index, pair in enumerate(pairs)}, set(words.seen)
    return Trial(
        rows=np.array(rows),
        pairs=pairs,
        truth=np.array([place[manifest.pairs[row]] for row in rows]),
        seen=np.array([pair in seen for pair in pairs]),
        words=np.array(words.number(pairs)),
    )
