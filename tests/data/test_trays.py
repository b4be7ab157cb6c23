"""Several dishes in one photo: lists and boxes, as tools save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.data.images import load_image
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.data.test_menus import read

TRAYS = {"a": {"soup": (4, 8, 24, 20), "BLT": (24, 20, 48, 40)}, "b": {"soup": (0, 0, 12, 10)}, "c": {}}
NAMES = ["soup", "BLT"]


def write(path, text):
    (path := Path("menu", path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def voc(boxes, size=(48, 40)):
    sides = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(f"\n<object><name>{name}</name>{sides.format(*box)}</object>" for name, box in boxes.items())
    return "<annotation><size><width>{}</width><height>{}</height></size>{}</annotation>".format(*size, objects)


def yolo(boxes):
    return "".join(
        f"{NAMES.index(n)} {(a + c) / 96} {(b + d) / 80} {(c - a) / 48} {(d - b) / 40}\n"
        for n, (a, b, c, d) in boxes.items()
    )


def coco():
    boxes = [(i, name, box) for i, own in enumerate(TRAYS.values()) for name, box in own.items()]
    return json.dumps(
        {
            "categories": [{"id": 0, "name": "food"}, *({"id": i + 1, "name": name} for i, name in enumerate(NAMES))],
            "images": [
                {"id": i, "file_name": f"{name}.png", "width": 48, "height": 40} for i, name in enumerate(TRAYS)
            ],
            "annotations": [
                {"image_id": i, "category_id": NAMES.index(n) + 1, "bbox": [a, b, c - a, d - b]}
                for i, n, (a, b, c, d) in boxes
            ],
        }
    )


def each(pattern, text):
    return {pattern.format(name): text(boxes) for name, boxes in TRAYS.items()}


BOXES = {
    "roboflow yolo": ("valid/images", each("valid/labels/{}.txt", yolo) | {"data.yaml": f"names: {NAMES}"}),
    "ultralytics": ("images/val", each("labels/val/{}.txt", yolo) | {"data.yaml": "names:\n  0: soup\n  1: BLT"}),
    "cvat yolo": ("obj_val_data", each("obj_val_data/{}.txt", yolo) | {"obj.names": "soup\nBLT\n"}),
    "labelimg yolo": ("val", each("val/{}.txt", yolo) | {"val/classes.txt": "soup\r\nBLT\r\n"}),
    "roboflow coco": ("valid", {"valid/_annotations.coco.json": coco()}),
    "cvat coco": ("images", {"annotations/instances_val.json": coco()}),
    "labelimg voc": ("val", each("val/{}.xml", voc)),
    "voc apart": ("val/JPEGImages", each("val/Annotations/{}.xml", voc)),
}
LISTS = {
    "bars": "image,labels\na.png,soup | BLT\nb.png,soup\nc.png,\n",
    "rows": "image,labels\na.png,soup\nb.png,soup\na.png,BLT\nc.png,\n",
    "one-hot": "filename, soup, BLT\na.png, 1, 1\nb.png, 1, 0\nc.png, 0, 0\n",
    "choices": 'image,labels\na.png,"{""choices"": [""soup"", ""BLT""]}"\nb.png,soup\nc.png,\n',
}


def lay_out(folder, files):
    for seed, name in enumerate(TRAYS):
        tiny.draw(Path("menu", folder, f"{name}.png"), seed=seed)
    for path, text in files.items():
        write(path, text)


def trays(manifest, size=(48, 40)):
    return {
        Path(image).stem: {
            manifest.spelling(label): box and tuple(np.round(np.tile(size, 2) * box)) for label, box in own
        }
        for image, own in zip(manifest.images, manifest.portions)
    }


@pytest.mark.parametrize("tool", BOXES)
def test_every_form_of_boxes_reads_the_same(tool):
    lay_out(*BOXES[tool])
    assert (trays(read()), set(read().splits)) == (TRAYS, {"val"})


@pytest.mark.parametrize("form", LISTS)
def test_every_form_of_lists_reads_the_same(form, cli):
    lay_out("", {"t.csv": LISTS[form]})
    assert trays(read("menu/t.csv")) == {name: dict.fromkeys(own) for name, own in TRAYS.items()}
    assert cli("check", "--dataset", "menu", "--json")["labels"] == {"soup": 2, "BLT": 1}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_box_that_was_drawn_on_the_stored_photo_follows_its_turn(orientation):
    picture, exif = Image.new("L", (48, 40)), Image.Exif()
    picture.paste(255, box := (4, 8, 24, 14))
    exif[0x0112] = orientation
    write("a.xml", voc({"soup": box}))
    picture.save("menu/a.png", exif=exif)
    upright = load_image("menu/a.png").getbbox()
    assert trays(read(), (40, 48)) == {"a": {"soup": upright}}
    write("a.xml", voc({"soup": upright}, (40, 48)))
    assert trays(read(), (40, 48)) == {"a": {"soup": upright}}


@pytest.mark.parametrize(
    ("tool", "path", "text", "cause"),
    [
        ("labelimg yolo", "val/b.txt", "0 .5 .5 .2 .2\n2 .5 .5 .2 .2", "b.txt line 2 has a class"),
        (
            "cvat coco",
            "annotations/instances_val.json",
            coco().replace('"category_id": 2', '"category_id": 7'),
            "annotation 2 has a class",
        ),
    ],
    ids=range(2),
)
def test_an_unknown_class_is_named_by_file_and_line(tool, path, text, cause):
    lay_out(BOXES[tool][0], BOXES[tool][1] | {path: text})
    with pytest.raises(PipelineError, match=cause):
        read()
