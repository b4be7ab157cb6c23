"""Ordinary mishaps with files: each is read right, or its cause is named."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from pipeline.api import PipelineError
from pipeline.cli.common import printable
from pipeline.config import read_settings
from pipeline.data.named.benchmark import read_pairs
from pipeline.encoders.weights import read_tensors
from pipeline.model.record import Change, Record
from pipeline.utils.files import write_bytes
from tests import tiny

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:7\nsize 81267\n"


def draw(*paths):
    for seed, path in enumerate(paths):
        tiny.draw(Path(path), seed=seed, size=(64, 48))


def portions(cli, dataset):
    rows = cli("check", "--dataset", dataset, "--rows", "--json")["rows"]
    return {Path(row["image"]).stem: [(item["name"], item["box"]) for item in row["items"]] for row in rows}


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_nothing_is_written_through_a_link_to_a_read_only_file(link):
    for name in ("store", "model"):
        Path(name).mkdir()
    with Record(Path("store")).writing():
        Path("store/page").write_text("kept")
    stored = {path.absolute(): path.read_bytes() for path in Path("store").iterdir()}
    for path in stored:
        path.chmod(0o444)
        link(Path("model", path.name), path)
    write_bytes(Path("model/page"), b"new")
    with (record := Record(Path("model"))).writing():
        record.changes.update({"one": Change(action="withdraw")})
    assert {path: path.read_bytes() for path in stored} == stored
    assert Path("model/page").read_text() == "new" and list(Record(Path("model")).changes.all()) == ["one"]


def test_a_folder_that_cannot_be_read_or_a_broken_link_stops_it(cli, monkeypatch):
    draw("photos/rice/1.png", "photos/fish/1.png", "photos/lost+found/1.png")

    def scandir(path, real=os.scandir):
        if Path(path).name in locked:
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    locked = ["lost+found"]
    cli("check", "--dataset", "photos")
    locked.append("fish")
    assert "photos/fish cannot be read: Permission denied" in cli("check", "--dataset", "photos", status=1)
    locked.pop()
    Path("photos/soup").symlink_to("/mnt/absent/soup")
    assert "is a link to /mnt/absent/soup" in cli("check", "--dataset", "photos", status=1)


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "#NV", "#Н/Д", "#¡VALOR!", "#DIV/0!", "#NAME?", "#ЗНАЧ!", "Err:502"])
def test_a_failed_formula_is_an_empty_cell(cli, cell):
    draw("1.png", "2.png", "3.png")
    Path("labels.csv").write_text(f"image,label\n1.png,#1 combo\n2.png,{cell}\n3.png,#soup\n")
    found = cli("check", "--dataset", "labels.csv", "--json", status=1)
    assert set(found["labels"]) == {"#1 combo", "#soup"} and "row 3 has no label" in found["problems"][0]["message"]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (["rice/2027/01/1.png", "rice/2027/01/2.png"], "a dish with subfolders"),
        (["rice/from Anna/1.png", "rice/from Anna/2.png"], "a dish with subfolders"),
        (["soup (Selective Sync Conflict)/1.png"], "a sync program"),
        (["soup (Anna's conflicted copy 2027-01-02)/1.png"], "a sync program"),
        (["soup.sync-conflict-20270102-101010/1.png"], "a sync program"),
        (["CrÃ¨me brÃ»lÃ©e/1.png"], "seems to be 'Crème brûlée'"),
    ],
)
def test_a_folder_that_can_be_read_in_two_ways_is_no_new_class(cli, odd, words):
    draw(*(f"photos/{path}" for path in ("rice/1.png", "soup/1.png", "Pâté à l'ail/1.png", *odd)))
    assert words in cli("check", "--dataset", "photos", status=1)


def test_shards_with_labels_beside_their_photos_are_no_classes(cli):
    draw("set/00000/1.png", "set/00001/1.png")
    assert len(cli("check", "--dataset", "set", "--json")["labels"]) == 2
    for path in Path("set").glob("*/*.png"):
        path.with_suffix(".txt").write_text("rice")
    assert "in the files beside its photos" in cli("check", "--dataset", "set", status=1)


def test_predicts_csv_has_a_byte_order_mark_where_excel_needs_one(canteen, project, cli):
    for own, photo, marked in (
        (canteen, canteen.folder / "photos/soup/0.png", True),
        (project, project.photo(), False),
    ):
        assert cli("predict", photo, "--run", own.train("closed-form"), "--csv").startswith("\ufeff") == marked


def test_cvats_shapes(cli):
    draw("set/1.png", "set/2.png", "set/3.png")
    shapes = [
        '<ellipse label="plate" cx="32" cy="24" rx="20" ry="5" rotation="90"/>',
        '<polygon label="soup" points="4,4;20,4;12,20" group_id="1"/>'
        '<box label="soup" xtl="24" ytl="4" xbr="40" ybr="20" group_id="1"/>',
        '<box label="soup" xtl="4" ytl="4" xbr="20" ybr="20"/>'
        '<polyline label="soup" points="3,3;60,30"/><points label="a" points="1,1"/>',
    ]
    images = (f'<image name="{n}.png" width="64" height="48">{own}</image>' for n, own in enumerate(shapes, 1))
    Path("set/annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    boxes = [("plate", [27, 4, 37, 44]), ("soup", [4, 4, 40, 20]), ("soup", [4, 4, 20, 20])]
    assert portions(cli, "set") == {str(number): [box] for number, box in enumerate(boxes, 1)}


def test_labelmes_reserved_labels_and_shapes_with_no_area_are_no_portions(cli):
    draw("set/1.png")
    kinds = [("rice", "rectangle"), ("rice", "line"), ("__ignore__", "rectangle"), ("_background_", "rectangle")]
    shapes = [{"label": label, "shape_type": kind, "points": [[4, 4], [30, 30]]} for label, kind in kinds]
    Path("set/1.json").write_text(json.dumps({"imagePath": "1.png", "shapes": shapes}))
    assert portions(cli, "set") == {"1": [("rice", [4, 4, 30, 30])]}


def test_a_photo_with_a_crowd_is_left_out_and_named(cli):
    draw("set/1.png", "set/2.png")
    images = [{"id": n, "file_name": f"{n}.png"} for n in (1, 2)]
    boxes = [{"image_id": n, "category_id": 1, "bbox": [4, 4, 16, 16], "iscrowd": 2 - n} for n in (1, 2)]
    saved = {"images": images, "categories": [{"id": 1, "name": "bun"}], "annotations": boxes}
    Path("set/instances.json").write_text(json.dumps(saved))
    assert list(portions(cli, "set")) == ["2"] and "1.png has one box round a crowd" in cli("check", "--dataset", "set")


def test_yolo_as_numpy_saves_it_and_boxes_by_absolute_path(cli):
    draw("set/1.png")
    Path("set/classes.txt").write_text("rice\nsoup")
    Path("set/1.txt").write_text(" ".join(f"{value:.18e}" for value in (1, 0.5, 0.5, 0.5, 0.5)))
    Path("tables").mkdir()
    Path("tables/boxes.csv").write_text(f"image,label,xmin,ymin,xmax,ymax\n{Path.cwd()}/set/1.png,soup,16,12,48,36")
    assert portions(cli, "set") == portions(cli, "tables/boxes.csv") == {"1": [("soup", [16, 12, 48, 36])]}


def test_pair_lists_may_join_words_with_a_plus():
    Path("pairs.txt").write_text("dark blue+car\nred shirt\n")
    assert [pair[:2] for pair in read_pairs(Path("pairs.txt"))] == [("dark blue", "car"), ("red", "shirt")]


def test_the_true_cause_is_named(cli, models):
    draw("photos/rice/1.png", "photos/soup/1.png")
    assert "is an archive. Unpack it" in cli(
        "check", "--dataset", shutil.make_archive("photos", "zip", "photos"), status=1
    )
    Path("far.csv").write_text("image,label\nC:\\Users\\cook\\1.png,rice\n/Volumes/cook/2.png,soup\n")
    assert "another machine's" in cli("check", "--dataset", "far.csv", status=1)
    shutil.copytree(models / "siglip", "cloned")
    for name in ("cloned/model.safetensors", "photos/rice/2.png", "far.csv"):
        Path(name).write_text(POINTER)
    for line in (["check", "--dataset", "photos"], ["check", "--dataset", "far.csv"]):
        assert "Git LFS pointer" in cli(*line, status=1)
    said = cli("precompute", "--dataset", "photos", "--views", "original", "--backbone", "./cloned", status=1)
    assert "model.safetensors is a Git LFS pointer" in said


def test_a_checkpoint_of_a_compiled_model_loads(models):
    state = load_file(models / "clip/open_clip_model.safetensors")
    wrapped = {
        f"module._orig_mod.{key.replace('visual.', 'visual._orig_mod.')}": each.clone() for key, each in state.items()
    }
    torch.save({"epoch": 3, "state_dict": wrapped}, "tuned.pt")
    assert read_tensors(Path("tuned.pt")).keys() == state.keys()


def test_an_empty_section_is_no_settings():
    Path("own.yaml").write_text("data:\nfusion:\n  # lr: 1\ndataset:\ntokens.grid:\nseed: 3\n")
    assert read_settings([Path("own.yaml")]) == {"dataset": None, "tokens": {"grid": None}, "seed": 3}


def test_a_container_says_at_the_start_what_it_needs(plain, cli, monkeypatch):
    def lacking(*_, **__):
        raise FileNotFoundError(2, "No such file or directory")

    monkeypatch.setattr("multiprocessing.synchronize.Lock.__init__", lacking)
    with pytest.raises(PipelineError, match="need a writable /dev/shm"):
        plain.precompute({"compute.workers": 1})
    monkeypatch.setattr("tempfile.gettempdir", lacking)
    assert "Set TMPDIR" in cli("check", "--dataset", plain.table, status=1)


def test_no_name_turns_the_terminals_text_round():
    assert printable("a\u202eb\u2066c کباب\u200cها") == "a�b�c کباب\u200cها"


def test_windows_is_told_to_use_wsl():
    line = [sys.executable, "-c", "import sys; sys.platform = 'win32'; import pipeline.cli"]
    assert subprocess.run(line, capture_output=True, text=True).stderr.strip().endswith("inside WSL.")
