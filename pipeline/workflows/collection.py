"""A run's answers for labelled photos that it was not trained beside."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config import build
from pipeline.data.datasets import read_dataset, with_absolute_paths
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import OFF_MENU, Label, Manifest
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedDataset
from pipeline.features.precompute import encode_like
from pipeline.features.source import ShardSource
from pipeline.methods.base import Examples
from pipeline.model.last import model_folder_of
from pipeline.model.model import Model, backbones_of
from pipeline.model.run import Run
from pipeline.scoring.graded import Graded
from pipeline.utils.errors import PipelineError, some
from pipeline.workflows.evaluator import Evaluator, Report

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answered:
    dataset: CachedDataset
    """The photos that could be read."""
    graded: Graded


def read_collection(dataset: Path | str, split: str, settings: Mapping[str, Any], cache: Cache) -> Manifest:
    """A collection that has the `split` is measured on that."""
    manifest = read_dataset(
        build(with_absolute_paths(settings), with_absolute_paths({"dataset": dataset, "data.split": "none"})),
        cache.root,
    )
    for problem in manifest.problems[:5]:
        log.warning("%s", problem.message)
    return manifest.keep(manifest.rows(split, OFF_MENU)) if manifest.rows(split) else manifest


def on_menu(evaluator: Evaluator, manifest: Manifest) -> dict[Label, Label]:
    """The menu's label for each of a collection's that it has: by name, by composition, or as it was trained."""
    menu, own = evaluator.menu, manifest.name == evaluator.manifest.name
    found = {
        label: (menu.items.get(label) if own else None)
        or menu.lookup(manifest.spelling(label))
        or menu.lookup(str(label))
        or menu.items.get(label)
        for label in manifest.vocabulary.labels
    }
    return {label: item.label for label, item in found.items() if item}


def answer(evaluator: Evaluator, manifest: Manifest) -> Answered:
    """Features come from the cache, and what it lacks is added to it."""
    model, known = evaluator.model, on_menu(evaluator, manifest)
    configs = model.context.configs
    dataset = encode_like(manifest, evaluator.run.dataset, configs, evaluator.head.reads, evaluator.cache)
    kept = dataset.manifest
    with evaluator.cache.reading():
        source = ShardSource(evaluator.cache, dataset, range(len(kept)), model.context.hardware)
        return Answered(dataset, evaluator.head.grade(Examples(source), known))


def restore_features(run: Run, cache: Cache, settings: Mapping[str, Any]) -> Run:
    """A model folder needs no cache. So for one of its runs, encode again the photos that the cache has lost."""
    if not model_folder_of(run.path):
        return run
    model = Model.load(run, settings)
    with suppress(PipelineError), cache.reading():
        for spec in model.reads:
            run.dataset[spec.backbone].rows(cache, spec.extractor)
        return run
    dataset, configs = run.dataset, model.context.configs
    (prints := Fingerprints(cache.root)).refresh(dataset.manifest.images)
    if changed := [
        image for image, digest in zip(dataset.manifest.images, dataset.digests) if prints[image].digest != digest
    ]:
        raise PipelineError(
            f"{len(changed)} photos of the run {run.path} are not in {cache.root}, and have since been changed or "
            f"moved: {some(changed, 3)}. Put them back, or learn again."
        )
    # A photo's key may differ by now, as it does for one whose colours an earlier release did not convert.
    restored, read = encode_like(dataset.manifest, dataset, configs, model.reads, cache), backbones_of(model.method)
    keys = (own.keys | (restored[place].keys if place in read else {}) for place, own in enumerate(dataset))
    return run.with_dataset(CachedDataset([replace(own, keys=new) for own, new in zip(dataset, keys)]))


def evaluate_on(evaluator: Evaluator, manifest: Manifest, detailed: bool) -> Report:
    protocol, items, given = evaluator.protocol, evaluator.head.items, evaluator.model.context.config
    if protocol.world != "closed" or protocol.transductive or protocol.shortlist:
        raise PipelineError(
            "--on chooses among the run's whole menu, photo by photo. Of the options, it takes --names."
        )
    evaluator.head.check_labels(manifest)
    # The folder of training maps serves only the training photos: a new 1.jpg must not get the old one's map.
    for view, name in (("foreground", "masks"), ("depth", "depth")):
        folder, new = getattr(given, name).folder, set(manifest.images) - set(evaluator.manifest.images)
        if (
            new
            and folder
            and folder == getattr(evaluator.run.config, name).folder
            and view in {s.view for s in evaluator.model.reads}
        ):
            raise PipelineError(
                f"The run was trained on imported maps. Give these photos' with --set {name}.folder=DIR."
            )
    known, found = on_menu(evaluator, manifest), answer(evaluator, manifest)
    graded, skipped = found.graded, found.dataset.main.skipped
    if strangers := [manifest.spelling(label) for label in manifest.vocabulary.labels if label not in known]:
        count = sum(any(label not in known for label in manifest.shown(row)) for row in range(len(manifest)))
        log.warning("%d photos are of dishes that the menu lacks: %s", count, some(strangers, 20))
    if skipped:
        log.warning("%d photos cannot be read, and are left out: %s", len(skipped), some(skipped))
    evaluator.warn_if_learned(found.dataset.digests)
    warn_if_turned_away(graded, given.menu.keep)
    unmatched = int((~graded.on_menu).sum())
    counts = {"photos": len(found.dataset.manifest) - unmatched, "unmatched": unmatched, "skipped": len(skipped)}
    details = graded.details([item.name for item in items]) | {"intervals": graded.intervals()} if detailed else {}
    return graded.metrics([item.label for item in items]) | counts | details | protocol.marks


def warn_if_turned_away(graded: Graded, keep: float) -> None:
    """Warn if the share of our photos that is turned away is twice the expected one, and 3 deviations above it."""
    flags, share = graded.turned_away[graded.on_menu], 1 - keep
    if flags.sum() > max(2 * share * len(flags), share * len(flags) + 3 * (len(flags) * share * keep) ** 0.5, 2):
        log.warning(
            "%.0f%% of %d photos of the menu's own dishes are called off the menu, where the threshold was set for "
            "%.0f%%. They look unlike the training photos. Learn from some of them, or raise menu.keep",
            100 * flags.mean(),
            len(flags),
            100 * share,
        )
