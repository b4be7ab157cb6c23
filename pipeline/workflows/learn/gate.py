"""Whether a new model may replace the live one. `judge` is a pure function, and what it cannot judge it refuses."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipeline.scoring.metrics import Difference, difference
from pipeline.utils.errors import some
from pipeline.workflows.learn.state import PhotoCounts

MARGIN = 2.0
"""The points of top-1, or of bills right, that a model may lose. More is refused if the whole interval is a loss."""
DOUBT_MARGIN = 5.0
"""The same for the share of our own photos that look unfamiliar to it."""
FEW = 5
"""Fewer lost photos, lost answers or odd marks than this are ordinary."""
MANY_CORRECTIONS = 30
ENOUGH_TO_NAME = 3
"""A new dish is taken for an old one only on at least this many sure answers."""


class HeldOutAnswer(NamedTuple):
    """What a model says of a photo that it has not learned from."""

    shown: Counter[str]
    answered: Counter[str]
    """The likeliest dish first."""
    unfamiliar: bool = False

    @property
    def right(self) -> tuple[int, int]:
        """One photo's share of the accuracy. A tray is right if its whole bill is."""
        return self.answered == self.shown, 1


@dataclass(frozen=True)
class Standing:
    """All that the gate knows of a model. A dish has the same name in both models that it compares."""

    dishes: Mapping[str, PhotoCounts]
    """Those on its menu."""
    answers: Mapping[str, HeldOutAnswer]
    """By the photo's digest. Empty if it has too few photos to hold any out."""
    removed: frozenset[str] = frozenset()
    """The dishes that somebody took off its menu."""
    fit: str = ""
    """Equal for two models that differ only in their menus' changes."""
    not_ours: Mapping[str, bool] = field(default_factory=dict)
    """For each photo that was marked as not ours, whether it looks like one of the menu's dishes."""


@dataclass(frozen=True)
class Verdict:
    reasons: list[str]
    """Why the live model must stay. If there are none, the new one may replace it."""
    before: float | None = None
    after: float | None = None
    interval: tuple[float, float] | None = None
    """Of `after` less `before`."""
    photos: int = 0
    """How many those figures are from."""


def judge(live: Standing | None, new: Standing) -> Verdict:
    """Both answer the earlier photos, which keep their earlier labels: the new labels may be wrong."""
    checks = (_missing_dishes, _missing_photos, _wrong_marks, _wrong_lists)
    reasons = [reason for check in checks for reason in check(live, new)] if live else []
    pairs = _on_both_menus(live, new) if live else []
    if live and (reason := _cannot_judge(live, new, len(pairs))):
        reasons.append(reason)
    if not pairs:
        shares = [answer.right for answer in new.answers.values()]
        alone = difference(shares, shares).after if shares and not reasons else None
        return Verdict(reasons, after=alone, photos=len(shares))
    right = difference(*([answer.right for answer in side] for side in zip(*pairs)))
    reasons += [*_less_right(pairs, right), *_more_doubt(pairs)]
    return Verdict(reasons, right.before, right.after, (right.low, right.high), len(pairs))


def judge_against_best(best: Standing, new: Standing) -> Verdict:
    """A loss that creeps in shows only beside an older model. Photos that go to a dish added since are left out."""
    pairs = [(old, answer) for old, answer in _on_both_menus(best, new) if answer.answered.keys() <= best.dishes.keys()]
    if not pairs:
        return Verdict([])
    right = difference(*([answer.right for answer in side] for side in zip(*pairs)))
    reason = (
        f"The new model is clearly worse than the best recent one: it scores {right.after:.1f} on the photos where "
        f"that one scored {right.before:.1f}. Wrong corrections may have added up. "
        "`pipeline review` lists doubtful labels."
    )
    return Verdict([reason] if _is_clear_loss(right) else [], right.before, right.after, photos=len(pairs))


def by_likeliest_dish(new: Standing, live: Standing) -> Standing:
    """A first model of trays, asked what the live one was asked: which one dish each earlier photo shows.

    Such a label says nothing of how many portions there are, or of a neighbour's sliver at the photo's edge.
    """
    earlier = {
        digest: answer._replace(answered=Counter(list(answer.answered)[:1]))
        for digest, answer in new.answers.items()
        if digest in live.answers
    }
    return replace(new, answers={**new.answers, **earlier})


def old_dish_renamed(name: str, answers: Sequence[Collection[str]], photos: int) -> Iterator[str]:
    """`answers` are the old dishes that the live model surely sees in place of a new one, on some of its `photos`."""
    for old, count in Counter(dish for answer in answers for dish in answer).most_common(1):
        if count >= ENOUGH_TO_NAME and 2 * count > photos:
            yield (
                f"The new dish {name!r} seems to be {old!r}: the live model surely calls {count} of {photos} of its "
                "photos so. Move them to that dish. If it is another dish, put it on the menu with `pipeline menu add`."
            )


def _is_clear_loss(right: Difference) -> bool:
    return right.gain < -MARGIN and right.high < 0


def _missing_dishes(live: Standing, new: Standing) -> Iterator[str]:
    """A dish that rests on a few corrections may go with them."""
    gone = [
        dish
        for dish, had in live.dishes.items()
        if dish not in new.removed
        and (had.filed or had.corrections >= FEW)
        and not sum(new.dishes.get(dish, PhotoCounts(0)))
    ]
    if gone:
        yield (
            f"The photos of {len(gone)} dishes are gone: {some(gone, 10)}. "
            "Put them back, or take those dishes off with `pipeline menu remove`."
        )


def _missing_photos(live: Standing, new: Standing) -> Iterator[str]:
    kept = {dish: (had, new.dishes[dish]) for dish, had in live.dishes.items() if sum(new.dishes.get(dish, ()))}
    fewer = [
        f"{dish} ({has.filed} of {had.filed} are left)"
        for dish, (had, has) in kept.items()
        if 2 * has.filed < had.filed and (had.filed - has.filed >= FEW or has.filed < 2) and sum(has) < sum(had)
    ]
    if fewer:
        yield f"{len(fewer)} dishes have lost more than half of their photos: {some(fewer)}."
    corrections = sum(had.corrections for had, _ in kept.values())
    lost = min(
        corrections - sum(has.corrections for _, has in kept.values()),
        sum(sum(had) - sum(has) for had, has in kept.values()),  # Corrections may be moved in among the other photos.
    )
    if lost >= MANY_CORRECTIONS and 2 * lost > corrections:
        yield f"{lost} of the {corrections} corrections that the live model learned from are gone."


def _wrong_marks(live: Standing, new: Standing) -> Iterator[str]:
    """Now and then a stranger looks like ours, and teaching that is the point. Many at once are our own food."""
    marked = [familiar for digest, familiar in new.not_ours.items() if digest not in live.not_ours]
    if sum(marked) >= FEW and 2 * sum(marked) > len(marked):
        yield (
            f'{sum(marked)} of the {len(marked)} photos that were newly marked "Not ours" look like your own dishes, '
            "which would then be turned away. Take the wrong marks back."
        )


def _wrong_lists(live: Standing, new: Standing) -> Iterator[str]:
    """A model that needs correcting still finds some of a tray's dishes. If it finds only others, the list is wrong."""
    added = [answer for digest, answer in new.answers.items() if digest not in live.answers]
    trays = [answer for answer in added if len(answer.answered) > 1 and answer.shown.keys() <= live.dishes.keys()]
    contradicted = sum(not answer.answered & answer.shown for answer in trays)
    if contradicted > 1 and 2 * contradicted >= len(trays):
        yield (
            f"On {contradicted} of the {len(trays)} new trays, the model sees several dishes and none of those that "
            "are listed. Check the latest corrections."
        )


def _on_both_menus(live: Standing, new: Standing) -> list[tuple[HeldOutAnswer, HeldOutAnswer]]:
    """Both answers for each photo that has two. A dish that has left the menu counts for neither model."""
    pairs, left = [], live.dishes.keys() - new.dishes.keys()
    for digest, old in live.answers.items():
        shown = _without(old.shown, left)
        if (answer := new.answers.get(digest)) and (shown or not old.shown):
            answered = _without(old.answered, left) if len(old.shown) > 1 else old.answered
            pairs.append((HeldOutAnswer(shown, answered, old.unfamiliar), answer._replace(shown=shown)))
    return pairs


def _without(counts: Counter[str], dishes: set[str]) -> Counter[str]:
    return Counter({dish: count for dish, count in counts.items() if dish not in dishes})


def _cannot_judge(live: Standing, new: Standing, compared: int) -> str | None:
    if new.fit and new.fit == live.fit:
        return None
    if not new.answers:
        return "The new model cannot be checked, because most dishes have fewer than two photos."
    earlier = sum(not (answer.shown and answer.shown.keys() <= new.removed) for answer in live.answers.values())
    if 2 * compared < earlier:
        return (
            f"The new model cannot be compared with the live one: only {compared} of the {earlier} photos "
            "that the live one was checked on are still there."
        )
    return None


def _less_right(pairs: list[tuple[HeldOutAnswer, HeldOutAnswer]], right: Difference) -> Iterator[str]:
    before, after = (Counter(dish for each in side for dish in each.answered & each.shown) for side in zip(*pairs))
    lost = before - after
    if _is_clear_loss(right):
        dishes = f", above all on {some((dish for dish, _ in lost.most_common()), 3)}" if lost else ""
        yield (
            f"The new model is clearly worse on the earlier photos{dishes}: it scores {right.after:.1f} where the live "
            f"one scores {right.before:.1f}. Check the latest photos and corrections. "
            "`pipeline review` lists doubtful labels."
        )
    elif forgotten := [dish for dish, count in lost.most_common() if count >= FEW and 2 * count > before[dish]]:
        yield (
            f"The new model misses most of the photos of {some(forgotten)} that the live one gets right. "
            "Check the latest photos and corrections, and whether a new dish is an old one under another name."
        )


def _more_doubt(pairs: list[tuple[HeldOutAnswer, HeldOutAnswer]]) -> Iterator[str]:
    doubted = difference(*([(answer.unfamiliar, 1) for answer in side] for side in zip(*pairs)))
    if doubted.gain > DOUBT_MARGIN and doubted.low > 0:
        yield (
            f"The new model would doubt or turn away {doubted.after:.0f}% of your own photos, where the live one does "
            f'{doubted.before:.0f}%. Check what was marked "Not ours" lately.'
        )
