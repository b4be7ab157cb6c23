"""Plain dishes, in the layouts that people keep them in."""

import re
import shutil
from itertools import product
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline.data.manifest import as_spelt, spelling_key
from pipeline.data.readers.class_names import read_class_names
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.data.reading import outcome, read

DISHES = ["Pho Bò", "红烧肉", "BLT"]
ROWS = list(product(("train", "test"), enumerate(DISHES)))
EXPECTED = sorted((dish, split) for split, (_, dish) in ROWS)


def lay_out(photo, tables=(), dishes=DISHES):
    """`photo` is the pattern of a photo's path. Each table is a pattern for its name, a header, and one for a row."""
    for split, (number, dish) in product(("train", "test"), enumerate(dishes)):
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
    "one table above the splits": ("{split}/{n}.jpg", [("metadata.csv", "file_name,label", "{split}/{n}.jpg,{dish}")]),
    "json lines": (
        "{split}/day {n}/0.jpg",
        [("{split}/metadata.jsonl", "", '{{"file_name": "day {n}/0.jpg", "label": "{dish}"}}')],
    ),
    "a table of any name": (
        "b{n}/{split}.jpg",
        [("mine.tsv", "photo\tdish\tset", "b{n}/{split}.jpg\t{dish}\t{split}")],
    ),
    "a table that repeats the folders": (
        "{split}/{dish}/0.jpg",
        [("mine.csv", "image,label", "train/{dish}/0.jpg,{dish}")],
    ),
    "an archive's own folder": ("Our menu (1)/{split}/{dish}/0.jpg", []),
    "an archive in each split": ("{split}/Our menu/{dish}/0.jpg", []),
    "images below": ("{split}/{dish}/images/0.jpg", []),
    "one name below": ("{split}/{dish}/full size/0.jpg", []),
    "splits below": ("{dish}/{split}/0.jpg", []),
    "batches above": ("{split}/upload_{n}/{dish}/0.jpg", []),
    "dates below": ("{split}/{dish}/2026-03-0{n1}/0.jpg", []),
    "running numbers above": ("{split}/till {n}/{dish}/0.jpg", []),
    "several number columns": ("{split}/{n}/0.jpg", [("classes.csv", "no,index,english,photos", "{n1},{n},{dish},1")]),
    "counted from 1, without a header": ("{split}/{n1}/0.jpg", [("classes.csv", "", "{dish};{n};{n1}")]),
    "names under a heading": ("{split}/{n}/0.jpg", [("classes.csv", "Name", "{dish}")]),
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


def test_a_table_of_ids_is_refused_before_it_is_all_read():
    Path("t.csv").write_text(
        "image,attribute,object\n" + "".join(f"{i}.jpg,a{i},o{i}\n" for i in range(11_000)) + 'x,"'
    )
    with pytest.raises(PipelineError, match="10,001 attributes"):
        read("t.csv")


def test_a_table_of_names_that_lacks_the_names_is_refused():
    lay_out("{split}/{n}/0.jpg")
    Path("names.csv").write_text("id\n0\n1\n2\n")
    with pytest.raises(PipelineError, match="only a number"):
        read(classes="names.csv")


@given(
    st.lists(
        st.text("aB1 -+.é红&", min_size=1, max_size=6).map("x{}z".format),
        min_size=2,
        max_size=4,
        unique_by=spelling_key,
    ),
    st.sampled_from(sorted(LAYOUTS)),
)
def test_any_collection_reads_the_same_in_every_layout(dishes, layout):
    assume(len({re.sub(r"\d+", "", dish) for dish in dishes}) > 1)
    shutil.rmtree("menu", ignore_errors=True)
    lay_out(*LAYOUTS[layout], dishes)
    assert outcome(read()) == sorted((" ".join(dish.split()), split) for dish in dishes for split in ("train", "test"))


@pytest.mark.parametrize(
    ("photo", "tables", "cause"),
    [
        ("day-{n}/{split}.jpg", [], "data.layout=dishes"),
        ("{dish}/{split}.jpg", [("mine.csv", "image,label", "{dish}/{split}.jpg,BLT")], "more than one way"),
        ("{split}/{n}/0.jpg", [("classes.csv", "id,name", "{n1},{dish}")], "count from 0"),
        ("{split}/{n}/0.jpg", [("classes.csv", "english", "{dish}")], "may be a heading"),
        (
            "{split}/{n1}/0.jpg",
            [("classes.csv", "a,b,name\n4,7,x\n0,4,y", "{n1},{n},{dish}"), ("classes.csv", "", "5,3,z")],
            "class_columns",
        ),
        ("{split}/{dish}" + "x" * 200 + "/0.jpg", [], "over 200 characters"),
        ("{split}/{n}\udcb2\udccb/0.jpg", [], r"\\xb2\\xcb/0.jpg is in a folder whose name is not UTF-8"),
        ("{split}/{dish}/cr\udce8me.jpg", [], r"cr\\xe8me.jpg has a name that is not UTF-8"),
    ],
)
def test_what_cannot_be_read_for_sure_stops_with_its_cause(photo, tables, cause):
    lay_out(photo, tables)
    with pytest.raises(PipelineError, match=cause):
        read()


@pytest.mark.parametrize(
    "labels", [["-1", "1", "+1"], ["A", "A-", "A+"], ["1.5", "1-5", "15", "1 5"], ["grade -1", "grade 1"]]
)
def test_a_sign_tells_labels_apart(labels):
    Path("t.csv").write_text("\n".join(["image,label", *(f"{n}.jpg,{label}" for n, label in enumerate(labels))]))
    assert sorted(read("t.csv").photos_by_name()) == sorted(labels)


def test_a_label_that_passes_the_check_trains_however_many_tokens_it_has(plain, cli):
    tiny.save_menu(Path("menu"), photos=2).joinpath("soup").rename(Path("menu", "x " * 90 + "soup"))
    plain.precompute(dataset="menu")
    assert "reads only the first 38 tokens" in cli("train", "--stage", "closed-form")


def test_a_table_of_classes_may_break_a_name_but_not_be_empty():
    (path := Path("classes.csv")).write_text('id,name\n1,"fried\nrice"\n2,soup\n')
    assert as_spelt(read_class_names(path, {"1", "2"}, ())["1"]) == "fried rice"
    path.write_text("\n")
    with pytest.raises(PipelineError, match="is empty"):
        read_class_names(path, {"1", "2"}, ())
