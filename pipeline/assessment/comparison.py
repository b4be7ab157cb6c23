"""Is one run better than another? Both answer the same photos, and neither may have learned from them."""

import os
from collections import Counter

import numpy as np

from pipeline.assessment.collection import answer, on_menu
from pipeline.assessment.evaluator import Evaluator, Report
from pipeline.data.manifest import Label, Manifest
from pipeline.evaluation.metrics import RESAMPLES

SHOWN = 5


def compare(ours: Evaluator, theirs: Evaluator, manifest: Manifest, digests: list[str], split: str = "test") -> Report:
    """Top-1 of `theirs`, and that of `ours` less it, on the photos of a manifest whose dishes are on both menus.

    If every one of them was learned from, each run's held-out answers stand in. Without those, `photos` is 0.
    """
    menus = [on_menu(each, manifest) for each in (ours, theirs)]
    rows = [row for row, label in enumerate(manifest.labels) if all(label in menu for menu in menus)]
    chose = {e.run.entries[0].digests[row] for e in (ours, theirs) for row in e.manifest.rows("val") if split != "val"}
    used = ours.learned | theirs.learned | chose
    fresh = [row for row in rows if digests[row] not in used]
    answers = [_answers(each, manifest, digests, fresh or rows) for each in (ours, theirs)]
    rows = list({digests[row]: row for row in fresh or rows if all(digests[row] in own for own in answers)}.values())
    if not rows:
        return {"photos": 0, "top1": None, "difference": None, "interval": None}
    mine, other = (
        np.array([own[digests[r]] == menu[manifest.labels[r]] for r in rows], int) for own, menu in zip(answers, menus)
    )
    gains, by_dish = mine - other, Counter[str]()
    for row, gain in zip(rows, gains.tolist()):
        by_dish[ours.menu.last_name(menus[0][manifest.labels[row]])] += gain
    draws = np.random.default_rng(0).multinomial(len(rows), np.bincount(gains + 1, minlength=3) / len(rows), RESAMPLES)
    return {
        "photos": len(rows),
        "top1": 100 * float(other.mean()),
        "difference": 100 * float(gains.mean()),
        "interval": np.percentile(100 * (draws[:, 2] - draws[:, 0]) / len(rows), [2.5, 97.5]).tolist(),
        "held_out": not fresh,
        "gained": dict((+by_dish).most_common(SHOWN)),
        "lost": dict((-by_dish).most_common(SHOWN)),
    }


def compare_on(ours: Evaluator, theirs: Evaluator, owner: Evaluator, split: str) -> Report:
    """On a split of one run's dataset, or on its training photos if it has no such split."""
    rows, digests = owner.manifest.rows(split) or owner.manifest.rows("train"), owner.run.entries[0].digests
    return compare(ours, theirs, owner.manifest.keep(rows), [digests[row] for row in rows], split)


def _answers(evaluator: Evaluator, manifest: Manifest, digests: list[str], rows: list[int]) -> dict[str, Label]:
    """By digest: a held-out answer for a photo that was learned from, if there is one, and otherwise `predict`'s."""
    found, items, entry = dict[str, Label](), evaluator.classifier.items, evaluator.run.entries[0]
    if (
        any(digests[row] in evaluator.learned for row in rows)
        and evaluator.cross_validated("val")
        and (held := evaluator.graded("val"))
    ):
        found |= {
            entry.digests[row]: items[choice].label for row, choice in zip(held[0], held[1].answers.choices[:, 0])
        }
    place, new = (
        {digest: row for row, digest in enumerate(entry.digests)},
        [r for r in rows if digests[r] not in evaluator.learned],
    )
    if own := [place[digests[row]] for row in new if digests[row] in place]:
        choices = evaluator.classifier.grade(evaluator.source(np.array(own)), [None] * len(own)).answers.choices[:, 0]
        found |= {entry.digests[row]: items[choice].label for row, choice in zip(own, choices)}
    if others := [row for row in new if digests[row] not in place and os.path.isfile(manifest.images[row])]:
        answered = answer(evaluator, manifest.keep(others))
        found |= {
            d: items[choice].label for d, choice in zip(answered.entry.digests, answered.graded.answers.choices[:, 0])
        }
    return found


def in_words(against: Report, other: str) -> str:
    if not against["photos"]:
        return f"It cannot tell whether this is better than {other}: no photo can be put fairly to both."
    photos = "with held-out answers" if against["held_out"] else "that neither learned from"
    (low, high), difference, top1 = against["interval"], against["difference"], against["top1"]
    lines = [
        f"Against {other}, on {against['photos']} photos {photos}: top-1 {top1 + difference:.1f} against {top1:.1f}, "
        f"a difference of {difference:+.1f} (95% interval {low:+.1f} to {high:+.1f})."
    ]
    for key, sign in (("gained", "+"), ("lost", "-")):
        if against[key]:
            lines.append(f"Photos {key}: {', '.join(f'{name} {sign}{count}' for name, count in against[key].items())}.")
    return "\n".join(lines)
