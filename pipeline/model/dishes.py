"""A dish has an id that never changes, whatever its folder and the menu call it. This needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from pipeline.data.manifest import Label, Manifest, spelling_key
from pipeline.model.record import KnownDish, Record

Shown = Mapping[str, Collection[Label]]
"""The dishes of each photo, by its digest."""


class Dishes:
    """Those that a record knows, and the labels that one dataset gives them."""

    def __init__(self, record: Record) -> None:
        self.record, self.known = record, record.dishes.all()
        self.ids: dict[Label, str] = {}
        self.labels: dict[str, Label] = {}
        self.names = {dish: known.name for dish, known in self.known.items()}
        """What the menu calls each one, with all its changes."""
        self.former_names = {spelling_key(name): dish for dish, name in self.names.items()}
        for change in record.changes.all().values():
            if change.action in ("add", "rename") and not change.undone:
                self.names[change.dish], self.former_names[spelling_key(change.name)] = change.name, change.dish

    def tie(self, label: Label, dish: str) -> None:
        self.ids[label], self.labels[dish] = dish, label

    def match(self, manifest: Manifest, digests: Sequence[str], labels: Collection[Label]) -> None:
        """Tie some of a dataset's labels to dishes: by their photos, their labels, or else their names."""
        before, by_label = defaultdict(list), {known.label: dish for dish, known in self.known.items()}
        for known in self.known.values():
            for digest in known.photos:
                before[digest].append(known.label)
        renamed = renamed_labels(before, _filed(manifest, digests))
        for old, new in renamed.items():
            self.tie(new, by_label[old])
        by_name = {spelling_key(name): dish for dish, name in self.names.items()}
        for find in (by_label.get, lambda label: by_name.get(spelling_key(manifest.spelling(label)))):
            for label in sorted(set(labels) - self.ids.keys()):
                if (dish := find(label)) and dish not in self.labels:
                    self.tie(label, dish)
        for label in sorted(labels):
            self.id_of(label)

    def id_of(self, label: Label) -> str:
        """A new dish's id is its first label, so that two records give it the same one."""
        if label not in self.ids:
            dish = str(label)
            while dish in self.known or dish in self.labels:
                dish += "+"
            self.tie(label, dish)
        return self.ids[label]

    def label_of(self, dish: str) -> Label:
        """One that the dataset lacks keeps the label that it had, unless another dish has that now."""
        if dish not in self.labels:
            label = self.known[dish].label
            while label in self.ids:
                label = label._replace(dish=f"{label.dish}+")
            self.tie(label, dish)
        return self.labels[dish]

    def enter(self, run: str, manifest: Manifest, digests: Sequence[str]) -> None:
        """Write down which dish each label of a run is. The next dataset is then matched with this one."""
        photos = defaultdict(list)
        for digest, shown in _filed(manifest, digests).items():
            for label in shown:
                photos[label].append(digest)
        trained = {self.ids[label]: label for label in manifest.vocabulary.labels}
        entered = {dish: KnownDish(label=self.label_of(dish), name=each.name) for dish, each in self.known.items()}
        for dish, label in trained.items():
            entered[dish] = KnownDish(label=label, name=manifest.spelling(label), photos=photos[label])
        self.record.dishes.update({dish: known for dish, known in entered.items() if known != self.known.get(dish)})
        self.record.runs.update({run: [(label, dish) for dish, label in trained.items()]})
        self.known = entered


def _filed(manifest: Manifest, digests: Sequence[str]) -> Shown:
    corrections = set(manifest.corrections)
    return {digest: manifest.shown(row) for row, digest in enumerate(digests) if row not in corrections}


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
