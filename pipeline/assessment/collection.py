"""`pipeline evaluate --on`: measure a run on labelled photos that were never precomputed."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.assessment.evaluator import Protocol, Report
from pipeline.config import build
from pipeline.data.datasets import anchor, read_dataset
from pipeline.errors import PipelineError, some
from pipeline.features.pixels import PhotoEncoder
from pipeline.features.source import Features, FeatureSource
from pipeline.menu.menu import Menu
from pipeline.recognition.classifier import Classifier
from pipeline.recognition.model import Model
from pipeline.runs.run import Run

log = logging.getLogger(__name__)


def evaluate_on(
    run: Run, dataset: Path | str, split: str, protocol: Protocol, settings: Mapping[str, Any], detailed: bool
) -> Report:
    """Photos are matched to the menu by name or composition. A collection that has the `split` is measured on it."""
    if protocol.world != "closed" or protocol.transductive or protocol.shortlist:
        raise PipelineError(
            "--on chooses among the run's whole menu, photo by photo. Of the options, it takes --names."
        )
    model, menu = Model.load(run, settings, protocol.names), Menu(run)
    own = build(anchor(settings), anchor({"dataset": dataset, "data.split": "none"}))
    manifest, classifier = read_dataset(own, Path("cache")), Classifier.of(model, menu)
    for problem in manifest.problems[:5]:
        log.warning("%s", problem.message)
    manifest = manifest.keep(manifest.rows(split) or range(len(manifest)))
    items = {label: menu.lookup(manifest.spelling(label)) or menu.lookup(str(label)) for label in set(manifest.labels)}
    labels = [item.label if (item := items[label]) else None for label in manifest.labels]
    if strangers := sorted(manifest.spelling(label) for label, item in items.items() if not item):
        log.warning("%d photos are of dishes that the menu lacks: %s", labels.count(None), some(strangers, 20))
    encoder = PhotoEncoder(run.entries, [context.config for context in model.contexts], model.contexts[0].hardware)
    source = encoder.source(manifest.images, {"masks": own.masks.folder, "depth": own.depth.folder})
    features = list(source.stream(model.reads))
    skipped = [f"{manifest.images[row]} ({fault})" for row, fault in source.faults.items()]
    if not features:
        raise PipelineError(f"No photo of {manifest.name} can be read: {some(skipped, 3)}.")
    if skipped:
        log.warning("%d photos cannot be read, and are left out: %s", len(skipped), some(skipped))
    graded = classifier.grade(_Kept(features), [label for row, label in enumerate(labels) if row not in source.faults])
    counts = {
        "photos": int((graded.truth >= 0).sum()),
        "unmatched": int((graded.truth < 0).sum()),
        "skipped": len(skipped),
    }
    details = graded.details([item.name for item in classifier.items]) if detailed else {}
    return graded.metrics([item.label for item in classifier.items]) | counts | details | protocol.marks


@dataclass
class _Kept(FeatureSource):
    batches: list[Features]

    def stream(self, specs: object, size: int = 64) -> Iterator[Features]:
        return iter(self.batches)
