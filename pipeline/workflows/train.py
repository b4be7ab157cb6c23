"""`pipeline train`."""

import logging
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config import Config, Schedule
from pipeline.data.manifest import OFF_MENU
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.dataset import CachedDataset
from pipeline.features.precompute import uncropped
from pipeline.features.source import ShardSource, memory_budget
from pipeline.methods.base import Context, Examples, Fit, Loss, Method, Partners, TrainingData
from pipeline.methods.loop import descend
from pipeline.methods.registry import check_settings, method_class
from pipeline.methods.scorer import Scorer
from pipeline.model.dish_head import DishHead
from pipeline.model.held_out import MOST_SCORES, UNJUDGED, HeldOut, can_judge, fit_calibration, grade_folds
from pipeline.model.inheritance import inherit_menu
from pipeline.model.item import CorrectedPhoto, corrected_rows, trained_corrections, trained_items
from pipeline.model.last import folder_name, last_runs, note_last, other_of_stage
from pipeline.model.model import TEXTS, Model
from pipeline.model.record import Calibrated, Record
from pipeline.model.run import CHECKPOINTS, LOCK, RECORD, Run, earlier_copy, has_menu, resolved_sections, run_identity
from pipeline.model.tray_head import finish_trays
from pipeline.scoring.calibration import score_held_out
from pipeline.scoring.candidates import EvaluationSet
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.graded import NO_METRICS
from pipeline.scoring.metrics import Metrics, measure
from pipeline.utils.errors import Damaged, PipelineError
from pipeline.utils.files import locked

log = logging.getLogger(__name__)

MOST_REFINED = 1000
MOST_VALIDATED = 100_000_000
"""Of more validation photos × classes than this, a sample of the photos is scored."""


def train(
    stage: str, settings: Mapping[str, Any], cache: Path, runs: Path, force: bool = False, out: Path | None = None
) -> Run:
    """Train a stage, after any earlier ones that are missing. A run that exists is not trained again.

    It becomes the last run, and is copied to `out`.
    """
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
        if copy.path.resolve().name == folder_name(copy.record.stage, copy.record.id):
            raise PipelineError(f"{out} is another run's own folder. Give --out a place for a copy.")
        if has_menu(copy.path) and not run.same_dataset(copy):
            raise PipelineError(f"{out} holds the menu of a run on other photos. Give --out a new or empty folder.")
        inherit_menu(run, [copy], trainer.compute)
    if out:
        run.copy_to(out)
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
        """Fit a stage after any earlier ones. Each takes over the menu of the runs before it, and becomes the last."""
        self.prepare(stage)
        parent = self.run(name) if (name := method_class(stage).parent) else None
        run = self.fit(stage, parent, self.runs / re.sub(r"^\.|[^\w.-]+", "_", self.manifest.name), force)
        inherit_menu(run, self._predecessors(run), self.compute)
        note_last(self.runs, stage, run.path)
        return run

    def prepare(self, stage: str) -> None:
        """Stop before any training if the photos or the cache do not suit a stage."""
        if method_class(stage).locates:
            self.dataset = uncropped(self.dataset, self.context.configs, self.cache)
            self.manifest, self.context = (
                self.dataset.manifest,
                Context.of(self.config, self.dataset, self.runs / TEXTS),
            )
        elif self.manifest.has_trays:
            raise PipelineError(
                f"Some photos of {self.manifest.name} show several dishes or none, and `{stage}` gives each one name. "
                "Train --stage locate."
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
                run = self._train(stage, identity, folder, parent)
            for checkpoint in folder.glob(CHECKPOINTS):
                checkpoint.unlink()
        return run

    def _predecessors(self, run: Run) -> Iterator[Run]:
        """The last run of each stage, if it has a menu and is of this dataset. Failing that, this stage's newest."""
        stage, last = run.record.stage, last_runs(self.runs)
        if (stage not in last or last[stage].parent != run.path.parent) and (newest := other_of_stage(run.path)):
            last = {"newest": newest, **last}
        for path in last.values():
            if path != run.path and has_menu(path) and run.same_dataset(earlier := Run.open(path)):
                yield earlier

    def _reuse(self, folder: Path) -> Run | None:
        if not (folder / RECORD).exists():
            return None
        try:
            run = Run.open(folder)
            run.tensors("method")
        except Damaged as error:
            log.warning("%s", str(error).partition(" Restore")[0])
            return None
        log.info("%s is already trained: %s", run.record.stage, folder)
        return run.pointing_at(self.dataset)

    def _train(self, stage: str, identity: str, folder: Path, parent: Run | None) -> Run:
        started, manifest, words = time.monotonic(), self.manifest, self.manifest.vocabulary
        locates = method_class(stage).locates
        training = self.examples(manifest.rows("train", *[OFF_MENU] * locates))
        val = self.examples(rows) if (rows := manifest.rows("val")) else None
        if val and len(val.source) > MOST_REFINED and self.build(stage).refines and not self.hardware.gpu:
            log.info("`%s` is slow to score, so it validates on %d of %d photos", stage, MOST_REFINED, len(rows))
            val = val.sample(MOST_REFINED)
        method, fit = self._fit(
            stage, training, val, parent.tensors("method", self.hardware.device) if parent else None, folder
        )
        for note in fit.notes:
            log.info("%s", note)
        if locates:
            model = Model.of(self.context, method, training)
            metrics, kept = finish_trays(model, training, val, lambda rest: self._fit(stage, rest, None, None, None)[0])
        else:
            model, metrics, kept = self._finish(stage, method, training, val)
        record = Record(
            stage=stage,
            method_version=method_class(stage).version,
            id=identity,
            settings=self.config.having(resolved_sections(stage, self.config)),
            backbones=[entry.backbone for entry in self.dataset],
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
        return Run.write(folder, record, self.dataset, model.tensors() | kept)

    def _finish(
        self, stage: str, method: Method, training: Examples, val: Examples | None
    ) -> tuple[Model, Metrics, dict[str, Tensor]]:
        """A calibrated model, its figures on held-out photos, and what else its run keeps."""
        manifest, words = self.manifest, self.manifest.vocabulary
        held_out = {} if val or not can_judge(training) else self._cross_validate(stage, training)
        for context in self.context.each:  # The run keeps only the texts that its finished model asks for.
            context.text.memory.clear()
        model, scorer = Model.of(self.context, method, training), Scorer(method, words.labels)
        pinned = self.examples(rows).source.stream(model.pooled) if (rows := corrected_rows(manifest)) else ()
        vectors = torch.cat([torch.zeros(0), *(model.side_by_side(batch).cpu() for batch in pinned)])
        corrections = trained_corrections(self.dataset, vectors.numpy())
        if val:
            model.calibrated, metrics = self._validate(model, val.sample(MOST_VALIDATED // len(words.labels)), scorer)
        else:
            model.calibrated, metrics = self._judge(model, training, held_out, corrections)
        if len(words.seen) < len(words.labels) and metrics["unseen"] is None:
            log.warning(
                "No validation photo shows a class that training lacks, so the bias for such classes stays at 0, and "
                "they may be answered too seldom or too often. Give some of their photos the split `val`"
            )
        kept = {f"held_out.{name}": torch.from_numpy(array) for name, array in held_out.items()}
        return model, metrics, kept | {"pins.vectors": vectors}

    def _validate(self, model: Model, val: Examples, scorer: Scorer) -> tuple[Calibrated, Metrics]:
        """The calibration, and the validation photos' metrics in the closed world."""
        manifest, scores = self.manifest, scorer.matrix(val.source)
        model = replace(model, calibrated=fit_calibration([HeldOut(val, model, scores).sample()], manifest))
        closed = EvaluationSet.of(manifest, val.source.rows, manifest.labels_in("train", "val"))
        place = {label: column for column, label in enumerate(manifest.vocabulary.labels)}
        candidates = TopCandidates.of(scores[:, [place[label] for label in closed.labels]], closed.truth, closed.seen)
        graded = DishHead(model, trained_items(self.dataset)).grade(val, scores=scores)
        return model.calibrated, measure(candidates, closed.words) | graded.accuracy()

    def _judge(
        self, model: Model, training: Examples, held_out: dict[str, np.ndarray], corrections: dict[str, CorrectedPhoto]
    ) -> tuple[Calibrated, Metrics]:
        if not held_out:
            model.directions(model.vocabulary.labels)  # Its texts must be in the run all the same.
            return UNJUDGED, dict(NO_METRICS)
        folds = HeldOut.folds(model, training, **held_out)
        graded = grade_folds(folds, self.manifest, trained_items(self.dataset), corrections)
        return fit_calibration(folds, self.manifest), graded.metrics(model.vocabulary.labels)

    def _cross_validate(self, stage: str, training: Examples) -> dict[str, np.ndarray]:
        """The `rows` of training photos, and their `scores` by the stage fitted anew on the other folds."""
        words, folds = self.manifest.vocabulary, self.config.menu.folds

        def fold(rest: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            method, source = self._fit(stage, training.subset(rest), None, None, None)[0], training.source.subset(asked)
            return source.rows, Scorer(method, words.labels).matrix(source)

        log.info("There are no validation photos, so %d-fold cross-validation calibrates the run", folds)
        most = max(256, MOST_SCORES // len(words.labels) // folds)
        parts = score_held_out(fold, training.truth(words.seen), training.groups, folds, most)
        return dict(zip(("rows", "scores"), map(np.concatenate, zip(*parts))))

    def _fit(
        self,
        stage: str,
        training: Examples,
        val: Examples | None,
        start: Mapping[str, Tensor] | None,
        folder: Path | None,
    ) -> tuple[Method, Fit]:
        """`start` is the parent's state. Without it, a parent is fitted on the same photos first."""
        kind = method_class(stage)
        if kind.parent and not start:
            start = self._fit(kind.parent, training, val, None, None)[0].state_dict()
        method = self.build(stage)
        if start:
            method.load_state_dict(start, strict=False)
        torch.manual_seed(seed := kind.seed(self.config) or 0)
        return method, method.fit(TrainingData(training, val, partial(self._descend, training, val, seed, folder)))

    def _descend(
        self,
        training: Examples,
        val: Examples | None,
        seed: int,
        folder: Path | None,
        method: Method,
        loss: Loss,
        schedule: Schedule,
        partners: Partners | None = None,
        shortlist: int | None = None,
    ) -> Fit:
        def validate() -> Metrics:
            assert val
            photos = EvaluationSet.of(self.manifest, val.source.rows, self.manifest.labels_in("train", "val"))
            scorer = Scorer(method, photos.labels)
            return measure(
                scorer.top_candidates(val.source, photos.truth, photos.seen, shortlist=shortlist)[0], photos.words
            )

        spare = training.source.hold(method.reads, memory_budget(self.hardware, self.config.compute.resident_gb))
        if val:
            val.source.hold(method.reads, spare)
        checkpoint = folder and folder / CHECKPOINTS.replace("*", str(method.context.place or ""))
        truth = training.truth(self.manifest.vocabulary.seen)
        return descend(
            method, loss, training.source, truth, schedule, seed, partners, validate if val else None, checkpoint
        )
