"""Find the cached photos that match a text."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.catalog import Entry, find_entry
from pipeline.data.manifest import Pair, Vocabulary, spelling_key
from pipeline.errors import PipelineError
from pipeline.evaluation.calibration import Calibration
from pipeline.evaluation.examples import log_odds
from pipeline.hardware import Hardware
from pipeline.methods.base import cosine
from pipeline.methods.language import Language
from pipeline.store.cache import Cache
from pipeline.training.features import Features
from pipeline.training.runs import Run
from pipeline.training.scoring import PHOTOS_AT_ONCE, Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Match:
    image: str
    score: float
    """A run's log-odds for the pair, or the frozen backbone's cosine to the text."""
    attribute: str
    """The photo's label in its dataset."""
    object: str


def search(text: str, root: Path, run: Run | None, settings: Mapping[str, Any], top: int) -> list[Match]:
    """A text that is an attribute and an object of the run is ranked by the run; any other by the frozen backbone."""
    if not spelling_key(text) or top < 1:
        raise PipelineError("Give some words to search for, and ask for at least one photo.")
    cache = Cache(root)
    with cache.reading():
        entry, config = (run.entry, run.config(settings)) if run else find_entry(cache, settings)
        rows = np.arange(len(entry.manifest))
        if run and (pair := _as_pair(text, run.vocabulary)):
            log.info("Ranking by the %s run's log-odds for '%s'", run.stage, pair)
            scores = _by_run(run, cache, entry, pair, settings)
        else:
            log.info("Ranking by the cosine between %s's image and text features", entry.backbone.name)
            hardware = Hardware.find(config.compute.device, config.precision)
            query = Language(entry.backbone, hardware, source=config.backbone).embed([f"a photo of {text}"])
            batches = Features(cache, entry, ["pooled"], rows, hardware).in_order(4096)
            scores = np.concatenate([cosine(inputs["pooled"], query)[:, 0].cpu().numpy() for inputs in batches])
    manifest = entry.manifest
    return [
        Match(manifest.images[r], float(scores[r]), *manifest.pairs[r])
        for r in np.argsort(-scores, kind="stable")[:top]
    ]


def _as_pair(text: str, vocabulary: Vocabulary) -> Pair | None:
    attributes, objects = ({spelling_key(w): w for w in side} for side in (vocabulary.attributes, vocabulary.objects))
    words = spelling_key(text.replace(",", " ")).split()
    halves = [(" ".join(words[:cut]), " ".join(words[cut:])) for cut in range(1, len(words))]
    return next((Pair(attributes[a], objects[o]) for a, o in halves if a in attributes and o in objects), None)


def _by_run(run: Run, cache: Cache, entry: Entry, pair: Pair, settings: Mapping[str, Any]) -> np.ndarray:
    method, pairs = run.method(settings), list(dict.fromkeys([pair, *run.vocabulary.pairs]))
    scorer, calibration = Scorer(method, pairs), Calibration(**run.fit(names=False)["calibration"])
    training = set(run.vocabulary.seen)
    seen = np.array([candidate in training for candidate in pairs])
    features = Features(cache, entry, method.reads, np.arange(len(entry.manifest)), method.context.hardware)
    logs = (
        calibration.log_probabilities(scorer.matrix([inputs]), seen) for inputs in features.in_order(PHOTOS_AT_ONCE)
    )
    return np.concatenate([log_odds(part, 0) for part in logs])
