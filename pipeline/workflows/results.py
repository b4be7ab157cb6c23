"""What the functions of `pipeline.api` return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Match:
    image: str
    score: float
    """A run's log-odds for the pair, or the frozen backbone's cosine to the text."""
    attribute: str
    """The photo's label in its dataset."""
    object: str


@dataclass(frozen=True)
class Doubt:
    image: str
    label: str
    suggested: str


@dataclass(frozen=True)
class Review:
    duplicates: list[list[str]]
    """Groups of photos that look the same. Those that span splits come first."""
    doubtful: list[Doubt]
    """The most doubtful first."""
    splits: dict[str, str]
    """The split of each photo in `duplicates`."""
    labels_checked: bool = True
    """The labels of trays are not, nor those of a dataset with too few photos."""


@dataclass(frozen=True)
class Export:
    folder: str
    bytes: int
    photos: int
    """How many real photos it was checked on."""
    agreement: float
    """The percentage of those for which its first answer is the run's."""
    shift: float
    """How much of the probability differs from the run's on average, in percent."""


@dataclass(frozen=True)
class Learned:
    run: str
    encoded: int
    """Photos that were new to the cache."""
    replaced: bool
    """Whether the folder now holds another model."""
    before: float | None
    """Top-1 of the model that was live, and of the new one, on the same photos. For trays it is bills right."""
    after: float | None
    refusal: str | None = None
    """Why the model that was live was kept, though there is a new one."""
    new_dishes: list[str] = field(default_factory=list)
    held_back: dict[str, str] = field(default_factory=dict)
    """Each name of a correction that seems mistyped, and the name that it is like."""
    figure: str = "top1"
    """What `before` and `after` are: "top1" or "bill"."""
    bills: dict[str, Any] | None = None
    """For a new model of trays, what `evaluate(detailed=True)` gives on held-out trays."""
    trays_needed: int = 0
    """If too few trays are known for any to go without a cashier: how many more it takes at least."""
    surest: tuple[int, int] = (0, 0)
    """If none may go without a cashier: how many of the surest held-out bills were right, and of how many."""
