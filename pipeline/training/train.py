"""`pipeline train`."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pipeline.catalog import find_entry, fixed_settings
from pipeline.errors import PipelineError, choose
from pipeline.evaluation.candidates import make_trial
from pipeline.evaluation.metrics import Metrics, measure
from pipeline.files import digest_file, digest_value, locked
from pipeline.hardware import Hardware
from pipeline.methods.base import Context, Method
from pipeline.methods.language import Language
from pipeline.methods.space import Space
from pipeline.methods.stages import STAGES
from pipeline.store.cache import Cache
from pipeline.training.features import Features, memory_budget, source_of
from pipeline.training.finish import finish, training_moments
from pipeline.training.loop import Progress, fit
from pipeline.training.runs import CHECKPOINT, RECORD, TEXTS, Run, note_last
from pipeline.training.scoring import PHOTOS_AT_ONCE, Scorer, contest

log = logging.getLogger(__name__)


def train(stage: str, settings: Mapping[str, Any], cache: Path, runs: Path, force: bool = False) -> Run:
    """Train a stage, after any earlier ones that are missing. A run that exists is not trained again."""
    choose("stage", stage, STAGES)
    store = Cache(cache)
    with store.reading():
        trainer = Trainer(store, runs, settings)
        return trainer.run(stage, force)


class Trainer:
    def __init__(self, cache: Cache, runs: Path, settings: Mapping[str, Any]) -> None:
        self.cache, self.runs = cache, runs
        self.entry, self.config = find_entry(cache, settings)
        manifest, backbone = self.entry.manifest, self.entry.backbone
        if reasons := [problem.message for problem in manifest.problems if problem.kind == "no-split"]:
            raise PipelineError(reasons[0])
        self.rows = manifest.rows("train")
        if not self.rows:
            raise PipelineError(f"{manifest.name} has no train photos.")
        place = {pair: index for index, pair in enumerate(manifest.vocabulary.seen)}
        self.labels = np.array([place[manifest.pairs[row]] for row in self.rows])
        self.trial = make_trial(manifest, "closed", "val") if manifest.rows("val") else None
        self.hardware = Hardware.find(self.config.compute.device, self.config.precision)
        language = Language(backbone, self.hardware, runs / TEXTS)
        self.context = Context(self.config, manifest.vocabulary, backbone, language, self.hardware)

    def run(self, name: str, force: bool = False) -> Run:
        """A run's folder is named after all that shaped it, so nothing is overwritten and nothing stale is reused."""
        stage = STAGES[name]
        if stage.needs_text and not self.entry.backbone.has_text:
            raise PipelineError(
                f"--stage {name} needs a text tower, which {self.entry.backbone.name} lacks. "
                "Precompute with clip-l14 or siglip-b16, or train --stage hdaoe with word vectors."
            )
        torch.manual_seed(self._seed(name))
        method = stage.build(self.context).to(self.hardware.device)
        features = self.features(method, self.rows)
        parent = self.run(stage.parent) if stage.parent else None
        identity = self._identity(name, method, parent)
        dataset = re.sub(r"^\.|[^\w.-]+", "_", self.entry.manifest.name)
        folder = self.runs / dataset / f"{name}-{identity[:10]}"
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / "train.lock"):
            if force:
                (folder / CHECKPOINT).unlink(missing_ok=True)
            if (folder / RECORD).exists() and not force:
                log.info("%s is already trained: %s", name, folder)
                # The photos or weights may have moved since, or their tokens been stored in another form.
                run = Run.open(folder)
                run = replace(run, settings=run.settings | fixed_settings(self.config), backbone=self.entry.backbone)
                run.describe(self.entry)
            else:
                log.info("Training %s into %s", name, folder)
                run = self._train(name, identity, folder, method, features, parent)
        note_last(self.runs, run)
        return run

    def features(self, method: Method, rows: Any) -> Features:
        return Features(self.cache, self.entry, method.reads, rows, self.hardware)

    def _seed(self, name: str) -> int:
        shared = self.config.prompts.seed if STAGES[name].schedule == "prompts" else None
        return self.config.seed if shared is None else shared

    def _identity(self, name: str, method: Method, parent: Run | None) -> str:
        stage, entry, manifest = STAGES[name], self.entry, self.entry.manifest
        values = {key: attrgetter(key)(self.config) for key in (*stage.settings, stage.schedule) if key}
        settings = {key: asdict(value) if is_dataclass(value) else value for key, value in values.items()}  # type: ignore[arg-type]
        settings.get("prompts", {}).pop("seed", None)
        # Pooled vectors are the same whatever form the other tokens take.
        sources = [entry.shelves[source_of(read)[0]] for read in method.reads if read != "pooled"]
        keys = [entry.keys[source_of(read)[0]] for read in method.reads]
        vectors = [digest_file(path) for path in settings.get("hdaoe", {}).get("vectors", ())]
        labels = [manifest.pairs, manifest.splits, manifest.listed, sorted(manifest.names.items())]
        seed = self._seed(name) if stage.schedule else None
        model = [entry.backbone.identity, self.config.precision]
        return digest_value([name, settings, seed, parent and parent.id, model, sources, keys, vectors, labels])

    def _train(
        self, name: str, identity: str, folder: Path, method: Method, features: Features, parent: Run | None
    ) -> Run:
        started, stage, trial = time.monotonic(), STAGES[name], self.trial
        torch.manual_seed(self._seed(name))
        if parent:
            method.load_state_dict(parent.tensors("method"), strict=False)
        else:
            method.prepare()
        held_out = self.features(method, trial.rows) if trial else None

        def validate() -> Metrics:
            if not (trial and held_out):
                return dict.fromkeys(("seen", "unseen", "hm", "auc", "attr", "obj"))
            (finalists,) = contest(Scorer(method, trial.pairs), held_out.in_order(PHOTOS_AT_ONCE), trial)
            return measure(finalists, trial.words)

        progress = Progress()
        if stage.schedule:
            spare = features.hold(memory_budget(self.hardware, self.config.compute.resident_gb))
            if held_out:
                held_out.hold(spare)
            else:
                log.warning("There are no validation photos, so the last epoch is kept and nothing is calibrated")
            schedule, checkpoint = getattr(self.config, stage.schedule), folder / CHECKPOINT
            progress = fit(
                method, features, self.labels, schedule, self._seed(name), validate if trial else None, checkpoint
            )
        method.estimate(lambda: features.in_order(1024), torch.from_numpy(self.labels))
        method.conclude()
        manifest = self.entry.manifest
        space = Space(self.entry.backbone.width).fit(training_moments(self.cache, self.entry, self.labels))
        fitted = finish(method, self.cache, self.entry, space)
        run = Run(
            path=folder,
            stage=name,
            id=identity,
            settings=asdict(self.config),
            backbone=self.entry.backbone,
            vocabulary=manifest.vocabulary,
            names=manifest.names,
            val=progress.best or validate(),
            history=progress.history,
            best_epoch=progress.best_epoch,
            seconds=time.monotonic() - started,
            fitted=fitted,
        )
        groups = {"method": method.state_dict(), "space": space.state_dict()}
        run.save(
            {f"{group}.{key}": value for group, state in groups.items() for key, value in state.items()}, self.entry
        )
        return run
