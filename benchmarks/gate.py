"""`learn`'s gate on simulated days, with the real command's function and the service's store of corrections.

`--part days` counts false refusals over days of good corrections, `mistakes` gives wrong taps on "Not ours", and
`copies` counts the shrunk copies that are found. Those three draw menus as `menu.py` does. `trays` needs a cached
table of plates, and gives good and wrong lists.
"""

import io
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import support
from menu import KNOWN, OLD, Photos, menu_parser
from PIL import Image

from pipeline import api
from pipeline.config import read_settings
from pipeline.data.fingerprints import Copies
from pipeline.data.images import load_image
from pipeline.data.readers.sheet import as_csv
from pipeline.model.heads import make_head
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.scoring.prediction import Answers
from pipeline.serving.corrections import CorrectionStore

DAYS, PHOTOS_A_DAY, WRONG_TAPS, TRAYS, TRAYS_A_DAY = 15, 12, 8, 60, 3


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
        return api.learn(sources, self.folder / model, cache=self.photos.cache.root, runs=self.folder / "runs")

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
        found = Answers.join([head.answers(*batch) for batch in head.stream(self.photos.source(rows))])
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


def copies(photos: Photos, seeds: range, folder: Path) -> dict:
    """The page sends at most 1024 pixels, in a JPEG of quality 92. The other copy is far rougher."""
    originals = dict(zip(photos.dataset.digests, photos.manifest.images))
    chosen, made = np.random.default_rng(0).permutation(list(originals))[:300], {}
    kinds = {"as the page": (1024, 92, Image.Resampling.BILINEAR), "rough": (200, 60, Image.Resampling.BOX)}
    for digest in chosen:
        for kind, (side, quality, resample) in kinds.items():
            (picture := load_image(originals[digest])).thumbnail((side, side), resample)
            picture.save(content := io.BytesIO(), "JPEG", quality=quality)
            (path := folder / f"{kind} {digest}").write_bytes(content.getvalue())
            made[path.name] = str(path)
    found = Copies(originals | made, folder)
    alike = {frozenset((d, other)) for d in originals for other in found.of(d) if other in originals and other != d}
    return {
        **{
            f"copies {kind} that are found, %": 100 * np.mean([d in found.of(f"{kind} {d}") for d in chosen])
            for kind in kinds
        },
        "pairs of the dataset's own photos that are taken for copies": len(alike),
        "some of them, to look at": [sorted(map(originals.get, pair)) for pair in list(alike)[:3]],
    }


def main() -> None:
    parts = {part.__name__: part for part in (days, mistakes, trays, copies)}
    parser = menu_parser(__doc__)
    parser.add_argument("--part", choices=parts, default="days")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first draw")
    options = parser.parse_args()
    photos, first = Photos(options.cache, read_settings(assignments=options.set)), options.first + 100 * options.tune
    with support.scratch() as folder:
        support.show(parts[options.part](photos, range(first, first + options.draws), folder), options.json)


if __name__ == "__main__":
    main()
