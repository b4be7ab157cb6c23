"""`pipeline evaluate`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.data.fingerprints import Fingerprints
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.utils.files import user_cache
from pipeline.workflows.collection import evaluate_on, read_collection, restore_features
from pipeline.workflows.comparison import compare, compare_on
from pipeline.workflows.evaluator import Evaluator, Protocol, Report

log = logging.getLogger(__name__)


def evaluate(
    run: Run,
    protocol: Protocol,
    split: str,
    on: Path | str | None,
    against: Run | None,
    root: Path,
    settings: Mapping[str, Any],
    detailed: bool,
    dishes: bool = False,
) -> tuple[Report, Evaluator]:
    if on and not os.access(next(path for path in (root, *root.absolute().parents) if path.exists()), os.W_OK):
        log.info("%s cannot be written, so these photos' features are kept in %s", root, root := user_cache() / "cache")
    evaluator = Evaluator(run, cache := Cache(root), protocol, settings)
    rival = against and Evaluator(
        against, cache, settings={"compute": evaluator.model.context.config.compute.model_dump()}
    )
    if not on:
        for each in filter(None, (run, against)):
            restore_features(each, cache, settings if each is run else {})
        with cache.reading():
            result = evaluator.metrics(split, detailed, dishes)
            return result | ({"against": compare_on(evaluator, rival, evaluator, split)} if rival else {}), evaluator
    result = evaluate_on(evaluator, manifest := read_collection(on, split, settings, cache), detailed or dishes)
    if rival:
        (prints := Fingerprints(cache.root)).refresh(manifest.images)
        result["against"] = compare(evaluator, rival, manifest, [prints[image].digest for image in manifest.images])
    return result, evaluator
