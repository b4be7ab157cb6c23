"""`pipeline evaluate --on`: measure a run on labelled photos that were never precomputed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pipeline.assessment.evaluator import Protocol, Report
from pipeline.config import build
from pipeline.data.datasets import anchor, read_dataset
from pipeline.data.manifest import Vocabulary
from pipeline.errors import PipelineError, some
from pipeline.evaluation.answers import Answers
from pipeline.evaluation.curve import TopCandidates
from pipeline.evaluation.metrics import measure
from pipeline.features.pixels import PhotoEncoder
from pipeline.menu.menu import Menu
from pipeline.recognition.classifier import Classifier
from pipeline.recognition.model import Model
from pipeline.runs.run import Run

log = logging.getLogger(__name__)

PHOTOS_AT_ONCE = 256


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
    place = {item.label: column for column, item in enumerate(classifier.items)}
    items = {label: menu.lookup(manifest.spelling(label)) or menu.lookup(str(label)) for label in set(manifest.labels)}
    truth = np.array([place[item.label] if (item := items[label]) else -1 for label in manifest.labels])
    if strangers := sorted(manifest.spelling(label) for label, item in items.items() if not item):
        log.warning("%d photos are of dishes that the menu lacks: %s", (truth < 0).sum(), some(strangers, 20))

    encoder = PhotoEncoder(run.entries, [context.config for context in model.contexts], model.contexts[0].hardware)
    seen = np.array([bool(item.trained) for item in classifier.items])
    answers, top_candidates, skipped = [], [], list[str]()
    for start in tqdm(range(0, len(truth), PHOTOS_AT_ONCE), unit_scale=PHOTOS_AT_ONCE, unit=" photos", delay=5):
        images = manifest.images[start : start + PHOTOS_AT_ONCE]
        source = encoder.source(images, {"masks": own.masks.folder, "depth": own.depth.folder})
        batches = [batch[:2] for batch in classifier.stream(source)]
        skipped += [f"{images[index]} ({fault})" for index, fault in source.faults.items()]
        if batches:
            logs, off_menu = map(np.concatenate, zip(*batches))
            right = np.delete(truth[start : start + PHOTOS_AT_ONCE], list(source.faults))
            answers.append(Answers.of(logs, off_menu, right))
            top_candidates.append(TopCandidates.of(logs[right >= 0], right[right >= 0], seen))
    if not answers:
        raise PipelineError(f"No photo of {manifest.name} can be read: {some(skipped, 3)}.")
    if skipped:
        log.warning("%d photos cannot be read, and are left out: %s", len(skipped), some(skipped))
    whole, labels = Answers.join(answers), list(place)
    result: Report = dict.fromkeys(("seen", "unseen", "hm", "auc", "attr", "obj"))
    if (whole.truth >= 0).any():
        result |= measure(TopCandidates.join(top_candidates), np.array(Vocabulary.of(labels).number(labels)))
    counts = {
        "photos": int((whole.truth >= 0).sum()),
        "unmatched": int((whole.truth < 0).sum()),
        "skipped": len(skipped),
    }
    details = whole.details([item.name for item in classifier.items]) if detailed else {}
    return result | whole.accuracy() | counts | details | protocol.marks
