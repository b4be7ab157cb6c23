"""What a model folder's history says, in plain words. Its figures are the gate's own."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pipeline.scoring.metrics import FIGURES
from pipeline.workflows.learn.folder import open_record
from pipeline.workflows.learn.state import Attempt, Nights, Served

DONE = {
    "replaced": "put the model {} live",
    "forced": "was forced to put the model {} live",
    "refused": "refused its new model, {}",
    "stopped": "stopped with an error",
}


@dataclass(frozen=True)
class Summary:
    live: str
    comparison: str
    last_learn: str
    reasons: list[str]
    """Of the last `learn`."""
    waiting: int
    """How many changes to the menu are not served yet."""
    is_good: bool
    history: list[Attempt]
    """The latest first."""


def when(time: float | str) -> str:
    moment = datetime.fromisoformat(time) if isinstance(time, str) else datetime.fromtimestamp(time)
    return moment.strftime("%Y-%m-%d %H:%M")


def verdict_of(folder: Path) -> Summary | None:
    """None for a folder of an earlier release, which keeps no history until `learn` has run again."""
    nights = Nights(record := open_record(folder))
    if not (live := (state := nights.state).live):
        return None
    history = nights.history[::-1]
    changes = [each for each in history if each.verdict in ("replaced", "forced", "rolled back")]
    # A refusal or an error says nothing once a later `learn` has ended well.
    unsettled = history[: len(history) - state.attempts_settled]
    last = next((each for each in history if each.verdict in DONE and (each in unsettled or each in changes)), None)
    is_live = bool(last and last.run == live.identity and _rollbacks(changes) % 2 == 0)
    waiting = sum(not (change.undone or key in live.changes) for key, change in record.changes.all().items())
    is_worse = bool(last and last.interval and last.interval[1] < 0)
    is_good = bool(last and last.verdict == "replaced" and is_live and not is_worse)
    reasons = last.reasons if last and (is_live or last not in changes) else []
    return Summary(
        _live(live, changes), _comparison(changes), _last_learn(last, is_live), reasons, waiting, is_good, history
    )


def _rollbacks(changes: list[Attempt]) -> int:
    """How many there have been since a model last went live."""
    return next((place for place, each in enumerate(changes) if each.verdict != "rolled back"), len(changes))


def _live(live: Served, changes: list[Attempt]) -> str:
    since = f" since {when(changes[0].time)}" if changes else ""
    how = ", when a rollback brought it back" if changes and changes[0].verdict == "rolled back" else ""
    return f"The model {live.identity[:6]} has been live{since}{how}."


def _comparison(changes: list[Attempt]) -> str:
    """A rollback makes the two models change places, and so turns the last comparison round."""
    if (rollbacks := _rollbacks(changes)) == len(changes):
        return "Nothing is known of how it compares with the model before."
    attempt, other = changes[rollbacks], "the one that was rolled back" if rollbacks % 2 else "the one before"
    if attempt.before is None or attempt.after is None or not attempt.interval:
        first = rollbacks == len(changes) - 1 and not attempt.reasons
        return "It is the first model here." if first and not rollbacks else f"It could not be compared with {other}."
    (low, high), own, theirs = attempt.interval, attempt.after, attempt.before
    if rollbacks % 2:
        (low, high), own, theirs = (-high, -low), theirs, own
    how = "better than" if low > 0 else "worse than" if high < 0 else "not clearly better or worse than"
    return f"It is {how} {other}: {_figures(attempt, own, theirs)} (95% interval {low + 0:+.1f} to {high + 0:+.1f})."


def _figures(attempt: Attempt, own: float, other: float) -> str:
    title = FIGURES[attempt.figure].title
    photos = f"the {attempt.compared:,} photos that both were checked on"
    return f"{title} {own:.1f}% against {other:.1f}% on {photos}, {own - other:+.1f} points"


def _last_learn(attempt: Attempt | None, is_live: bool) -> str:
    if not attempt:
        return "No attempt to learn has been recorded yet."
    done = DONE[attempt.verdict].format(attempt.run[:6])
    said = f"The last attempt to learn something new, on {when(attempt.time)}, {done}."
    if attempt.verdict in ("replaced", "forced") and not is_live:
        return f"{said} That model has since been rolled back."
    if attempt.verdict == "refused" and attempt.before is not None and attempt.after is not None:
        said += f" The refused one had {_figures(attempt, attempt.after, attempt.before)}."
    if attempt.new_dishes and attempt.verdict != "refused":
        said += f" New dishes: {', '.join(attempt.new_dishes)}."
    return said + (f" Held back as mistyped: {', '.join(attempt.held_back)}." if attempt.held_back else "")
