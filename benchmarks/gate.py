"""`learn`'s gate on simulated days, with the real command's function and the service's store of corrections.

`--part days` counts false refusals over days of good corrections, `mistakes` gives wrong taps on "Not ours", `creep`
gives wrong corrections every night, and `new_dishes` adds dishes that are new or are not. Those draw menus as `menu.py`
does. `trays` needs a cached table of plates, and gives good and wrong lists.
"""

import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import support
from menu import KNOWN, OLD, Photos, menu_parser

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.readers.sheet import as_csv
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.serving.corrections import CorrectionStore

DAYS, PHOTOS_A_DAY, WRONG_TAPS, TRAYS, TRAYS_A_DAY, BAD_NIGHTS = 15, 12, 8, 60, 3, 30


class Canteen:
    """Learns from some rows of the cached dataset, so nothing is encoded."""

    def __init__(self, photos: Photos, rows: np.ndarray, folder: Path) -> None:
        self.photos, self.folder, self.manifest = photos, folder, photos.manifest
        (folder / "corrections").mkdir(parents=True)
        self.store = CorrectionStore(folder / "corrections", 10**10)
        self.table("photos.csv", rows)
        self.learn()

    def dishes(self, row: int) -> list[str]:
        return list(map(self.manifest.spelling, self.manifest.shown(row)))

    def table(self, name: str, rows: np.ndarray) -> Path:
        header = ("image", "labels" if self.manifest.portions else "label", "split")
        lines = [(self.manifest.images[row], "|".join(self.dishes(row)), "train") for row in rows]
        (self.folder / name).write_text(as_csv([header, *lines]))
        return self.folder / name

    def correct(self, row: int, dishes: list[str]) -> int:
        return self.store.store(Path(self.manifest.images[row]).read_bytes(), "JPEG", dishes).id

    def learn(self, model: str = "model") -> api.Learned:
        sources = [self.folder / "photos.csv", self.folder / "corrections"]
        stores = {"cache": self.photos.cache.root, "runs": self.folder / "runs"}
        return api.learn(sources, self.folder / model, backbone=self.photos.config.backbone, **stores)

    def trial(self, corrections: dict[int, list[str]]) -> api.Learned:
        """Learn from some corrections in a copy of the model folder, and take them back."""
        shutil.rmtree(self.folder / "trial", ignore_errors=True)
        shutil.copytree(self.folder / "model", self.folder / "trial")
        stored, result = [self.correct(*each) for each in corrections.items()], self.learn("trial")
        for number in stored:
            self.store.take_back(number)
        return result

    def answers(self, run: Path | str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each photo is named right, and whether it is doubted."""
        head = make_head(Model.load(opened := Run.open(run)), Menu(opened))
        found = self.photos.answers(head, rows)
        right = [[head.items[dish].name] == self.dishes(row) for dish, row in zip(found.choices[:, 0], rows)]
        return np.array(right), found.unsure | found.off_menu


def menu_of(photos: Photos, seed: int, folder: Path, size: int = OLD) -> tuple[Canteen, np.ndarray, np.ndarray]:
    """A canteen with 8 or 20 photos a dish, its other photos, and photos of strangers, both shuffled."""
    (dishes, _, others), count, generator = photos.draw(seed), (8, KNOWN)[seed % 2], np.random.default_rng(seed)
    dishes, folder = dishes[:size], folder / str(size)
    known, later = (
        np.concatenate([photos.rows[d][part] for d in dishes]) for part in (slice(count), slice(count, None))
    )
    strangers = np.concatenate([photos.rows[dish] for dish in others])
    return Canteen(photos, known, folder / str(seed)), generator.permutation(later), generator.permutation(strangers)


def days(photos: Photos, seeds: range, folder: Path) -> dict:
    """Each day the cashier corrects what is wrong or doubted among some new photos, and marks one stranger."""
    counts, refusals = Counter[str](), []
    for seed in seeds:
        canteen, later, strangers = menu_of(photos, seed, folder)
        for day, rows in enumerate(np.array_split(later[: DAYS * PHOTOS_A_DAY], DAYS)):
            right, doubted = canteen.answers(canteen.folder / "model", rows)
            for row in rows[~right | doubted]:
                canteen.correct(row, canteen.dishes(row))
            canteen.correct(strangers[day], ["off-menu"])
            refusals += filter(None, [canteen.learn().refusal])
            counts += {"days": 1, "corrections": 1 + int((~right | doubted).sum())}
    return {**counts, "refused": len(refusals), "reasons": refusals}


def mistakes(photos: Photos, seeds: range, folder: Path) -> dict:
    result = {}
    for size, seed in product((3, 6, OLD), seeds):
        canteen, later, _ = menu_of(photos, seed, folder, size)
        found, asked = canteen.trial({row: ["off-menu"] for row in later[:WRONG_TAPS]}), later[WRONG_TAPS:]
        before, after = (100 * canteen.answers(run, asked)[1].mean() for run in (canteen.folder / "model", found.run))
        verdict = "refused" if found.refusal else "passed"
        result[f"{size} dishes, draw {seed}"] = f"{verdict}; new photos doubted: {before:.0f}%, then {after:.0f}%"
    return result


def trays(photos: Photos, seeds: range, folder: Path) -> dict:
    """The bills of the test plates say what each verdict was worth."""
    manifest, result = photos.manifest, {}
    several = [row for row in manifest.rows("train") if len(manifest.shown(row)) > 1]
    for seed in seeds:
        rows = (generator := np.random.default_rng(seed)).permutation(several)
        canteen, later = Canteen(photos, rows[:TRAYS], folder / str(seed)), rows[TRAYS:]
        test, menu = canteen.table("test.csv", manifest.rows("test")), list(manifest.photos_by_name())
        live = api.evaluate(canteen.folder / "model", on=test, cache=photos.cache.root)["bill"]
        for day, own in enumerate(later[: 3 * TRAYS_A_DAY].reshape(3, -1)):
            lacking = {row: [dish for dish in menu if dish not in canteen.dishes(row)] for row in own}
            lists = {
                "good": {row: canteen.dishes(row) for row in own},
                "other dishes": {row: generator.permutation(lacking[row])[:3].tolist() for row in own},
                "one other dish": {row: lacking[row][:1] for row in own},
            }
            for kind, corrections in lists.items():
                found = canteen.trial(corrections)
                new = api.evaluate(found.run, on=test, cache=photos.cache.root)["bill"]
                result[f"draw {seed}, day {day}, {kind}"] = (
                    f"{'refused' if found.refusal else 'passed'}; held out {found.before:.1f} to {found.after:.1f}, "
                    f"and the test plates {live:.1f} to {new:.1f}"
                )
    return result


def creep(photos: Photos, seeds: range, folder: Path) -> dict:
    """Each night brings three wrong corrections, and nobody takes one back."""
    result = {}
    for seed in seeds:
        canteen, later, _ = menu_of(photos, seed, folder)
        wrong, asked, menu = later[: 3 * BAD_NIGHTS], later[3 * BAD_NIGHTS :], photos.draw(seed)[0]
        before, passed = canteen.answers(canteen.folder / "model", asked)[0].mean(), 0
        for rows in wrong.reshape(-1, 3):
            for row in rows:
                canteen.correct(row, [menu[menu.index(*canteen.dishes(row)) - 1]])
            passed += not canteen.learn().refusal
        after = canteen.answers(canteen.folder / "model", asked)[0].mean()
        result[f"draw {seed}"] = (
            f"{passed} of {BAD_NIGHTS} nights passed; top-1 {100 * before:.1f}, then {100 * after:.1f}"
        )
    return result


def new_dishes(photos: Photos, seeds: range, folder: Path) -> dict:
    """Five photos of a dish that is new, or of an old one under a new name."""
    counts = Counter[str]()
    for seed in seeds:
        canteen, (old, new, _) = menu_of(photos, seed, folder)[0], photos.draw(seed)
        for kind, dishes in {"new": new, "old": old[: len(new)]}.items():
            for dish in dishes:
                refusal = canteen.trial({row: [f"{dish} (copy)"] for row in photos.rows[dish][-5:]}).refusal
                counts += {f"{kind} dishes": 1, f"{kind} dishes refused": bool(refusal)}
    return dict(counts)


def main() -> None:
    parts = {part.__name__: part for part in (days, mistakes, creep, new_dishes, trays)}
    parser = menu_parser(__doc__)
    parser.add_argument("--part", choices=parts, default="days")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first draw")
    options = parser.parse_args()
    photos, first = Photos(options.cache, read_settings(assignments=options.set)), options.first + 100 * options.tune
    with support.scratch() as folder:
        support.show(parts[options.part](photos, range(first, first + options.draws), folder), options.json)


if __name__ == "__main__":
    main()
