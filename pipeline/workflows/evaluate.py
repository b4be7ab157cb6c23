"""`pipeline evaluate`, and the comparison of two runs on photos that neither has learned from."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Label, Manifest
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.scoring.metrics import FIGURES, Share, difference, f1_share, headline
from pipeline.scoring.prediction import Answers
from pipeline.utils.checksums import check_overwrite
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import user_cache
from pipeline.workflows.collection import answer, evaluate_on, on_menu, read_collection, restore_features
from pipeline.workflows.evaluator import Evaluator, Protocol, Report

log = logging.getLogger(__name__)

SHOWN = 5


def evaluate(
    run: Run,
    protocol: Protocol,
    split: str,
    on: Path | str | None,
    against: Run | None,
    root: Path,
    settings: Mapping[str, Any],
    detailed: bool,
    dishes: bool = False,
    scores: Path | None = None,
) -> tuple[Report, Evaluator]:
    check_overwrite(scores, "scores")
    if scores and on:
        raise PipelineError("--scores is for a split of the run's own dataset. Leave out --on.")
    if on and not os.access(next(path for path in (root, *root.absolute().parents) if path.exists()), os.W_OK):
        log.info("%s cannot be written, so these photos' features are kept in %s", root, root := user_cache() / "cache")
    cache = Cache(root)
    if not on:
        run, against = restore_features(run, cache, settings), against and restore_features(against, cache, {})
    evaluator = Evaluator(run, cache, protocol, settings)
    rival = against and Evaluator(
        against, cache, settings={"compute": evaluator.model.context.config.compute.model_dump()}
    )
    if not on:
        with cache.reading():
            if scores:
                evaluator.write_scores(scores, split)
            result = evaluator.metrics(split, detailed, dishes)
            return result | ({"against": compare_on(evaluator, rival, evaluator, split)} if rival else {}), evaluator
    result = evaluate_on(evaluator, manifest := read_collection(on, split, settings, cache), detailed or dishes)
    if rival:
        (prints := Fingerprints(cache.root)).refresh(manifest.images)
        result["against"] = compare(evaluator, rival, manifest, [prints[image].digest for image in manifest.images])
    return result, evaluator


def compare(ours: Evaluator, theirs: Evaluator, manifest: Manifest, digests: list[str], split: str = "test") -> Report:
    """Top-1 of `theirs`, and that of `ours` less it, on the photos of a manifest whose dishes are on both menus.

    If every one of them was learned from, each run's held-out answers stand in. Without those, `photos` is 0.
    For trays it is F1, which is top-1 where each photo shows one dish and gets one answer.
    """
    menus = [on_menu(each, manifest) for each in (ours, theirs)]
    rows = [
        row for row in range(len(manifest)) if all(label in menu for label in manifest.shown(row) for menu in menus)
    ]
    trays = manifest.has_trays or not (ours.head.ranks_classes and theirs.head.ranks_classes)
    rows = [row for row in rows if trays or manifest.shown(row)]
    chose = {e.run.dataset.digests[row] for e in (ours, theirs) for row in e.manifest.rows("val") if split != "val"}
    used = ours.learned | theirs.learned | chose
    fresh = [row for row in rows if digests[row] not in used]
    answers = [_answers(each, manifest, digests, fresh or rows) for each in (ours, theirs)]
    rows = list({digests[row]: row for row in fresh or rows if all(digests[row] in own for own in answers)}.values())
    if not rows:
        return {"photos": 0, "top1": None, "difference": None, "interval": None}
    shares, by_dish = (list[Share](), list[Share]()), Counter[str]()
    for side, (own, menu) in enumerate(zip(answers, menus)):
        for row in rows:
            answered, shown = own[digests[row]], manifest.shown(row)
            shares[side].append(f1_share(answered, {menu[label] for label in shown}))
            found = (ours.menu.last_name(menus[0][label]) for label in shown if menu[label] in answered)
            (by_dish.subtract if side else by_dish.update)(found)
    figures = difference(before=shares[1], after=shares[0])
    return {
        "photos": len(rows),
        "top1": None,
        "f1" if trays else "top1": figures.before,
        "difference": figures.gain,
        "interval": [figures.low, figures.high],
        "held_out": not fresh,
        "gained": dict((+by_dish).most_common(SHOWN)),
        "lost": dict((-by_dish).most_common(SHOWN)),
    }


def compare_on(ours: Evaluator, theirs: Evaluator, owner: Evaluator, split: str) -> Report:
    """On a split of one run's dataset, or on its training photos if it has no such split."""
    rows, digests = owner.manifest.rows(split) or owner.manifest.rows("train"), owner.run.dataset.digests
    return compare(ours, theirs, owner.manifest.keep(rows), [digests[row] for row in rows], split)


def _answers(evaluator: Evaluator, manifest: Manifest, digests: list[str], rows: list[int]) -> dict[str, set[Label]]:
    """By digest: a held-out answer for a photo that was learned from, if there is one, and otherwise `predict`'s."""
    found, items, dataset = dict[str, set[Label]](), evaluator.head.items, evaluator.run.dataset

    def note(keys: Iterable[str], answers: Answers) -> None:
        found.update({key: {items[dish].label for dish in answers.counts(row)} for row, key in enumerate(keys)})

    new, place = [r for r in rows if digests[r] not in evaluator.learned], {d: r for r, d in enumerate(dataset.digests)}
    if len(new) < len(rows) and evaluator.cross_validated("val") and (held := evaluator.graded("val")):
        note((dataset.digests[row] for row in held[0]), held[1].answers)
    if own := [place[digests[row]] for row in new if digests[row] in place]:
        note((dataset.digests[row] for row in own), evaluator.head.grade(evaluator.examples(own)).answers)
    if others := [row for row in new if digests[row] not in place and os.path.isfile(manifest.images[row])]:
        answered = answer(evaluator, manifest.keep(others))
        note(answered.dataset.digests, answered.graded.answers)
    return found


def in_words(against: Report, other: str) -> str:
    if not against["photos"]:
        return f"It cannot tell whether this is better than {other}: no photo can be put fairly to both."
    photos = "with held-out answers" if against["held_out"] else "that neither learned from"
    (low, high), gain, theirs = against["interval"], against["difference"], against[key := headline(against)]
    lines = [
        f"Against {other}, on {against['photos']} photos {photos}: {FIGURES[key].title} "
        f"{theirs + gain:.1f} against {theirs:.1f}, "
        f"a difference of {gain:+.1f} (95% interval {low:+.1f} to {high:+.1f})."
    ]
    for key, sign in (("gained", "+"), ("lost", "-")):
        if against[key]:
            lines.append(f"Photos {key}: {', '.join(f'{name} {sign}{count}' for name, count in against[key].items())}.")
    return "\n".join(lines)
