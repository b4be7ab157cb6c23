"""One night's work: read the photos, encode, fit, apply the folder's menu, judge, and publish."""

import logging
import time
from dataclasses import replace

from pipeline.config import Config, MenuSettings
from pipeline.data.datasets import read_dataset
from pipeline.data.fingerprints import Fingerprints
from pipeline.features.cache import Cache
from pipeline.features.precompute import encode
from pipeline.methods.registry import method_class
from pipeline.model.heads import head_for
from pipeline.model.inheritance import inherit_menu
from pipeline.model.last import LEARNED
from pipeline.model.menu import Menu
from pipeline.model.run import LOCK, Run
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import locked, write_bytes
from pipeline.workflows.collection import answer, restore_features, warn_if_turned_away
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.export import prepare
from pipeline.workflows.export_folder import publish
from pipeline.workflows.learn.corrections import Corrections
from pipeline.workflows.learn.folder import Kept, ModelFolder, delete_run
from pipeline.workflows.learn.gate import Verdict, judge
from pipeline.workflows.learn.standing import measure, standings, with_enough_held_out
from pipeline.workflows.learn.state import FITTED, HISTORY, Attempt, Measured, Served, history_with
from pipeline.workflows.results import Learned
from pipeline.workflows.train import Trainer

log = logging.getLogger(__name__)

ENOUGH_NEW = 10
"""Fewer new photos than this say too little about a new camera."""


class Update:
    """Nothing that is served changes before `_publish`, so a kill costs only the step in hand."""

    def __init__(self, folder: ModelFolder, config: Config, cache: Cache) -> None:
        self.folder, self.live, self.config, self.cache = folder, folder.live, config, cache
        self.compute = {"compute": config.compute.model_dump()}
        self.prints = Fingerprints(cache.root)
        self.corrections = Corrections(folder, config, self.prints, cache.root)
        self.earlier_runs = [each.run for each in (folder.live, folder.previous) if each]
        self.undone = folder.state.undone

    def run(self, stage: str, force: bool) -> Learned:
        for path in self.folder.unused_runs():
            delete_run(path)
        fitted, encoded = self._fit(stage)
        run, menu = self._with_menu(fitted)
        served = Served(
            run=run.path.name,
            stage=run.about.stage,
            identity=run.about.id,
            changes=[change.id for change in menu.history],
            precision="float32" if self.config.precision == "float32" else "int8",
            thresholds=run.thresholds,
            dish_of=self.corrections.dish_of,
            measured=(measured := measure(run, menu, self.cache, self.compute)),
        )
        verdict, new_dishes = self._judge(run, menu, served, measured)
        manifest = run.dataset.manifest
        attempt = Attempt(
            verdict="replaced" if not verdict.reasons else "forced" if force else "refused",
            reasons=verdict.reasons,
            run=run.about.id,
            photos=len(manifest),
            corrections=len(manifest.corrections),
            menu=[item.name for item in menu],
            new_dishes=new_dishes,
            held_back=list(self.corrections.held_back),
            figure=head_for(run.about.stage).headline,
            before=verdict.before,
            after=verdict.after,
            interval=verdict.interval,
            compared=verdict.photos,
        )
        result = Learned(str(run.path), encoded, False, verdict.before, verdict.after)
        result = replace(result, new_dishes=new_dishes, held_back=self.corrections.held_back, figure=attempt.figure)
        result = replace(result, bills=measured.bills, trays_needed=int(run.about.chosen.get("trays_needed", 0)))
        if attempt.verdict == "refused":
            write_bytes(self.folder.out / HISTORY, history_with(self.folder.out, attempt))
            advice = f"{self.folder.out} keeps its model. If all is as it should be, --force replaces it."
            return replace(result, refusal="\n".join([*verdict.reasons, advice]))
        return replace(result, replaced=self._publish(run, menu, served, attempt))

    def _fit(self, stage: str) -> tuple[Run, int]:
        """A run with no changes to its menu, and how many photos had to be encoded."""
        manifest = read_dataset(
            self.config, self.cache.root, prints=self.prints, resolve_corrections=self.corrections.resolve
        )
        dataset, done = encode(with_enough_held_out(manifest), self.config, self.cache, self.prints)
        stages = [stage]
        while parent := method_class(stages[0]).parent:
            stages.insert(0, parent)
        # The thresholds play no part in fitting. Left at their defaults, they stay out of the run's identity.
        config = self.config.updated({"backbone": dataset.backbone_setting, "menu": MenuSettings().thresholds})
        runs: list[Run] = []
        with self.cache.reading():
            trainer = Trainer(self.cache, self.folder.out / LEARNED, dataset, config)
            for each in stages:
                trainer.prepare(each)
                runs.append(trainer.fit(each, runs[-1] if runs else None, self.folder.out / FITTED))
        self.folder.keep_fits([run.about.id for run in (*runs, *self.earlier_runs[:1])])
        return runs[-1], done.encoded

    def _with_menu(self, fitted: Run) -> tuple[Run, Menu]:
        """The menu is read once, so the gate and the export see the same one, whatever is changed meanwhile."""
        if self.live and self.live.run.about.id == fitted.about.id:
            run = self.live.run.with_dataset(fitted.dataset)
        else:
            run = self.folder.copy_in(fitted)
        inherit_menu(run, self.earlier_runs, self.compute, self.undone)
        menu = Menu(run)
        if overruled := self.corrections.overruled & menu.given.keys():
            log.info("Later corrections overrule %d photos that the menu was given", len(overruled))
            menu.withdraw(sorted(overruled))
            menu.save()
        return run.with_thresholds(self.config.menu.thresholds), menu

    def _judge(self, run: Run, menu: Menu, served: Served, measured: Measured) -> tuple[Verdict, list[str]]:
        """The verdict, and the dishes that the live model lacks."""
        alone, out = measured.standing(lambda line: line.name, run.about.id), self.folder.out
        if not self.folder.is_known:
            reason = f"The run behind the model in {out} is not there, so the new one cannot be compared with it."
            return Verdict([reason], after=judge(None, alone).after), []
        if not self.live:
            return judge(None, alone), []
        try:
            before = self.live.served.measured or self._measure_live(self.live)
        except PipelineError as error:
            return Verdict([f"The new model cannot be compared with the live one. {error}"]), []
        old, new = standings(self.live, before, run, menu, measured)
        verdict = judge(old, new)
        self._say_what_changed(self.live, run)
        if self._was_left(served):
            verdict = replace(verdict, reasons=["This is the model that you went back from.", *verdict.reasons])
        return verdict, [name for name in new.dishes if name not in old.dishes]

    def _measure_live(self, live: Kept) -> Measured:
        return measure(restore_features(live.run, self.cache, self.compute), live.served_menu, self.cache, self.compute)

    def _was_left(self, served: Served) -> bool:
        state = self.folder.state
        if not (state.live and served.identity == state.rolled_back) or served.is_same_model(state.live):
            return False
        return served.identity != state.live.identity or bool(state.previous and served.is_same_model(state.previous))

    def _say_what_changed(self, live: Kept, run: Run) -> None:
        if run.about.id == live.run.about.id:
            return
        then, now = (
            {d: e.manifest.counts(row) for row, d in enumerate(e.digests)} for e in (live.run.dataset, run.dataset)
        )
        log.info(
            "Since the live model: %d new photos, %d gone, %d with another label",
            len(now.keys() - then.keys()),
            len(then.keys() - now.keys()),
            sum(now[digest] != then[digest] for digest in now.keys() & then.keys()),
        )
        # Corrections are photos that it got wrong, so they say nothing of how many it turns away.
        dataset, corrections = run.dataset, set(run.dataset.manifest.corrections)
        rows = [row for row, digest in enumerate(dataset.digests) if digest not in then and row not in corrections]
        if len(rows) >= ENOUGH_NEW and live.run.encoding == run.encoding:
            graded = answer(Evaluator(live.run, self.cache, settings=self.compute), dataset.manifest.keep(rows)).graded
            warn_if_turned_away(graded, live.run.config.menu.keep)

    def _publish(self, run: Run, menu: Menu, served: Served, attempt: Attempt) -> bool:
        """Returns whether the folder serves another model than before."""
        folder, state, live = self.folder, self.folder.state, self.live
        unchanged = bool(state.live and served.is_same_model(state.live) and folder.is_known)
        if unchanged and state.live and folder.graph and folder.description:
            publish(folder.out, folder.graph, folder.description)  # Its description may need mending.
            folder.save(state.updated(live=served.model_copy(update={"since": state.live.since})))
        else:
            graph, description, _ = prepare(
                run, folder.out, served.precision == "int8", None, self.cache.root, {}, menu
            )
            previous = state.live if folder.graph else state.previous
            if live and folder.graph and live.run.path == run.path:  # The run stays live, so a copy stands for it.
                previous = live.served.model_copy(update={"run": folder.copy_in(live.run).path.name})
            served = served.model_copy(update={"since": time.time()})
            folder.replace(graph, description, state.updated(live=served, previous=previous, rolled_back=""), attempt)
            unchanged = False
        run.save_description()
        self._delete_old_runs(run)
        return not unchanged

    def _delete_old_runs(self, run: Run) -> None:
        """Delete the runs that no rollback can reach. A change that was saved to one meanwhile is taken first."""
        unused = list(self.folder.unused_runs())
        for earlier in (each for each in self.earlier_runs if each.path != run.path):
            with locked(earlier.path / LOCK):
                inherit_menu(run, [earlier], self.compute, self.undone)
                if earlier.path in unused:
                    delete_run(earlier.path)
