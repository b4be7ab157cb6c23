"""Plain dishes, in the layouts that people keep them in."""

import json
import re
import shutil
import unicodedata
from itertools import product
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline.config import build
from pipeline.data.class_names import read_class_names
from pipeline.data.datasets import anchor, read_dataset
from pipeline.data.manifest import as_spelt, spelling_key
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


THREE = {"apple pie": 2, "baklava": 2, "beet salad": 2}


@pytest.mark.parametrize(
    ("path", "labels", "splits", "note"),
    [
        ("minus-labels/labels.csv", {"-1": 2, "1": 2}, {"train": 4}, "numeric-labels"),
        ("jsonl", THREE, {"train": 6}, None),
        ("root-metadata", THREE, {"train": 3, "test": 3}, None),
        ("unzipped", THREE, {"train": 6}, None),
        ("images-level", THREE, {"train": 6}, None),
        ("unlabelled-test", THREE, {"train": 6}, "no-label"),
        ("unlabelled-test-table", THREE, {"train": 6}, "no-label"),
        ("one-hot", dict.fromkeys(THREE, 3), {"train": 6, "test": 3}, None),
        ("several-choices/export.csv", {"apple pie": 1, "baklava": 2, "beet salad": 1}, {"train": 3}, None),
        ("group-column/labels.csv", None, {"train": 3, "test": 3}, "group"),
    ],
)
def test_collections_that_were_misread(shared, cli, path, labels, splits, note):
    report = cli("check", "--dataset", shared / "ordinary" / path, "--json")
    assert (report["labels"], report["splits"]) == (labels or report["labels"], splits)
    assert [each["kind"] for each in report["notes"]] == [note] * bool(note)


def test_two_columns_of_names_are_a_question(shared, cli):
    line = ["check", "--dataset", shared / "ordinary/class-table"]
    assert "data.class_columns" in cli(*line, status=1)
    found = cli(*line, "--set", "data.class_columns=[1,english]", "--json")
    assert list(found["labels"]) == ["Apple pie", "Baklava", "Beet salad"]
    assert read(shared / "ordinary/class-table", class_columns=["no", "english"]).labels[0].object == "apple pie"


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


EXPORTS = {
    "fiftyone": ("labels.json", {"classes": ["soup", "BLT"], "labels": {"a": 0, "b": {"label": "BLT"}}}),
    "fiftyone's own": (
        "samples.json",
        {
            "samples": [
                {"filepath": f"data/{n}.jpg", "ground_truth": {"label": d}} for n, d in (("a", "soup"), ("b", "BLT"))
            ]
        },
    ),
    "label studio, short": (
        "export.json",
        [{"image": f"/data/upload/3/0a1b2c3d-{n}.jpg", "choice": d} for n, d in (("a", "soup"), ("b", "BLT"))],
    ),
    "label studio": (
        "export.json",
        [
            {
                "data": {"image": f"/data/local-files/?d=data/{n}.jpg"},
                "annotations": [{"result": [{"value": {"choices": [d]}}]}],
            }
            for n, d in (("a", "soup"), ("b", "BLT"))
        ],
    ),
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_a_tools_export_is_read_and_what_it_leaves_out_is_named(tool, cli):
    for seed, name in enumerate("abc"):
        tiny.draw(Path(f"menu/data/{name}.jpg"), seed=seed)
    Path("menu", EXPORTS[tool][0]).write_text(json.dumps(EXPORTS[tool][1]))
    Path("menu/prices.csv").write_text("dish,price\nsoup,3\n")
    assert [(Path(image).stem, label.object) for image, label in zip(read().images, read().labels)] == [
        ("a", "soup"),
        ("b", "blt"),
    ]
    said = cli("check", "--dataset", "menu")
    assert re.search(rf"(?s)Used: .*{EXPORTS[tool][0]}.*BLT \(1\), soup \(1\).*c.jpg.*not used: .*prices.csv", said)


def test_a_row_that_is_listed_twice_is_called_so(cli):
    tiny.draw(Path("a.jpg"))
    Path("t.csv").write_text("image,label\na.jpg,soup\na.jpg,soup\n")
    assert "listed twice (first in row 2)" in cli("check", "--dataset", "t.csv")


def test_a_column_of_food_groups_does_not_swallow_the_training_photos():
    rows = [f"{a}{o}{n}.jpg,{a},{o},{'sweet' if o == 'x' else 'salty'}" for a, o, n in product("abc", "xyz", range(6))]
    Path("t.csv").write_text("\n".join(["image,attribute,object,group", *rows]))
    Path("u.csv").write_text("\n".join(["image,attribute,object,other", *rows]))
    assert read("t.csv").splits == read("u.csv").splits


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
