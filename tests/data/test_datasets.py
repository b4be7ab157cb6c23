"""The papers' datasets."""

import csv
import os
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch

from pipeline.config import build
from pipeline.data.datasets import read_dataset
from pipeline.data.manifest import Draw, Label, Manifest
from pipeline.data.named import food101
from pipeline.data.named.lexicon import find_ingredient, find_method, labelled_ingredients
from pipeline.data.named.vireo172 import SHAPE, parted_objects, read_dish
from pipeline.data.splitting import with_split
from pipeline.encoders.text import as_prompt
from pipeline.utils.errors import PipelineError
from tests import tiny

DISHES = [
    "Sautéed pork with pepper",
    "Braised pork",
    "Braised beef, Sichuan style",
    "Stir-fried beef",
    "Steamed delight",
    "Red-cooked pork belly",
    "Phoenix over the mountain",
]


def read(dataset, **data):
    return read_dataset(build({"dataset": dataset, "data": data}), Path("cache"))


def shape_of(manifest):
    seen = set(manifest.vocabulary.seen)
    for pair in manifest.labels_in("val", "test"):
        assert pair.attribute in {p.attribute for p in seen} and pair.object in {p.object for p in seen}
    closed = [set(manifest.labels_in(split)) for split in ("val", "test")]
    return (
        len(seen),
        [(len(pairs & seen), len(pairs - seen)) for pairs in closed],
        len(manifest.labels_in("test", "real")),
    )


@pytest.fixture
def vireo():
    root = Path("data/vireo172")
    labels = root / "SplitAndIngreLabel"
    photos = [f"/{number}/xiachufang_{i}.jpg" for number in range(1, 8) for i in range(5)]
    for seed, photo in enumerate(photos):
        tiny.draw(root / f"ready_chinese_food{photo}", seed=seed)
    labels.mkdir()
    (labels / "FoodList.txt").write_text("\r\n".join(DISHES) + "\r\n\r\n")
    (labels / "IngredientList.txt").write_text("Minced green onion\nWater\nPerch\n")
    (labels / "IngreLabel.txt").write_text(
        "".join(f"{photo} 1 1 {1 if '_0' not in photo else -1}\n" for photo in photos)
    )
    for index, name in enumerate(("TR", "VAL", "TE")):
        (labels / f"{name}.txt").write_text("\n".join(photos[index::3]))
    return root


def test_vireo_is_labelled_from_its_own_files(vireo):
    manifest = read("vireo172")
    assert {Path(image).parent.name: str(pair) for image, pair in zip(manifest.images, manifest.labels)} == {
        "1": "stir-fried pork",
        "2": "braised pork",
        "3": "braised beef",
        "4": "stir-fried beef",
        "5": "steamed fish",
        "6": "braised pork",
    }
    notes = {problem.kind: problem.message for problem in manifest.problems}
    assert "Braised pork; Red-cooked pork belly" in notes["merged"] and DISHES[6] in notes["left-out"]


def test_vireos_table_can_be_edited_and_passed_back(vireo):
    first = read("vireo172")
    (table,) = Path("cache/tables").iterdir()
    assert read("vireo172", compositions=str(table)).labels == first.labels
    edited = table.read_text().replace("mountain,,", "mountain,Roasted,duck")
    Path("mine.csv").write_text(edited)
    assert Label("roasted", "duck") in read("vireo172", compositions="mine.csv").labels
    table.write_text(edited)
    assert Label("roasted", "duck") in read("vireo172").labels
    Path("mine.csv").write_text(edited.replace("Braised pork", "Braised prok"))
    with pytest.raises(PipelineError, match="row 3: the dataset has no dish 'Braised prok'"):
        read("vireo172", compositions="mine.csv")


def test_vireo_trains_with_the_papers_alpha_and_reports_a_listed_photo_that_is_gone(vireo, plain, cli):
    (vireo / "ready_chinese_food/2/xiachufang_0.jpg").unlink()
    result = cli("precompute", "--dataset", "vireo172", "--config", plain.config, "--json")
    assert [entry["reason"] for entry in result["skipped"]] == ["no such file"]
    run = cli("train", "--stage", "fusion", "--json")["run"]
    assert "alpha: 0.4" in Path(run, "config.yaml").read_text()


def test_absent_datasets_say_where_to_get_them(cli):
    said = cli("precompute", "--dataset", "vireo172", status=1)
    assert "data/vireo172" in said and "vireo.cs.cityu.edu.hk" in said and "ready_chinese_food/" in said
    assert "--dataset demo" in said and "--dataset food101 --download" in said
    assert "--download" in cli("check", "--dataset", "food101", status=1)
    assert "compositional-split-natural" in cli("check", "--dataset", "cgqa", status=1)


def test_food101_is_fetched_through_torchvision_when_asked(monkeypatch):
    def download(dataset):
        for dish in ("apple_pie", "steak"):
            tiny.draw(dataset._images_folder / dish / "1.jpg")
        dataset._meta_folder.mkdir()
        (dataset._meta_folder / "train.json").write_text("{}")

    monkeypatch.setattr("torchvision.datasets.Food101._download", download)
    assert read("food101", download=True).names == {
        Label("baked", "apple"): "apple pie",
        Label("grilled", "beef"): "steak",
    }


@pytest.mark.parametrize("seed", range(5))
def test_splits_have_the_shape_of_table_1(seed):
    food = [Label(row["attribute"], row["object"]) for row in csv.DictReader(food101.TABLE.open()) if row["object"]]
    vireo = [Label(f"a{i % 16}", f"o{i % 118}") for i in range(164)]
    for dishes, shape, expected in (
        (food, food101.SHAPE, (32, [(8, 8)] * 2, 58)),
        (vireo, SHAPE, (54, [(10, 10)] * 2, 110)),
    ):
        pairs = [pair for pair in dishes for _ in range(10)]
        manifest = with_split(
            Manifest("x", [str(i) for i in range(len(pairs))], pairs, ["train"] * len(pairs)), Draw("", shape), seed
        )
        assert shape_of(manifest) == expected
        assert len(manifest.rows("train")) == 10 * shape.seen - 2 * 2 * shape.held


def test_food101_as_distributed(shared):
    manifest = read("food101", root=str(shared / "food-101"))
    assert (len(manifest), shape_of(manifest)) == (3510, (32, [(8, 8)] * 2, 58))


@pytest.mark.parametrize(
    ("name", "method", "ingredient"),
    [
        ("Sautéed Shredded Potatoes", "stir-fried", "potato"),
        ("STIR FRY spainch", "stir-fried", "spinach"),
        ("Pan-fried Bean Curd", "pan-fried", "tofu"),
        ("Egg fried rice", "stir-fried", "rice"),
        ("Fish-flavored stewed eggplant", "stewed", "eggplant"),
        ("Oyster sauce steamed broccoli", "steamed", "broccoli"),
        ("Duck with pickled cabbage", None, "duck"),
        ("Roast sweet potatoes", "roasted", "sweet potato"),
        ("Deep fried green peppers", "deep-fried", "pepper"),
        ("Sauteed green pepper with beef", "stir-fried", "beef"),
        ("Tomato soup", "boiled", "tomato"),
        ("Braised pork ribs", "braised", "sparerib"),
        ("Steamed surprise", "steamed", None),
    ],
)
def test_the_lexicon(name, method, ingredient):
    assert (find_method(name), find_ingredient(name)) == (method, ingredient)


def pairs_of(*dishes):
    readings = [read_dish(*([dish] if isinstance(dish, str) else dish)) for dish in dishes]
    return [f"{reading.method} {object_}" for reading, object_ in zip(readings, parted_objects(readings))]


def test_a_name_with_no_method_takes_the_one_that_its_kind_or_its_ingredient_suggests():
    found = pairs_of("Lion's Head Meatballs", "Tea egg", "Spinach with garlic", "Spicy duck necks")
    assert found == ["braised meatball", "boiled egg", "stir-fried spinach", "marinated duck"]


def test_dishes_that_would_share_a_pair_are_parted_by_what_is_theirs_alone():
    assert pairs_of("Braised lamb with carrots") == ["braised lamb"]
    assert pairs_of("Braised lamb", "Braised lamb with carrots", "Braised lamb legs") == [
        "braised lamb",
        "braised lamb and carrot",
        "braised lamb leg",
    ]
    by_labels = pairs_of(("Braised tofu", ["tofu", "leek"]), ("Mapo tofu", ["tofu", "leek", "pork"]))
    assert by_labels == ["braised tofu", "braised tofu and pork"]


@pytest.mark.parametrize(("share", "found"), [(0.19, ["beef"]), (0.21, ["beef", "carrot"])])
def test_a_rare_ingredient_label_is_no_part_of_a_dish(share, found):
    assert labelled_ingredients({"Soy sauce": 1, "Beaf balls": 0.9, "Julienned carrot": share}) == found


def test_vireos_real_names_keep_their_dishes(shared):
    names, labels = (
        (shared / "vireo172" / f"{each}.txt").read_text().splitlines() for each in ("some-dishes", "ingredients")
    )
    assert len(set(pairs_of(*names))) >= 58
    assert find_ingredient("Batonnet tenderloin") == "pork"
    assert all(len((find_ingredient(label) or "").split()) <= 2 for label in labels)


def save_metadata(root, rows, name="compositional-split-natural"):
    torch.save([dict(zip(("image", "attr", "obj", "set"), row)) for row in rows], root / f"metadata_{name}.t7")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mit-states", (115, 245, 1262, [(300, 300), (400, 400)])),
        ("ut-zappos", (16, 12, 83, [(15, 15), (18, 18)])),
        # The paper prints the two validation counts the other way round.
        ("cgqa", (413, 674, 5592, [(1040, 1252), (888, 923)])),
    ],
)
def test_pair_counts_match_hda_oes_table_1(shared, tmp_path, name, expected):
    (folder,) = (shared / "splits" / name).iterdir()
    (tmp_path / folder.name).symlink_to(folder)
    save_metadata(tmp_path, [], folder.name)
    manifest = read(name, root=str(tmp_path))
    words, seen = manifest.vocabulary, set(manifest.vocabulary.seen)
    counts = [(len(set(pairs) & seen), len(set(pairs) - seen)) for pairs in map(manifest.labels_in, ("val", "test"))]
    assert (len(words.attributes), len(words.objects), len(seen), counts) == expected


def test_the_fields_layout_trains_with_either_spelling_of_its_folders(plain, cli, tmp_path):
    root = tmp_path / "shoes"
    lists = {"train": ["Faux.Fur boot", "sliced apple"], "val": ["sliced apple", "sliced boot"]}
    lists["test"] = ["Faux.Fur boot", "Faux.Fur apple"]
    (root / "compositional-split-natural").mkdir(parents=True)
    rows = [("none.jpg", "NA", "apple", "train"), ("none.jpg", "sliced", "apple", "NA")]
    for (split, pairs), number in product(lists.items(), range(2)):
        (root / f"compositional-split-natural/{split}_pairs.txt").write_text("\n".join(pairs) + "\n")
        for pair in pairs:
            on_disk, listed = (pair, pair.replace(" ", "_"))[:: 1 if "apple" in pair else -1]
            tiny.draw(root / "images" / on_disk / f"{split}{number}.jpg", seed=len(rows))
            rows.append((f"{listed}/{split}{number}.jpg", *pair.split(), split))
    save_metadata(root, rows)
    assert cli("check", "--dataset", root, "--json")["images"] == 12
    cli("precompute", "--dataset", "ut-zappos", "--root", root, "--config", plain.config)
    assert cli("train", "--stage", "best", "--json")["val"]["auc"] is not None
    with_lists = read(str(root))
    shutil.rmtree(root / "compositional-split-natural")
    assert (read(str(root)).images, read(str(root)).vocabulary) == (with_lists.images, with_lists.vocabulary)
    assert as_prompt("Faux.Fur") == "faux fur"


def test_metadata_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "compositional-split-natural").mkdir()
    for split in ("train", "val", "test"):
        (tmp_path / f"compositional-split-natural/{split}_pairs.txt").write_text("a b")
    torch.save([Trap()], tmp_path / "metadata_compositional-split-natural.t7")
    with pytest.raises(PipelineError, match="not safe to load"):
        read(str(tmp_path))
    assert not (tmp_path / "sprung").exists()


def test_the_demo_is_sound_and_drawn_the_same_every_time(cli):
    assert cli("check", "--dataset", "demo", "--json")["problems"] == []
    folder = Path("data/demo/images/glazed/egg")
    first = (folder / "0.png").read_bytes()
    shutil.rmtree(folder)
    assert len(read("demo")) == 68
    assert (folder / "0.png").read_bytes() == first
