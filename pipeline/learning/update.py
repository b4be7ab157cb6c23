"""Encode, train, carry the menu over, compare with the model that is live, and export."""

import logging
from pathlib import Path

from pipeline.assessment.collection import answer, warn_if_turned_away
from pipeline.assessment.comparison import compare_on, in_words, their_figure
from pipeline.assessment.evaluator import Evaluator
from pipeline.config import Settings
from pipeline.errors import some
from pipeline.export.folder import describe, live_graph, publish
from pipeline.export.write import menu_digest, prepare
from pipeline.files import write_bytes
from pipeline.learning.state import PREVIOUS
from pipeline.precompute.run import precompute
from pipeline.recognition.takeover import take_over
from pipeline.results import Learned
from pipeline.runs.last import note_last, run_with_identity
from pipeline.runs.run import Run
from pipeline.store.cache import Cache
from pipeline.training.train import Trainer

log = logging.getLogger(__name__)

WORSE = 2.0
"""A model is clearly worse if it loses more points than this, and the whole interval of that is a loss."""


def update(
    asked: Settings, out: Path, root: Path, runs: Path, rolled_back: str, force: bool, stage: str | None
) -> Learned:
    graph, cache = live_graph(out), Cache(root)
    live = describe(graph) if graph else None
    earlier = Run.open(folder) if live and (folder := run_with_identity(runs, live.run)) else None
    if live and not earlier:
        log.warning("The run behind %s is not in %s, so it cannot be compared, nor its menu carried over", out, runs)
    encoded = precompute(asked, root).encoded
    with cache.reading():
        trainer = Trainer(cache, runs, asked)
        stage = stage or ("locate" if trainer.manifest.portions or (live and live.trays) else "best")
        run = trainer.run(stage, latest=False)
        kin = [earlier] if earlier and run.is_kin(earlier) else []
        take_over(run, kin, trainer.compute)
        new = Evaluator(run, cache, settings=trainer.compute)
        before, after, refusal = _judge(new, Evaluator(earlier, cache, settings=trainer.compute) if earlier else None)
    if live and run.record.id == rolled_back != live.run:
        refusal = "This is the model that you went back from."
    if refusal and not force:
        return Learned(
            str(run.path), encoded, False, before, after, f"{refusal} {out} keeps its model. --force replaces it."
        )
    precision = "int8" if asked["precision"] == "int8" else "float32"
    replaced = not live or (live.run, live.menu, live.precision) != (run.record.id, menu_digest(run), precision)
    if replaced:
        content, description, _ = prepare(run, out, precision == "int8", None, root, {})
        if graph:
            write_bytes(out / PREVIOUS, graph)
        publish(out, content, description)
    elif graph and live:
        publish(out, graph, live)  # Its description may need mending.
    note_last(runs, stage, run.path)
    take_over(run, kin, trainer.compute)  # The earlier menu may have been changed meanwhile.
    return Learned(str(run.path), encoded, replaced, before, after)


def _judge(new: Evaluator, old: Evaluator | None) -> tuple[float | None, float | None, str | None]:
    """Top-1 before and after, and why the new model should not go live.

    The earlier photos decide, under their earlier labels: the new ones may be wrong.
    """
    split = new.fairest_split
    if not old or old.run.record.id == new.run.record.id:
        if not (found := new.graded(split)):
            return None, None, None
        warn_if_turned_away(found[1], new.run.config.menu.keep)
        return found[1].headline if old else None, found[1].headline, None
    _say_what_changed(new, old)
    against = compare_on(new, old, old, old.fairest_split)
    log.info("%s", in_words(against, "the live model"))
    if not against["photos"]:
        return None, found[1].headline if (found := new.graded(split)) else None, None
    worse = against["difference"] < -WORSE and against["interval"][1] < 0
    reason = (
        f"The new model is clearly worse on the earlier photos, above all on {some(against['lost'], 3)}. "
        "`pipeline review` lists doubtful labels."
    )
    return their_figure(against), their_figure(against) + against["difference"], reason if worse else None


def _say_what_changed(new: Evaluator, old: Evaluator) -> None:
    now, then = ({d: set(e.manifest.shown(row)) for row, d in enumerate(e.run.entries[0].digests)} for e in (new, old))
    relabelled = sum(now[digest] != then[digest] for digest in now.keys() & then.keys())
    log.info(
        "Since the live model: %d new photos, %d gone, %d with another label",
        len(now.keys() - then.keys()),
        len(then.keys() - now.keys()),
        relabelled,
    )
    for title, (one, other) in {"New dishes": (new, old), "Dishes that are gone": (old, new)}.items():
        if names := [item.name for item in one.menu if not other.menu.lookup(item.name)]:
            log.info("%s: %s", title, some(names, 20))
    # Corrections are photos that it got wrong, so they say nothing of how many it turns away.
    photos = enumerate(zip(new.run.entries[0].digests, new.manifest.corrected or [False] * len(new.manifest)))
    if rows := [row for row, (digest, corrected) in photos if digest not in then and not corrected]:
        warn_if_turned_away(answer(old, new.manifest.keep(rows)).graded, old.run.config.menu.keep)
