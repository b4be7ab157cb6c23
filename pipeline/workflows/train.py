"""`pipeline train`."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.config import Config
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.dataset import CachedDataset
from pipeline.features.precompute import uncropped
from pipeline.features.source import ShardSource
from pipeline.methods.base import Context, Examples, Fit, Method, TrainingData
from pipeline.methods.loop import CHECKPOINTS
from pipeline.methods.registry import STAGES, check_settings, method_class, resolve_stage, source_edits
from pipeline.methods.scorer import Scorer
from pipeline.model.description import RunDescription
from pipeline.model.editor import Editor
from pipeline.model.heads import head_for
from pipeline.model.last import folder_name, note_last
from pipeline.model.model import TEXTS, Model
from pipeline.model.record import RECORD, Record
from pipeline.model.run import (
    LOCK,
    RUN_FILE,
    Run,
    delete_journal,
    earlier_copy,
    has_menu,
    resolved_sections,
    run_identity,
)
from pipeline.model.upgrade_menu import record_of
from pipeline.utils.errors import Damaged, PipelineError
from pipeline.utils.files import UNFINISHED, locked, write_bytes
from pipeline.utils.hardware import polite_when_crowded

log = logging.getLogger(__name__)

MOST_REFINED = 1000
MENUS = ".menus"
"""In the folder of runs, a record for each dataset that has a menu."""


def train(
    stage: str, settings: Mapping[str, Any], cache: Path, runs: Path, force: bool = False, out: Path | None = None
) -> Run:
    """Train a stage, after any earlier ones that are missing. A run that exists is not trained again.

    It becomes the last run, and is copied to `out`.
    """
    stage = resolve_stage(stage)
    check_settings(settings)
    kind, store, copy = method_class(stage), Cache(cache), out and earlier_copy(out)
    try:
        with store.reading():
            trainer = Trainer.of(store, runs, settings, kind.compares_backbones)
            run = trainer.run(stage, force)
    except torch.OutOfMemoryError as error:
        raise PipelineError(
            f"The GPU ran out of memory while training `{stage}`. Lower the stage's batch_size, "
            "--set compute.resident_gb=0 to keep the features off it, or --set compute.device=cpu."
        ) from error
    if copy and copy.path.resolve() != run.path.resolve():
        if copy.path.resolve().name == folder_name(copy.about.stage, copy.about.id):
            raise PipelineError(f"{out} is another run's own folder. Give --out a place for a copy.")
        if has_menu(copy.path) and not run.same_dataset(copy):
            raise PipelineError(f"{out} holds the menu of a run on other photos. Give --out a new or empty folder.")
        trainer.share_menu(run, [copy])
    if out and out.resolve() != run.path.resolve():
        run.copy_to(out)
        if has_menu(run.path):
            write_bytes(out / RECORD, (run.path / RECORD).read_bytes())
            delete_journal(out)
    return run


class Trainer:
    """A cached dataset, ready for any stage."""

    def __init__(self, cache: Cache, runs: Path, dataset: CachedDataset, config: Config) -> None:
        self.cache, self.runs, self.dataset, self.config = cache, runs, dataset, config
        self.manifest = self.dataset.manifest
        if not self.manifest.rows("train"):
            raise PipelineError(f"{self.manifest.name} has no train photos.")
        self.context = Context.of(config, dataset, runs / TEXTS)
        self.hardware, self.compute = self.context.hardware, {"compute": self.config.compute.model_dump()}

    @classmethod
    def of(cls, cache: Cache, runs: Path, settings: Mapping[str, Any], every_backbone: bool = False) -> "Trainer":
        """For the dataset in the cache that `settings` describe."""
        return cls(cache, runs, *find_dataset(cache, settings, every_backbone))

    def examples(self, rows: Any) -> Examples:
        return Examples(ShardSource(self.cache, self.dataset, rows, self.hardware))

    def build(self, stage: str) -> Method:
        return method_class(stage).build(self.context).to(self.hardware.device)

    def run(self, stage: str, force: bool = False) -> Run:
        """Fit a stage after any earlier ones. Each shares its dataset's menu, and becomes the last."""
        self.prepare(stage)
        parent = self.run(name) if (name := method_class(stage).parent) else None
        run = self.fit(stage, parent, self.runs / re.sub(r"^\.|[^\w.-]+", "_", self.manifest.name), force)
        self.share_menu(run)
        note_last(self.runs, stage, run.path)
        return run

    def prepare(self, stage: str) -> None:
        """Stop before any training if the photos or the cache do not suit a stage."""
        (head := head_for(stage)).check_labels(self.manifest)
        if head.sees_whole_photos:
            self.dataset = uncropped(self.dataset, self.context.configs, self.cache)
            self.manifest, self.context = (
                self.dataset.manifest,
                Context.of(self.config, self.dataset, self.runs / TEXTS),
            )
        for spec in self.build(stage).reads:
            self.dataset[spec.backbone].rows(self.cache, spec.extractor)

    def fit(self, stage: str, parent: Run | None, within: Path, force: bool = False) -> Run:
        """A run's folder is named after all that shaped it, so nothing is overwritten and nothing stale is reused."""
        identity = run_identity(stage, self.build(stage), self.config, self.cache, self.dataset, parent)
        folder = within / folder_name(stage, identity)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / LOCK):
            for checkpoint in folder.glob(CHECKPOINTS) if force else ():
                checkpoint.unlink()
            if force or not (run := self._reuse(folder)):
                log.info("Training %s into %s", stage, folder)
                self.hardware.announce(self.config.compute.device)
                with self.hardware.fast_products(), polite_when_crowded():
                    run = self._train(stage, identity, folder, parent)
            for checkpoint in folder.glob(CHECKPOINTS):
                checkpoint.unlink()
        return run

    def share_menu(self, run: Run, copies: Sequence[Run] = ()) -> None:
        """Give all runs of a dataset one record, if any has a menu. Each run's folder then holds a link to it."""
        paths = sorted(path.parent for path in self.runs.glob(f"*/*/{RUN_FILE}") if has_menu(path.parent))
        owners = [other for other in _readable(paths) if run.same_dataset(other)]
        owners.sort(key=lambda owner: owner.dataset.main.header.written)
        if not (owners or any(has_menu(copy.path) for copy in copies)):
            return
        shared = {(owner.path / RECORD).resolve().parent for owner in owners if (owner.path / RECORD).is_symlink()}
        (home := min(shared, default=self.runs / MENUS / run.about.id[:10])).mkdir(parents=True, exist_ok=True)
        record = Record(home)
        for owner in (*owners, run):
            if (owner.path / RECORD).resolve() != record.path.resolve():
                _link(owner, record)
        with record.writing():
            for copy in copies:
                record.take_menu(record_of(copy))
        editor = Editor(run, Model.load(run, self.compute, keep_texts=True))
        editor.follow_run()
        with editor.menu.record.writing():
            editor.menu.dishes.enter(run.about.id, run.dataset.manifest, run.dataset.digests)

    def _reuse(self, folder: Path) -> Run | None:
        if not (folder / RUN_FILE).exists():
            return None
        try:
            run = Run.open(folder)
            run.tensors("method")
        except Damaged as error:
            log.warning("%s", str(error).partition(" Restore")[0])
            return None
        log.info("%s is already trained: %s", run.about.stage, folder)
        return run.with_dataset(self.dataset)

    def _train(self, stage: str, identity: str, folder: Path, parent: Run | None) -> Run:
        started, manifest, words = time.monotonic(), self.manifest, self.manifest.vocabulary
        head = head_for(stage)
        training = self.examples(manifest.rows(*head.training_splits))
        val = self.examples(rows) if (rows := manifest.rows("val")) else None
        if val and len(val.source) > MOST_REFINED and self.build(stage).refines and not self.hardware.gpu:
            log.info("`%s` is slow to score, so it validates on %d of %d photos", stage, MOST_REFINED, len(rows))
            val = val.sample(MOST_REFINED)
        start = parent.tensors("method", self.hardware.device) if parent else None
        method, fit = self._fit(stage, training, val, start, folder)
        for note in fit.notes:
            log.info("%s", note)
        model, metrics, tensors = head.finish(
            Model(self.context, method), training, val, refit=lambda photos: self._fit(stage, photos)[0]
        )
        about = RunDescription(
            stage=stage,
            method_version=method_class(stage).version,
            source_edits=source_edits(stage),
            id=identity,
            settings=self.config.updated(resolved_sections(stage, self.config)),
            backbones=[features.backbone for features in self.dataset],
            vocabulary=words,
            names=list(manifest.names.items()),
            spellings=list(map(manifest.spelling, words.labels)),
            val=metrics,
            history=fit.history,
            best_epoch=fit.best_epoch,
            chosen=fit.chosen,
            seconds=time.monotonic() - started,
            calibrated=model.calibrated,
        )
        return Run.write(folder, about, self.dataset, model.tensors() | tensors)

    def _fit(
        self,
        stage: str,
        training: Examples,
        val: Examples | None = None,
        start: Mapping[str, Tensor] | None = None,
        folder: Path | None = None,
    ) -> tuple[Method, Fit]:
        """`start` is the parent's state. Without it, a parent is fitted on the same photos first."""
        kind = method_class(stage)
        if kind.parent and not start:
            start = self._fit(kind.parent, training, val)[0].state_dict()
        method = self.build(stage)
        if start:
            method.load_state_dict(start, strict=False)
        torch.manual_seed(kind.seed(self.config) or 0)
        fit = method.fit(TrainingData(training, val, checkpoints=folder))
        if stage not in STAGES:
            Scorer(method, self.manifest.vocabulary.seen[:5]).check_shape(training.source)
        return method, fit


def _readable(paths: Iterable[Path]) -> Iterator[Run]:
    """A run that cannot be read keeps its menu to itself."""
    for path in paths:
        try:
            (run := Run.open(path)).dataset  # noqa: B018
        except Damaged as error:
            log.warning("The menu of another run is passed over: %s", error)
        else:
            yield run


def _link(run: Run, record: Record) -> None:
    """Move a run's own menu into a shared record."""
    with locked(run.path):
        with record.writing():
            record.take_menu(record_of(run))
        (link := run.path / UNFINISHED.replace("*", "link")).unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(record.path.resolve(), run.path.resolve()))
        link.replace(run.path / RECORD)
        delete_journal(run.path)
