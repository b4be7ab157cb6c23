"""One night's work on photos that have changed: encode, fit, apply the record's menu, judge, and publish."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pipeline.config import Config, MenuSettings
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedDataset
from pipeline.features.precompute import encode
from pipeline.methods.registry import method_class
from pipeline.model.dish_head import DishHead
from pipeline.model.editor import Editor
from pipeline.model.heads import head_for
from pipeline.model.last import KEPT, LEARNED
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.serving.exported import Exported
from pipeline.utils.errors import PipelineError
from pipeline.workflows.collection import answer, restore_features, warn_if_turned_away
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.export import prepare
from pipeline.workflows.export_folder import describe, live_graph, publish
from pipeline.workflows.learn.corrections import Corrections
from pipeline.workflows.learn.folder import ModelFolder
from pipeline.workflows.learn.gate import Verdict, by_likeliest_dish, judge, judge_against_best, old_dish_renamed
from pipeline.workflows.learn.standing import measure, mistaken_for, standing, with_enough_held_out
from pipeline.workflows.learn.state import Attempt, Measured, Served, State
from pipeline.workflows.results import Learned
from pipeline.workflows.train import Trainer

log = logging.getLogger(__name__)

ENOUGH_NEW = 10
"""Fewer new photos than this say too little about a new camera."""
RECENT = 60
"""The best model is forgotten after this many others have gone live."""


class Update:
    """Only `_publish` changes what is served, or deletes anything. So a kill or a refusal loses nothing."""

    def __init__(self, folder: ModelFolder, corrections: Corrections, config: Config, cache: Cache) -> None:
        self.folder, self.corrections, self.config, self.cache = folder, corrections, config, cache
        self.compute, self.live = {"compute": config.compute.model_dump()}, folder.state.live
        self._next_state = folder.state.updated(best=None, models_since_best=0, rolled_back="")

    def run(self, manifest: Manifest, prints: Fingerprints, stage: str, force: bool, is_known: bool) -> Learned:
        losses = list(self.corrections.losses(manifest))
        dataset, done = encode(with_enough_held_out(manifest), self.config, self.cache, prints)
        runs = self._fit(dataset, stage)
        run = runs[-1].with_thresholds(self.config.menu.thresholds)
        menu, manifest = self._menu(run), run.dataset.manifest
        served = Served(
            run=run.path.name,
            stage=run.about.stage,
            identity=run.about.id,
            changes=list(menu.changes),
            corrections=list(self.corrections.found),
            precision="float32" if self.config.precision == "float32" else "int8",
            thresholds=run.thresholds,
            measured=(measured := measure(run, menu, self.cache, self.compute)),
        )
        verdict, new_dishes = self._judge(menu, served, measured, is_known)
        reasons = [*losses, *verdict.reasons]
        attempt = Attempt(
            verdict="replaced" if not reasons else "forced" if force else "refused",
            reasons=reasons,
            run=run.about.id,
            photos=len(manifest),
            corrections=len(manifest.corrections),
            menu=[item.name for item in menu],
            new_dishes=new_dishes,
            held_back=list(self.corrections.held_back),
            figure=DishHead.headline if self._is_first_of_trays(served) else head_for(served.stage).headline,
            before=verdict.before,
            after=verdict.after,
            interval=verdict.interval,
            compared=verdict.photos,
        )
        result = Learned(str(run.path), done.encoded, False, verdict.before, verdict.after)
        result = replace(result, new_dishes=new_dishes, held_back=self.corrections.held_back, figure=attempt.figure)
        counts = {key: int(run.about.chosen.get(key, 0)) for key in ("trays_needed", "surest_bills", "surest_right")}
        result = replace(result, bills=measured.bills, trays_needed=counts["trays_needed"])
        result = replace(result, surest=(counts["surest_right"], counts["surest_bills"]))
        if attempt.verdict == "refused":
            self.folder.save(self.folder.state, attempt)
            advice = f"{self.folder.out} keeps its model. If all is as it should be, --force replaces it."
            return replace(result, refusal="\n".join([*reasons, advice]))
        if reasons:  # The user has accepted this model, so it is the one to compare with.
            self._next_state = self._next_state.updated(best=None, models_since_best=0)
        if replaced := self._publish(menu, served, attempt, is_known):
            self.folder.tidy([each.path.name for each in runs])
        return replace(result, replaced=replaced)

    def _fit(self, dataset: CachedDataset, stage: str) -> list[Run]:
        """The stage's run, after those that it starts from. One that is damaged is made again."""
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
                runs.append(trainer.fit(each, runs[-1] if runs else None, self.folder.out / KEPT))
        return runs

    def _menu(self, run: Run) -> Menu:
        """It is read once, so the gate and the export see the same one, whatever is changed meanwhile."""
        dishes, dataset = self.corrections.dishes, run.dataset
        if not dishes.ids:
            dishes.match(dataset.manifest, dataset.digests, dataset.manifest.vocabulary.labels)
        if (menu := Menu(run, dishes)).changes:
            Editor(run, Model.load(run, self.compute, keep_texts=True), menu).follow_run()
        if overruled := self.corrections.overruled & menu.given.keys():
            log.info("Later corrections overrule %d photos that the menu was given", len(overruled))
            menu.withdraw(sorted(overruled))
        return menu

    def _judge(self, menu: Menu, served: Served, measured: Measured, is_known: bool) -> tuple[Verdict, list[str]]:
        """The verdict, and the dishes that the live model lacks."""
        new, out = standing(measured, menu, served.identity), self.folder.out
        if not is_known:
            reason = f"The record in {out} does not know the model there, so the new one cannot be compared with it."
            return Verdict([reason], after=judge(None, new).after), []
        if not self.live:
            return judge(None, new), []
        try:
            before = self.live.measured or self._measure_live(self.live)
        except PipelineError as error:
            return Verdict([f"The new model cannot be compared with the live one. {error}"]), []
        old = standing(before, menu, self.live.identity)
        if first_of_trays := self._is_first_of_trays(served):
            new = by_likeliest_dish(new, old)
        verdict, new_dishes = (
            judge(old, replace(new, removed=old.removed)),
            [n for n in new.dishes if n not in old.dishes],
        )
        reasons = ["This is the model that you went back from."] if self._was_rolled_back(served) else []
        reasons += [*verdict.reasons, *self._old_dishes_renamed(menu, before)]
        best, age = self.folder.state.best, self.folder.state.models_since_best
        if not best or age >= RECENT:
            best, age = before, 0
        beside_best = judge_against_best(standing(best, menu), new)
        if (beside_best.after or 0) < (beside_best.before or 0) and not first_of_trays:
            self._next_state = self._next_state.updated(best=best, models_since_best=age + 1)
        with suppress(PipelineError):  # The live run may be damaged, and the night does not depend on it.
            self._say_what_changed(Run.open(out / KEPT / self.live.run), menu.run)
        return replace(verdict, reasons=reasons or beside_best.reasons), new_dishes

    def _is_first_of_trays(self, served: Served) -> bool:
        """Then both are judged by top-1, and later nights' bills are compared with no model before this one."""
        return self.live is not None and served.stage == "locate" != self.live.stage

    def _measure_live(self, live: Served) -> Measured:
        run = restore_features(Run.open(self.folder.out / KEPT / live.run), self.cache, self.compute)
        return measure(run, Menu(run, only=live.changes), self.cache, self.compute)

    def _old_dishes_renamed(self, menu: Menu, before: Measured) -> Iterator[str]:
        """A dish that someone put on the menu is meant to be new."""
        ids = menu.dishes.ids
        meant = {line.dish for line in before.dishes} | {change.dish for change in menu.changes.values()}
        if (new := [item for item in menu if ids[item.label] not in meant]) and (graph := live_graph(self.folder.out)):
            exported, now = Exported(graph), {ids[item.label]: item.name for item in menu}
            served = {line.name: now[line.dish] for line in before.dishes if line.dish in now}
            for item in new:
                yield from old_dish_renamed(
                    item.name, *mistaken_for(exported, menu.run.dataset.manifest, item.label, served)
                )

    def _was_rolled_back(self, served: Served) -> bool:
        state = self.folder.state
        if not (state.live and served.identity == state.rolled_back) or served.is_same_model(state.live):
            return False
        return served.identity != state.live.identity or bool(state.previous and served.is_same_model(state.previous))

    def _say_what_changed(self, live: Run, run: Run) -> None:
        if run.about.id == live.about.id:
            return
        then, now = (
            {d: e.manifest.counts(row) for row, d in enumerate(e.digests)} for e in (live.dataset, run.dataset)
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
        if len(rows) >= ENOUGH_NEW and live.encoding == run.encoding:
            graded = answer(Evaluator(live, self.cache, settings=self.compute), dataset.manifest.keep(rows)).graded
            warn_if_turned_away(graded, live.config.menu.keep)

    def _publish(self, menu: Menu, served: Served, attempt: Attempt, is_known: bool) -> bool:
        """Returns whether the folder serves another model than before."""
        folder, live, graph = self.folder, self.live, live_graph(self.folder.out)
        if live and graph and is_known and describe(graph).run != live.identity:
            graph = None
        if live and graph and is_known and served.is_same_model(live):
            publish(folder.out, graph, describe(graph))  # Its description may need mending.
            with folder.record.writing():
                self._enter(menu, folder.state.updated(live=served))
            return False
        new, description, _ = prepare(menu.run, folder.out, served.precision == "int8", None, self.cache.root, {}, menu)
        previous = (live if is_known else None) if graph else folder.state.previous
        with folder.replacing(new):
            self._enter(
                menu, self._next_state.updated(live=served, previous=previous, export=description.digest), attempt
            )
        return True

    def _enter(self, menu: Menu, state: State, attempt: Attempt | None = None) -> None:
        run = menu.run
        menu.dishes.enter(run.about.id, run.dataset.manifest, run.dataset.digests)
        menu.save()
        self.folder.nights.corrections.update(self.corrections.lost_to_menu | self.corrections.found)
        self.folder.save(state, attempt)
