"""`pipeline train`."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config import Schedule
from pipeline.data.splitting import deal_folds
from pipeline.errors import Damaged, PipelineError
from pipeline.evaluation.candidates import evaluation_set
from pipeline.evaluation.metrics import Metrics, measure
from pipeline.features.catalog import find_dataset
from pipeline.features.entry import fixed_settings
from pipeline.features.shards import ShardSource, memory_budget
from pipeline.files import locked
from pipeline.methods.base import Examples, Fit, Loss, Method, Partners, TrainingData
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.registry import check_settings, method_class
from pipeline.methods.scorer import Scorer
from pipeline.methods.whitening import Moments, Whitening
from pipeline.recognition.model import TEXTS, Model, backbones_of, make_contexts
from pipeline.runs.identity import resolved_sections, run_identity
from pipeline.runs.last import note_last
from pipeline.runs.record import Record
from pipeline.runs.run import CHECKPOINTS, LOCK, RECORD, Run
from pipeline.store.cache import Cache
from pipeline.training.calibrate import MOST_SCORES, HeldOut, fit_calibration, summarize
from pipeline.training.loop import descend

log = logging.getLogger(__name__)


def train(stage: str, settings: Mapping[str, Any], cache: Path, runs: Path, force: bool = False) -> Run:
    """Train a stage, after any earlier ones that are missing. A run that exists is not trained again."""
    check_settings(settings)
    kind, store = method_class(stage), Cache(cache)
    with store.reading():
        return Trainer(store, runs, settings, kind.compares_backbones).run(stage, force)


class Trainer:
    """A cached dataset, ready for any stage."""

    def __init__(self, cache: Cache, runs: Path, settings: Mapping[str, Any], every_backbone: bool = False) -> None:
        self.cache, self.runs = cache, runs
        self.entries, self.config = find_dataset(cache, settings, every_backbone)
        self.manifest = self.entries[0].manifest
        if not self.manifest.rows("train"):
            raise PipelineError(f"{self.manifest.name} has no train photos.")
        self.contexts = make_contexts(self.config, self.entries, self.manifest.vocabulary, runs / TEXTS)
        self.hardware = self.contexts[0].hardware

    def examples(self, rows: Any) -> Examples:
        """Copies of one photo count as a group."""
        manifest, keys = self.manifest, self.entries[0].keys.get("tokens-original") or self.manifest.images
        groups = [(manifest.groups and manifest.groups[row]) or keys[row] for row in rows]
        return Examples(
            ShardSource(self.cache, self.entries, rows, self.hardware), [manifest.labels[r] for r in rows], groups
        )

    def build(self, stage: str) -> Method:
        return method_class(stage).build(self.contexts).to(self.hardware.device)

    def run(self, stage: str, force: bool = False) -> Run:
        """A run's folder is named after all that shaped it, so nothing is overwritten and nothing stale is reused."""
        kind, method = method_class(stage), self.build(stage)
        for spec in method.reads:  # A feature that the cache lacks stops the command before any training.
            self.entries[spec.backbone].rows(self.cache, spec.extractor)
        parent = self.run(kind.parent) if kind.parent else None
        identity = run_identity(stage, method, self.config, self.entries, parent)
        folder = self.runs / re.sub(r"^\.|[^\w.-]+", "_", self.manifest.name) / f"{stage}-{identity[:10]}"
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
        note_last(self.runs, stage, run.path)
        return run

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
        # The photos or weights may have moved since, or their tokens been stored in another form.
        settings = run.record.settings.having(fixed_settings(self.config), {"menu": self.config.menu.model_dump()})
        update = {"settings": settings, "backbones": [entry.backbone for entry in self.entries]}
        return Run.write(folder, run.record.model_copy(update=update), self.entries, None)

    def _train(self, stage: str, identity: str, folder: Path, parent: Run | None) -> Run:
        started, manifest, words = time.monotonic(), self.manifest, self.manifest.vocabulary
        training, most = self.examples(manifest.rows("train")), max(256, MOST_SCORES // len(words.labels))
        val = self.examples(rows) if (rows := manifest.rows("val")) else None
        method, fit = self._fit(stage, training, val, parent.tensors("method") if parent else None, folder)
        for context in self.contexts:  # The run keeps only the texts that its finished model asks for.
            context.text.memory.clear()
        model = self._model(method, training)
        held_out = (
            HeldOut.of(model, val.sample(most)) if val else self._cross_validate(stage, model, fit, training, most)
        )
        model.calibrated = fit_calibration(model, manifest, held_out, self.examples(held_out.rows))
        metrics, answers = summarize(model, manifest, held_out)
        Scorer(method, words.labels)  # Cross-validation may not have asked for the finished method's own texts.
        record = Record(
            stage=stage,
            method_version=method_class(stage).version,
            id=identity,
            settings=self.config.having(resolved_sections(stage, self.config)),
            backbones=[entry.backbone for entry in self.entries],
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
        kept = {} if val else asdict(answers) | {"rows": held_out.rows}
        tensors = model.tensors() | {f"answers.{name}": torch.from_numpy(array) for name, array in kept.items()}
        return Run.write(folder, record, self.entries, tensors)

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
            photos = evaluation_set(self.manifest, "closed", "val")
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

    def _model(self, method: Method, training: Examples) -> Model:
        """A fitted method with its prototypes, not yet calibrated."""
        truth, contexts = (
            training.truth(self.manifest.vocabulary.seen),
            [self.contexts[p] for p in backbones_of(method)],
        )
        pooled = [training.source.read(context.spec()) for context in contexts]
        prototypes = [Prototypes(context).fit(vectors, truth) for context, vectors in zip(contexts, pooled)]
        moments = Moments.of(pooled[0].split(4096), torch.from_numpy(truth), len(self.manifest.vocabulary.seen))
        return Model(self.contexts, method, prototypes, Whitening(pooled[0].shape[1]).fit(moments))

    def _cross_validate(self, stage: str, model: Model, fit: Fit, training: Examples, most: int) -> HeldOut:
        """Score each training photo with a model that was fitted on the other folds."""
        folds, parts = np.array(deal_folds(training.labels, training.groups, self.config.menu.folds)), []
        if not folds.any():
            raise PipelineError(
                f"{self.manifest.name} has one training photo or group. Calibrating takes at least two."
            )
        log.info("There are no validation photos, so %d-fold cross-validation calibrates the run", folds.max() + 1)
        for fold in range(folds.max() + 1):
            rest, places = training.subset(np.flatnonzero(folds != fold)), np.flatnonzero(folds == fold)
            places = places[:: 1 + len(folds) // most]
            method = model.method if fit.held_out is not None else self._fit(stage, rest, None, None, None)[0]
            scores = None if fit.held_out is None else fit.held_out[places]
            parts.append(HeldOut.of(self._model(method, rest), training.subset(places), scores))
        return HeldOut.join(parts)
