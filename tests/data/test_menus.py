"""Plain dishes, in the layouts that people keep them in."""

import unicodedata
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.config import build
from pipeline.data.datasets import anchor, read_dataset
from pipeline.data.splitting import deal_folds
from pipeline.errors import PipelineError
from tests import tiny

DISHES = ["Pho Bò", "红烧肉", "BLT"]
ROWS = list(product(("train", "test"), enumerate(DISHES)))
EXPECTED = sorted((dish, split) for split, (_, dish) in ROWS)


def read(dataset="menu", **data):
    return read_dataset(build(anchor({"dataset": dataset, "data": data})), Path("cache"))


def outcome(manifest):
    assert all(Path(image).is_file() for image in manifest.images)
    return sorted((manifest.spelling(label), split) for label, split in zip(manifest.labels, manifest.splits))


def lay_out(photo, tables=()):
    """`photo` is the pattern of a photo's path. Each table is a pattern for its name, a header, and one for a row."""
    for split, (number, dish) in ROWS:
        names = {"split": split, "Split": split.title(), "dish": dish, "n": number, "n1": number + 1}
        tiny.draw(Path("menu", photo.format(**names)))
        for name, header, row in tables:
            path = Path("menu", name.format(**names))
            lines = path.read_text().splitlines() if path.exists() else [header]
            path.write_text("\n".join(dict.fromkeys([*lines, row.format(**names)])))


LAYOUTS = {
    "split folders": ("{split}/{dish}/0.jpg", []),
    "other spellings": ("{Split}ing_set/{dish}/0.jpg", []),
    "wrapped": ("food-3/images/{split}/{split}/{dish}/0.jpg", []),
    "a table for each split": ("{split}/{n}.jpg", [("{split}.csv", "image,label", "{split}/{n}.jpg,{dish}")]),
    "ids without a folder": ("{split}/{n}.jpg", [("{split}.csv", "image_id;Class", "{n};{dish}")]),
    "hugging face": ("{split}/{n}.jpg", [("{split}/metadata.csv", "file_name,label", "{n}.jpg,{dish}")]),
    "numbered folders": ("{split}/{n1}/0.jpg", [("classes.txt", "", "{dish}")]),
    "numbers and a list": (
        "{split}/{n}.jpg",
        [("{split}.csv", "image,label", "{n}.jpg,{n}"), ("class_list.txt", "", "{n} {dish}")],
    ),
    "numbers and a table": (
        "{split}/{n}.jpg",
        [("{split}.csv", "image,label", "{n}.jpg,{n}.0"), ("labels.csv", "name,id", "{dish},{n}")],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_menu(layout):
    lay_out(*LAYOUTS[layout])
    assert outcome(read()) == EXPECTED


def test_check_counts_classes_and_splits(cli):
    lay_out("{split}/{dish}/0.jpg")
    for seed, path in enumerate(Path("menu").rglob("*.jpg")):
        tiny.draw(path, seed=seed)
    report = cli("check", "--dataset", "menu", "--json")
    assert (report["classes"], report["splits"], report["attributes"]) == (3, {"train": 3, "test": 3}, 0)


def test_a_list_of_names_that_could_start_at_0_or_1_is_refused():
    lay_out("{split}/{n1}/0.jpg")
    Path("names.txt").write_text("a\nb\nc\nd\n")
    with pytest.raises(PipelineError, match="whether the first is number 0 or 1"):
        read(classes="names.txt")


def test_compositions_are_optional_for_each_dish_and_shared_ones_do_not_merge():
    Path("t.csv").write_text(
        "image,attribute,object,name\n1,braised,pork,Dongpo Pork\n2,Braised,pork,红烧肉\n3,,,Paella\n4,raw,Fish,\n"
        "5,,,dongpo pork\n6,braised,pork,Dongpo Pork\n"
    )
    manifest = read("t.csv")
    assert [manifest.spelling(label) for label in manifest.labels] == [
        "Dongpo Pork",
        "红烧肉",
        "Paella",
        "raw Fish",
        "Dongpo Pork",
        "Dongpo Pork",
    ]
    assert [label[:2] for label in manifest.vocabulary.labels] == [
        ("", "paella"),
        *[("braised", "pork")] * 2,
        ("raw", "fish"),
    ]
    assert set(manifest.splits) == {"train"}


def test_folders_may_mix_dishes_and_compositions_and_a_table_may_add_more():
    for path in ("soup/0.jpg", "Ceviche/0.jpg", "braised/pork/0.jpg", "test/0.jpg"):
        tiny.draw(Path("menu", path))
    Path("c.csv").write_text("dish,attribute,object\nceviche,raw,fish\n")
    manifest = read(compositions="c.csv")
    found = {manifest.spelling(label): label.attribute for label in manifest.labels}
    assert found == {"soup": "", "test": "", "Ceviche": "raw", "braised pork": "braised"}


@given(st.integers(0, 99))
def test_a_group_stays_on_one_side_of_a_drawn_split(seed):
    rows = [f"{a}{o}{n}.jpg,{a},{o},{a}{o if n else ''}{n // 2}" for a, o, n in product("abc", "xyz", range(12))]
    Path("t.csv").write_text("\n".join(["image,attribute,object,group", *rows]))
    manifest = read("t.csv", seed=seed)
    assert len(set(zip(manifest.groups, manifest.splits))) == len(set(manifest.groups))
    assert set(manifest.splits) == {"train", "val", "test"}
    assert set(read("t.csv", split="none").splits) == {"train"}


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9)), min_size=1), st.integers(2, 5))
def test_folds_divide_no_group_and_spread_each_class(rows, count):
    labels, groups = [label for label, _ in rows], [f"{label}{group}" for label, group in rows]
    folds = deal_folds(labels, groups, count)
    assert len(set(zip(groups, folds))) == len(set(groups))
    for label in set(labels):
        own = {(group, fold) for group, fold in zip(groups, folds) if group[0] == label}
        assert len({fold for _, fold in own}) == min(count, len(own))


@pytest.mark.parametrize(
    "cell",
    [
        "photos/crème 1.jpg",
        "Photos/CRÈME 1.JPG",
        "photos/cr%C3%A8me%201.jpg",
        "/data/local-files/?d=photos/cr%C3%A8me%201.jpg",
        "http://localhost:8080/data/local-files/?d=photos%2Fcr%C3%A8me%201.jpg",
        "file://{here}/photos/cr%C3%A8me%201.jpg",
    ],
)
def test_a_path_finds_its_file_however_a_tool_wrote_it(cell, tmp_path):
    photo = tiny.draw(tmp_path / unicodedata.normalize("NFD", "photos/crème 1.jpg"))
    Path("t.csv").write_text(f"image,label\n{cell.format(here=tmp_path)},soup\n")
    assert read("t.csv").images == [str(photo)]


def test_if_every_row_is_missing_the_root_that_fits_is_named(tmp_path):
    tiny.draw(Path("downloads/food/soup/1.jpg"))
    Path("t.csv").write_text("image,label\nsoup/1.jpg,soup\n")
    with pytest.raises(PipelineError, match=f"--root {tmp_path}/downloads/food$"):
        read("t.csv")
    assert outcome(read("t.csv", root="downloads/food")) == [("soup", "train")]


def test_a_table_of_ids_is_refused_before_it_is_all_read():
    Path("t.csv").write_text(
        "image,attribute,object\n" + "".join(f"{i}.jpg,a{i},o{i}\n" for i in range(11_000)) + 'x,"'
    )
    with pytest.raises(PipelineError, match="10,001 attributes"):
        read("t.csv")


@pytest.mark.parametrize(
    ("path", "splits"),
    [
        ("split-folders", {"train": 3, "val": 3, "test": 3}),
        ("nas-thumbnails", {"train": 6}),
        ("accents/labels.csv", {"train": 3}),
        ("label-studio/export.csv", {"train": 3}),
    ],
)
def test_the_ordinary_collections(shared, cli, path, splits):
    report = cli("check", "--dataset", shared / "ordinary" / path, "--json")
    assert (report["classes"], report["splits"]) == (3, splits)


def test_a_table_of_names_that_lacks_the_names_is_refused():
    lay_out("{split}/{n}/0.jpg")
    Path("names.csv").write_text("id\n0\n1\n2\n")
    with pytest.raises(PipelineError, match="only a number"):
        read(classes="names.csv")
