"""Collections as people and their tools really save them."""

import json
import re
import unicodedata
from pathlib import Path

import pytest

from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.data.reading import outcome, read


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
