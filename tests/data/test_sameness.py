"""The rule for the same photo."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance

from pipeline import api
from pipeline.data import sameness
from pipeline.data.sameness import SIDE, Thumbnails, are_copies
from pipeline.features.crops import find_copies, thumbnails
from pipeline.model.run import Run
from tests import tiny


def plate(seed, look="soup"):
    """Under a fixed camera: the table is always the same, and only the food differs."""
    table = np.random.default_rng(0).integers(60, 200, (6, 8, 3), np.uint8)
    food = np.random.default_rng([seed, *look.encode()]).normal(tiny.COLOURS[tiny.MENU[look][0]], 45, (6, 6, 3))
    picture = Image.fromarray(table).resize((240, 180), Image.Resampling.BICUBIC)
    picture.paste(
        Image.fromarray(food.clip(0, 255).astype(np.uint8)).resize((110, 110), Image.Resampling.BICUBIC), (65, 35)
    )
    return picture


def frame(picture, number):
    random = np.random.default_rng(number)
    left, top = random.integers(2, 7, 2).tolist()
    moved = picture.rotate(random.uniform(-1, 1), Image.Resampling.BILINEAR).crop((left, top, left + 232, top + 172))
    return ImageEnhance.Brightness(moved).enhance(random.uniform(0.95, 1.05))


@pytest.mark.parametrize("as_array", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("pixels", "change", "is_copy"),
    [
        (1, [5.9] * 3, True),
        (1, [6.1] * 3, False),
        (4, [0, 0, 7.9], True),
        (4, [0, 0, 8.1], False),
        (3, [0, 0, 14], True),
    ],
)
def test_a_copy_differs_little_in_any_pixels_brightness_and_any_blocks_colour(as_array, pixels, change, is_copy):
    one = np.full((1, SIDE, SIDE, 3), 100, np.float32)
    (other := one.copy())[0, 4 : 4 + pixels, 8 : 8 + pixels] += change
    assert are_copies(as_array(one), as_array(other)).tolist() == [is_copy]


def test_a_head_makes_the_thumbnail_that_pillow_does_and_finds_the_same_copies():
    pictures = [plate(seed).resize((96, 96)) for seed in range(3)]
    canvases = torch.from_numpy(np.stack(pictures))
    known = thumbnails(canvases[:2])
    assert abs(known[0].numpy() - sameness.thumbnail_of(pictures[0]).ravel().astype(int)).max() <= 1
    nearest, is_copy = find_copies(canvases, known)
    assert (nearest[:2].tolist(), is_copy.tolist()) == ([0, 1], [True, True, False])


@pytest.mark.parametrize("at_once", [7, 256])
def test_frames_of_one_plate_are_a_burst_and_other_plates_at_that_counter_are_not(at_once, monkeypatch):
    monkeypatch.setattr(sameness, "AT_ONCE", at_once)
    files = {f"{number % 10}-{number}": f"{number}.jpg" for number in range(40)}
    for number in range(40):
        frame(plate(number % 10), number).save(f"{number}.jpg")
    found = Thumbnails(files | {"broken": "absent.jpg"}, Path("cache"))
    assert found.bursts([*files, "broken"]) == [
        *(f"{n % 10}-{min(map(str, range(n % 10, 40, 10)))}" for n in range(40)),
        "broken",
    ]
    assert found.copies_of("0-0") == {"0-0"}


def test_bursts_share_a_fold_and_count_once(plain, models):
    for dish in ("soup", "红烧肉"):
        Path("photos", dish).mkdir(parents=True)
        for number in range(24):
            frame(plate(number // 4, dish), number).save(f"photos/{dish}/{number}.png")
    api.learn("photos", "model", backbone=models / "siglip", settings={"best.quick": True, "precision": "float32"})
    dataset = Run.open("model").dataset
    plates = [(Path(image).parent.name, int(Path(image).stem) // 4) for image in dataset.manifest.images]
    assert len(set(zip(plates, dataset.groups))) == len(set(dataset.groups)) == 12
    assert json.loads(Path("model/history.jsonl").read_text())["compared"] == 12


def test_a_photo_from_the_counter_does_not_take_another_ones_answer(canteen):
    recognizer, rest = api.Recognizer.load(canteen.train("best")), [plate(seed) for seed in range(1, 9)]
    recognizer.add("Pho Bò", plate(0))
    copy, *others = (found.top[0] for found in recognizer.predict([plate(0).resize((120, 90)), *rest]))
    assert (copy.name, copy.probability > 0.998) == ("Pho Bò", True)
    recognizer.withdraw(dish="Pho Bò")
    recognizer.add_off_menu(plate(0))
    assert recognizer.predict(plate(0))[0].off_menu and all(
        guess.probability < 0.998 or guess.name != "Pho Bò" for guess in others
    )
