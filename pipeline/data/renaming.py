"""Tell a dish whose folder was renamed from one that is gone: its photos are still together."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from pipeline.data.manifest import Label, Manifest

Shown = Mapping[str, Collection[Label]]
"""The dishes of each photo, by its digest."""


def shown_by_photo(manifest: Manifest, digests: Sequence[str], corrections: bool = True) -> Shown:
    corrected = manifest.corrected or [False] * len(manifest)
    return {digest: manifest.shown(row) for row, digest in enumerate(digests) if corrections or not corrected[row]}


def renamed_labels(before: Shown, now: Shown) -> dict[Label, Label]:
    """The new label of each dish that has one.

    The two labels must share most of their photos, among those of both days. The new one must be free: two folders
    that swapped their names, or one that was emptied into another, are more likely a mistake.
    """
    common = before.keys() & now.keys()
    old, new = (Counter(label for digest in common for label in side[digest]) for side in (before, now))
    both = Counter((one, other) for digest in common for one in before[digest] for other in now[digest])
    overlap = {(one, other): count / (old[one] + new[other] - count) for (one, other), count in both.items()}
    best = {one: other for one, other in sorted(overlap, key=overlap.__getitem__) if overlap[one, other] > 0.5}
    best |= {one: other for one, other in both if one == other and overlap[one, other] > 0.5}
    taken, renamed = {label for labels in before.values() for label in labels}, dict[Label, Label]()
    while free := next((one for one, other in best.items() if one not in renamed and other not in taken), None):
        renamed[free] = best[free]
        taken = taken - {free} | {best[free]}
    return renamed
