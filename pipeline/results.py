"""What the functions of `pipeline.api` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precomputed:
    images: int
    """Rows of the dataset that are now in the cache."""
    computed: dict[str, int]
    """Photos computed by this call, for each extractor."""
    skipped: list[dict[str, str]]
    """`image` and `reason` for each photo that could not be used."""
    kept_whole: int
    """Photos, among those computed, whose mask left too little to use."""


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
