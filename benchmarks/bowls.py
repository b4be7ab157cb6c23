"""Compose trays of round bowls from recipes90's photos, with boxes. No photo is in two of the folders.

`train` is to learn from, `val` to choose on and `test` to report on. Each tray of `val-strange` and `test-strange` has
one portion of a dish that is not on the menu. `val-added` and `test-added` show a further dish, and `added` holds five
photos of that dish alone.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

SIZE, MARGIN = (800, 600), 25
DISHES, LEAST_PHOTOS, EXAMPLES = 12, 40, 5
TRAYS = {"train": 160, "val": 100, "test": 150}
OTHER_TRAYS = 40
PORTIONS = {1: 0.1, 2: 0.25, 3: 0.3, 4: 0.25, 5: 0.1}
TWICE = 0.25
"""The share of trays on which two portions of one dish stand side by side."""


def bare_tray(random: np.random.Generator) -> Image.Image:
    """Steel or plastic, unevenly lit, with some cutlery."""
    tray = Image.new("RGB", SIZE, tuple(random.integers(40, 130, 3).tolist()))
    colour = np.full(3, random.integers(140, 200)) if random.random() < 0.5 else random.integers(50, 200, 3)
    pen = ImageDraw.Draw(tray)
    pen.rounded_rectangle((12, 12, SIZE[0] - 12, SIZE[1] - 12), 40, tuple(colour.tolist()), (90, 90, 90), 5)
    for _ in range(random.integers(3)):
        x, y = random.integers(40, 740), random.integers(40, 330)
        pen.rounded_rectangle((x, y + 50, x + 12, y + 230), 6, (215, 215, 220))
        pen.ellipse((x - 14, y, x + 26, y + 62), (215, 215, 220))
    light = np.linspace(random.uniform(0.75, 1), random.uniform(0.9, 1.15), SIZE[0])[:, None]
    noisy = np.asarray(tray) * light + random.normal(0, 3, (SIZE[1], SIZE[0], 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def places(count: int, touching: bool, random: np.random.Generator) -> list[tuple[np.ndarray, int]]:
    """The centres and radii of bowls that do not overlap. The first two may be made to touch."""
    while True:
        bowls: list[tuple[np.ndarray, int]] = []
        for number in range(count):
            radius = int(random.integers(85, 150 - 7 * count))
            centre = random.uniform(MARGIN + radius, np.subtract(SIZE, MARGIN + radius))
            if touching and number == 1:
                towards = centre - bowls[0][0]
                centre = bowls[0][0] + towards / np.hypot(*towards) * (radius + bowls[0][1] + 2)
            inside = (centre > radius).all() and (centre + radius < SIZE).all()
            if inside and all(np.hypot(*(centre - other)) >= radius + reach for other, reach in bowls):
                bowls.append((centre, radius))
        if len(bowls) == count:
            return bowls


def serve(tray: Image.Image, photo: Path, centre: np.ndarray, radius: int, random: np.random.Generator) -> list[int]:
    """Put the middle of a photo into a bowl. Returns the bowl's box."""
    box, rim = [*(centre - radius).astype(int), *(centre + radius).astype(int)], radius // 10
    shadow = Image.new("L", SIZE)
    ImageDraw.Draw(shadow).ellipse([side + 6 for side in box], 110)
    tray.paste((0, 0, 0), mask=shadow.filter(ImageFilter.BoxBlur(6)))
    ImageDraw.Draw(tray).ellipse(box, tuple(random.integers(215, 250, 3).tolist()))
    side = 2 * (radius - rim)
    food = ImageOps.fit(Image.open(photo).convert("RGB"), (side, side), bleed=random.uniform(0, 0.08))
    food = (ImageOps.mirror(food) if random.random() < 0.5 else food).rotate(
        random.uniform(-25, 25), Image.Resampling.BICUBIC
    )
    ImageDraw.Draw(disc := Image.new("L", food.size)).ellipse((0, 0, side - 1, side - 1), 255)
    tray.paste(food, (box[0] + rim, box[1] + rim), disc)
    return box


def compose(out: Path, photos: dict[str, list[Path]], orders: list[list[str]], random: np.random.Generator) -> None:
    """A tray for each order, in YOLO's form."""
    names = sorted(photos)
    for folder in ("images", "labels"):
        (out / folder).mkdir(parents=True)
    (out / "classes.txt").write_text("\n".join(names))
    for number, order in enumerate(orders):
        tray, lines = bare_tray(random), []
        for dish, (centre, radius) in zip(order, places(len(order), order[:1] == order[1:2], random)):
            left, top, right, bottom = np.divide(
                serve(tray, random.choice(photos[dish]), centre, radius, random), SIZE * 2
            )
            lines.append(f"{names.index(dish)} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}")
        tray.save(out / "images" / f"{number}.jpg", quality=90)
        (out / "labels" / f"{number}.txt").write_text("\n".join(lines))


def order(menu: list[str], random: np.random.Generator) -> list[str]:
    dishes = random.choice(menu, random.choice(list(PORTIONS), p=list(PORTIONS.values())), replace=False).tolist()
    return [dishes[0], *dishes[:-1]] if len(dishes) > 1 and random.random() < TWICE else dishes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="recipes90.csv")
    parser.add_argument("out", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="so many dishes, for another menu. The split stays")
    options, random, every = parser.parse_args(), np.random.default_rng(0), defaultdict(list)
    with options.table.open() as file:
        for row in csv.DictReader(file):
            every[row["name"]].append(options.table.parent / row["image"])
    common = random.permutation([name for name in sorted(every) if len(every[name]) >= LEAST_PHOTOS])
    added, *menu = np.roll(common, -options.skip).tolist()
    menu, strange = menu[:DISHES], menu[DISHES:]
    parts = {name: np.split(random.permutation(own), [len(own) // 2, len(own) * 3 // 4]) for name, own in every.items()}
    for place, (split, count) in enumerate(TRAYS.items()):
        photos = {name: parts[name][place].tolist() for name in menu}
        compose(options.out / split, photos, [order(menu, random) for _ in range(count)], random)
        for kind, others in {"strange": strange, "added": [added]}.items() if place else ():
            orders = [[*order(menu, random)[:-1], str(random.choice(others))] for _ in range(OTHER_TRAYS)]
            more = {name: parts[name][place].tolist() for name in others}
            compose(options.out / f"{split}-{kind}", photos | more, orders, random)
    (folder := options.out / "added" / added).mkdir(parents=True)
    for number, photo in enumerate(parts[added][0][:EXAMPLES]):
        serve(tray := bare_tray(random), photo, *places(1, False, random)[0], random)
        tray.save(folder / f"{number}.jpg", quality=90)


if __name__ == "__main__":
    main()
