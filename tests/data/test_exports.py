"""An export is read as it says, or not at all."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from pipeline.utils.errors import PipelineError
from pipeline.workflows.check import rows_as_read
from tests import tiny
from tests.conftest import REPOSITORY
from tests.data.reading import read
from tests.data.test_trays import voc, write

RICE, SOUP = [8, 6, 32, 24], [48, 24, 72, 42]
BOTH = [("rice", RICE), ("soup", SOUP)]
YOLO, NAMES = "0 0.25 0.3125 0.3 0.375\n1 0.75 0.6875 0.3 0.375\n", "names: [rice, soup]\n"
VOC = voc(dict(BOTH), (80, 48))
MANUAL = (REPOSITORY / "docs/data.md").read_text()
EXAMPLES = dict(re.findall(r"^#### (.*?)\n(.*?)(?=^###)", MANUAL, re.DOTALL | re.MULTILINE))


def export(photos, files):
    for seed, photo in enumerate(photos.split()):
        tiny.draw(Path("menu", photo), seed=seed, size=(80, 48))
    for path, text in files.items():
        write(path, text)


def rows(dataset="menu", **data):
    """By the photo's path: its split, and its dishes with their boxes."""
    return {
        str(Path(row["image"]).relative_to(Path.cwd() / "menu")): (
            row["split"],
            [tuple(i.values()) for i in row["items"]],
        )
        for row in rows_as_read(read(dataset, **data))
    }


def said(dataset="menu"):
    return "\n".join(problem.message for problem in read(dataset).problems)


def coco(names, boxes=((8, 6, 24, 18), (48, 24, 24, 18)), size=(80, 48), categories=("rice", "soup"), **more):
    images = [{"id": i, "file_name": name, "width": size[0], "height": size[1]} for i, name in enumerate(names)]
    marks = [{"image_id": i, "category_id": c, "bbox": box} for i in range(len(names)) for c, box in enumerate(boxes)]
    listed = [{"id": number, "name": name} for number, name in enumerate(categories)]
    return json.dumps({"images": images, "annotations": marks, "categories": listed, **more})


@pytest.mark.parametrize("form", EXAMPLES)
def test_each_example_of_the_manual_reads_as_the_manual_says(form, cli):
    export("images/1.jpg", dict(re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", EXAMPLES[form], re.DOTALL | re.MULTILINE)))
    (row,) = cli("check", "--dataset", "menu", "--rows", "--json")["rows"]
    boxes = [None, None] if form.startswith(("A list", "A column")) else [RICE, SOUP]
    assert len(EXAMPLES) == 9 and row["split"] == "train" and row["image"].endswith("menu/images/1.jpg")
    assert row["items"] == [{"name": name, "box": box} for name, box in zip(("rice", "soup"), boxes)]
    assert re.search(r"1\.jpg +train +rice", cli("check", "--dataset", "menu", "--rows"))


@pytest.mark.parametrize(
    ("path", "splits", "boxes", "mentioned"),
    [
        ("split-lists", {"train": 3, "val": 1}, 8, ""),
        ("split-lists/data.yaml", {"train": 3, "val": 1}, 8, ""),
        ("outer-folder-named-train", {"train": 3, "val": 1}, 8, ""),
        ("deleted-photo", {"train": 3, "val": 1}, 8, "labels/val/0.txt"),
        ("same-names", {"train": 4}, 8, ""),
        ("decimal-class", {"train": 3}, 6, ""),
        ("class-table-for-boxes", {"train": 3}, 6, ""),
        ("two-class-lists", {"train": 3}, 6, "classes.txt"),
        ("keypoints", {"train": 3}, 6, ""),
        ("coco-in-shares", {"train": 3}, 6, ""),
        ("turned-photo", {"train": 3}, 6, ""),
        ("sizes-as-text", {"train": 3}, 6, ""),
        ("one-xml-among-yolo", {"train": 4}, 8, ""),
        ("one-stray-click", {"train": 3}, 6, "0.xml line 4 has a box of no size"),
        ("table-of-boxes", {"train": 3}, 6, ""),
        ("table-of-boxes/_annotations.csv", {"train": 3}, 6, ""),
        ("labelme", {"train": 3}, 6, ""),
    ],
)
def test_the_ordinary_exports(shared, path, splits, boxes, mentioned):
    found = rows_as_read(manifest := read(shared / "ordinary-boxes" / path))
    assert {split: manifest.splits.count(split) for split in manifest.splits} == splits
    assert [[item["box"] for item in row["items"]] for row in found] == [[RICE, SOUP]] * (boxes // 2)
    assert [item["name"] for item in found[0]["items"]] == ["rice", "soup"]
    assert [mentioned in problem.message for problem in manifest.problems] == [True] * bool(mentioned)


def test_the_other_ordinary_inputs(shared, cli, models):
    folder = shared / "ordinary-boxes"
    assert re.search(r"labels/0.txt line 1 .* pixels", cli("check", "--dataset", folder / "every-box-wrong", status=1))
    assert "with a bar" in cli("check", "--dataset", folder / "joined-labels", status=1)
    assert "label.txt" in said(folder / "list-without-header")
    assert list(read(folder / "numbered-dishes").photos_by_name().values()) == [2, 2, 2]
    days = [folder / "second-folder" / day for day in ("monday", "tuesday")]
    flags = [
        "--classes",
        folder / "second-folder/names.txt",
        "--backbone",
        models / "vit",
        "--set",
        "locate.vote_steps=5",
    ]
    assert re.search(r"(?s)5 photos of 3 classes.* 10 boxes", cli("learn", *days, "--out", "model", *flags))


SPLIT = {
    "ImageSets": (
        "JPEGImages/a.jpg JPEGImages/b.jpg",
        {"Annotations/a.xml": VOC, "Annotations/b.xml": VOC, "ImageSets/Main/trainval.txt": "a\nb\n"}
        | {"ImageSets/Main/val.txt": "b\n", "ImageSets/Segmentation/train.txt": "b\n"},
    ),
    "another machine's paths": (
        "x/images/a.jpg y/images/b.jpg",
        {"x/labels/a.txt": YOLO, "y/labels/b.txt": YOLO}
        | {"data.yaml": f"{NAMES}train: /content/set/x/images\nval: ../y/images\ntest:\n"},
    ),
    "darknet's lists": (
        "obj/a.jpg obj/b.jpg",
        {"obj/a.txt": YOLO, "obj/b.txt": YOLO, "obj.names": "rice\nsoup\n"}
        | {"train.txt": "data/obj/a.jpg\n", "valid.txt": "C:\\darknet\\obj\\b.jpg\n"},
    ),
    "the yaml over the folders": (
        "images/val/a.jpg images/train/b.jpg",
        {"labels/val/a.txt": YOLO, "labels/train/b.txt": YOLO}
        | {"data.yaml": f"{NAMES}train: [images/val]\nval: images/train\n"},
    ),
    "COCO's names, for photos of one name": (
        "train2017/a.jpg val2017/a.jpg",
        {f"annotations/instances_{split}2017.json": coco(["a.jpg"]) for split in ("train", "val")},
    ),
    "COCO's names, for photos in one folder": (
        "train/a.jpg train/b.jpg",
        {"train.json": coco(["a.jpg"]), "val.json": coco(["/old/disk/b.png"])},
    ),
    "tables that repeat the XML": (
        "images/a.jpg images/b.jpg",
        {"annotations/a.xml": VOC, "annotations/b.xml": VOC}
        | {
            f"data/{split}_labels.csv": f"file;class;x1;y1;x2;y2\n{n};rice;8;6;32;24\n{n};soup;48;24;72;42\n"
            for split, n in (("train", "a.jpg"), ("val", "b.jpg"))
        },
    ),
    "folders with two words": (
        "train_images/a.jpg val_images/a.jpg",
        {"train_labels/a.xml": VOC, "val_labels/a.jpg.xml": VOC},
    ),
}


@pytest.mark.parametrize("case", SPLIT)
def test_the_exports_own_word_gives_the_split(case):
    export(*SPLIT[case])
    assert rows() == {photo: (split, BOTH) for photo, split in zip(SPLIT[case][0].split(), ("train", "val"))}


def test_a_table_of_boxes_finds_its_photos_beside_its_own_folder():
    export(*SPLIT["tables that repeat the XML"])
    assert rows("menu/data/val_labels.csv") == {"images/b.jpg": ("val", BOTH)}


def test_a_photo_in_no_list_is_left_out_and_named():
    export("images/a.jpg images/b.jpg", {f"labels/{n}.txt": YOLO for n in "ab"} | {"data.yaml": f"{NAMES}train: t.txt"})
    write("t.txt", "./images/a.jpg\n")
    assert list(rows()) == ["images/a.jpg"] and re.search("in no list.*b.jpg", said())


@pytest.mark.parametrize("orphan", ["tuesday/0.xml", "labels/tuesday/0.xml", "labels/val/0.xml"])
def test_a_label_never_goes_to_a_photo_that_merely_has_its_stem(orphan):
    export("monday/0.jpg monday/1.jpg tuesday/1.jpg", {"monday/1.xml": VOC, orphan: VOC})
    assert list(rows()) == ["monday/1.jpg"] and orphan in said()


def test_a_listed_photo_that_is_gone_is_not_replaced_by_a_namesake():
    export("monday/0.jpg tuesday/1.jpg", {"all.json": coco(["tuesday/0.jpg", "tuesday/1.jpg"])})
    assert list(rows()) == ["tuesday/0.jpg", "tuesday/1.jpg"]


def test_two_forms_that_differ_are_both_named_and_one_can_be_chosen():
    export("a.jpg", {"a.xml": voc({"rice": RICE}, (80, 48)), "a.txt": YOLO, "classes.txt": "rice\nsoup"})
    with pytest.raises(PipelineError, match=r"a\.xml and .*a\.txt differ"):
        read()
    assert [len(rows(layout=form)["a.jpg"][1]) for form in ("voc", "yolo")] == [1, 2]


@pytest.mark.parametrize(("lacking", "stops"), [(2, False), (3, True)])
def test_a_photo_with_no_label_file_is_an_empty_tray_unless_most_are(lacking, stops):
    photos = " ".join([*(f"train/images/{number}.jpg" for number in range(2 + lacking)), "test/images/9.jpg"])
    export(photos, {"train/labels/0.txt": YOLO, "train/labels/1.txt": YOLO, "data.yaml": NAMES})
    if stops:
        with pytest.raises(PipelineError, match="3 of 5 photos have no label file"):
            read()
    else:
        assert [len(items) for _, items in rows().values()] == [2, 2, 0, 0]
        assert re.search("(?s)2 photos have no label file.*1 photos have no label there", said())


@pytest.mark.parametrize(
    ("box", "expected", "cause"),
    [
        ((60, 6, 88, 24), [("salad", [60, 6, 80, 24])], ""),
        ((60, 6, 89, 24), [("salad", None)], "line 4 has a box outside its photo"),
        ((32, 24, 8, 6), [("salad", RICE)], ""),
        ((9, 9, 9, 20), [], "line 4 has a box of no size"),
        ((9, "?", 12, 20), [("salad", None)], "line 4 has a box that is not four numbers"),
    ],
)
def test_one_bad_box_is_not_a_bad_dataset(box, expected, cause):
    export("a.jpg", {"a.xml": voc({**dict(BOTH), "salad": box}, (80, 48))})
    assert rows()["a.jpg"][1] == BOTH + expected and cause in said() and bool(cause) == bool(said())


@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        ("classes.txt", "0 rice\n1 soup\n", ["rice", "soup"]),
        ("classes.txt", "1: soup\r\n\r\n0: rice\r\n", ["rice", "soup"]),
        ("classes.txt", "2 eggs\n6 dumplings\n", ["2 eggs", "6 dumplings"]),
        ("classes.txt", "rice, fried\nsoup\n", ["rice, fried", "soup"]),
        ("data.yaml", "names: [no, 007]", ["no", "007"]),
        ("food.yml", "names:\n  1: 1.10\n  0: null\n", ["null", "1.10"]),
    ],
)
def test_class_names_are_as_typed(file, text, names):
    export("a.jpg", {"a.txt": YOLO, file: text})
    assert [name for name, _ in rows()["a.jpg"][1]] == names


@pytest.mark.parametrize(
    "line",
    ["0 0,25 0,3125 0,3 0,375", "0,0.25,0.3125,0.3,0.375", "0 .25 .3125 .3 .375 0.93", "0 .1 .125 .4 .125 .4 .5"],
)
def test_a_line_of_yolo_is_read_however_it_was_written(line):
    export("a.jpg", {"a.txt": line, "data.yaml": NAMES})
    assert rows()["a.jpg"][1] == BOTH[:1]


def test_keypoints_after_a_box_are_not_taken_for_an_outline():
    export("a.jpg", {"a.txt": "0 .25 .3125 .3 .375 .2 .3 .3 .4", "data.yaml": f"{NAMES}\nkpt_shape: [2, 2]"})
    assert rows()["a.jpg"][1] == BOTH[:1]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.json": coco(["a.jpg"], categories=("rice", None))}, "category 1, which has no name"),
        ({"a.txt": "0 .25 .3 .3 .3 .2 .3 2 .2 .3 2", "data.yaml": NAMES}, "line 1 .*kpt_shape"),
        ({"a.txt": YOLO, "classes.txt": "rice\nsoup", "obj.names": "dog\ncat"}, "classes.txt, .*obj.names name the"),
        ({"a.txt": YOLO, "data.yaml": NAMES, "old.yaml": "names: [dog, cat]"}, "data.yaml and .*old.yaml both"),
        ({"t.csv": "image,rice,soup\na.jpg,1,0\nb.jpg,1,0\nc.jpg,n/a,1"}, "t.csv row 4 should have 0 or 1"),
        ({"a.xml": "<boxes/>"}, "none of those forms: .*a.xml"),
    ],
    ids=range(6),
)
def test_what_cannot_be_read_one_way_names_its_cause(files, cause):
    export("a.jpg", files)
    with pytest.raises(PipelineError, match=cause):
        read()


@pytest.mark.parametrize(
    ("more", "boxes", "expected"),
    [
        ({"info": {"contributor": "Label Studio"}}, [(8, 6, 24, 18)], RICE),
        ({}, [(8, 6, 24, 18), (48, 24, 24, 18)], RICE),
        ({}, [(8, 6, 24, 18)], [56, 8, 74, 32]),
        ({"info": {"contributor": "Label Studio"}}, [(8, 6, 24, 18), (8, 50, 9, 9)], [56, 8, 74, 32]),
    ],
)
def test_the_stored_size_beside_a_turned_photos_boxes(more, boxes, expected):
    write("boxes.json", coco(["a.jpg"], boxes, (48, 80), **more))
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (48, 80)).save("menu/a.jpg", exif=exif)
    assert rows()["a.jpg"][1][0] == ("rice", expected) and ("EXIF turn" in said()) == (expected != RICE)


@pytest.mark.parametrize(
    ("table", "expected", "unused"),
    [
        ("image,name,rice,soup\na.jpg,Monday,1,1\nb.jpg,Monday,0,1", [["rice", "soup"], ["soup"]], "name"),
        ("image,name,rice,soup\na.jpg,tray 1,1,1\nb.jpg,tray 2,0,1", [["rice", "soup"], ["soup"]], "name"),
        ("image,name,vegan,hot\na.jpg,rice,1,0\nb.jpg,rice,1,0", [["rice"], ["rice"]], "vegan, hot"),
        ("image,dish,vegan,hot\na.jpg,rice,1,0\nb.jpg,soup,0,1", [["rice"], ["soup"]], "vegan, hot"),
        ("image,Dish_1,Dish_2,till\na.jpg,rice,rice,A\nb.jpg,,soup,B", [["rice", "rice"], ["soup"]], "till"),
        ("image,dish 1,dish 2,day\na.jpg,1,1,Monday\nb.jpg,0,1,Friday", [["dish 1", "dish 2"], ["dish 2"]], "day"),
        ("image,labels,x,y\na.jpg,rice|rice,5,6\nb.jpg,soup,7,8", [["rice", "rice"], ["soup"]], "x, y"),
    ],
    ids=range(7),
)
def test_the_columns_that_hold_the_dishes_are_found_and_the_others_named(table, expected, unused):
    export("a.jpg b.jpg", {"t.csv": table})
    assert [[name for name, _ in items] for _, items in rows().values()] == expected
    assert said().endswith(f"were not used: {unused}.")


def test_names_beside_flags_that_may_be_either_are_a_question():
    export("a.jpg b.jpg", {"t.csv": "image,name,vegan,hot\na.jpg,rice,1,1\nb.jpg,soup,0,0"})
    with pytest.raises(PipelineError, match="column 'name', or in its columns of 0 and 1"):
        read("menu/t.csv")


def test_cvats_folder_of_unlabelled_photos_is_no_dish():
    export("train/soup/a.jpg train/rice/b.jpg test/no_label/c.jpg", {})
    assert set(read().photos_by_name()) == {"rice", "soup"} and "1 photos have no label" in said()


def test_classes_serve_the_folders_that_have_numbers_and_leave_the_others_alone():
    export("a.jpg", {"a.txt": YOLO})
    shutil.move("menu", "boxes")
    tiny.draw(Path("menu/salad/b.jpg"), "green")
    Path("names.txt").write_text("rice\nsoup\n")
    for first, second in (("menu", "boxes"), ("boxes", "menu")):
        assert set(read(first, also=[second], classes="names.txt").photos_by_name()) == {"rice", "soup", "salad"}
